// out = alpha * small + beta * out, where `small` repeats along some axes: a bias, or the gradient of a global average.
// The elementwise kernel can do this too, but spends longer on finding an element of `small` than on moving `out`.
#include "gpu/overlap.cuh"
#include "runtime/launch.h"
#include "transform/gpu.h"
#include "transform/pack.cuh"
#include "transform/walk.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kThreadPacks = 2, kAxes = 3;

struct Broadcast {
  Divisor sizes[kAxes - 1];
  int strides[kAxes], packs;

  // Of the first element of a row of axis 0.
  DEVICE int offset_of_row(int row) const {
    const int middle = sizes[1].peel(row);
    return middle * strides[1] + row * strides[2];
  }
};

// Along axis 0, `small` either repeats or is whole packs.
template <class T, bool kRepeats, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    broadcast_kernel(const __grid_constant__ Broadcast arguments, T* out, const T* small, Real alpha, Real beta) {
  constexpr int kLanes = kPackLanes<T>;
  follow_previous_kernel();
  const int first = int(blockIdx.x * kThreadPacks * kThreads + threadIdx.x);
  Pack<T> priors[kThreadPacks];
#pragma unroll
  for (int i = 0, pack = first; i < kThreadPacks; ++i, pack += kThreads)
    priors[i] = Pack<T>::load_if(beta != 0 && pack < arguments.packs, out + int64_t(pack) * kLanes);
#pragma unroll
  for (int i = 0, pack = first; i < kThreadPacks; ++i, pack += kThreads) {
    if (pack >= arguments.packs) return;
    int row = pack * kLanes;
    const int column = arguments.sizes[0].peel(row), left = arguments.sizes[0].value - column;
    Real values[kLanes];
    if constexpr (kRepeats) {
      const Real own(small[arguments.offset_of_row(row)]),
          next(small[arguments.offset_of_row(row + int(left < kLanes))]);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = lane < left ? own : next;
    } else {
      const auto given = Pack<T>::load(small + arguments.offset_of_row(row) + column);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = given[lane];
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      values[lane] = beta != 0 ? alpha * values[lane] + beta * priors[i][lane] : alpha * values[lane];
    Pack<T>::rounded(values).store(out + pack * kLanes);
  }
}

}  // namespace

bool broadcast(Context& context, const Walk& walk, const Input& from, const Output& to) {
  const int lanes = kPackBytes / int(element_bytes(to.tensor.type));
  const bool repeats = walk.axes[0].strides[1] == 0;
  const bool suits = repeats ? walk.size(0) >= lanes
                             : walk.rank > 1 && walk.axes[1].strides[1] == 0 && walk.has_runs(1, lanes) &&
                                   is_aligned(from.data, kPackBytes);
  if (!suits || from.data == nullptr || from.tensor.type != to.tensor.type || walk.rank > kAxes || !walk.is_flat(0) ||
      !is_aligned(to.data, kPackBytes) || walk.elements % lanes != 0 || walk.elements > INT32_MAX ||
      from.tensor.span() > INT32_MAX)
    return false;
  Broadcast arguments{{Divisor(walk.size(0)), Divisor(walk.size(1))}, {}, int(walk.elements / lanes)};
  for (int axis = 0; axis < kAxes; ++axis) arguments.strides[axis] = int(walk.axes[axis].strides[1]);
  with_type(to.tensor.type, [&](auto zero) {
    using T = decltype(zero);
    launch(context, repeats ? broadcast_kernel<T, true> : broadcast_kernel<T, false>,
           overlapping(ceil_div(arguments.packs, kThreads * kThreadPacks), kThreads), arguments,
           static_cast<T*>(to.data), static_cast<const T*>(from.data), Accumulator<T>(to.alpha),
           Accumulator<T>(to.beta));
  });
  return true;
}

}  // namespace convprim::gpu
