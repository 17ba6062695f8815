// Pooling by the windows that networks use: 2x2 and 3x3 at stride 2, and 3x3 at stride 1, in any layout.
//
// A thread owns a strip: a few windows below each other, in one channel or in a pair of 16-bit ones. All its loads are
// independent, a row is reduced once for all the windows that hold it, and neighbouring threads share the rest through
// the first cache. Going backward it owns the inputs between those windows' corners, and also looks at the windows that
// reach in from above and from the left.
//
// A max window reads the nearest edge in place of padding, which changes neither the maximum nor its first place. A
// place is numbered kWindow * h + w, which is the tap's number plus a constant of the window.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "relu_pool/gpu.h"
#include "relu_pool/window.h"
#include "transform/pack.cuh"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 128;

// Of a small count: exact for a power of two, and else right to the last bit or so.
DEVICE float reciprocal(float count) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(count));
  return result;
}

struct Line {
  int input, output, pad;
  int counted_from, counted_to;  // the positions that an average divides by
  int first_cell;                // where the threads begin, in strides

  DEVICE int clamped(int position) const { return min(max(position, 0), input - 1); }
  DEVICE bool has_input(int position) const { return unsigned(position) < unsigned(input); }
  DEVICE bool has_output(int index) const { return unsigned(index) < unsigned(output); }
  DEVICE float counted(int start, int taps) const {
    return float(max(min(start + taps, counted_to) - max(start, counted_from), 1));
  }
};

// In bytes.
struct Strides {
  int n, c, d, h, w;
};

// One instruction. Left to itself, the compiler works out each address anew from the tensor's start.
template <class T>
DEVICE T* advance(T* pointer, int count, int bytes) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(count), "r"(bytes), "l"(pointer));
  __builtin_assume(__isGlobal(result));
  return result;
}

template <class T>
DEVICE T* element(T* plane, const Strides& strides, int h, int w) {
  return advance(advance(plane, w, strides.w), h, strides.h);
}

struct Job {
  Line rows, columns;
  Strides x, y, indices, dx;  // y stands for dy too
  Divisor channels, cells, strips, depth;
  int threads;
  bool channels_last;
  float alpha, beta;
};

template <class Element, int kWindowSide, int kStep, int kChannels, bool kIsMax>
struct Shape {
  using T = Element;
  static constexpr int kWindow = kWindowSide, kStride = kStep, kLanes = kChannels;
  static constexpr bool kMax = kIsMax;
  static constexpr int kReachBack = (kWindow - 1) / kStride;  // earlier windows that overlap a window
  static constexpr int kRun = kStride == 1 && !kMax ? 8 : 4;  // windows to a strip
};

template <class S>
struct Strip {
  int n, c, d, p, q;  // p and q are of its first window

  DEVICE Strip(const Job& job, int index) {
    if (job.channels_last) c = job.channels.peel(index) * S::kLanes;
    q = job.columns.first_cell + job.cells.peel(index);
    p = job.rows.first_cell + job.strips.peel(index) * S::kRun;
    d = job.depth.peel(index);
    if (!job.channels_last) c = job.channels.peel(index);
    n = index;
  }
  template <class T>
  DEVICE T* plane(T* data, const Strides& strides) const {
    return advance(advance(advance(data, n, strides.n), c, strides.c), d, strides.d);
  }
};

struct Best {
  float value;
  int place;

  template <bool kFindsPlace>
  DEVICE void meet(const Best& later) {
    if (kFindsPlace) {
      if (beats(later.value, value)) *this = later;
    } else if constexpr (kHasPairs) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(later.value));
    } else {
      if (beats(later.value, value)) value = later.value;
    }
  }
};

// The maxima of kDown by kAcross windows, from window (p, q) on.
template <class S, bool kFindsPlace, int kDown, int kAcross>
DEVICE void find_maxima(const Job& job, const typename S::T* x, int p, int q, Best (&best)[kDown][kAcross][S::kLanes]) {
  constexpr int kRows = (kDown - 1) * S::kStride + S::kWindow, kColumns = (kAcross - 1) * S::kStride + S::kWindow;
  Pack<typename S::T, S::kLanes> patch[kRows][kColumns];
  int h[kRows], w[kColumns];
#pragma unroll
  for (int i = 0; i < kRows; ++i) h[i] = job.rows.clamped(p * S::kStride - job.rows.pad + i);
#pragma unroll
  for (int j = 0; j < kColumns; ++j) w[j] = job.columns.clamped(q * S::kStride - job.columns.pad + j);
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    patch[i / kColumns][i % kColumns] = patch[0][0].load(element(x, job.x, h[i / kColumns], w[i % kColumns]));
#pragma unroll
  for (int i = 0; i < kRows; ++i)
#pragma unroll
    for (int item = 0; item < kAcross * S::kLanes; ++item) {
      const int across = item / S::kLanes, lane = item % S::kLanes, first = across * S::kStride;
      Best row{patch[i][first][lane], w[first]};
#pragma unroll
      for (int j = first + 1; j < first + S::kWindow; ++j) row.meet<kFindsPlace>({patch[i][j][lane], w[j]});
      row.place += S::kWindow * h[i];
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        const int r = i - down * S::kStride;
        if (r == 0) best[down][across][lane] = row;
        if (r > 0 && r < S::kWindow) best[down][across][lane].template meet<kFindsPlace>(row);
      }
    }
}

template <class S>
DEVICE int place_of_corner(const Job& job, int p, int q) {
  return S::kWindow * (p * S::kStride - job.rows.pad) + q * S::kStride - job.columns.pad;
}

template <class S>
DEVICE void find_averages(const Job& job, const typename S::T* x, int p, int q, float (&sums)[S::kRun][S::kLanes]) {
  constexpr int kRows = (S::kRun - 1) * S::kStride + S::kWindow;
  const int top = p * S::kStride - job.rows.pad, left = q * S::kStride - job.columns.pad;
  Pack<typename S::T, S::kLanes> patch[kRows][S::kWindow] = {};
#pragma unroll
  for (int item = 0; item < kRows * S::kWindow; ++item) {
    const int i = item / S::kWindow, j = item % S::kWindow;
    const auto* input = element(x, job.x, top + i, left + j);
    if (job.rows.has_input(top + i) && job.columns.has_input(left + j)) patch[i][j] = patch[0][0].load(input);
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

// Applies alpha and beta to the elements below `top` for which exists(row) holds.
template <class T, int kRows, int kLanes, class Exists>
DEVICE void write_column(const Job& job, T* top, int row_bytes, float (&values)[kRows][kLanes], const Exists& exists) {
#pragma unroll
  for (int item = 0; item < kRows * kLanes; ++item) values[item / kLanes][item % kLanes] *= job.alpha;
  if (job.beta != 0) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto prior = exists(row) ? Pack<T, kLanes>::load(advance(top, row, row_bytes)) : Pack<T, kLanes>{};
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[row][lane] += job.beta * prior[lane];
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    T* to = advance(top, row, row_bytes);
    if (exists(row)) Pack<T, kLanes>::rounded(values[row]).store(to);
  }
}

template <class S, bool kIndices, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ Job job, const T* x, T* y, int32_t* indices) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= job.threads) return;
  const Strip<S> strip(job, index);
  x = strip.plane(x, job.x), y = strip.plane(y, job.y), indices = strip.plane(indices, job.indices);
  float results[S::kRun][S::kLanes];
  [[maybe_unused]] Best best[S::kRun][1][S::kLanes];
  if constexpr (S::kMax) {
    find_maxima<S, kIndices>(job, x, strip.p, strip.q, best);
  } else {
    find_averages<S>(job, x, strip.p, strip.q, results);
  }
#pragma unroll
  for (int item = 0; item < S::kRun * S::kLanes; ++item) {
    const int down = item / S::kLanes, lane = item % S::kLanes, p = strip.p + down;
    if constexpr (S::kMax) results[down][lane] = best[down][0][lane].value;
    if (kIndices && job.rows.has_output(p))
      element(indices, job.indices, p, strip.q)[lane] = best[down][0][lane].place - place_of_corner<S>(job, p, strip.q);
  }
  write_column(job, element(y, job.y, strip.p, strip.q), job.y.h, results,
               [&](int down) { return job.rows.has_output(strip.p + down); });
}

template <class S, bool kIndices, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ Job job, const T* dy, const T* x, const int32_t* indices, T* dx) {
  constexpr int kDown = S::kReachBack + S::kRun, kAcross = S::kReachBack + 1, kTaps = S::kWindow * S::kWindow;
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= job.threads) return;
  const Strip<S> strip(job, index);
  dy = strip.plane(dy, job.y), indices = strip.plane(indices, job.indices), dx = strip.plane(dx, job.dx);
  const int p = strip.p - S::kReachBack, q = strip.q - S::kReachBack;

  Pack<T, S::kLanes> gradients[kDown][kAcross] = {};
  Best best[kDown][kAcross][S::kLanes] = {};
#pragma unroll
  for (int item = 0; item < kDown * kAcross; ++item) {
    const int down = item / kAcross, across = item % kAcross;
    const T* gradient = element(dy, job.y, p + down, q + across);
    const int32_t* taps = element(indices, job.indices, p + down, q + across);
    if (!job.rows.has_output(p + down) || !job.columns.has_output(q + across)) continue;
    gradients[down][across] = gradients[0][0].load(gradient);
#pragma unroll
    for (int lane = 0; lane < S::kLanes; ++lane)
      if (kIndices) best[down][across][lane].place = taps[lane] + place_of_corner<S>(job, p + down, q + across);
  }
  if constexpr (S::kMax && !kIndices) find_maxima<S, true>(job, strip.plane(x, job.x), p, q, best);

  float sums[S::kStride][S::kRun * S::kStride][S::kLanes] = {};
#pragma unroll
  for (int item = 0; item < kDown * kAcross * S::kLanes; ++item) {
    const int down = item / S::kLanes / kAcross, across = item / S::kLanes % kAcross, lane = item % S::kLanes;
    float share = gradients[down][across][lane];
    if (!S::kMax) {
      share *= reciprocal(job.rows.counted((p + down) * S::kStride - job.rows.pad, S::kWindow)) *
               reciprocal(job.columns.counted((q + across) * S::kStride - job.columns.pad, S::kWindow));
    }
    const int winner = best[down][across][lane].place - place_of_corner<S>(job, p + down, q + across);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int i = (down - S::kReachBack) * S::kStride + tap / S::kWindow;
      const int j = (across - S::kReachBack) * S::kStride + tap % S::kWindow;
      if (i >= 0 && i < S::kRun * S::kStride && j >= 0 && j < S::kStride && (!S::kMax || winner == tap))
        sums[j][i][lane] += share;
    }
  }
  const int top = strip.p * S::kStride - job.rows.pad, left = strip.q * S::kStride - job.columns.pad;
#pragma unroll
  for (int j = 0; j < S::kStride; ++j) {
    if (!job.columns.has_input(left + j)) continue;
    write_column(job, element(dx, job.dx, top, left + j), job.dx.h, sums[j],
                 [&](int row) { return job.rows.has_input(top + row); });
  }
}

// Leaves room for strides in bytes and for the numbers of places.
bool fits(const Tensor& tensor) {
  auto is_small = [](int64_t number) { return number < INT32_MAX / 8; };
  return std::all_of(tensor.dims, tensor.dims + kRank, is_small) &&
         std::all_of(tensor.strides, tensor.strides + kRank, is_small);
}

bool has_channel_pairs(const Input& input) {
  const Tensor& tensor = input.tensor;
  const int64_t* strides = tensor.strides;
  return strides[kC] == 1 && is_aligned(input.data, 4) &&
         (tensor.dims[kC] | strides[kN] | strides[kD] | strides[kH] | strides[kW]) % 2 == 0;
}

// Calls launch_kernel(Shape{}, job, grid) if there is a kernel for the problem. `large` is dx, or x going forward.
template <class Launch>
bool dispatch(const Pooling& pooling, const Input& x, const Input& y, const Input& large, const Output& output,
              bool backward, const Launch& launch_kernel) {
  const Axis &rows = pooling.axes[1], &columns = pooling.axes[2];
  // An axis with one output has no stride to speak of.
  const int64_t window = rows.taps, stride = rows.output > 1 ? rows.stride : columns.output > 1 ? columns.stride : 2;
  auto suits = [&](const Axis& axis) {
    return axis.taps == window && (axis.stride == stride || axis.output == 1) && axis.dilation == 1 &&
           axis.pad < window && axis.position(axis.output - 1, 0) < axis.input;
  };
  if (!pooling.axes[0].is_pointwise() || !suits(rows) || !suits(columns) || x.tensor.type == DataType::kDouble ||
      !fits(x.tensor) || !fits(y.tensor) || !fits(large.tensor))
    return false;

  auto run = [&](auto shape) {
    using S = decltype(shape);
    auto line = [&](int index) {
      const Axis& axis = pooling.axes[index];
      const bool padded = pooling.mode == PoolingMode::kAverageIncludePadding;
      const int64_t before = padded ? axis.pad : 0, after = padded ? std::min(pooling.pad_after[index], window) : 0;
      return Line{int(axis.input), int(axis.output),        int(axis.pad),
                  int(-before),    int(axis.input + after), backward ? int(axis.pad / stride) : 0};
    };
    auto cells = [&](const Axis& axis) {
      return backward ? ceil_div(axis.input + axis.pad, stride) - axis.pad / stride : axis.output;
    };
    auto strides = [](const Tensor& of, int bytes = sizeof(typename S::T)) {
      auto along = [&](int dim) { return int(of.strides[dim] * bytes); };
      return Strides{along(kN), along(kC), along(kD), along(kH), along(kW)};
    };
    const int64_t* dims = y.tensor.dims;
    const int64_t channels = dims[kC] / S::kLanes, strips = ceil_div(cells(rows), S::kRun);
    const int64_t threads = dims[kN] * channels * dims[kD] * strips * cells(columns);
    if (threads > INT32_MAX - kThreads) return false;
    const Job job{line(1),
                  line(2),
                  strides(x.tensor),
                  strides(y.tensor),
                  strides(y.tensor, sizeof(int32_t)),
                  strides(large.tensor),
                  Divisor(channels),
                  Divisor(cells(columns)),
                  Divisor(strips),
                  Divisor(dims[kD]),
                  int(threads),
                  S::kLanes > 1 || large.tensor.nearest_layout() == Layout::kChannelsLast,
                  float(output.alpha),
                  float(output.beta)};
    launch_kernel(shape, job, overlapping(unsigned(ceil_div(threads, kThreads)), kThreads));
    return true;
  };
  auto with_window = [&](auto zero, auto lanes, auto is_max) {
    using T = decltype(zero);
    if (window == 2 && stride == 2) return run(Shape<T, 2, 2, lanes, is_max>{});
    if (window == 3 && stride == 2) return run(Shape<T, 3, 2, lanes, is_max>{});
    return window == 3 && stride == 1 && run(Shape<T, 3, 1, lanes, is_max>{});
  };
  auto with_mode = [&](auto zero, auto lanes) {
    return pooling.mode == PoolingMode::kMax ? with_window(zero, lanes, std::true_type{})
                                             : with_window(zero, lanes, std::false_type{});
  };
  constexpr std::integral_constant<int, 1> kSingle;
  if (x.tensor.type == DataType::kFloat) return with_mode(float{}, kSingle);
  auto with_lanes = [&](auto zero) {
    const bool pairs = has_channel_pairs(x) && has_channel_pairs(y) && has_channel_pairs(large);
    return pairs ? with_mode(zero, std::integral_constant<int, 2>{}) : with_mode(zero, kSingle);
  };
  return x.tensor.type == DataType::kHalf ? with_lanes(Half{}) : with_lanes(Bfloat16{});
}

}  // namespace

bool small_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                           int32_t* indices) {
  return dispatch(pooling, x, {y.tensor, y.data}, x, y, false, [&](auto shape, const Job& job, const Grid& grid) {
    using S = decltype(shape);
    using T = typename S::T;
    launch(context, indices != nullptr ? forward_kernel<S, S::kMax> : forward_kernel<S, false>, grid, job,
           static_cast<const T*>(x.data), static_cast<T*>(y.data), indices);
  });
}

bool small_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x,
                            const int32_t* indices, const Output& dx) {
  return dispatch(pooling, x, dy, {dx.tensor, dx.data}, dx, true, [&](auto shape, const Job& job, const Grid& grid) {
    using S = decltype(shape);
    using T = typename S::T;
    launch(context, indices != nullptr ? backward_kernel<S, S::kMax> : backward_kernel<S, false>, grid, job,
           static_cast<const T*>(dy.data), static_cast<const T*>(x.data), indices, static_cast<T*>(dx.data));
  });
}

}  // namespace convprim::gpu
