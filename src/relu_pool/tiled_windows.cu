// Pooling by windows of 2x2 or 2x2x2 that tile the input. No two share an element, so a thread moves a few
// neighbouring windows as whole packs: those of four channels, or two along W.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "relu_pool/gpu.h"
#include "relu_pool/window.h"
#include "transform/pack.cuh"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  Divisor sizes[kRank];  // of y in the order of memory, the innermost in threads
  int large_strides[kRank], small_strides[kRank];
  int tap_strides[kSpatialRank];
  int threads;
  bool is_max;
  float alpha, beta;
};

template <class Element, bool kChannelsLast, int kDepth>
struct Windows {
  using T = Element;
  static constexpr int kCount = kChannelsLast ? 4 : 2, kTaps = 4 * kDepth, kPacks = kTaps * kCount / 4;
  using Large = Pack<T, 4>;
  using Small = Pack<T, kCount>;
  using Winners = Pack<int32_t, kCount>;

  const Arguments& arguments;
  int large = 0, small = 0;  // offsets in x and in y

  DEVICE Windows(const Arguments& arguments, int index) : arguments(arguments) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const int at = arguments.sizes[axis].peel(index);
      large += at * arguments.large_strides[axis];
      small += at * arguments.small_strides[axis];
    }
  }

  // What a lane of one of the packs of x belongs to.
  static DEVICE int tap(int pack, int lane) { return kChannelsLast ? pack : 2 * pack + lane % 2; }
  static DEVICE int window(int lane) { return kChannelsLast ? lane : lane / 2; }
  DEVICE int offset(int pack) const {
    const int first = tap(pack, 0);
    return large + first / 4 * arguments.tap_strides[0] + first / 2 % 2 * arguments.tap_strides[1] +
           first % 2 * arguments.tap_strides[2];
  }

  // Each window's maximum and its first place, or its sum.
  DEVICE Winners reduce(const T* x, float (&values)[kCount]) const {
    Large packs[kPacks];
    Winners winners{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = Large::load(x + offset(i));
#pragma unroll
    for (int i = 0; i < 4 * kPacks; ++i) {
      const int place = tap(i / 4, i % 4), own = window(i % 4);
      const float value = packs[i / 4][i % 4];
      if (place == 0 || (arguments.is_max && beats(value, values[own]))) {
        values[own] = value;
        winners.lanes[own] = place;
      } else if (!arguments.is_max) {
        values[own] += value;
      }
    }
    return winners;
  }

  template <int kLanes>
  DEVICE void write(T* to, float (&values)[kLanes]) const {
    const auto prior = Pack<T, kLanes>::load_if(arguments.beta != 0, to);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      values[i] *= arguments.is_max ? arguments.alpha : arguments.alpha / kTaps;
      if (arguments.beta != 0) values[i] += arguments.beta * prior[i];
    }
    Pack<T, kLanes>::rounded(values).store(to);
  }
};

template <class W, class T = typename W::T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Arguments arguments, const T* x, T* y, int32_t* indices) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= arguments.threads) return;
  const W windows(arguments, index);
  float values[W::kCount];
  const auto winners = windows.reduce(x, values);
  if (indices != nullptr) winners.store(indices + windows.small);
  windows.write(y + windows.small, values);
}

template <class W, class T = typename W::T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Arguments arguments, const T* dy,
                                                            const T* x, const int32_t* indices, T* dx) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= arguments.threads) return;
  const W windows(arguments, index);
  const auto gradients = W::Small::load(dy + windows.small);
  auto winners = W::Winners::load_if(indices != nullptr, indices + windows.small);
  float maxima[W::kCount];
  if (arguments.is_max && indices == nullptr) winners = windows.reduce(x, maxima);
#pragma unroll
  for (int pack = 0; pack < W::kPacks; ++pack) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = !arguments.is_max || winners.lanes[W::window(i)] == W::tap(pack, i) ? gradients[W::window(i)] : 0;
    windows.write(dx + windows.offset(pack), values);
  }
}

template <class W>
struct Tag {
  using Type = W;
};

// Calls launch_kernel(Tag<Windows>{}, arguments, grid) if the problem suits. `large` is dx, or x going forward.
template <class Launch>
bool dispatch(const Pooling& pooling, const Tensor& large, const Tensor& small, const Output& output,
              std::initializer_list<const void*> pointers, const Launch& launch_kernel) {
  auto halves = [](const Axis& axis) { return axis.is_halving() && axis.input == 2 * axis.output; };
  const bool deep = halves(pooling.axes[0]), last = large.nearest_layout() == Layout::kChannelsLast;
  const Layout layout = last ? Layout::kChannelsLast : Layout::kChannelsFirst;
  if (!(deep || pooling.axes[0].is_pointwise()) || !halves(pooling.axes[1]) || !halves(pooling.axes[2]) ||
      large.type == DataType::kDouble || !large.is_packed(layout) || !small.is_packed(layout) ||
      large.dims[last ? kC : kW] % 4 != 0 || large.elements() > INT32_MAX ||
      !std::all_of(pointers.begin(), pointers.end(), [](const void* data) { return is_aligned(data, kPackBytes); }))
    return false;

  constexpr int kOrders[2][kRank] = {{kW, kH, kD, kC, kN}, {kC, kW, kH, kD, kN}};
  const int count = last ? 4 : 2;
  Arguments arguments{};
  for (int axis = 0; axis < kRank; ++axis) {
    const int dim = kOrders[last ? 1 : 0][axis], step = axis == 0 ? count : 1;
    arguments.sizes[axis] = Divisor(small.dims[dim] / step);
    arguments.small_strides[axis] = int(small.strides[dim] * step);
    arguments.large_strides[axis] = int(large.strides[dim] * step * (large.dims[dim] / small.dims[dim]));
  }
  for (int i = 0; i < kSpatialRank; ++i) arguments.tap_strides[i] = int(large.strides[kD + i]);
  arguments.threads = int(small.elements() / count);
  arguments.is_max = pooling.mode == PoolingMode::kMax;
  arguments.alpha = float(output.alpha);
  arguments.beta = float(output.beta);
  with_type(large.type, [&](auto zero) {
    using T = decltype(zero);
    auto run = [&](auto tag) {
      launch_kernel(tag, arguments, overlapping(ceil_div(arguments.threads, kThreads), kThreads));
    };
    if constexpr (sizeof(T) <= sizeof(float)) {
      if (last) return deep ? run(Tag<Windows<T, true, 2>>{}) : run(Tag<Windows<T, true, 1>>{});
      deep ? run(Tag<Windows<T, false, 2>>{}) : run(Tag<Windows<T, false, 1>>{});
    }
  });
  return true;
}

}  // namespace

bool tiled_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                           int32_t* indices) {
  if (pooling.axes[0].is_pointwise()) return false;  // small_windows_forward takes squares
  return dispatch(pooling, x.tensor, y.tensor, y, {x.data, y.data, indices},
                  [&](auto tag, const Arguments& arguments, const Grid& grid) {
                    using W = typename decltype(tag)::Type;
                    using T = typename W::T;
                    if constexpr (W::kTaps == 8)
                      launch(context, forward_kernel<W>, grid, arguments, static_cast<const T*>(x.data),
                             static_cast<T*>(y.data), indices);
                  });
}

bool tiled_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x,
                            const int32_t* indices, const Output& dx) {
  if (x.data != nullptr && !x.tensor.same_strides(dx.tensor)) return false;
  return dispatch(pooling, dx.tensor, dy.tensor, dx, {dy.data, x.data, indices, dx.data},
                  [&](auto tag, const Arguments& arguments, const Grid& grid) {
                    using W = typename decltype(tag)::Type;
                    using T = typename W::T;
                    launch(context, backward_kernel<W>, grid, arguments, static_cast<const T*>(dy.data),
                           static_cast<const T*>(x.data), indices, static_cast<T*>(dx.data));
                  });
}

}  // namespace convprim::gpu
