// Forward and backward-data on wgmma, for half and bfloat16. It takes 8-bit tensors as 16-bit ones of half the
// channels, and float ones as of twice the channels.
//
// A block stays on its multiprocessor and takes every gridDim-th item. Its first warpgroup produces: one ring holds
// patches of the input, 64 channels each, and another holds the filter, one tap of 64 channels to a slot. The other
// two warpgroups consume whole tiles in turn, with filters as wgmma's rows and pixels as its columns.
//
// A run of pixels gets one patch per tap, which TMA builds in im2col mode. Any other tile gets one patch
// with its halo for all the taps of a plane, and each tap is a shifted descriptor over it. The columns of a band that
// lie past the image's width then read on into the next row, and are dropped.
//
// The two blocks of a cluster may share one of the rings, which TMA then fills in both at once.
//
// Each of the files data_*_sm90.cu adds a store to this.
#pragma once
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_shared/data_kernel.h"
#include "implicit_gemm/wgmma_shared/fragment.cuh"
#include "implicit_gemm/wgmma_shared/load.cuh"
#include "implicit_gemm/wgmma_shared/stream.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_shared {

constexpr int kThreads = 384, kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kFilterWarp = 3;  // the warps before it load patches, or copy a streamed input

// For the lambda that holds a tile's work: the compiler would call one so long, and spill registers around the call.
#define CONVPRIM_INLINE __attribute__((always_inline))

// Calls body(item, phase) for this block's tiles, in the order that all its warps follow.
template <class Body>
DEVICE void for_each_tile(const Schedule& schedule, Body body) {
#pragma unroll 1
  for (int item = int(blockIdx.x); item < schedule.items; item += int(gridDim.x))
#pragma unroll 1
    for (int phase = 0; phase < schedule.phases; ++phase) body(item, phase);
}

// Calls body(d, channel) for each tap along D and each block of channels: the outer order of the reduction.
template <class Body>
DEVICE void for_each_plane(const DataParameters& parameters, const Work& work, Body body) {
  if (work.taps[1].count == 0 || work.taps[2].count == 0) return;
#pragma unroll 1
  for (int d = 0; d < work.taps[0].count; ++d)
#pragma unroll 1
    for (int channel = 0; channel < parameters.group_channels; channel += kBlock) body(d, channel);
}

// ---- Producers ----
//
// An element of the maps has kWords 16-bit words.

template <int kWords>
DEVICE void produce_patches(const DataParameters& parameters, uint32_t patches, Ring ring) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  int ready = 0;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    __syncwarp();
    if (parameters.streams.boxes > 0) {
      wait_for_stream(parameters.streams.inputs[0], schedule.tiles.pixel(work.pixel_tile, schedule.tiles.pixels - 1),
                      ready);
    }
    if (!elect_one()) return;  // always the same lane, which alone moves along the ring
    Pixel start = schedule.tiles.pixel(work.pixel_tile, 0);
#pragma unroll
    for (int i = 0; i < kSpatialRank; ++i) start.at[i] = start.at[i] * tap_axes[i].stride + tap_axes[i].lower;
    for_each_plane(parameters, work, [&](int d, int channel) {
      channel = (channel + work.group * parameters.group_channels) / kWords;
      const int depth = work.taps[0].first_offset + d * tap_axes[0].dilation;
      auto slot = [&] { return patches + ring.slot * parameters.patch_slot_bytes; };
      if (schedule.tiles.shape != TileShape::kRun) {
        tma_load(slot(), parameters.input_map, ring.acquire(parameters.patch_bytes),
                 {channel, start.at[2], start.at[1], start.at[0] + depth, start.n}, ring.receivers());
        ring.next();
        return;
      }
#pragma unroll 1
      for (int h = 0; h < work.taps[1].count; ++h)
#pragma unroll 1
        for (int w = 0; w < work.taps[2].count; ++w, ring.next())
          load_im2col(slot(), parameters.input_map, parameters.im2col_rank, ring.acquire(parameters.patch_bytes),
                      channel, start, depth, work.taps[1].first_offset + h * tap_axes[1].dilation,
                      work.taps[2].first_offset + w * tap_axes[2].dilation, ring.receivers());
    });
  });
  __syncwarp();
  if (elect_one()) ring.drain();
}

// A filter of one tap over a channels-first input. Each warp loads one box of 64 pixels.
DEVICE void produce_planes(const DataParameters& parameters, uint32_t patches, Ring ring, int warp) {
  const Schedule& schedule = parameters.schedule;
  for_each_tile(schedule, [&](int item, int phase) {
    const Work work = schedule.work(item, phase);
    const int first = work.group * parameters.group_channels;
    for_each_plane(parameters, work, [&](int, int channel) {
      ring.wait_empty();
      load_planes(patches + ring.slot * parameters.patch_slot_bytes + warp * kBoxBytes, parameters.planes,
                  schedule.tiles, work.pixel_tile, warp * kBlock, first + channel, first + parameters.group_channels,
                  kBlock);
      barrier_arrive_after_copies(ring.full(ring.slot));
      ring.next();
    });
  });
  asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
}

// The map is (C, taps, K, groups) in both passes. Backward-data reads the same boxes as an MN-major operand.
template <int kBlocks, bool kMayPair, int kWords>
DEVICE void produce_filters(const DataParameters& parameters, uint32_t filters, Ring ring) {
  const Schedule& schedule = parameters.schedule;
  const TapAxis* tap_axes = schedule.tap_axes;
  for_each_tile(schedule, [&](int item, int phase) {
    if (parameters.resident && item != int(blockIdx.x)) return;
    const Work work = schedule.work(item, phase);
    const int first_tap = work.taps[0].first_tap + work.taps[1].first_tap + work.taps[2].first_tap;
    for_each_plane(parameters, work, [&](int d, int channel) {
#pragma unroll 1
      for (int h = 0; h < work.taps[1].count; ++h)
#pragma unroll 1
        for (int w = 0; w < work.taps[2].count; ++w, ring.next()) {
          const int tap = first_tap + d * tap_axes[0].tap_step + h * tap_axes[1].tap_step + w * tap_axes[2].tap_step;
          const uint32_t full = ring.acquire(kBlocks * kBoxBytes), slot = filters + ring.slot * kBlocks * kBoxBytes;
          if (kMayPair && parameters.pairs_filters) {
            const int first = work.group * parameters.group_filters + work.first_filter;
            tma_load(slot, parameters.filter_map, full, {channel / kWords, 0, 0, first / 16, tap}, ring.receivers());
            continue;
          }
          if (!parameters.backward) {
            tma_load(slot, parameters.filter_map, full, {channel, tap, work.first_filter, work.group},
                     ring.receivers());
            continue;
          }
#pragma unroll
          for (int m = 0; m < kBlocks; ++m)
            tma_load(slot + m * kBoxBytes, parameters.filter_map, full,
                     {work.first_filter + m * kBlock, tap, channel, work.group}, ring.receivers());
        }
    });
  });
  ring.drain();
}

// ---- Consumers ----

// A tile's reduction: `patches` patches of `steps` steps each, whose taps lie in rows of `row_taps`.
struct Reduction {
  int patches, steps, row_taps;
  int repeats;       // patches to a block of channels
  int first_offset;  // bytes from the start of a patch to its first tap

  DEVICE Reduction(const DataParameters& parameters, const Work& work) {
    const int taps = work.taps[1].count * work.taps[2].count;
    const bool halo = parameters.schedule.tiles.shape != TileShape::kRun;
    repeats = halo ? min(taps, 1) : taps;
    patches = work.taps[0].count * ceil_div(parameters.group_channels, kBlock) * repeats;
    steps = halo ? taps : 1;
    row_taps = work.taps[2].count;
    first_offset =
        halo ? work.taps[1].first_offset * parameters.patch_pitch + work.taps[2].first_offset * kRowBytes : 0;
  }
};

struct Pipeline {
  Ring patch_ring, filter_ring;
  Turns turns;
  uint32_t patches, filters;
  int group, owner = 1;

  // Whether the next tile is this consumer's; if not, moves past it. A tile with no patches takes no turn.
  DEVICE bool owns(int patch_count, int step_count) {
    owner ^= int(patch_count > 0);
    if (owner != group) {
      patch_ring.skip(patch_count);
      filter_ring.skip(step_count);
    }
    return owner == group;
  }
};

template <class Sum, int kBlocks, int kCount>
DEVICE void clear(Sum (&d)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) d[i % kBlocks][i / kBlocks] = 0;
}

// Waits for this consumer's turn, and returns whether its tile has anything to multiply. The first product ignores the
// sums, but registers that were never written would stay in use all through the kernel.
template <class Sums>
DEVICE bool take_turn(Sums& d, const DataParameters& parameters, const Reduction& reduction, Pipeline& pipeline) {
  if (parameters.resident) pipeline.filter_ring.phase = 0;
  clear(d);
  pin_sums(d);
  if (reduction.patches > 0) pipeline.turns.take(pipeline.group);
  return reduction.patches > 0;
}

// A Carry may move the sums elsewhere between two steps, and then has them start again.
struct NoCarry {
  template <class Sums>
  DEVICE void after_step(Sums& /*d*/) {}
  DEVICE bool has_moved_them() const { return false; }
};

template <class T, bool kBackward, bool kPlanes, class Sum, int kBlocks, int kCount, class Carry = NoCarry>
DEVICE void multiply(Sum (&d)[kBlocks][kCount], const DataParameters& parameters, const Reduction& reduction,
                     Pipeline& pipeline, bool passes_turn = true, Carry&& carry = {}) {
  // In units of 16 bytes, from one slice of 16 channels to the next.
  constexpr int kFilterSlice = kBackward ? kRowBytes : 2, kPatchSlice = kPlanes ? kRowBytes : 2;
  Ring &patch_ring = pipeline.patch_ring, &filter_ring = pipeline.filter_ring;
  const TapAxis* tap_axes = parameters.schedule.tap_axes;
  const int group_bytes = parameters.schedule.tiles.shape == TileShape::kStrip ? parameters.patch_pitch : 8 * kRowBytes;
  int previous_patch = -1, previous_filter = -1;
  int channels = parameters.group_channels, repeats = reduction.repeats;  // left in this plane, and of this block
#pragma unroll 1
  for (int patch = 0; patch < reduction.patches; ++patch, previous_patch = patch_ring.slot, patch_ring.next()) {
    patch_ring.wait_full();
    if constexpr (kPlanes) async_proxy_fence();
    uint32_t row = pipeline.patches + patch_ring.slot * parameters.patch_slot_bytes + reduction.first_offset;
    int column = 0;
    const bool whole = channels > kBlock / 2;  // else the block's second half is zeros
    if (--repeats == 0) {
      repeats = reduction.repeats;
      channels = channels > kBlock ? channels - kBlock : parameters.group_channels;
    }
#pragma unroll 1
    for (int step = 0; step < reduction.steps; ++step, previous_filter = filter_ring.slot, filter_ring.next()) {
      filter_ring.wait_full();
      const uint64_t a = shared_operand(pipeline.filters + filter_ring.slot * kBlocks * kBoxBytes);
      const uint64_t b =
          shared_operand(row + column * tap_axes[2].dilation * kRowBytes, group_bytes, kPlanes ? kBoxBytes : 0);
      auto multiply_slices = [&](auto slices) {
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < slices; ++k)
#pragma unroll
          for (int m = 0; m < kBlocks; ++m)
            wgmma<T, kBackward, kPlanes>(d[m], a + (m * kBoxBytes / 16 + k * kFilterSlice), b + k * kPatchSlice,
                                         k > 0 || (previous_filter >= 0 && !carry.has_moved_them()));
        wgmma_commit();
      };
      if (kPlanes || whole) {
        multiply_slices(std::integral_constant<int, 4>());
      } else {
        multiply_slices(std::integral_constant<int, 2>());
      }
      if (++column == reduction.row_taps) {
        column = 0;
        row += tap_axes[1].dilation * parameters.patch_pitch;
      }
      wgmma_wait<1>();  // this step stays in flight, and the one before has left its slots
      if (previous_filter >= 0 && !parameters.resident) filter_ring.release(previous_filter);
      if (step == 0 && previous_patch >= 0) patch_ring.release(previous_patch);
      carry.after_step(d);
    }
  }
  if (passes_turn) pipeline.turns.pass(pipeline.group);
  wgmma_wait<0>();
  pin_sums(d);
  if (!parameters.resident) filter_ring.release(previous_filter);
  patch_ring.release(previous_patch);
}

template <class T, bool kMayReadPlanes, class Sums>
DEVICE void multiply_as(Sums& d, const DataParameters& parameters, const Reduction& reduction, Pipeline& pipeline) {
  constexpr int kPixels = 2 * std::extent_v<Sums, 1>;
  if constexpr (kMayReadPlanes && kPixels % kBlock == 0 && kPixels / kBlock <= kFilterWarp) {
    if (parameters.planes.vector > 0) {
      if (parameters.backward) return multiply<T, true, true>(d, parameters, reduction, pipeline);
      return multiply<T, false, true>(d, parameters, reduction, pipeline);
    }
  }
  if (parameters.backward) return multiply<T, true, false>(d, parameters, reduction, pipeline);
  multiply<T, false, false>(d, parameters, reduction, pipeline);
}

DEVICE int* column_table(uint8_t* shared, int group) {
  return reinterpret_cast<int*>(shared + kBarrierBytes + group * kTableBytes);
}

// Column i lies at locate(i) in the tensor, if it is one of the first `count` and that pixel exists.
template <class Locate>
DEVICE void fill_column_table(int* columns, int count, const SmallTensor& tensor, int group, Locate locate) {
  sync_threads(1 + group);  // every warp has finished with the last table
#pragma unroll 1
  for (int column = int(threadIdx.x % 128); column < round_up(count, kBlock); column += 128) {
    const Pixel pixel = locate(column);
    columns[column] = column < count && tensor.contains(pixel) ? tensor.offset(pixel) : kNoOffset;
  }
  sync_threads(1 + group);
}

DEVICE Pixel output_pixel(const Schedule& schedule, const Work& work, int column) {
  Pixel pixel = schedule.tiles.pixel(work.pixel_tile, column);
#pragma unroll
  for (int i = 0; i < kSpatialRank; ++i)
    pixel.at[i] = pixel.at[i] * schedule.tap_axes[i].output_stride + work.residues[i];
  return pixel;
}

DEVICE void fill_column_table(int* columns, const DataParameters& parameters, const Work& work, int group) {
  fill_column_table(columns, parameters.schedule.tiles.pixels, parameters.output, group,
                    [&](int column) { return output_pixel(parameters.schedule, work, column); });
}

// The consumer's view of its tile's place in the output.
template <class Staging>
DEVICE Staging staging_of(const DataParameters& parameters, uint8_t* shared, const Work& work, int group) {
  const int group_start = work.group * parameters.group_filters;
  return {parameters.destination,
          shared + kHeadBytes + group * parameters.staging_bytes,
          parameters.staging_bytes,
          column_table(shared, group),
          group_start + work.first_filter,
          group_start + parameters.group_filters,
          1 + group};
}

// A tile may multiply the channels of other groups by zeros. An input then spoils its whole column.
template <int kBlocks, int kCount>
DEVICE void mend_tile(float (&d)[kBlocks][kCount], const DataParameters& parameters, int item, int phase) {
  if (!parameters.plain) return;
  mend_sums<Half, Bfloat16>(
      parameters.plain, d, [](int i) { return i < kCount && i % 4 < 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const Work work = parameters.schedule.work(item, phase);
        const int filter = work.first_filter + i / kCount * kBlock + own_row() + i / 2 % 2 * 8;
        const Pixel pixel =
            output_pixel(parameters.schedule, work, i % kCount / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2);
        at[kN] = pixel.n;
        at[kC] = work.group * parameters.group_filters + filter;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) at[kD + a] = pixel.at[a];
        return filter < parameters.group_filters && parameters.plain.contains(at);
      });
}

// Waits for this consumer's turn, and sums the tile of `item` in `phase`.
template <bool kMayReadPlanes, int kBlocks, int kCount>
DEVICE void sum_tile(float (&d)[kBlocks][kCount], const DataParameters& parameters, int item, int phase,
                     const Reduction& reduction, Pipeline& pipeline) {
  if (parameters.resident) pipeline.filter_ring.phase = 0;
  if (reduction.patches > 0) pipeline.turns.take(pipeline.group);
  if (reduction.patches == 0) {
    clear(d);
  } else if (parameters.destination.type == DataType::kHalf) {
    multiply_as<Half, kMayReadPlanes>(d, parameters, reduction, pipeline);
  } else {
    multiply_as<Bfloat16, kMayReadPlanes>(d, parameters, reduction, pipeline);
  }
  mend_tile(d, parameters, item, phase);
}

struct SixteenBitStore {
  static constexpr int kElementBytes = 2;
};

// Store::consume is the loop of a consumer.
template <int kPixels, int kBlocks, class Store>
__global__ void __launch_bounds__(kThreads, 1) convolve_data(const __grid_constant__ DataParameters parameters) {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t shared[];
  constexpr int kWords = ceil_div(Store::kElementBytes, 2);
  const Shared common = parameters.schedule.shared;
  const Ring patch_ring{shared_address(shared), parameters.patch_slots, common == Shared::kPatches};
  const Ring filter_ring{patch_ring.end(), parameters.filter_slots, common == Shared::kFilters};
  const Turns turns{filter_ring.end()};
  const uint32_t patches = shared_address(shared) + parameters.fixed_bytes();
  const uint32_t filters = patches + parameters.patch_slots * parameters.patch_slot_bytes;
  const int warp = warp_index();
  const bool planes = parameters.planes.vector > 0;

  if (warp == 0) {
    patch_ring.init(4, planes ? kPixels / kBlock * 32 : 1);
    filter_ring.init(4);
    turns.init();
    if (threadIdx.x < kDataStreamWarps) barrier_init(turns.end() + 8 * threadIdx.x, 1);
    barrier_init_fence();
  } else if (warp == 1 && elect_one()) {
    if (!planes) prefetch_map(parameters.input_map);
    prefetch_map(parameters.filter_map);
    if (parameters.stores_by_tma) prefetch_map(parameters.output_map);
  } else if (warp == 2) {
    prefetch(parameters.lookahead);
  }
  __syncthreads();
  if (common != Shared::kNothing) meet_cluster();
  allow_next_kernel();
  wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == kFilterWarp) {
      if (elect_one()) produce_filters<kBlocks, Store::kElementBytes != 2, kWords>(parameters, filters, filter_ring);
    } else if (planes) {
      if (warp < kPixels / kBlock) produce_planes(parameters, patches, patch_ring, warp);
    } else if (warp == 0) {
      produce_patches<kWords>(parameters, patches, patch_ring);
    } else if (parameters.streams.boxes > 0) {
      copy_streams(parameters.streams, patches - warp * kBoxBytes, turns.end() + 8 * (warp - 1));
    }
  } else {
    grow_registers<kConsumerRegisters>();
    Store::template consume<kPixels, kBlocks>(parameters, shared,
                                              {patch_ring, filter_ring, turns, patches, filters, warp / 4 - 1});
  }
}

// Store::serves says which tiles it is built for.
template <class Store, int kSize = 0>
void launch_with(Context& context, int size, int blocks, const DataParameters& parameters) {
  if constexpr (kSize < int(std::size(kDataTiles))) {
    constexpr TileSize kTile = kDataTiles[kSize];
    if (size != kSize) return launch_with<Store, kSize + 1>(context, size, blocks, parameters);
    if constexpr (Store::serves(kTile)) {
      launch(context, convolve_data<kTile.pixels, kTile.filters / kBlock, Store>,
             overlapping(dim3(blocks), kThreads, parameters.shared_bytes(),
                         parameters.schedule.shared == Shared::kNothing ? 1 : 2),
             parameters);
    }
  }
}

}  // namespace convprim::wgmma_shared
