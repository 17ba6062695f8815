// What the depthwise kernels of all passes share: the stream of tiles, and the tables that a block makes for it.
#pragma once
#include "direct/depthwise/box.cuh"
#include "gpu/sm90/barriers.cuh"

namespace convprim::depthwise {

// Calls function(std::integral_constant<int, taps>), so that a segment's loops unroll.
template <int kFirst = 1, int kLast = kSegmentTaps, class Function>
DEVICE void with_taps(int taps, Function&& function) {
  constexpr int kMiddle = (kFirst + kLast) / 2;
  if constexpr (kFirst == kLast) {
    function(std::integral_constant<int, kFirst>{});
  } else if (taps <= kMiddle) {
    with_taps<kFirst, kMiddle>(taps, function);
  } else {
    with_taps<kMiddle + 1, kLast>(taps, function);
  }
}

DEVICE int lane_index() { return int(threadIdx.x % kWarp); }
DEVICE int warp_count() { return int(blockDim.x / kWarp); }

// A Place as a table holds it. A strip that only fills up its group has a negative `out`.
struct alignas(kPlaceBytes) PackedPlace {
  int in, out_and_channel;

  DEVICE bool exists() const { return out_and_channel >= 0; }
  DEVICE int out() const { return out_and_channel & ((1 << kOffsetBits) - 1); }
  DEVICE int channel() const { return out_and_channel >> kOffsetBits & (kMostSpread - 1); }
};

DEVICE PackedPlace place_at(int table, int index) { return shared_at<PackedPlace>(table + index * kPlaceBytes); }

DEVICE void list_places(const Lattice& lattice, int table, int count) {
#pragma unroll 1
  for (int index = int(threadIdx.x); index < count; index += int(blockDim.x)) {
    const bool exists = index < lattice.size;
    const Place place = lattice.locate(exists ? index : 0);
    shared_at<PackedPlace>(table + index * kPlaceBytes) = {
        place.in, exists ? place.out | place.channel << kOffsetBits : INT32_MIN};
  }
}

// A block's part of the work.
struct Block {
  int batch, channel_tile, split, tiles;

  DEVICE explicit Block(const Arguments& arguments) : split(int(blockIdx.x)) {
    batch = arguments.batches.peel(split);
    channel_tile = arguments.channel_tiles.peel(split);
    tiles = arguments.splits.quotient(arguments.tile_count - split - 1) + 1;
  }
};

// Does what the first copy waits for.
DEVICE void prepare_boxes(const Arguments& arguments, const Block& block) {
  const int threads = int(blockDim.x), thread = int(threadIdx.x), in_starts = arguments.boxes[0].starts;
#pragma unroll 1
  for (int i = thread; i < in_starts + arguments.boxes[1].starts; i += threads) {
    const Box& box = arguments.boxes[i < in_starts ? 0 : 1];
    const int number = i < in_starts ? i : i - in_starts;
    shared_at<Start>(box.start_table + number * kStartBytes) = find_start(arguments, box, block.channel_tile, number);
  }
  // From the last thread down, because the first have more starts.
#pragma unroll 1
  for (int i = threads - 1 - thread; i < 2 * block.tiles; i += threads) {
    const Box& box = arguments.boxes[i % 2];
    find_origin(arguments, box, block.channel_tile, block.split + i / 2 * arguments.splits.value,
                shared_at<Origin>(box.origin_table + i / 2 * kOriginBytes));
  }
  if (thread == 0) shared_at<uint4>(0) = {};
#pragma unroll 2
  for (int offset = arguments.clear_begin + thread * 16; offset < arguments.clear_end; offset += threads * 16)
    shared_at<uint4>(offset) = {};
  __syncthreads();
}

// Runs a block's tiles through a ring of stages. load(tile, stage) starts copies, and `stage` is a byte offset.
// While the first are in flight, prepare() runs. After compute(tile, stage) for each tile, and once before the first
// with -1, comes finish(tile), whose own copies are waited for if `finish_loads`.
template <class Load, class Prepare, class Compute, class Finish>
DEVICE void stream_tiles(const Arguments& arguments, const Block& block, int group_strips, bool finish_loads,
                         Load&& load, Prepare&& prepare, Compute&& compute, Finish&& finish) {
  prepare_boxes(arguments, block);
  allow_next_kernel();
  wait_for_previous_kernel();
  int stage = 0;
#pragma unroll 1
  for (int tile = -arguments.stages; tile < block.tiles; ++tile) {
    if (tile >= 0) {
      if (arguments.stages == 1 || finish_loads) {
        commit_copies();
        wait_for_copies<0>();
      } else if (arguments.stages == 2) {
        wait_for_copies<1>();
      } else {
        wait_for_copies<kMostStages - 1>();
      }
      __syncthreads();
      compute(tile, stage);
      __syncthreads();
    }
    if (tile + arguments.stages < block.tiles) load(tile + arguments.stages, stage);
    commit_copies();
    stage = stage == (arguments.stages - 1) * arguments.stage_bytes ? 0 : stage + arguments.stage_bytes;
    if (tile >= -1) finish(tile);
    if (tile == -1) {
      prepare();
      list_places(arguments.strips, arguments.strip_table, arguments.groups.value * group_strips);
      list_places(arguments.units, arguments.unit_table, arguments.units.size);
    }
  }
}

// d += a * b over four words: the first half of an mma.
template <class T>
DEVICE void half_mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#define CONVPRIM_HALF_MMA(TYPES)                                                                               \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                         \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, Half>) {
    CONVPRIM_HALF_MMA("f16.f16");
  } else {
    CONVPRIM_HALF_MMA("bf16.bf16");
  }
#undef CONVPRIM_HALF_MMA
}

}  // namespace convprim::depthwise
