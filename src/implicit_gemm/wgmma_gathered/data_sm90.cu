// The forward and backward-data passes on float data, reading channels-first planes as they lie.
//
// A block walks over tiles. One warp has TMA fetch patches, and another streams the packed filter, with a
// command for each stage that says where its tap lies in the patch. A consumer warp owns 16 pixels of each block, and
// gathers them word by word, from a segment of zeros where the tap meets padding.
//
// Shared memory holds the barriers and commands, the zeros, the ring of patches, the ring of filter stages and the
// store buffers. A segment is one swizzled row of 32 positions for each channel of the chunk.
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_gathered/data_kernel.h"
#include "implicit_gemm/wgmma_gathered/store.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kCommandOffset = 512;
constexpr uint32_t kOpensPatch = 1U << 30, kClosesPatch = 1U << 31;

struct alignas(8) Command {
  uint32_t offset;  // from a pixel's home to this tap in the ring of patches, counted from the zeros; 4 to a position
  uint32_t bits;    // the tap's mask and the two flags
};

template <class C>
struct Memory {
  static constexpr int kChannels = C::kDepth, kFilterRowBytes = kChannels * (C::kSplit ? 8 : 4);
  static constexpr int kSegmentBytes = kChannels * kRowBytes, kStageBytes = C::kColumns * kFilterRowBytes;
  static constexpr int kZerosOffset = kDataHeaderBytes;
  Command* commands;
  uint32_t zeros, filters;
  Ring filter_ring, patch_ring;

  DEVICE Memory(uint8_t* shared, const DataGeometry& g)
      : commands(reinterpret_cast<Command*>(shared + kCommandOffset)),
        zeros(shared_address(shared) + kZerosOffset),
        filters(zeros + (1 + g.patch_slots * g.patch_segments) * kSegmentBytes),
        filter_ring{shared_address(shared), g.filter_slots},
        patch_ring{shared_address(shared) + 16 * kMostSlots, g.patch_slots} {}
};

template <class C, class Function>
DEVICE void for_each_tile(const DataGeometry& g, Function function) {
  for (int turn = 0, index; (index = g.tile_index(int(blockIdx.x), int(gridDim.x), turn)) < g.tiles; ++turn)
    function(g.tile(index, C::kRows));
}

// Calls function(chunk, offset, bits, tap of the filter) for each stage of a tile.
template <class Function>
DEVICE void for_each_stage(const DataGeometry& g, const DataTile& tile, Function function) {
  const auto& [depth, height, width] = g.map.axes;
  const auto filter_tap = [&](int a, int tap) {
    return (tile.taps[a].first + tap * tile.taps[a].step) * g.tap_strides[a];
  };
  const TapRange rows = tile.live[1], columns = tile.live[2];
  for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk)
    for (int t = tile.live[0].begin; t < tile.live[0].end; ++t)
#pragma unroll 1
      for (int r = rows.begin; r < rows.end; ++r)
#pragma unroll 1
        for (int s = columns.begin; s < columns.end; ++s) {
          const bool opens = g.patch_axes == 0 || (s == columns.begin && (g.patch_axes == 1 || r == rows.begin));
          const bool closes = g.patch_axes == 0 || (s == columns.end - 1 && (g.patch_axes == 1 || r == rows.end - 1));
          function(
              chunk, depth.offset(tile.taps[0], t) + height.offset(tile.taps[1], r) + width.offset(tile.taps[2], s),
              depth.bit(t) | height.bit(r) | width.bit(s) | (opens ? kOpensPatch : 0) | (closes ? kClosesPatch : 0),
              filter_tap(0, t) + filter_tap(1, r) + filter_tap(2, s));
        }
}

// Of the patch whose first tap has this offset. Only padding lies below position 0.
DEVICE int first_segment(const DataTile& tile, int offset) { return max(tile.low + offset, 0) / kSegment; }

template <class C>
DEVICE void load_patches(const DataGeometry& g, const CUtensorMap& input, Memory<C> memory) {
  Ring ring = memory.patch_ring;
  for_each_tile<C>(g, [&](const DataTile& tile) {
    int reach = 0;
#pragma unroll
    for (int a = 1; a < kSpatialRank; ++a)
      if (a >= kSpatialRank - g.patch_axes)
        reach += (tile.live[a].end - tile.live[a].begin - 1) * g.map.axes[a].tap_pitch();
    for_each_stage(g, tile, [&](int chunk, int offset, uint32_t bits, int) {
      if ((bits & kOpensPatch) == 0) return;
      int image = first_segment(tile, offset);
      const int count = min(max(tile.high + offset + reach, 0) / kSegment + 1 - image, g.patch_segments);
      int segment = g.image_segments.peel(image);
      uint32_t to = memory.zeros + (1 + ring.slot * g.patch_segments) * Memory<C>::kSegmentBytes;
      const uint32_t barrier = ring.acquire(count * Memory<C>::kSegmentBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i, to += Memory<C>::kSegmentBytes) {
        tma_load(to, input, barrier, {segment * kSegment, chunk * Memory<C>::kChannels, tile.group, image});
        if (++segment == g.image_segments.value) {
          segment = 0;
          ++image;
        }
      }
      ring.next();
    });
  });
}

template <class C>
DEVICE void load_filters(const DataGeometry& g, const uint8_t* packed, Memory<C> memory) {
  constexpr int kBytes = Memory<C>::kStageBytes;
  Ring ring = memory.filter_ring, patches = memory.patch_ring;
  for_each_tile<C>(g, [&](const DataTile& tile) {
    const int first_chunk = (tile.group * g.column_tiles.value + tile.column_tile) * g.chunks;
    int shift = 0;  // from a position of the input to its place in the ring
    for_each_stage(g, tile, [&](int chunk, int offset, uint32_t bits, int tap) {
      if ((bits & kOpensPatch) != 0) {
        shift = (1 + patches.slot * g.patch_segments - first_segment(tile, offset)) * kSegment;
        patches.next();
      }
      ring.wait_empty();
      memory.commands[ring.slot] = {uint32_t(offset + shift) * 4, bits};
      barrier_expect_bytes(ring.full(ring.slot), kBytes);
      bulk_load(memory.filters + ring.slot * kBytes,
                packed + size_t((first_chunk + chunk) * g.filter_taps + tap) * kBytes, kBytes, ring.full(ring.slot));
      ring.next();
    });
  });
}

// A lane takes channels 2 t and 2 t + 1 of each step, t being its place in its quad. The swizzle then sends the quad to
// alternate units of 16 bytes, and eight neighbouring pixels fill the banks in between.
template <class C>
struct DataStage {
  static constexpr int kCorrectionBytes = kRowBytes / 2;
  static constexpr uint32_t kNextChannel = kRowBytes + 16;
  uint64_t operand;
  uint32_t zeros, places[C::kThreadRows];
  bool closes_patch;
  Ring& patch_ring;
  Store<C>& store;
  int drained_runs;

  DEVICE void gather(int step, uint32_t (&fragments)[C::kBlocks][4]) const {
#pragma unroll
    for (int i = 0; i < C::kBlocks * 4; ++i)
      fragments[i / 4][i % 4] =
          load_shared(zeros + (places[i / 4 * 2 + i % 2] ^ i / 2 % 2 * kNextChannel) + step * kStep * kRowBytes);
  }
  DEVICE void close() const {
    if (closes_patch) {
      patch_ring.release(patch_ring.slot);
      patch_ring.next();
    }
    store.drain(drained_runs);
  }
};

DEVICE RowTarget target_of(const DataGeometry& g, const DataTile& tile, int row, int first_channel) {
  const int index = tile.first_pixel + (row >> int(g.pools()));
  Pixel pixel = g.map.pixel(index);
  pixel.at[2] >>= int(g.pools());
  RowTarget target{
      tile.split * g.split_stride + pixel.image * g.output_strides[kN] + first_channel * g.output_strides[kC],
      index < g.map.pixels};
#pragma unroll
  for (int a = 0; a < kSpatialRank; ++a) {
    target.offset += g.output_offsets[a][tile.phases[a]] + pixel.at[a] * g.output_strides[kD + a];
    target.exists &= pixel.at[a] < g.output_sizes[a][tile.phases[a]];
  }
  return target;
}

// Which of the tile's pixels a thread's row is. Where the kernel pools, the second half of the rows lies below the
// first.
DEVICE int pixel_of_row(const DataGeometry& g, int first_row, int row) {
  const int own = first_row + row / 2 * 64;
  return g.pools() ? own / 16 * 8 + own % 8 : own + row % 2 * 8;
}

// Merged groups multiply each other's channels by zeros. An input spoils its whole row. Split floats may overflow
// anywhere.
template <class C>
DEVICE void mend_tile(typename C::Sums& sums, const DataGeometry& g, const PlainSum& plain, const DataTile& tile,
                      int first_row) {
  mend_sums<float>(
      plain, sums, [](int i) { return C::kSplit || i % C::kCount == 0 || i % C::kCount == 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const int half = i / 2 % 2, index = tile.first_pixel + pixel_of_row(g, first_row, i / C::kCount * 2 + half);
        const int column = tile.column_tile * C::kColumns + i % C::kCount / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2;
        const Pixel pixel = g.map.pixel(index);
        at[kN] = pixel.image;
        at[kC] = tile.group * g.columns + column;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) at[kD + a] = pixel.at[a] * g.periods[a] + g.residues[a][tile.phases[a]];
        if (g.pools()) at[kH] = 2 * at[kH] + half;
        return column < g.columns && plain.contains(at);
      });
}

template <class C>
DEVICE void consume(const DataGeometry& g, float* output, const Epilogue<float>& epilogue, const PlainSum& plain,
                    Memory<C> memory, int warp) {
  const int group_row = warp / 4 * 64 * C::kBlocks, first_row = group_row + warp % 4 * 16 + int(threadIdx.x % 32 / 4);
  Store<C> store(g.store, output, memory.filter_ring.barriers, warp);
  const uint32_t lane_channel = settled(threadIdx.x % 4 * 2 * DataStage<C>::kNextChannel);
  for_each_tile<C>(g, [&](const DataTile& tile) {
    uint32_t homes[C::kThreadRows], padding[C::kThreadRows];
#pragma unroll
    for (int row = 0; row < C::kThreadRows; ++row) {
      const int index = pixel_of_row(g, first_row, row), lower = row % 2 * g.pair_step;
      const Pixel pixel = g.map.pixel(min(tile.first_pixel + index, g.map.pixels - 1));
      const Taps taps[] = {tile.taps[0], tile.taps[1].moved(lower), tile.taps[2]};
      homes[row] = settled(uint32_t(g.map.home(pixel) + lower * g.map.axes[1].pitch) * 4);
      padding[row] = settled(g.map.padding(pixel, taps) & ~(kOpensPatch | kClosesPatch));
    }
    const int first_column = tile.column_tile * C::kColumns, first_channel = tile.group * g.columns + first_column;
    const auto target = make_target(min(g.columns - first_column, C::kColumns), first_channel, [&](int m, int row) {
      return target_of(g, tile, group_row + 64 * m + row, first_channel);
    });

    typename C::Sums sums;
    auto open = [&](int slot) {
      const Command command = memory.commands[slot];
      DataStage<C> stage{shared_operand<Memory<C>::kFilterRowBytes>(memory.filters + slot * Memory<C>::kStageBytes),
                         memory.zeros,
                         {},
                         (command.bits & kClosesPatch) != 0,
                         memory.patch_ring,
                         store,
                         g.drained_runs};
#pragma unroll
      for (int row = 0; row < C::kThreadRows; ++row) {
        // Padding is read from the banks that the pixel would have used, so it adds no conflict.
        const uint32_t place = homes[row] + command.offset;
        const uint32_t segment = (padding[row] & command.bits) != 0 ? 0 : place / kRowBytes;
        stage.places[row] = segment * Memory<C>::kSegmentBytes + (place % kRowBytes ^ lane_channel);
      }
      if ((command.bits & kOpensPatch) != 0) memory.patch_ring.wait_full();
      return stage;
    };
    // Any earlier, a long reduction would push the residual out of L2 again.
    constexpr int kResidualLead = 8;
    reduce<C>(sums, memory.filter_ring, tile.stages(), open, epilogue.residual != nullptr ? kResidualLead : 0,
              [&] { prefetch_residual<C>(static_cast<const float*>(epilogue.residual), g.store, target); });
    if (plain) mend_tile<C>(sums, g, plain, tile, first_row);
    finish<C>(sums, epilogue, g.store, target);
    g.pools() ? store.put_maxima(sums, target) : store.put(sums, epilogue.activation, target, true);
  });
  store.drain();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    float_data_kernel(const __grid_constant__ DataGeometry g, const __grid_constant__ CUtensorMap input,
                      const uint8_t* packed, float* output, const __grid_constant__ Epilogue<float> epilogue,
                      const __grid_constant__ PlainSum plain) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Memory<C> memory(shared, g);
  const int warp = warp_index();
  if (warp == 0) prefetch_map(input);
  memory.filter_ring.init(C::kConsumerWarps);
  memory.patch_ring.init(C::kConsumerWarps);
  barrier_init_fence();
  if (threadIdx.x < Memory<C>::kSegmentBytes / sizeof(uint4))
    reinterpret_cast<uint4*>(shared + Memory<C>::kZerosOffset)[threadIdx.x] = {};
  __syncthreads();
  allow_next_kernel();
  wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == 0 && elect_one()) load_patches<C>(g, input, memory);
    if (warp == 1 && elect_one()) load_filters<C>(g, packed, memory);
  } else {
    grow_registers<C::kConsumerRegisters>();
    consume<C>(g, output, epilogue, plain, memory, warp - 4);
  }
}

}  // namespace

void multiply_data(Context& context, const DataPlan& plan, const float* planes, const void* packed, float* output,
                   const Epilogue<float>& epilogue, const PlainSum& plain) {
  const TileShape& shape = kDataShapes[plan.shape];
  const CUtensorMap input =
      tiled_map(view_of(plan.input, kRowBytes, !shape.is_split), planes, {kSegment, shape.depth, 1, 1});
  with_config<kDataShapes>(plan.shape, [&](auto config) {
    using C = decltype(config);
    launch(context, float_data_kernel<C>, overlapping(unsigned(plan.blocks), C::kThreads, plan.shared_bytes),
           plan.geometry, input, static_cast<const uint8_t*>(packed), output, epilogue, plain);
  });
}

}  // namespace convprim::wgmma_gathered
