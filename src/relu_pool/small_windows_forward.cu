// Pooling by small windows, going forward.
#include "relu_pool/small_windows.cuh"

namespace convprim::gpu {
namespace strips {
namespace {

template <class S>
DEVICE void find_averages(const Job& job, const typename S::T* x, int p, int q, float (&sums)[S::kRun][S::kLanes]) {
  constexpr int kRows = (S::kRun - 1) * S::kStride + S::kWindow;
  const int top = p * S::kStride - job.rows.pad, left = q * S::kStride - job.columns.pad;
  Pack<typename S::T, S::kLanes> patch[kRows][S::kWindow];
#pragma unroll
  for (int item = 0; item < kRows * S::kWindow; ++item) {
    const int i = item / S::kWindow, j = item % S::kWindow;
    patch[i][j] = Column<S, const typename S::T>(x, job.x, left + j)
                      .load(top + i, job.rows.has_input(top + i) && job.columns.has_input(left + j));
  }
#pragma unroll
  for (int item = 0; item < S::kRun * S::kLanes; ++item) {
    const int down = item / S::kLanes, lane = item % S::kLanes, first = down * S::kStride;
    auto row = [&](int i) {
      const float pair = patch[i][0][lane] + patch[i][1][lane];
      return S::kWindow == 2 ? pair : pair + patch[i][S::kWindow - 1][lane];
    };
    const float pair = row(first) + row(first + 1), sum = S::kWindow == 2 ? pair : pair + row(first + S::kWindow - 1);
    const float count = job.rows.counted(top + first, S::kWindow) * job.columns.counted(left, S::kWindow);
    sums[down][lane] = sum * reciprocal(count);
  }
}

template <class S, bool kIndices, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Job job, const T* x, T* y, int32_t* indices) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= job.threads) return;
  const Strip<S> strip(job, index);
  x = strip.plane(x, job.x);
  y = strip.plane(y, job.y);
  indices = strip.plane(indices, job.y);
  float results[S::kRun][S::kLanes];
  if constexpr (S::kMax) {
    Maxima<S, S::kRun, 1> maxima;
    maxima.template find<kIndices>(job, x, strip.p, strip.q);
    const Column<S, int32_t, true> column(indices, job.y, strip.q);
#pragma unroll
    for (int down = 0; down < S::kRun; ++down) {
      Pack<int32_t, S::kLanes> taps;
#pragma unroll
      for (int lane = 0; lane < S::kLanes; ++lane) {
        results[down][lane] = maxima.value(down, 0, lane);
        taps.lanes[lane] = maxima.tap(down, 0, lane);
      }
      if (kIndices) column.store(strip.p + down, taps, job.rows.has_output(strip.p + down));
    }
  } else {
    find_averages<S>(job, x, strip.p, strip.q, results);
  }
  write_column(job, Column<S, T>(y, job.y, strip.q), strip.p, job.rows.output, results);
}

}  // namespace
}  // namespace strips

bool small_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                           int32_t* indices) {
  using namespace strips;
  return dispatch(pooling, x, {y.tensor, y.data}, x, y, false, [&](auto shape, const Job& job) {
    using S = decltype(shape);
    using T = typename S::T;
    launch(context, indices != nullptr ? forward_kernel<S, S::kMax> : forward_kernel<S, false>, grid_of(job), job,
           static_cast<const T*>(x.data), static_cast<T*>(y.data), indices);
  });
}

}  // namespace convprim::gpu
