// A warpgroup's sums as a fragment for the epilogue. A smooth activation is left to the store.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "implicit_gemm/wgmma_gathered/products.cuh"

namespace convprim::wgmma_gathered {

struct RowTarget {
  int offset;  // in the tile's first column
  bool exists;
};

// A warpgroup's part of the output. locate(m, row) gives the RowTarget of a row of its block m.
template <class Locate>
struct Target {
  int columns, first_column;  // of the tile, as far as they exist
  Locate locate;
};
template <class Locate>
DEVICE Target<Locate> make_target(int columns, int first_column, Locate locate) {
  return {columns, first_column, locate};
}

// Into L2, during the main loop.
template <class C, class Locate>
DEVICE void prefetch_residual(const float* residual, const StoreLayout& layout, const Target<Locate>& target) {
  constexpr int kSectorFloats = 8;
  const int thread = int(settled(threadIdx.x % 128));
  const bool down = layout.rows_are_neighbours();
  int row = down ? thread % 8 * kSectorFloats : thread / 2, first = down ? thread / 8 : thread % 2 * kSectorFloats;
  if (layout.has_pairs()) {
    row += first % 2 * kSectorFloats / 2;
    first -= first % 2;
  }
#pragma unroll 1
  for (int m = 0; m < C::kBlocks; ++m) {
    const RowTarget own = target.locate(m, row);
    const int end = own.exists ? target.columns : 0;
#pragma unroll 1
    for (int column = first; column < end; column += 2 * kSectorFloats)
      prefetch_to_l2(residual + (own.offset + column * layout.column_stride));
  }
}

// Calls visit(sum, its channel's term). A lane loads one term of every 32, and the others take it from there.
template <class C, class Locate, class Visit>
DEVICE void visit_by_channel(typename C::Sums& sums, const void* terms, int64_t stride, const StoreLayout& layout,
                             const Target<Locate>& target, Visit visit) {
  const int lane = int(settled(threadIdx.x % 32));
  float own[C::kColumns / 32];
#pragma unroll
  for (int i = 0; i < C::kColumns / 32; ++i) {
    const int column = target.first_column + min(32 * i + lane, target.columns - 1);
    own[i] = static_cast<const float*>(terms)[(column >> int(layout.has_pairs())) * stride];
  }
#pragma unroll
  for (int pair = 0; pair < C::kCount / 2; ++pair) {
    const int i = pair / 2 * 4 + pair % 2, column = pair / 2 * 8 + pair % 2;
    const float term = __shfl_sync(~0U, own[column / 32], column % 32 + lane % 4 * 2);
#pragma unroll
    for (auto& block : sums) {
      visit(block[i], term);
      visit(block[i + 2], term);
    }
  }
}

// Loads from[index] if it exists. In C++ the compiler works out each address anew, and branches.
DEVICE float load_if(const void* from, int index, bool exists) {
  float value;
  asm volatile(
      "{ .reg .u64 at; .reg .pred p; setp.ne.b32 p, %3, 0; mad.wide.s32 at, %2, 4, %1; mov.f32 %0, 0f00000000;"
      "@p ld.global.f32 %0, [at]; }"
      : "=&f"(value)
      : "l"(from), "r"(index), "r"(int(exists)));
  return value;
}

// Straight into the registers. A row that is never stored reads the tensor's first.
template <class C, class Locate, class Visit>
DEVICE void visit_block_residuals(float (&sums)[C::kCount], int m, const void* residual, const StoreLayout& layout,
                                  const Target<Locate>& target, Visit visit) {
  constexpr int kBatch = C::kConsumerRegisters - C::kBlocks * C::kCount > 64 ? 32 : 16;  // loads in flight
  const int stride = int(uniform(layout.column_stride)), thread = int(settled(threadIdx.x % 128));
  const int own_column = thread % 4 * 2, columns = target.columns - own_column;
  int starts[4];  // of the first four sums
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowTarget own = target.locate(m, thread / 32 * 16 + thread % 32 / 4 + 8 * half);
    starts[2 * half] = settled((own.exists ? own.offset : 0) + own_column * stride);
    starts[2 * half + 1] = settled(starts[2 * half] + (layout.has_pairs() ? 1 : stride));
  }
  float values[C::kCount];
#pragma unroll
  for (int i = 0; i < C::kCount + kBatch; ++i) {
    if (i >= kBatch) visit(sums[i - kBatch], values[i - kBatch]);
    if (i < C::kCount) values[i] = load_if(residual, starts[i % 4] + i / 4 * 8 * stride, i / 4 * 8 + i % 2 < columns);
  }
}

template <class C, class Locate>
struct Fragment {
  typename C::Sums& sums;
  const StoreLayout& layout;
  const Target<Locate>& target;

  // The scale has a visit of its own, since the widest tiles have no registers for both terms.
  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
    if (epilogue.scale != nullptr)
      visit_by_channel<C>(sums, epilogue.scale, 1, layout, target,
                          [&](float& sum, float scale) { visit(sum, scale, 0); });
    if (epilogue.bias != nullptr) {
      visit_by_channel<C>(sums, epilogue.bias, epilogue.bias_stride, layout, target,
                          [&](float& sum, float bias) { visit(sum, epilogue.alpha, bias); });
    } else if (epilogue.alpha != 1) {
      for_each_sum(sums, [&](float& sum) { visit(sum, epilogue.alpha, 0); });
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) visit_block_residuals<C>(sums[m], m, epilogue.residual, layout, target, visit);
  }
  DEVICE bool takes_over(const Activation<float>&) const { return false; }
};

template <class C, class Locate>
DEVICE void finish(typename C::Sums& sums, const Epilogue<float>& epilogue, const StoreLayout& layout,
                   const Target<Locate>& target) {
  apply_epilogue(epilogue, Fragment<C, Locate>{sums, layout, target});
}

}  // namespace convprim::wgmma_gathered
