// Padding that repeats the data. TMA leaves zeros there, and a warp copies the right pixels over them before it hands
// the patch on. A patch with a halo holds those pixels itself. That of a run gets them from the input.
#pragma once
#include "implicit_gemm/wgmma_shared/data_tiles.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"

namespace convprim::wgmma_shared {

// One axis of a patch: the position in the image of its first pixel, its length, and the pixels from one to the next.
struct PatchAxis {
  int first, length, step;
};

// Fills the padding along one axis, across all of the other. One warp issues slowly, so a lane copies a whole pixel,
// which takes few instructions. Neighbouring lanes begin at different octets, and so in different banks.
DEVICE void repeat_edges(uint32_t patch, const DataParameters& parameters, int axis, PatchAxis along,
                         PatchAxis across) {
  constexpr int kOctets = kBlock / kOctet, kBatch = 4;
  const int size = parameters.schedule.tap_axes[axis].input, lane = int(threadIdx.x % 32);
  const int end = min(along.first + along.length, size + parameters.padding.after[axis]);
  auto address = [&](unsigned pixel, unsigned octet) {
    return patch + pixel * kRowBytes + (pixel ^ octet) % 8 * kVectorBytes;
  };
#pragma unroll 1
  for (int position = along.first; position < end; ++position) {
    if (position >= 0) position = max(position, size);
    if (position >= end) break;
    const int to = (position - along.first) * along.step;
    const int from = (repeated_position(parameters.padding.mode, position, size) - along.first) * along.step;
#pragma unroll 1
    for (int line = lane; line < across.length; line += 32) {
      const int start = line * across.step, first_octet = (from + start) ^ lane;
      const uint32_t source = address(from + start, first_octet), target = address(to + start, first_octet);
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += kBatch) {
        uint4 vectors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) vectors[i] = load_shared_vector(source ^ (octet + i) * kVectorBytes);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) store_shared_vector(target ^ (octet + i) * kVectorBytes, vectors[i]);
      }
    }
  }
  __syncwarp();
}

DEVICE void produce_padded_patches(const DataParameters& parameters, uint32_t patches, Ring ring, uint32_t landing) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  const int width = parameters.patch_pitch / kRowBytes, height = parameters.patch_pixels / width;
  int landings = 0;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    const Pixel start = schedule.tiles.pixel(work.pixel_tile, 0);
    const PatchAxis rows{start.at[1] + tap_axes[1].lower, height, width},
        columns{start.at[2] + tap_axes[2].lower, width, 1};

    const bool is_inside = rows.first >= 0 && rows.first + height <= tap_axes[1].input && columns.first >= 0 &&
                           columns.first + width <= tap_axes[2].input;
    for_each_plane(parameters, work, [&](int d, int channel) {
      const int depth = repeated_position(
          parameters.padding.mode, start.at[0] + tap_axes[0].lower + d * tap_axes[0].dilation, tap_axes[0].input);
      const uint32_t patch = patches + ring.slot * parameters.patch_slot_bytes, full = ring.full(ring.slot);
      ring.wait_empty();
      __syncwarp();
      if (elect_one()) {
        barrier_expect_bytes(is_inside ? full : landing, parameters.patch_bytes(channel));
        tma_load(patch, parameters.input_maps[parameters.channels.kind_at(channel)], is_inside ? full : landing,
                 {channel + work.group * parameters.group_channels, columns.first, rows.first, depth, start.n});
      }
      ring.next();
      if (is_inside) return;
      barrier_wait(landing, landings++ % 2);
      repeat_edges(patch, parameters, 2, columns, rows);
      repeat_edges(patch, parameters, 1, rows, columns);
      async_proxy_fence();
      __syncwarp();
      if (elect_one()) barrier_arrive(full);
    });
  });
}

// For runs, whose patches follow each other too closely for their own producer to wait for them. The warp that loads
// the filters does that instead. A lane copies one pixel.
class RunEdges {
 public:
  DEVICE RunEdges(const DataParameters& parameters, uint8_t* shared) : parameters_(parameters), shared_(shared) {}

  DEVICE bool loads_filters() const { return elect_one(); }

  // Lists the tile's pixels whose windows reach into the padding.
  DEVICE void find(const Work& work) {
    const auto& [depth, rows, columns] = parameters_.schedule.tap_axes;
    const PixelTiles& tiles = parameters_.schedule.tiles;
    const SmallTensor& input = parameters_.planes.tensor;
    auto reaches_out = [](const TapAxis& axis, int first) {
      return first < 0 || first + (axis.taps[0].count - 1) * axis.dilation >= axis.input;
    };
    count_ = 0;
#pragma unroll 1
    for (int column = lane(); column < tiles.pixels; column += 32) {
      const Pixel pixel = tiles.run_pixel(work.pixel_tile * tiles.pixels + column);
      const int top = pixel.at[1] * rows.stride + rows.lower, left = pixel.at[2] * columns.stride + columns.lower;
      const bool is_edge = pixel.n < input.dims[kN] && (reaches_out(rows, top) || reaches_out(columns, left));
      const uint32_t edges = __ballot_sync(~0U, is_edge);
      if (is_edge)
        list()[count_ + __popc(edges & ((1U << lane()) - 1))] = {
            column, top, left, input.offset({pixel.n, {pixel.at[0] * depth.stride, 0, 0}})};
      count_ += __popc(edges);
    }
    __syncwarp();
  }

  // Completes the patch of the ring's step, which is of the tap (d, h, w).
  DEVICE void fill(const Ring& ring, int channel, int d, int h, int w) const {
    const auto& [depth, rows, columns] = parameters_.schedule.tap_axes;
    const SmallTensor& input = parameters_.planes.tensor;
    const PaddingMode mode = parameters_.padding.mode;
    __syncwarp();
    barrier_wait(landing_of(ring, ring.slot), ring.phase);
#pragma unroll 1
    for (int index = lane(); index < count_; index += 32) {
      const EdgePixel edge = list()[index];
      const int row = edge.top + h * rows.dilation, column = edge.left + w * columns.dilation;
      if (unsigned(row) < unsigned(rows.input) && unsigned(column) < unsigned(columns.input)) continue;
      const Pixel source{0,
                         {d * depth.dilation, repeated_position(mode, row, rows.input),
                          repeated_position(mode, column, columns.input)}};
      const uint16_t* const from = parameters_.planes.data + (edge.offset + input.offset(source) + channel);
      const uint32_t to = shared_address(shared_) + parameters_.fixed_bytes() +
                          ring.slot * parameters_.patch_slot_bytes + edge.column * kRowBytes +
                          edge.column % 8 * kVectorBytes;
#pragma unroll
      for (int octet = 0; octet < kBlock / kOctet; ++octet)
        copy_async<kVectorBytes>(to ^ octet * kVectorBytes, from + octet * kOctet,
                                 channel + octet * kOctet < input.dims[kC]);
    }
    commit_copies();
    wait_for_copies<0>();
    async_proxy_fence();
    __syncwarp();
    if (elect_one()) barrier_arrive(ring.full(ring.slot));
  }

 private:
  static DEVICE int lane() { return int(threadIdx.x % 32); }
  DEVICE EdgePixel* list() const { return reinterpret_cast<EdgePixel*>(shared_ + parameters_.terms_start()); }

  const DataParameters& parameters_;
  uint8_t* shared_;
  int count_ = 0;
};

}  // namespace convprim::wgmma_shared
