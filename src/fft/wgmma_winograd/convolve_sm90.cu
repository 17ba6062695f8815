// Winograd on channels-first floats, in one kernel from the input's transform to the epilogue.
//
// A persistent block walks over tiles of 64 squares by 64, 80 or 88 filters. Three warps have TMA fetch a patch for
// each step of 8 channels, and another streams the transformed filter. A consumer warp owns 8 squares. Four
// neighbouring threads share a square: each transforms two of a step's channels, and sums a quarter of the filters.
//
//   shared memory:  barriers | ring of filter stages | ring of patches | stash
//   a patch:        boxes of [row][channel][column], or flat ones of [channel][row][column]
#include <algorithm>
#include <iterator>

#include "fft/wgmma_winograd/store.cuh"
#include "gpu/sm90/tma.cuh"
#include "runtime/launch.h"

namespace convprim::fft::wgmma_winograd {
namespace {

constexpr int kThreads = kGroupThreads + kConsumerThreads, kConsumerWarps = kConsumerThreads / 32;
constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;

struct Memory {
  uint32_t start;
  Ring filter_ring, patch_ring;

  DEVICE Memory(uint32_t shared, const Geometry& g)
      : start(shared),
        filter_ring{shared, g.filter_slots},
        patch_ring{shared + kMostFilterSlots * Ring::kSlotBytes, kPatchSlots} {}
};

// Calls function(its first square, its tile of filters) for each tile of this block.
template <class Function>
DEVICE void for_each_tile(const Geometry& g, Function function) {
#pragma unroll 1
  for (int tile = int(blockIdx.x); tile < g.tiles; tile += int(gridDim.x)) {
    int run = tile;
    const int filter_tile = g.filter_tiles.peel(run);
    function(run * kTileSquares, filter_tile);
  }
}

// A lane keeps one box's coordinates through a tile. Working them out for each step would starve the consumers.
DEVICE void load_patches(const Geometry& g, const CUtensorMap& input, Memory memory, int warp) {
  const Tiling& tiling = g.tiling;
  const int box = int(threadIdx.x % 32) * kPatchWarps + warp;
  Ring& ring = memory.patch_ring;
  for_each_tile(g, [&](int first_square, int /*filter_tile*/) {
    int image = tiling.box_of(tiling.square(first_square), 0) + box;
    const bool has_box = image <= tiling.box_of(tiling.square(first_square + kTileSquares - 1), 1);
    const int bytes = __popc(__ballot_sync(~0U, has_box)) * tiling.box_bytes;
    const int top = tiling.panel_boxes.peel(image) * 2 * tiling.box_pairs.value - tiling.pad_top;
    const int left = tiling.panels.peel(image) * 2 * tiling.squares_across.value;
    const int column = settled((tiling.is_flat ? top * int(g.input.dims[kW]) : left) - tiling.lead);
    const int row = settled(tiling.is_flat ? 0 : top);
    const uint32_t to = settled(memory.start + g.patches_offset() + box * tiling.box_bytes);
#pragma unroll 1
    for (int channel = 0; channel < g.filter.channels; channel += kStepChannels) {
      ring.wait_empty();
      if (elect_one()) barrier_expect_bytes(ring.full(ring.slot), bytes);
      if (has_box) tma_load(to + ring.slot * g.patch_bytes, input, ring.full(ring.slot), {column, channel, row, image});
      __syncwarp();
      ring.next();
    }
  });
}

template <int kFilters>
DEVICE void load_stages(const Geometry& g, const char* packed, Memory memory) {
  constexpr int kBytes = stage_bytes(kFilters);
  Ring& ring = memory.filter_ring;
  for_each_tile(g, [&](int /*first_square*/, int filter_tile) {
    const char* const stages = packed + g.filter.stages_offset(filter_tile);
#pragma unroll 1
    for (int stage = 0; stage < kTaps * g.filter.steps; ++stage) {
      const uint32_t barrier = ring.acquire(kBytes);
      bulk_load(memory.start + kHeaderBytes + ring.slot * kBytes, stages + stage * kBytes, kBytes, barrier);
      ring.next();
    }
  });
}

// The main loop has no registers to spare, so what follows from this is worked out anew wherever it is needed.
DEVICE unsigned consumer_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread - kGroupThreads;
}

DEVICE Window window_of(const Geometry& g, uint32_t patches, int first_square, const Place& place) {
  const Tiling& tiling = g.tiling;
  const int first_box = tiling.box_of(tiling.square(first_square), 0);
  const int middle = place.square.column - tiling.pad_left + 1;
  auto address_of = [&](int half) {
    return settled(patches + (tiling.box_of(place.square, half) - first_box) * tiling.box_bytes +
                   tiling.offset_in_box(place.square, half) + place.lane % 4 * tiling.channel_bytes());
  };
  auto has = [&](int column) { return unsigned(column) < unsigned(g.input.dims[kW]); };
  return {{address_of(0), address_of(1)}, has(middle - 1), has(middle), has(middle + 2)};
}

template <int kFilters>
DEVICE void consume(const Arguments& arguments, const Gains& gains, Memory memory) {
  const Geometry& g = arguments.geometry;
  for_each_tile(g, [&](int first_square, int filter_tile) {
    auto own_place = [&] {
      const unsigned thread = consumer_thread();
      return Place{g.tiling.square(first_square + int(thread / 4)), filter_tile, thread % 32};
    };
    auto own_stash = [&] { return Stash(memory.start + g.stash_offset(), consumer_thread()); };
    const Window window = window_of(g, memory.start + g.patches_offset(), first_square, own_place());
    Totals<kFilters> totals;
    Loudness loudness;
#pragma unroll 1
    for (int left = g.filter.steps;; left -= g.part_steps) {
      const bool is_last = left <= g.part_steps;
      // Any earlier, a long sum would push the residual out of L2 again.
      if (is_last && arguments.epilogue.residual != nullptr) prefetch_residual<kFilters>(arguments, own_place());
      Sums<kFilters> sums;
      sum_points<kFilters>(sums, loudness, g, gains, window, memory.start + kHeaderBytes, memory.filter_ring,
                           memory.patch_ring, min(left, g.part_steps));
      totals.take(sums, g.filter.samples);
      if (is_last) break;
      if (left < g.filter.steps) own_stash().add_to(totals);
      own_stash().put(totals);
    }
    SampleOperands<kFilters> sample;
    if (sample.kLoadsAhead) sample.load(arguments, own_place(), 0);
    add_loudness(arguments, own_place(), loudness, totals);
    if (g.part_steps < g.filter.steps) own_stash().add_to(totals);
    const bool has_marks = guard(arguments, own_place(), sample, totals);
    store<kFilters>(arguments, own_place(), own_stash(), totals.outputs, has_marks);
  });
}

template <int kFilters>
__global__ void __launch_bounds__(kThreads, 1)
    winograd_kernel(const __grid_constant__ Arguments arguments, const __grid_constant__ Gains gains,
                    const __grid_constant__ CUtensorMap input) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Geometry& g = arguments.geometry;
  const Memory memory(uniform(shared_address(shared)), g);
  const int warp = warp_index();
  if (warp == 0) prefetch_map(input);
  memory.filter_ring.init(kConsumerWarps);
  memory.patch_ring.init(kConsumerWarps, kPatchWarps);
  barrier_init_fence();
  __syncthreads();
  allow_next_kernel();
  wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp < kPatchWarps) load_patches(g, input, memory, warp);
    if (warp == kPatchWarps && elect_one()) load_stages<kFilters>(g, arguments.packed, memory);
  } else {
    grow_registers<kConsumerRegisters>();
    consume<kFilters>(arguments, gains, memory);
  }
}

CUtensorMap input_map(const Geometry& g, const float* data) {
  const Tensor& input = g.input;
  const bool is_flat = g.tiling.is_flat;
  const TensorView view{
      DataType::kFloat,
      4,
      {is_flat ? input.pixels() : input.dims[kW], input.dims[kC], is_flat ? 1 : input.dims[kH], input.dims[kN]},
      {1, input.strides[kC], input.strides[kH], input.strides[kN]},
      0};
  return tiled_map(view, data, {g.tiling.box_floats, kStepChannels, is_flat ? 1 : 2 * g.tiling.box_pairs.value, 1});
}

}  // namespace

void convolve(Context& context, const Arguments& arguments) {
  const Geometry& g = arguments.geometry;
  const Grid grid = overlapping(unsigned(std::min(g.tiles, context.facts.multiprocessors)), kThreads, g.shared_bytes());
  const auto* shape = std::find(std::begin(kTileFilters), std::end(kTileFilters), g.filter.tile_filters);
  with_index<std::size(kTileFilters)>(int(shape - kTileFilters), [&](auto index) {
    launch(context, winograd_kernel<kTileFilters[index]>, grid, arguments, {}, input_map(g, arguments.input));
  });
}

}  // namespace convprim::fft::wgmma_winograd
