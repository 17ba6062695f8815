// The gradient of pooling by small windows.
#include "relu_pool/small_windows.cuh"

namespace convprim::gpu {
namespace strips {
namespace {

// A strip's part of dx by column, row and channel, and the gradients of the windows that reach it.
template <class S>
using StripSums = float[S::kStride][S::kRun * S::kStride][S::kLanes];
template <class S, class T>
using Windows = Pack<T, S::kLanes>[S::kReachBack + S::kRun][S::kReachBack + 1];

// Where a tap of the strip's window `index` lies in it, along either axis.
template <class S>
DEVICE constexpr int place_in_strip(int index, int tap) {
  return (index - S::kReachBack) * S::kStride + tap;
}

// winner(down, across, lane) is the tap that takes a gradient.
template <class S, class Winner>
DEVICE void route_gradients(StripSums<S>& sums, const Windows<S, typename S::T>& gradients, Winner winner) {
  constexpr int kDown = S::kReachBack + S::kRun, kAcross = S::kReachBack + 1;
#pragma unroll
  for (int item = 0; item < kDown * kAcross * S::kLanes; ++item) {
    const int down = item / S::kLanes / kAcross, across = item / S::kLanes % kAcross, lane = item % S::kLanes;
    const int taker = winner(down, across, lane);
#pragma unroll
    for (int tap = 0; tap < S::kWindow * S::kWindow; ++tap) {
      const int i = place_in_strip<S>(down, tap / S::kWindow), j = place_in_strip<S>(across, tap % S::kWindow);
      if (i >= 0 && i < S::kRun * S::kStride && j >= 0 && j < S::kStride && taker == tap)
        sums[j][i][lane] += gradients[down][across][lane];
    }
  }
}

// One axis after the other. (p, q) is the first window.
template <class S>
DEVICE void spread_gradients(StripSums<S>& sums, const Windows<S, typename S::T>& gradients, const Arguments& arguments,
                             int p, int q) {
  auto share = [](const Line& line, int index) {
    return reciprocal(line.counted(index * S::kStride - line.pad, S::kWindow));
  };
#pragma unroll
  for (int item = 0; item < (S::kReachBack + S::kRun) * S::kStride * S::kLanes; ++item) {
    const int down = item / S::kLanes / S::kStride, j = item / S::kLanes % S::kStride, lane = item % S::kLanes;
    float row = 0;
#pragma unroll
    for (int across = 0; across <= S::kReachBack; ++across)
      if (j < place_in_strip<S>(across, S::kWindow))
        row += gradients[down][across][lane] * share(arguments.columns, q + across);
#pragma unroll
    for (int i = place_in_strip<S>(down, 0); i < place_in_strip<S>(down, S::kWindow); ++i)
      if (i >= 0 && i < S::kRun * S::kStride) sums[j][i][lane] += row * share(arguments.rows, p + down);
  }
}

// If kBorrows, a lane has the maxima on its left from the lane before, and a warp's first lane is there only to lend.
template <class S, bool kIndices, bool kBorrows, class T = typename S::T>
DEVICE void find_gradients(StripSums<S>& sums, const Arguments& arguments, const Strip<S>& strip, const T* dy,
                           const T* x, const int32_t* indices) {
  constexpr int kDown = S::kReachBack + S::kRun, kAcross = S::kReachBack + 1;
  dy = strip.plane(dy, arguments.y);
  indices = strip.plane(indices, arguments.y);
  const int p = strip.p - S::kReachBack, q = strip.q - S::kReachBack;
  Windows<S, T> gradients;
  [[maybe_unused]] Windows<S, int32_t> taps;
#pragma unroll
  for (int item = 0; item < kDown * kAcross; ++item) {
    const int down = item / kAcross, across = item % kAcross;
    const bool exists = arguments.rows.has_output(p + down) && arguments.columns.has_output(q + across);
    gradients[down][across] = Column<S, const T>(dy, arguments.y, q + across).load(p + down, exists);
    if (kIndices)
      taps[down][across] = Column<S, const int32_t>(indices, arguments.y, q + across).load(p + down, exists);
  }
  if constexpr (!S::kMax) {
    spread_gradients<S>(sums, gradients, arguments, p, q);
  } else if constexpr (kIndices) {
    route_gradients<S>(sums, gradients, [&](int down, int across, int lane) { return taps[down][across].lanes[lane]; });
  } else if constexpr (kBorrows) {
    Maxima<S, kDown, 1> own, left;
    own.template find<true>(arguments, strip.plane(x, arguments.x), p, strip.q);
#pragma unroll
    for (int down = 0; down < kDown; ++down)
      left.best[down][0][0].places = __shfl_up_sync(~0U, own.best[down][0][0].places, 1);
    route_gradients<S>(sums, gradients,
                       [&](int down, int across, int lane) { return (across == 0 ? left : own).tap(down, 0, lane); });
  } else {
    Maxima<S, kDown, kAcross> maxima;
    maxima.template find<true>(arguments, strip.plane(x, arguments.x), p, q);
    route_gradients<S>(sums, gradients, [&](int down, int across, int lane) { return maxima.tap(down, across, lane); });
  }
}

// A lane has two neighbouring columns, so a store of either would write half of each sector, which L2 is slow to take.
// After this, values[j] of lane l is column l % 2 of lane 16 j + l / 2.
template <int kRows, int kLanes>
DEVICE void deal_columns(float (&values)[2][kRows][kLanes]) {
  const int lane = int(threadIdx.x % 32), odd = lane % 2;
#pragma unroll
  for (int i = 0; i < kRows * kLanes; ++i) {
    float &left = values[0][i / kLanes][i % kLanes], &right = values[1][i / kLanes][i % kLanes];
    const float first = __shfl_sync(~0U, lane < 16 ? left : right, 16 * odd + lane / 2);
    const float second = __shfl_sync(~0U, lane < 16 ? right : left, 16 * (1 - odd) + lane / 2);
    left = odd != 0 ? second : first;
    right = odd != 0 ? first : second;
  }
}

template <class S, bool kIndices, bool kBorrows, class T = typename S::T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Arguments arguments, const T* dy,
                                                            const T* x, const int32_t* indices, T* dx) {
  follow_previous_kernel();
  const int lane = int(threadIdx.x % 32);
  const int first = int(blockIdx.x * (kThreads / 32) + threadIdx.x / 32) * (32 - kBorrows) - kBorrows;
  const Strip<S> strip(arguments, min(max(first + lane, 0), arguments.threads - 1));
  StripSums<S> sums = {};
  find_gradients<S, kIndices, kBorrows>(sums, arguments, strip, dy, x, indices);
  auto writes = [&](int owner) { return owner >= kBorrows && first + owner < arguments.threads; };
  auto write = [&](const Strip<S>& owner, int column, auto& values) {
    const int top = owner.p * S::kStride - arguments.rows.pad,
              w = owner.q * S::kStride - arguments.columns.pad + column;
    if (arguments.columns.has_input(w))
      write_column(arguments, Column<S, T>(owner.plane(dx, arguments.dx), arguments.dx, w), top, arguments.rows.input,
                   values);
  };
  if constexpr (S::kStride == 2 && S::kLanes < 4) {
    if (!arguments.channels_last) {
      deal_columns(sums);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        if (const int owner = 16 * j + lane / 2; writes(owner))
          write(Strip<S>(arguments, first + owner), lane % 2, sums[j]);
      return;
    }
  }
#pragma unroll
  for (int j = 0; j < S::kStride; ++j)
    if (writes(lane)) write(strip, j, sums[j]);
}

}  // namespace
}  // namespace strips

bool small_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x,
                            const int32_t* indices, const Output& dx) {
  using namespace strips;
  return dispatch(pooling, x, dy, {dx.tensor, dx.data}, dx, indices, true, [&](auto shape, const Arguments& arguments) {
    using S = decltype(shape);
    using T = typename S::T;
    // The strips of a row must be neighbours, and the first must have no window on its left.
    constexpr bool kMayBorrow = S::kMax && S::kReachBack == 1 && S::kLanes < 4;
    const bool borrows =
        kMayBorrow && indices == nullptr && !arguments.channels_last && arguments.columns.first_cell == 0;
    const auto kernel = indices != nullptr ? backward_kernel<S, S::kMax, false>
                        : borrows          ? backward_kernel<S, false, kMayBorrow>
                                           : backward_kernel<S, false, false>;
    launch(context, kernel, grid_of(arguments, borrows ? 31 : 32), arguments, static_cast<const T*>(dy.data),
           static_cast<const T*>(x.data), indices, static_cast<T*>(dx.data));
  });
}

}  // namespace convprim::gpu
