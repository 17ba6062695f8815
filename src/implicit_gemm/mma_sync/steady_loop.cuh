// The main loop of the large tiles for operands that come in whole vectors, as channels-last ones do.
//
// It has no branch. A warp reads the fragments of the next slice, and starts a quarter of a later step's copies, while
// it multiplies. The barrier comes before a step's last slice, so those products hide the first reads of the next.
#pragma once
#include "implicit_gemm/mma_sync/formats.cuh"
#include "implicit_gemm/mma_sync/load.cuh"

namespace convprim::mma_sync {

DEVICE uint32_t further(uint32_t term, uint32_t offset) { return term == kNoOffset ? term : term + offset; }
DEVICE DataTerm further(DataTerm term, uint32_t offset) { return {term.offset + offset, term.position}; }

// A thread's copies of one operand. The terms of its rows or columns never change, and stay in registers.
template <class C, bool kIsB, bool kAlongDepth>
class SteadyCopies {
  using Term = typename AnyLoader<C, kIsB>::Term;
  using Lying = typename AnyLoader<C, kIsB>::template Lying<kAlongDepth>;
  using Copy = typename Lying::template Copy<kVectorBytes>;
  static constexpr int kTermStride = Copy::kTogether * sizeof(Term), kShare = Copy::kPasses / C::kSlices;
  static constexpr int kLanes = kVectorBytes / sizeof(typename C::T);

 public:
  DEVICE SteadyCopies(const Cursor& cursor, const void* source)
      : cursor_(cursor), source_(static_cast<const typename C::T*>(source)) {
    if (!kAlongDepth) own_ = term_at<Term>(cursor.index_terms);
#pragma unroll
    for (int i = 0; kAlongDepth && i < Copy::kPasses; ++i)
      others_[i] = term_at<Term>(cursor.index_terms + i * kTermStride);
  }

  // Takes a step's terms from the depth's table, where it starts at `slot`.
  DEVICE void look_up(int slot) {
    const uint32_t terms = cursor_.depth_terms + slot * sizeof(Term);
#pragma unroll
    for (int i = 0; i < Copy::kPasses; ++i) others_[i] = term_at<Term>(terms + i * kTermStride);
  }

  // Where a step lies within one digit of the depth, whose values are `stride` apart, all that depends on the thread is
  // the same in each step. This adds it up once, and leaves `take` the term of a step's first depth.
  DEVICE void fix_depths(uint32_t stride) {
    const uint32_t place = threadIdx.x % Copy::kPerLine * kLanes, line = threadIdx.x / Copy::kPerLine;
#pragma unroll
    for (int i = 0; i < Copy::kPasses; ++i)
      others_[i] =
          kAlongDepth ? further(others_[i], place * stride) : further(own_, (line + i * Copy::kTogether) * stride);
  }
  DEVICE void take(Term term) { own_ = term; }

  template <bool kKeepInL1 = false>
  DEVICE void copy_share(int share, int stage, Bounds bounds) const {
#pragma unroll
    for (int i = share * kShare; i < (share + 1) * kShare; ++i) {
      uint32_t at;
      const bool exists = locate(bounds, own_, others_[i], at);
      copy_async<kVectorBytes, kKeepInL1>(Lying::moved(cursor_.to + stage, i * Copy::kTogether, 0), source_ + int(at),
                                          exists);
    }
  }

  DEVICE auto reader(int stage) const { return typename Lying::template Reader<kIsB>{cursor_.fragment + stage}; }

 private:
  Cursor cursor_;
  const typename C::T* source_;
  Term own_, others_[Copy::kPasses];
};

// All stages but the last are being filled. Data that lies along the depth is read again for the next tap, so it stays
// in L1, and a warp's lanes decode 32 steps at a time. Otherwise each depth of a step has a term of its own, and
// fill_table(done) puts those into the table.
template <class C, bool kDataAlongDepth, bool kFilterAlongDepth, class FillTable>
DEVICE void multiply_steadily(typename C::Sums& sums, SteadyCopies<C, false, kDataAlongDepth> data,
                              SteadyCopies<C, true, kFilterAlongDepth> filter, const Depths& depths, Bounds bounds,
                              FillTable fill_table) {
  static_assert(C::kSlices % 2 == 0 && C::kBatch == C::kStep);
  constexpr int kLastStage = (C::kStages - 1) * C::kStageBytes;
  Fragments<C::kWarpRows / 16> a[2] = {};
  Fragments<C::kWarpColumns / 16> b[2] = {};
  int full = 0, empty = kLastStage;
  constexpr int kFirst = (C::kStages - 1) * C::kStep;
  if constexpr (kDataAlongDepth) {
    data.fix_depths(depths.map.radices[0].data_stride);
    filter.fix_depths(depths.map.radices[0].other_stride);
  }
  Depths::Terms terms{};

#pragma unroll 1
  for (int done = kFirst; done < kFirst + depths.count; done += C::kStep) {
    const int lane = int(unsigned(done - kFirst) / C::kStep % 32);
    if (kDataAlongDepth && lane == 0) terms = depths[done + int(threadIdx.x % 32) * C::kStep];
    wait_for_copies<C::kStages - 2>();
    __syncthreads();
    if constexpr (kDataAlongDepth) {
      data.take({__shfl_sync(~0U, terms.data.offset, lane), __shfl_sync(~0U, terms.data.position, lane)});
      filter.take(__shfl_sync(~0U, terms.filter, lane));
    } else {
      data.look_up(done & C::kStep);
      filter.look_up(done & C::kStep);
    }
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      data.reader(full).read(a[slice % 2], slice);
      filter.reader(full).read(b[slice % 2], slice);
      C::Format::multiply(sums, a[1 - slice % 2], b[1 - slice % 2]);
      filter.copy_share(slice, empty, bounds);
      data.template copy_share<kDataAlongDepth>(slice, empty, bounds);
      if (!kDataAlongDepth && slice == 0) fill_table(done + C::kStep);
    }
    commit_copies();
    empty = full;
    full = full == kLastStage ? 0 : full + C::kStageBytes;
  }
  C::Format::multiply(sums, a[1], b[1]);
  wait_for_copies<0>();
}

}  // namespace convprim::mma_sync
