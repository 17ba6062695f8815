// The main loop of the large tiles for operands that come in whole vectors, as channels-last ones do.
//
// It has no branch. A warp reads the fragments of the next slice, and starts a quarter of a later step's copies, while
// it multiplies. The barrier comes before a step's last slice, so those products hide the first reads of the next.
#pragma once
#include "implicit_gemm/mma_sync/formats.cuh"
#include "implicit_gemm/mma_sync/load.cuh"

namespace convprim::mma_sync {

DEVICE uint32_t term_of_lane(uint32_t term, int lane) { return __shfl_sync(~0U, term, lane); }
DEVICE DataTerm term_of_lane(DataTerm term, int lane) {
  return {term_of_lane(term.offset, lane), term_of_lane(term.position, lane)};
}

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
    if (!kAlongDepth) own_ = *in_shared<const Term>(cursor.index_terms);
#pragma unroll
    for (int i = 0; kAlongDepth && i < Copy::kPasses; ++i)
      others_[i] = *in_shared<const Term>(cursor.index_terms + i * kTermStride);
    if constexpr (kIsB && kAlongDepth) {
      // The sums of a column past the end are never stored, so it may as well repeat the first.
#pragma unroll
      for (Term& column : others_) column = column == kNoOffset ? 0 : column;
    }
  }

  // Takes a step's terms from the depth's table, where it starts at `slot`.
  DEVICE void look_up(int slot) {
    const uint32_t terms = cursor_.depth_terms + slot * sizeof(Term);
#pragma unroll
    for (int i = 0; i < Copy::kPasses; ++i) others_[i] = *in_shared<const Term>(terms + i * kTermStride);
  }

  // Before `take`: a line across the depth may start within a vector, whose depths lie `stride` apart.
  DEVICE void enter_vector(uint32_t stride) {
    if (!kAlongDepth && own_ != kNoOffset) own_ += threadIdx.x / Copy::kPerLine % kLanes * stride;
  }

  // Takes them from the warp's lanes. Those from `first` on have the terms of the step's vectors.
  DEVICE void take(Term term, int first) {
    if constexpr (kAlongDepth) {
      own_ = term_of_lane(term, first + int(threadIdx.x % Copy::kPerLine));
    } else {
      static_assert(Copy::kTogether % kLanes == 0);
#pragma unroll
      for (int i = 0; i < Copy::kPasses; ++i)
        others_[i] =
            term_of_lane(term, first + int(threadIdx.x / Copy::kPerLine / kLanes) + i * Copy::kTogether / kLanes);
    }
  }

  template <bool kKeepInL1 = false>
  DEVICE void copy_share(int share, int stage, Bounds bounds) const {
#pragma unroll
    for (int i = share * kShare; i < (share + 1) * kShare; ++i) {
      const uint32_t to = Lying::moved(cursor_.to + stage, i * Copy::kTogether, 0);
      if constexpr (kIsB && kAlongDepth) {
        copy_async<kVectorBytes, kKeepInL1>(to, source_ + int(own_ + others_[i]), own_ != kNoOffset);
      } else {
        uint32_t at;
        const bool exists = locate(bounds, own_, others_[i], at);
        copy_async<kVectorBytes, kKeepInL1>(to, source_ + int(at), exists);
      }
    }
  }

  DEVICE auto reader(int stage) const { return typename Lying::template Reader<kIsB>{cursor_.fragment + stage}; }

 private:
  Cursor cursor_;
  const typename C::T* source_;
  Term own_, others_[Copy::kPasses];
};

// All stages but the last are being filled. Data that lies along the depth is read again for the next tap, so it stays
// in L1, and a warp's lanes decode the depths of 32 vectors at a time. Otherwise a step has too many depths for that,
// and fill_table(done) puts them into the table.
template <class C, bool kDataAlongDepth, bool kFilterAlongDepth, class FillTable>
DEVICE void multiply_steadily(typename C::Sums& sums, SteadyCopies<C, false, kDataAlongDepth> data,
                              SteadyCopies<C, true, kFilterAlongDepth> filter, const Depths& depths, Bounds bounds,
                              FillTable fill_table) {
  static_assert(C::kSlices % 2 == 0 && C::kBatch == C::kStep);
  constexpr int kLastStage = (C::kStages - 1) * C::kStageBytes, kLanes = kVectorBytes / sizeof(typename C::T);
  Fragments<C::kWarpRows / 16> a[2] = {};
  Fragments<C::kWarpColumns / 16> b[2] = {};
  int full = 0, empty = kLastStage;
  constexpr int kFirst = (C::kStages - 1) * C::kStep;
  if (kDataAlongDepth) filter.enter_vector(depths.map.radices[0].other_stride);
  Depths::Terms terms{};

#pragma unroll 1
  for (int done = kFirst; done < kFirst + depths.count; done += C::kStep) {
    const int first_lane = int(unsigned(done - kFirst) / kLanes % 32);
    if (kDataAlongDepth && first_lane == 0) terms = depths[done + int(threadIdx.x % 32) * kLanes];
    // Behind the barrier, the shuffles would hold up the first reads of the fragments.
    if constexpr (kDataAlongDepth) {
      data.take(terms.data, first_lane);
      filter.take(terms.filter, first_lane);
    }
    wait_for_copies<C::kStages - 2>();
    __syncthreads();
    if constexpr (!kDataAlongDepth) {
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
