// Pooling of any tensor, and the choice among the kernels. A thread owns one element of the output. Going backward it
// looks at every window that holds its element, and so needs no atomics.
#include <algorithm>

#include "relu_pool/gpu.h"
#include "relu_pool/window.h"
#include "runtime/launch.h"
#include "transform/coordinates.h"
#include "transform/gpu.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Pooling pooling;
  Coordinates coordinates;  // of the output
  Input x, dy;
  Output output;
};

template <class T, class Real = Accumulator<T>>
DEVICE Real pool(const Arguments& arguments, const Window& window, const int64_t (&at)[kRank], int32_t& winner) {
  return window.pool<Real>(winner, [&](int64_t d, int64_t h, int64_t w) {
    return Real(static_cast<const T*>(arguments.x.data)[arguments.x.tensor.offset(at[kN], at[kC], d, h, w)]);
  });
}

template <class T, class Real>
DEVICE void blend(const Output& output, int64_t offset, Real value) {
  T& element = static_cast<T*>(output.data)[offset];
  value *= Real(output.alpha);
  element = T(output.beta != 0 ? value + Real(output.beta) * Real(element) : value);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pooling_forward_kernel(const __grid_constant__ Arguments arguments, int32_t* indices) {
  int64_t at[kRank];
  if (!arguments.coordinates.find(int64_t(blockIdx.x) * kThreads + threadIdx.x, at)) return;
  const int64_t offset = arguments.output.tensor.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
  int32_t winner;
  blend<T>(arguments.output, offset, pool<T>(arguments, Window(arguments.pooling, at[kD], at[kH], at[kW]), at, winner));
  if (indices != nullptr) indices[offset] = winner;
}

// Calls visit(output, tap) for each window along the axis that holds the input at `position`.
template <class Visit>
DEVICE void for_each_holder(const Axis& axis, int64_t position, const Visit& visit) {
  const int64_t padded = position + axis.pad;
#pragma unroll 1
  for (int64_t output = min(padded / axis.stride, axis.output - 1); output >= 0; --output) {
    const int64_t distance = padded - output * axis.stride;
    if (distance >= axis.reach()) break;
    const int64_t tap = axis.dilation == 1 ? distance : distance / axis.dilation;
    if (tap * axis.dilation == distance) visit(output, tap);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pooling_backward_kernel(const __grid_constant__ Arguments arguments, const int32_t* indices) {
  using Real = Accumulator<T>;
  int64_t at[kRank];
  if (!arguments.coordinates.find(int64_t(blockIdx.x) * kThreads + threadIdx.x, at)) return;
  const Axis* axes = arguments.pooling.axes;
  double sum = 0;  // a float would drift where thousands of windows hold one element
  for_each_holder(axes[0], at[kD], [&](int64_t d, int64_t t) {
    for_each_holder(axes[1], at[kH], [&](int64_t h, int64_t r) {
      for_each_holder(axes[2], at[kW], [&](int64_t w, int64_t s) {
        const int64_t offset = arguments.dy.tensor.offset(at[kN], at[kC], d, h, w);
        const auto gradient = Real(static_cast<const T*>(arguments.dy.data)[offset]);
        const Window window(arguments.pooling, d, h, w);
        if (arguments.pooling.mode != PoolingMode::kMax) {
          sum += gradient / Real(window.divisor());
          return;
        }
        int32_t winner = indices != nullptr ? indices[offset] : 0;
        if (indices == nullptr) pool<T>(arguments, window, at, winner);
        if (winner == (t * axes[1].taps + r) * axes[2].taps + s) sum += gradient;
      });
    });
  });
  blend<T>(arguments.output, arguments.output.tensor.offset(at[kN], at[kC], at[kD], at[kH], at[kW]), Real(sum));
}

bool is_global_average(const Pooling& pooling) {
  auto is_whole = [](const Axis& axis) {
    return axis.output == 1 && axis.taps == axis.input && axis.reach() == axis.input && axis.pad == 0;
  };
  return pooling.mode != PoolingMode::kMax && std::all_of(pooling.axes, pooling.axes + kSpatialRank, is_whole);
}

Grid grid_for(const Output& output) { return {unsigned(ceil_div(output.tensor.elements(), kThreads)), kThreads}; }

}  // namespace

void pooling_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices) {
  if (is_global_average(pooling))
    return sum(context, x, {y.tensor, y.data, y.alpha / double(x.tensor.pixels()), y.beta});
  if (small_windows_forward(context, pooling, x, y, indices) ||
      tiled_windows_forward(context, pooling, x, y, indices) ||
      sliding_windows_forward(context, pooling, x, y, indices))
    return;
  const Arguments arguments{pooling, Coordinates(y.tensor), x, {}, y};
  with_type(y.tensor.type, [&](auto zero) {
    launch(context, pooling_forward_kernel<decltype(zero)>, grid_for(y), arguments, indices);
  });
}

void pooling_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                      const Output& dx) {
  if (is_global_average(pooling)) {
    Input broadcast{dx.tensor, dy.data};
    std::copy_n(dy.tensor.strides, kRank, broadcast.tensor.strides);
    return convert(context, broadcast, {dx.tensor, dx.data, dx.alpha / double(dx.tensor.pixels()), dx.beta});
  }
  if (tiled_windows_backward(context, pooling, dy, x, indices, dx) ||
      small_windows_backward(context, pooling, dy, x, indices, dx) ||
      sliding_windows_backward(context, pooling, dy, indices, dx))
    return;
  const Arguments arguments{pooling, Coordinates(dx.tensor), x, dy, dx};
  with_type(dx.tensor.type, [&](auto zero) {
    launch(context, pooling_backward_kernel<decltype(zero)>, grid_for(dx), arguments, indices);
  });
}

}  // namespace convprim::gpu
