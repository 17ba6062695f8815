// The sums of taps of resample.h on the GPU. Within a group, the filter that is written is the transpose of the one
// that is read. So a block sums a square of one tap with its lanes along the channels of the source, and writes it from
// shared memory with its lanes along those of the target.
#include "gpu/overlap.cuh"
#include "resample/resample.h"

namespace convprim::gpu {
namespace {

constexpr int kSide = 32, kWarps = 4, kEach = kSide / kWarps;

// The digits of a block's index, from the lowest. The group is the rest.
struct Squares {
  Divisor taps[kSpatialRank], across, down;
};

template <class From, class To>
__global__ void __launch_bounds__(kSide* kWarps)
    sum_taps_kernel(const __grid_constant__ TapSum pass, const __grid_constant__ Squares squares, const From* source,
                    To* target) {
  using Real = Accumulator<To>;
  __shared__ Real square[kSide][kSide + 1];
  const Tensor &from = pass.from(), &to = pass.to();
  const int lane = int(threadIdx.x % kSide), first = int(threadIdx.x / kSide) * kEach;
  int group = int(blockIdx.x), tap[kSpatialRank];
#pragma unroll
  for (int axis = kSpatialRank - 1; axis >= 0; --axis) tap[axis] = squares.taps[axis].peel(group);
  // Of the target, within its group.
  const int64_t column = int64_t(squares.across.peel(group)) * kSide, row = int64_t(squares.down.peel(group)) * kSide;
  const int columns = int(min(to.dims[kC] - column, int64_t(kSide))),
            rows = int(min(from.dims[kC] - row, int64_t(kSide)));
  source += from.offset(group * to.dims[kC] + column + first, row + lane, 0, 0, 0);
  follow_previous_kernel();

  Real sums[kEach] = {};
  if (lane < rows) {
    pass.for_each_term(tap, [&, step = from.strides[kN]](int64_t term) {
      From values[kEach] = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        if (first + i < columns) values[i] = source[term + i * step];
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums[i] += Real(values[i]);
    });
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) square[first + i][lane] = sums[i];
  __syncthreads();
  const auto alpha = Real(pass.epilogue.alpha), beta = Real(pass.epilogue.beta);
  int64_t offset = to.offset(group * from.dims[kC] + row + first, column + lane, tap[0], tap[1], tap[2]);
#pragma unroll
  for (int i = first; i < first + kEach; ++i, offset += to.strides[kN])
    if (i < rows && lane < columns)
      target[offset] =
          To(alpha * square[lane][i] + (pass.epilogue.residual != nullptr ? beta * Real(target[offset]) : 0));
}

}  // namespace

void sum_taps(Context& context, const TapSum& pass) {
  const Tensor &from = pass.from(), &to = pass.to();
  const Squares squares{{Divisor(to.dims[kD]), Divisor(to.dims[kH]), Divisor(to.dims[kW])},
                        Divisor(ceil_div(to.dims[kC], kSide)),
                        Divisor(ceil_div(from.dims[kC], kSide))};
  const int64_t blocks = to.pixels() * squares.across.value * squares.down.value * pass.groups;
  const Grid grid = overlapping(unsigned(blocks), kSide * kWarps);
  with_type(pass.filter.type, [&](auto zero) {
    using T = decltype(zero);
    using Real = Accumulator<T>;
    auto* const filter = static_cast<T*>(pass.filter_data);
    if (pass.is_adjoint)
      return launch(context, sum_taps_kernel<Real, T>, grid, pass, squares, static_cast<const Real*>(pass.merged_data),
                    filter);
    launch(context, sum_taps_kernel<T, T>, grid, pass, squares, filter, static_cast<T*>(pass.merged_data));
  });
}

}  // namespace convprim::gpu
