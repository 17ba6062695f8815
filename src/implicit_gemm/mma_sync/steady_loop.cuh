// The main loop of the large tiles for operands that come in whole vectors, as channels-last ones do.
//
// It has no branch. A warp reads the fragments of the next slice, and starts a quarter of a later step's copies, while
// it multiplies. The barrier comes before a step's last slice, so those products hide the first reads of the next.
#pragma once
#include "implicit_gemm/mma_sync/formats.cuh"
#include "implicit_gemm/mma_sync/load.cuh"

namespace convprim::mma_sync {

// A thread's copies of one operand. The terms of its rows or columns never change, and stay in registers.
template <class C, bool kIsB, bool kAlongDepth>
class SteadyCopies {
  using Term = typename AnyLoader<C, kIsB>::Term;
  using Lying = typename AnyLoader<C, kIsB>::template Lying<kAlongDepth>;
  using Copy = typename Lying::template Copy<kVectorBytes>;
  static constexpr int kTermStride = Copy::kTogether * sizeof(Term), kShare = Copy::kPasses / C::kSlices;

 public:
  DEVICE SteadyCopies(const Cursor& cursor, const void* source)
      : cursor_(cursor), source_(static_cast<const typename C::T*>(source)) {
    if (!kAlongDepth) own_ = term_at<Term>(cursor.index_terms);
#pragma unroll
    for (int i = 0; kAlongDepth && i < Copy::kPasses; ++i)
      others_[i] = term_at<Term>(cursor.index_terms + i * kTermStride);
  }

  // `slot` is where the step starts in the depth's table.
  DEVICE void begin_step(int slot) {
    const uint32_t terms = cursor_.depth_terms + slot * sizeof(Term);
    if (kAlongDepth) own_ = term_at<Term>(terms);
#pragma unroll
    for (int i = 0; !kAlongDepth && i < Copy::kPasses; ++i) others_[i] = term_at<Term>(terms + i * kTermStride);
  }

  DEVICE void copy_share(int share, int stage, Bounds bounds) const {
#pragma unroll
    for (int i = share * kShare; i < (share + 1) * kShare; ++i) {
      uint32_t at;
      const bool exists = locate(bounds, own_, others_[i], at);
      copy_async<kVectorBytes>(Lying::moved(cursor_.to + stage, i * Copy::kTogether, 0), source_ + int(at), exists);
    }
  }

  DEVICE auto reader(int stage) const { return typename Lying::template Reader<kIsB>{cursor_.fragment + stage}; }

 private:
  Cursor cursor_;
  const typename C::T* source_;
  Term own_, others_[Copy::kPasses];
};

// All stages but the last are being filled. decode(done) fills the depth's table for a step, even one past the end.
template <class C, class Data, class Filter, class Decode>
DEVICE void multiply_steadily(typename C::Sums& sums, Data data, Filter filter, Bounds bounds, int steps,
                              Decode decode) {
  static_assert(C::kSlices % 2 == 0 && C::kBatch == C::kStep);
  constexpr int kLastStage = (C::kStages - 1) * C::kStageBytes;
  Fragments<C::kWarpRows / 16> a[2] = {};
  Fragments<C::kWarpColumns / 16> b[2] = {};
  int full = 0, empty = kLastStage;
#pragma unroll 1
  for (int step = C::kStages - 1; step < steps + C::kStages - 1; ++step) {
    wait_for_copies<C::kStages - 2>();
    __syncthreads();
    data.begin_step(step % 2 * C::kStep);
    filter.begin_step(step % 2 * C::kStep);
#pragma unroll
    for (int slice = 0; slice < C::kSlices; ++slice) {
      data.reader(full).read(a[slice % 2], slice);
      filter.reader(full).read(b[slice % 2], slice);
      C::Format::multiply(sums, a[1 - slice % 2], b[1 - slice % 2]);
      filter.copy_share(slice, empty, bounds);
      data.copy_share(slice, empty, bounds);
      if (slice == 1) decode((step + 1) * C::kStep);
    }
    commit_copies();
    empty = full;
    full = full == kLastStage ? 0 : full + C::kStageBytes;
  }
  C::Format::multiply(sums, a[1], b[1]);
  wait_for_copies<0>();
}

}  // namespace convprim::mma_sync
