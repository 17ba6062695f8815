// The backward-filter pass on float data, reading channels-first planes as they lie.
//
// A block walks over tiles. The four producer warps take its stages in turn: one has TMA fetch 32 pixels of
// dy, which is operand B as it lies, and the patches of x, and lists where each pixel's window lies in them. For float
// accuracy it then adds the corrections of dy. A consumer warp owns 16 rows of each block, and gathers them word by
// word.
//
// Shared memory holds the barriers, the lists, the ring and the store buffers. A slot is dy, its corrections, and the
// patches.
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_gathered/filter_kernel.h"
#include "implicit_gemm/wgmma_gathered/store.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kListOffset = 1024;
constexpr int kProducerWarps = 4;
constexpr uint32_t kPaddingBits = (1U << kMostFilterTaps) - 1;  // of an entry of a list; above them, its home in bytes

template <class C>
struct Memory {
  static constexpr int kOperandBytes = C::kColumns * kRowBytes, kPatchOffset = (C::kSplit ? 2 : 1) * kOperandBytes;
  static constexpr int kRingOffset = kFilterHeaderBytes;
  uint8_t* shared;
  Ring ring;

  DEVICE Memory(uint8_t* shared, const FilterGeometry& g) : shared(shared), ring{shared_address(shared), g.slots} {}
  // Completes when a slot's copies have landed.
  DEVICE uint32_t landed(int slot) const {
    return C::kSplit ? ring.barriers + 16 * kMostSlots + 8 * slot : ring.full(slot);
  }
  DEVICE uint32_t* list(int slot) const {
    return reinterpret_cast<uint32_t*>(shared + kListOffset) + slot * kStagePixels;
  }
  DEVICE uint8_t* slot(int slot, const FilterGeometry& g) const { return shared + kRingOffset + slot * g.slot_bytes; }
};

template <class C>
DEVICE void add_corrections(uint8_t* operand) {
  const float4* const from = reinterpret_cast<const float4*>(operand) + threadIdx.x % 32;
  uint4* const to = reinterpret_cast<uint4*>(operand + Memory<C>::kOperandBytes) + threadIdx.x % 32;
  constexpr int kInFlight = 4;
  const auto correction = [](float b) { return correction_of_b(b, cut_to_tf32(b)); };
#pragma unroll 1
  for (int first = 0; first < Memory<C>::kOperandBytes / 16; first += 32 * kInFlight) {
    float4 values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = from[first + 32 * i];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      to[first + 32 * i] = {correction(values[i].x), correction(values[i].y), correction(values[i].z),
                            correction(values[i].w)};
  }
  async_proxy_fence();
  __syncwarp();
}

template <class C>
DEVICE void produce(const FilterGeometry& g, const CUtensorMap& gathered, const CUtensorMap& streamed, Memory<C> memory,
                    int warp) {
  // With more warps than slots, one could get two laps ahead, which a parity cannot tell.
  const int warps = min(kProducerWarps, g.slots), lane = int(threadIdx.x % 32);
  if (warp >= warps) return;
  const int box_patches = g.patches / g.boxes;
  const int box_bytes = box_patches * g.unit_channels * g.patch_width * int(sizeof(float));
  Ring ring = memory.ring;
  ring.slot = warp;
  int stage = warp;
  for (int index = int(blockIdx.x); index < g.tiles; index += int(gridDim.x)) {
    const FilterTile tile = g.tile(index, C::kColumns);
    // Lane i fetches box i. A patch past the filter's end comes round to its first taps, and is not used.
    const FilterUnit unit = g.unit((g.patch_taps.quotient(tile.first_unit) + lane * box_patches) * g.patch_taps.value);
    const int offset = g.offset(unit) & -kVectorFloats;
    for (stage += tile.first_stage; stage < tile.end_stage; stage += warps) {
      int image = stage;
      const int first_pixel = g.image_stages.peel(image) * kStagePixels;
      const Pixel pixel = g.map.pixel(min(first_pixel + lane, g.image_pixels - 1));  // dy is zero beyond it
      const int home = g.map.home(pixel), low = __reduce_min_sync(~0U, home) & -kVectorFloats;
      const uint32_t entry =
          uint32_t(home - low) * 4 << kMostFilterTaps | (g.map.padding(pixel, g.taps) & kPaddingBits);

      ring.wait_empty();
      // A lane of a consumer's quad reads every fourth pixel.
      memory.list(ring.slot)[lane % 4 * 8 + lane / 4] = entry;
      uint8_t* const slot = memory.slot(ring.slot, g);
      const uint32_t barrier = memory.landed(ring.slot), to = shared_address(slot);
      if (lane == 0) {
        barrier_expect_bytes(barrier, Memory<C>::kOperandBytes + g.boxes * box_bytes);
        tma_load(to, streamed, barrier, {first_pixel, tile.first_column, tile.group, image});
      } else if (!C::kSplit) {
        barrier_arrive(barrier);
      }
      __syncwarp();
      if (lane < g.boxes)
        tma_load(to + Memory<C>::kPatchOffset + lane * box_bytes, gathered, barrier,
                 {low + offset, unit.first_channel, tile.group, image});
      if constexpr (C::kSplit) {
        barrier_wait(barrier, ring.phase);
        add_corrections<C>(slot);
        barrier_arrive(ring.full(ring.slot));
      }
      ring.slot += warps;
      if (ring.slot >= ring.slots) {
        ring.slot -= ring.slots;
        ring.phase ^= 1;
      }
    }
    stage -= tile.end_stage;
  }
}

template <class C>
struct FilterStage {
  static constexpr int kCorrectionBytes = Memory<C>::kOperandBytes;
  // A thread's rows that have their own place and tap. The others are the same tap of every eighth channel.
  static constexpr int kOwnRows = C::kColumns < kLeastColumnsForSingleChannels ? 1 : C::kThreadRows;
  uint64_t operand;
  uint32_t entries[2 * C::kSteps];
  uint32_t start, swizzle, row_bytes;
  const uint32_t (&places)[kOwnRows], (&tap_bits)[kOwnRows];

  DEVICE void gather(int step, uint32_t (&fragments)[C::kBlocks][4]) const {
#pragma unroll
    for (int i = 0; i < C::kBlocks * 4; ++i) {
      const uint32_t entry = entries[2 * step + i / 2 % 2];
      const int row = i / 4 * 2 + i % 2, own = row % kOwnRows;
      const uint32_t address = start + places[own] + ((entry ^ swizzle) >> kMostFilterTaps) + (row - own) * row_bytes;
      // Padding skips the load, which leaves the integer unit no selection to make behind it.
      asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; mov.b32 %0, 0; @p ld.shared.b32 %0, [%1]; }"
                   : "=&r"(fragments[i / 4][i % 4])
                   : "r"(address), "r"(entry & tap_bits[own])
                   : "memory");
    }
  }
  DEVICE void close() const {}
};

// Pixels past the image's end meet zeros of one operand, and so does padding. The other then spoils a row or a column.
template <class C, class Locate>
DEVICE void mend_tile(typename C::Sums& sums, const FilterGeometry& g, const PlainSum& plain,
                      const Target<Locate>& target) {
  mend_sums<float>(
      plain, sums, [](int /*i*/) { return true; },
      [&](int i, int64_t(&at)[kRank]) {
        const int thread = int(threadIdx.x % 128), column = i % C::kCount / 4 * 8 + thread % 4 * 2 + i % 2;
        const RowTarget row = target.locate(i / C::kCount, thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8);
        return row.exists && column < target.columns && plain.locate(row.offset + column * g.store.column_stride, at);
      });
}

template <class C>
DEVICE void consume(const FilterGeometry& g, float* output, const Epilogue<float>& epilogue, const PlainSum& plain,
                    Memory<C> memory, int warp) {
  const int quad = int(threadIdx.x % 32 / 4);
  Ring ring{uniform(memory.ring.barriers), int(uniform(g.slots))};
  const uint32_t slot_bytes = uniform(g.slot_bytes), row_bytes = uniform(8 * g.patch_width * 4);
  const uint32_t swizzle = settled(g.is_swizzled() ? quad * kVectorBytes << kMostFilterTaps : 0);
  const uint32_t lists = settled(ring.barriers + kListOffset + threadIdx.x % 4 * 32);
  for (int index = int(blockIdx.x); index < g.tiles; index += int(gridDim.x)) {
    const FilterTile tile = g.tile(index, C::kColumns);
    // The unit of a row of the warpgroup's block m, and which of that unit's channels the row is.
    const auto unit_of = [&](int m, int row, int& within) {
      const int tile_row = ((warp / 4 * 4 + row / 16) * C::kBlocks + m) * 16 + row % 16;
      within = tile_row & (g.unit_channels - 1);
      return g.unit(tile.first_unit + (g.unit_channels == 1 ? tile_row : tile_row / (16 * C::kBlocks)));
    };
    uint32_t places[FilterStage<C>::kOwnRows], tap_bits[FilterStage<C>::kOwnRows];
#pragma unroll
    for (int i = 0; i < FilterStage<C>::kOwnRows; ++i) {
      int row;
      const FilterUnit unit = unit_of(i / 2, warp % 4 * 16 + i % 2 * 8 + quad, row);
      const int origin = g.offset(g.unit(unit.patch * g.patch_taps.value)) & -kVectorFloats;
      row += (unit.patch - g.patch_taps.quotient(tile.first_unit)) * g.unit_channels;
      places[i] = settled(Memory<C>::kPatchOffset + (row * g.patch_width + g.offset(unit) - origin) * 4);
      tap_bits[i] =
          settled(g.map.axes[0].bit(unit.taps[0]) | g.map.axes[1].bit(unit.taps[1]) | g.map.axes[2].bit(unit.taps[2]));
    }

    typename C::Sums sums;
    auto open = [&](int slot) {
      const auto* const list = in_shared<const uint4>(lists + slot * kRowBytes);
      const uint4 a = list[0], b = list[1];
      const uint32_t start = ring.barriers + Memory<C>::kRingOffset + slot * slot_bytes;
      return FilterStage<C>{
          shared_operand(start), {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, start, swizzle, row_bytes, places, tap_bits};
    };
    reduce<C>(sums, ring, int(uniform(tile.end_stage - tile.first_stage)), open, 0, [] {});

    const auto locate = [&](int m, int row) {
      int channel;
      const FilterUnit owner = unit_of(m, row, channel);
      channel += owner.first_channel;
      const int tap = (owner.taps[0] * g.taps[1].count + owner.taps[1]) * g.taps[2].count + owner.taps[2];
      return RowTarget{tile.split * g.split_stride + tile.group * g.group_stride +
                           tile.first_column * g.store.column_stride + channel * g.channel_stride + tap * g.tap_stride,
                       owner.exists && channel < g.channels};
    };
    Epilogue<float> scales;  // the pass has no bias and no activation, which the compiler should know
    scales.alpha = epilogue.alpha;
    scales.beta = epilogue.beta;
    scales.residual = epilogue.residual;
    const auto target = make_target(min(g.columns - tile.first_column, C::kColumns), 0, locate);
    if (plain) mend_tile<C>(sums, g, plain, target);
    finish<C>(sums, scales, g.store, target);
    Store<C>(g.store, output, ring.barriers, warp).put(sums, scales, target, false);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    float_filter_kernel(const __grid_constant__ FilterGeometry g, const __grid_constant__ CUtensorMap gathered,
                        const __grid_constant__ CUtensorMap streamed, float* output,
                        const __grid_constant__ Epilogue<float> epilogue, const __grid_constant__ PlainSum plain) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Memory<C> memory(shared, g);
  const int warp = warp_index();
  if (warp == 0) {
    prefetch_map(gathered);
    prefetch_map(streamed);
  }
  memory.ring.init(C::kConsumerWarps, 32);  // each lane arrives for its own entry of the list
  if (C::kSplit) share_among_warps(g.slots, [&](int slot) { barrier_init(memory.landed(slot), 1); });
  barrier_init_fence();
  __syncthreads();
  allow_next_kernel();
  wait_for_previous_kernel();

  if (warp < kProducerWarps) {
    shrink_registers<C::kProducerRegisters>();
    produce<C>(g, gathered, streamed, memory, warp);
  } else {
    grow_registers<C::kConsumerRegisters>();
    consume<C>(g, output, epilogue, plain, memory, warp - kProducerWarps);
  }
}

}  // namespace

void multiply_filter(Context& context, const FilterPlan& plan, const float* gathered, const float* streamed,
                     float* output, const Epilogue<float>& epilogue, const PlainSum& plain) {
  const FilterGeometry& g = plan.geometry;
  with_config<kFilterShapes>(plan.shape, [&](auto config) {
    using C = decltype(config);
    const int box_channels = g.patches / g.boxes * g.unit_channels;
    launch(context, float_filter_kernel<C>, overlapping(unsigned(plan.blocks), C::kThreads, plan.shared_bytes), g,
           tiled_map(view_of(plan.gathered, g.is_swizzled() ? kRowBytes : 0, !C::kSplit), gathered,
                     {g.patch_width, box_channels, 1, 1}),
           tiled_map(view_of(plan.streamed, kRowBytes, !C::kSplit), streamed, {kStagePixels, C::kColumns, 1, 1}),
           output, epilogue, plain);
  });
}

}  // namespace convprim::wgmma_gathered
