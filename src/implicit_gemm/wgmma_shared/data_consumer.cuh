// A consumer of data_pipeline.cuh: its main loops, and its view of the output.
#pragma once
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_shared/data_tiles.cuh"
#include "implicit_gemm/wgmma_shared/fragment.cuh"
#include "plain/mend.cuh"

namespace convprim::wgmma_shared {

struct Pipeline {
  Ring patch_ring, step_ring;
  Turns turns;
  uint32_t patches, filters;
  int group;
  Owner owner;

  // Whether the next tile is this consumer's; if not, moves past it.
  DEVICE bool owns(int blocks, int steps) {
    if (owner.of_next_tile(steps) == group) return true;
    patch_ring.skip(blocks);
    step_ring.skip(steps);
    return false;
  }
};

// Calls body(item, phase, reduction) for this consumer's tiles.
template <class Body>
DEVICE void for_own_tiles(const DataParameters& parameters, Pipeline& pipeline, Body body) {
  for_each_tile(parameters.schedule, [&](int item, int phase) CONVPRIM_INLINE {
    const Reduction reduction = reduction_of(parameters, item, phase);
    if (pipeline.owns(parameters.has_halo ? reduction.blocks : 0, reduction.steps())) body(item, phase, reduction);
  });
}

template <class Sum, int kBlocks, int kCount>
DEVICE void clear(Sum (&d)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) d[i % kBlocks][i / kBlocks] = 0;
}

// Returns whether a tile has anything to multiply. The first product ignores the sums, but registers that were never
// written would stay in use all through the kernel.
template <class Sums>
DEVICE bool start_sums(Sums& d, const Reduction& reduction) {
  clear(d);
  pin_sums(d);
  return reduction.blocks > 0;
}

// A Carry may move the sums elsewhere between two steps, and then has them start again.
struct NoCarry {
  template <class Sums>
  DEVICE void after_step(Sums& /*d*/) {}
  DEVICE bool has_moved_them() const { return false; }
};

// The tensor cores queue only about two products, so whatever a consumer does between two steps must take less time
// than those. The main loops of whole blocks therefore have no branch but their own, and few instructions.

// Starts the products of one step, and waits for those of the step before. A step of a whole block has four slices of
// channels, and one of a short block as many as hold `short_size`.
template <class T, bool kBackward, bool kPlanes, bool kIsShort = false, class Sum, int kBlocks, int kCount>
DEVICE void multiply_step(Sum (&d)[kBlocks][kCount], uint64_t filter, uint64_t patch, bool accumulates,
                          int short_size = 0) {
  constexpr int kFilterSlice = kBackward ? kRowBytes : 2, kPatchSlice = kPlanes ? kRowBytes : 2;  // in vectors
  auto multiply_slices = [&](int first, int count) {
    wgmma_fence();
#pragma unroll
    for (int k = first; k < first + count; ++k)
#pragma unroll
      for (int m = 0; m < kBlocks; ++m)
        wgmma<T, kBackward, kPlanes>(d[m], filter + (m * kBoxBytes / kVectorBytes + k * kFilterSlice),
                                     patch + k * kPatchSlice, k > 0 || accumulates);
    wgmma_commit();
  };
  // A group of products cannot span a branch, so the further slices of a short block have groups of their own.
  multiply_slices(0, kIsShort ? 1 : kBlock / kSlice);
  if (!kIsShort || short_size == kSlice) return wgmma_wait<1>();
  multiply_slices(1, 1);
  if (short_size > 2 * kSlice) multiply_slices(2, 1);
  wgmma_wait<2>();
}

// The slots that a warp releases when its step in flight has ended. Lane 31 has the step's slot, lane 30 its copy in
// the other block of a pair, and lane 29 a patch with a halo, so that one instruction arrives at them all.
class Releases {
 public:
  DEVICE Releases(const Ring& steps, bool releases_steps) {
    const uint32_t lane = threadIdx.x % 32, own = steps.empty(0);
    first_ = !releases_steps ? kNone : lane == 31 ? own : lane == 30 && steps.is_shared ? in_other_block(own) : kNone;
    first_ = settled(first_);
  }

  DEVICE void hold_step(int slot) { pending_ = first_ + slot * Ring::kSlotBytes; }
  DEVICE void hold_patch(const Ring& patches) {
    if (threadIdx.x % 32 == 29) pending_ = patches.empty(patches.slot);
  }
  DEVICE void release() const {
    asm volatile(
        "{ .reg .pred p; setp.ge.s32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(pending_)
        : "memory");
  }

 private:
  static constexpr uint32_t kNone = 1U << 31;
  uint32_t first_, pending_ = kNone;
};

// A consumer may sum several phases in one turn at the tensor cores.
struct Turn {
  bool begins = true, ends = true;
};

template <class Sums>
DEVICE void end_turn(Sums& d, const Pipeline& pipeline, Turn turn) {
  if (turn.ends) pipeline.turns.pass(pipeline.group);
  wgmma_wait<0>();
  pin_sums(d);
}

// The main loop where each step has a patch of its own, in the step's slot.
template <class T, bool kBackward, bool kPlanes, class Sum, int kBlocks, int kCount, class Carry>
DEVICE void multiply_runs(Sum (&d)[kBlocks][kCount], const DataParameters& parameters, const Reduction& reduction,
                          Pipeline& pipeline, Turn turn, Carry& carry) {
  Ring& ring = pipeline.step_ring;
  const uint64_t filters = shared_operand(pipeline.filters),
                 patches = shared_operand(pipeline.patches, 8 * kRowBytes, kPlanes ? kBoxBytes : 0);
  Releases releases(ring, true);
  int step = 0;
  auto multiply_steps = [&](auto is_short, int count) {
#pragma unroll 1
    do {
      ring.wait_full();
      if constexpr (kPlanes) async_proxy_fence();
      multiply_step<T, kBackward, kPlanes, is_short>(
          d, moved_operand(filters, (parameters.resident ? step : ring.slot) * (kBlocks * kBoxBytes / kVectorBytes)),
          moved_operand(patches, ring.slot * (2 * kCount * kRowBytes / kVectorBytes)),
          step > 0 && !carry.has_moved_them(), parameters.channels.short_size);
      releases.release();
      releases.hold_step(ring.slot);
      ring.next();
      ++step;
      carry.after_step(d);
    } while (--count > 0);
  };
  // Each plane ends with the steps of its short block, if it has one.
  const int whole_blocks = int(unsigned(parameters.channels.end) / kBlock);
  const bool has_short = !kPlanes && parameters.channels.short_size > 0;
  bool is_whole = kPlanes || whole_blocks > 0;
  if (turn.begins) pipeline.turns.take(pipeline.group);
#pragma unroll 1
  do {
    if (is_whole) {
      multiply_steps(std::false_type(), has_short ? whole_blocks * reduction.taps : reduction.steps());
    } else if constexpr (!kPlanes) {
      multiply_steps(std::true_type(), reduction.taps);
    }
    is_whole = !is_whole && whole_blocks > 0;
  } while (step < reduction.steps());
  end_turn(d, pipeline, turn);
  releases.release();
}

// The main loop where the taps of a block of channels are shifted views of one patch.
template <class T, bool kBackward, class Sum, int kBlocks, int kCount, class Carry>
DEVICE void multiply_halos(Sum (&d)[kBlocks][kCount], const DataParameters& parameters, const Reduction& reduction,
                           Pipeline& pipeline, Turn turn, Carry& carry) {
  Ring &patch_ring = pipeline.patch_ring, &step_ring = pipeline.step_ring;
  const TapAxis* tap_axes = parameters.schedule.tap_axes;
  const int group_bytes = parameters.schedule.tiles.shape == TileShape::kStrip ? parameters.patch_pitch : 8 * kRowBytes;
  const uint64_t filters = shared_operand(pipeline.filters);
  // In vectors, from a tap to the next in its row, and to the first of the next row.
  const int along = tap_axes[2].dilation * (kRowBytes / kVectorBytes);
  const int down = tap_axes[1].dilation * (parameters.patch_pitch / kVectorBytes) - (reduction.row_taps - 1) * along;
  Releases releases(step_ring, !parameters.resident);
  bool accumulates = false;
  auto multiply_block = [&](auto is_short) {
    uint64_t patch = shared_operand(
        pipeline.patches + patch_ring.slot * parameters.patch_slot_bytes + reduction.first_offset, group_bytes);
    int column = 0, taps = reduction.taps;
    patch_ring.wait_full();
#pragma unroll 1
    do {
      step_ring.wait_full();
      multiply_step<T, kBackward, false, is_short>(
          d, moved_operand(filters, step_ring.slot * (kBlocks * kBoxBytes / kVectorBytes)), patch,
          accumulates && !carry.has_moved_them(), parameters.channels.short_size);
      releases.release();
      releases.hold_step(step_ring.slot);
      step_ring.next();
      accumulates = true;
      if (++column == reduction.row_taps) column = 0;
      patch = moved_operand(patch, column == 0 ? down : along);
      carry.after_step(d);
    } while (--taps > 0);
    releases.hold_patch(patch_ring);
  };
  int channels = parameters.channels.end;        // left in this plane
  if (parameters.resident) step_ring.phase = 0;  // its slots fill once, and are never released
  if (turn.begins) pipeline.turns.take(pipeline.group);
#pragma unroll 1
  for (int block = 0; block < reduction.blocks; ++block, patch_ring.next()) {
    channels >= kBlock ? multiply_block(std::false_type()) : multiply_block(std::true_type());
    channels = channels > kBlock ? channels - kBlock : parameters.channels.end;
  }
  end_turn(d, pipeline, turn);
  releases.release();
}

template <class T, bool kBackward, class Sums, class Carry = NoCarry>
DEVICE void multiply(Sums& d, const DataParameters& parameters, const Reduction& reduction, Pipeline& pipeline,
                     Turn turn = {}, Carry&& carry = {}) {
  if (parameters.has_halo) return multiply_halos<T, kBackward>(d, parameters, reduction, pipeline, turn, carry);
  multiply_runs<T, kBackward, false>(d, parameters, reduction, pipeline, turn, carry);
}

template <class T, bool kMayReadPlanes, class Sums>
DEVICE void multiply_as(Sums& d, const DataParameters& parameters, const Reduction& reduction, Pipeline& pipeline) {
  constexpr int kPixels = 2 * std::extent_v<Sums, 1>;
  if constexpr (kMayReadPlanes && kPixels % kBlock == 0 && kPixels <= kMostPlanePixels) {
    if (NoCarry carry; parameters.planes.vector > 0) {
      if (parameters.backward) return multiply_runs<T, true, true>(d, parameters, reduction, pipeline, {}, carry);
      return multiply_runs<T, false, true>(d, parameters, reduction, pipeline, {}, carry);
    }
  }
  if (parameters.backward) return multiply<T, true>(d, parameters, reduction, pipeline);
  multiply<T, false>(d, parameters, reduction, pipeline);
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

DEVICE void fill_column_table(int* columns, const DataParameters& parameters, const Work& work, int group) {
  fill_column_table(columns, parameters.schedule.tiles.pixels, parameters.output, group,
                    [&](int column) { return output_pixel(parameters.schedule, work, column); });
}

// The consumer's view of its tile's place in the output.
DEVICE AnyStaging staging_of(const DataParameters& parameters, uint8_t* shared, const Work& work, int group) {
  const int group_start = work.group * parameters.group_filters;
  return {parameters.destination,
          staging_memory(parameters, shared, group),
          parameters.staging_bytes & -kBoxBytes,  // whole chunks
          head_of(shared).columns[group],
          group_start + work.first_filter,
          group_start + parameters.group_filters,
          1 + group};
}

// A tile may multiply the channels of other groups by zeros. An input then spoils its whole column.
template <class... Types, int kBlocks, int kCount>
DEVICE void mend_tile(float (&d)[kBlocks][kCount], const DataParameters& parameters, int item, int phase) {
  constexpr bool kIsBytes = (sizeof(Types) + ...) == 1;
  if (!parameters.plain) return;
  mend_sums<Types...>(
      parameters.plain, d, [](int i) { return i < kCount && i % 4 < 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const Work work = parameters.schedule.work(item, phase);
        const int half = i / 2 % 2,
                  row = parameters.pairs_filters ? own_row() + own_row() % 8 + half : own_row() + 8 * half;
        const int filter = work.first_filter + i / kCount * kBlock + row;
        const Pixel pixel =
            output_pixel(parameters.schedule, work, i % kCount / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2);
        at[kN] = pixel.n;
        at[kC] = work.group * parameters.group_filters + filter;
#pragma unroll
        for (int a = 0; a < kSpatialRank; ++a) at[kD + a] = pixel.at[a];
        if (kIsBytes && parameters.own_filters.pairs_pixels) {
          at[kC] = parameters.own_filters.of(filter);
          at[kW] = 2 * at[kW] + int(filter >= parameters.own_filters.count);
        }
        return filter < parameters.group_filters && parameters.plain.contains(at);
      },
      kIsBytes ? PaddingMode::kZeros : parameters.padding.mode);
}

// Waits for this consumer's turn, and sums the tile of `item` in `phase`.
template <bool kMayReadPlanes, int kBlocks, int kCount>
DEVICE void sum_tile(float (&d)[kBlocks][kCount], const DataParameters& parameters, int item, int phase,
                     const Reduction& reduction, Pipeline& pipeline) {
  if (reduction.blocks == 0) {
    clear(d);
  } else if (parameters.destination.type == DataType::kHalf) {
    multiply_as<Half, kMayReadPlanes>(d, parameters, reduction, pipeline);
  } else {
    multiply_as<Bfloat16, kMayReadPlanes>(d, parameters, reduction, pipeline);
  }
  mend_tile<Half, Bfloat16>(d, parameters, item, phase);
}

}  // namespace convprim::wgmma_shared
