// Pooling by small windows, going forward.
#include "relu_pool/small_windows.cuh"

namespace convprim::gpu {
namespace strips {
namespace {

template <class S>
DEVICE void find_averages(const Arguments& arguments, const typename S::T* x, int p, int q,
                          float (&sums)[S::kRun][S::kLanes]) {
  constexpr int kRows = (S::kRun - 1) * S::kStride + S::kWindow;
  const int top = p * S::kStride - arguments.rows.pad, left = q * S::kStride - arguments.columns.pad;
  Pack<typename S::T, S::kLanes> patch[kRows][S::kWindow];
#pragma unroll
  for (int item = 0; item < kRows * S::kWindow; ++item) {
    const int i = item / S::kWindow, j = item % S::kWindow;
    patch[i][j] = Column<S, const typename S::T>(x, arguments.x, left + j)
                      .load(top + i, arguments.rows.has_input(top + i) && arguments.columns.has_input(left + j));
  }
#pragma unroll
  for (int item = 0; item < S::kRun * S::kLanes; ++item) {
    const int down = item / S::kLanes, lane = item % S::kLanes, first = down * S::kStride;
    auto row = [&](int i) {
      const float pair = patch[i][0][lane] + patch[i][1][lane];
      return S::kWindow == 2 ? pair : pair + patch[i][S::kWindow - 1][lane];
    };
    const float pair = row(first) + row(first + 1), sum = S::kWindow == 2 ? pair : pair + row(first + S::kWindow - 1);
    const float count = arguments.rows.counted(top + first, S::kWindow) * arguments.columns.counted(left, S::kWindow);
    sums[down][lane] = sum * reciprocal(count);
  }
}

template <class S, bool kIndices, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Arguments arguments, const T* x, T* y, int32_t* indices) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= arguments.threads) return;
  const Strip<S> strip(arguments, index);
  x = strip.plane(x, arguments.x);
  y = strip.plane(y, arguments.y);
  indices = strip.plane(indices, arguments.y);
  float results[S::kRun][S::kLanes];
  if constexpr (S::kMax) {
    Maxima<S, S::kRun, 1> maxima;
    maxima.template find<kIndices>(arguments, x, strip.p, strip.q);
    const Column<S, int32_t> column(indices, arguments.y, strip.q);
#pragma unroll
    for (int down = 0; down < S::kRun; ++down) {
      Pack<int32_t, S::kLanes> taps;
#pragma unroll
      for (int lane = 0; lane < S::kLanes; ++lane) {
        results[down][lane] = maxima.value(down, 0, lane);
        taps.lanes[lane] = maxima.tap(down, 0, lane);
      }
      if (kIndices) column.store(strip.p + down, taps, arguments.rows.has_output(strip.p + down));
    }
  } else {
    find_averages<S>(arguments, x, strip.p, strip.q, results);
  }
  write_column(arguments, Column<S, T>(y, arguments.y, strip.q), strip.p, arguments.rows.output, results);
}

}  // namespace
}  // namespace strips

bool small_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                           int32_t* indices) {
  using namespace strips;
  return dispatch(pooling, x, {y.tensor, y.data}, x, y, indices, false, [&](auto shape, const Arguments& arguments) {
    using S = decltype(shape);
    using T = typename S::T;
    launch(context, indices != nullptr ? forward_kernel<S, S::kMax> : forward_kernel<S, false>, grid_of(arguments),
           arguments, static_cast<const T*>(x.data), static_cast<T*>(y.data), indices);
  });
}

}  // namespace convprim::gpu
