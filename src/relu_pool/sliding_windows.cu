// Pooling by undilated windows of any moderate size, in one to three dimensions.
//
// As in small_windows.cuh a thread owns a strip, and reduces each row once for all of the strip's windows that hold it.
// Here the window's size is no template argument, so the rows are loops. Going backward the strip is one of inputs.
#include "gpu/sm80/ramp.cuh"
#include "relu_pool/small_windows.cuh"

namespace convprim::gpu {
namespace strips {
namespace {

// Of a row, and of the rows of a window. Two such sums in turn keep float's accuracy.
constexpr int kMostTerms = 32;

template <class L, bool kIsMax>
struct Sliding : L {
  static constexpr bool kMax = kIsMax;
  static constexpr int kRun = 4;
};

struct Slide : Line {
  int taps;
  Divisor stride;

  DEVICE int start(int index) const { return index * stride.value - pad; }
  DEVICE int first_input(int index) const { return max(start(index), 0); }
  DEVICE int end_input(int index) const { return min(start(index) + taps, input); }
  DEVICE int first_holder(int position) const {
    return position + pad < taps ? 0 : stride.quotient(position + pad - taps) + 1;
  }
  DEVICE int end_holder(int position) const { return min(stride.quotient(position + pad) + 1, output); }
  DEVICE bool holds(int index, int position) const { return unsigned(position - start(index)) < unsigned(taps); }
  DEVICE float count(int index) const { return counted(start(index), taps); }
};

struct Slides {
  Slide layers, rows, columns;

  // Of the input at (d, h, w) in the window (o, p, q).
  DEVICE int tap(int o, int p, int q, int d, int h, int w) const {
    return ((d - layers.start(o)) * rows.taps + h - rows.start(p)) * columns.taps + w - columns.start(q);
  }
};

template <class S, class T>
DEVICE T* plane_at(Strip<S> strip, int d, T* data, const Strides& strides) {
  strip.d = d;
  return strip.plane(data, strides);
}

// A place is negative until there is a value. Without kPlaces, a maximum starts from minus infinity.
template <class S, bool kPlaces>
DEVICE void meet(float& value, int& place, float later, int later_place) {
  if constexpr (!S::kMax) {
    value += later;
  } else if constexpr (!kPlaces) {
    value = larger(value, later);
  } else if (beats(later, value) | (place < 0)) {
    value = later;
    place = later_place;
  }
}

template <class S, bool kPlaces, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    sliding_forward_kernel(const __grid_constant__ Arguments arguments, const __grid_constant__ Slides slides,
                           const T* x, T* y, int32_t* indices) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= arguments.threads) return;
  const Strip<S> strip(arguments, index);
  const Slide &layers = slides.layers, &rows = slides.rows, &columns = slides.columns;
  const int left = columns.first_input(strip.q), right = columns.end_input(strip.q);
  const int bottom = rows.end_input(min(strip.p + S::kRun, rows.output) - 1);
  float results[S::kRun][S::kLanes];
  Pack<int32_t, S::kLanes> taps[S::kRun];
#pragma unroll
  for (int i = 0; i < S::kRun * S::kLanes; ++i) {
    results[i / S::kLanes][i % S::kLanes] = S::kMax ? -INFINITY : 0;
    taps[i / S::kLanes].lanes[i % S::kLanes] = -1;
  }
#pragma unroll 1
  for (int d = layers.first_input(strip.d); d < layers.end_input(strip.d); ++d) {
    const T* const plane = plane_at(strip, d, x, arguments.x);
#pragma unroll 1
    for (int h = rows.first_input(strip.p); h < bottom; ++h) {
      const auto first = Column<S, const T>(plane, arguments.x, left).load(h);
      float row[S::kLanes];
      int places[S::kLanes];
#pragma unroll
      for (int lane = 0; lane < S::kLanes; ++lane) {
        row[lane] = first[lane];
        places[lane] = left;
      }
#pragma unroll 4
      for (int w = left + 1; w < right; ++w) {
        const auto values = Column<S, const T>(plane, arguments.x, w).load(h);
#pragma unroll
        for (int lane = 0; lane < S::kLanes; ++lane) meet<S, kPlaces>(row[lane], places[lane], values[lane], w);
      }
#pragma unroll
      for (int i = 0; i < S::kRun * S::kLanes; ++i) {
        const int down = i / S::kLanes, lane = i % S::kLanes, p = strip.p + down;
        if (rows.holds(p, h))
          meet<S, kPlaces>(results[down][lane], taps[down].lanes[lane], row[lane],
                           slides.tap(strip.d, p, strip.q, d, h, places[lane]));
      }
    }
  }
#pragma unroll
  for (int down = 0; down < S::kRun; ++down) {
    const int p = strip.p + down;
    if constexpr (S::kMax) {
      const Column<S, int32_t> column(strip.plane(indices, arguments.y), arguments.y, strip.q);
      column.store(p, taps[down], kPlaces && rows.has_output(p));
    } else {
#pragma unroll
      for (float& sum : results[down]) sum /= layers.count(strip.d) * rows.count(p) * columns.count(strip.q);
    }
  }
  write_column(arguments, Column<S, T>(strip.plane(y, arguments.y), arguments.y, strip.q), strip.p, rows.output,
               results);
}

template <class S, class T = typename S::T>
__global__ void __launch_bounds__(kThreads)
    sliding_backward_kernel(const __grid_constant__ Arguments arguments, const __grid_constant__ Slides slides,
                            const T* dy, const int32_t* indices, T* dx) {
  follow_previous_kernel();
  const int index = int(blockIdx.x * kThreads + threadIdx.x);
  if (index >= arguments.threads) return;
  const Strip<S> strip(arguments, index);
  const Slide &layers = slides.layers, &rows = slides.rows, &columns = slides.columns;
  const int top = strip.p, w = strip.q, left = columns.first_holder(w), right = columns.end_holder(w);
  float sums[S::kRun][S::kLanes] = {};
#pragma unroll 1
  for (int o = layers.first_holder(strip.d); o < layers.end_holder(strip.d); ++o) {
    const T* const plane = plane_at(strip, o, dy, arguments.y);
    const int32_t* const winners = plane_at(strip, o, indices, arguments.y);
#pragma unroll 1
    for (int p = rows.first_holder(top); p < rows.end_holder(top + S::kRun - 1); ++p) {
      constexpr int kRows = S::kMax ? S::kRun : 1;  // an average gives each of its rows the same
      float row[kRows][S::kLanes] = {};
#pragma unroll 2
      for (int q = left; q < right; ++q) {
        const auto gradients = Column<S, const T>(plane, arguments.y, q).load(p);
        const auto taps = Column<S, const int32_t>(winners, arguments.y, q).load(p, S::kMax);
#pragma unroll
        for (int i = 0; i < kRows * S::kLanes; ++i) {
          const int down = i / S::kLanes, lane = i % S::kLanes;
          if constexpr (!S::kMax) {
            row[down][lane] += gradients[lane] * reciprocal(layers.count(o) * rows.count(p) * columns.count(q));
          } else if (taps.lanes[lane] == slides.tap(o, p, q, strip.d, top + down, w)) {
            row[down][lane] += gradients[lane];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < S::kRun * S::kLanes; ++i) {
        const int down = i / S::kLanes, lane = i % S::kLanes;
        if (rows.holds(p, top + down)) sums[down][lane] += row[down % kRows][lane];
      }
    }
  }
  write_column(arguments, Column<S, T>(strip.plane(dx, arguments.dx), arguments.dx, w), top, rows.input, sums);
}

// An axis with one output has no stride to speak of.
int64_t stride_of(const Axis& axis) { return axis.output > 1 ? axis.stride : axis.taps; }

Slide slide_of(const Pooling& pooling, int index) {
  const Axis& axis = pooling.axes[index];
  return {line_of(pooling, index), int(axis.taps), Divisor(stride_of(axis))};
}

// Calls launch_kernel(Sliding{}, arguments, slides) if the problem suits. `large` is dx, or x going forward.
template <class Launch>
bool slide_over(const Pooling& pooling, const Input& large, const Input& small, const int32_t* indices,
                const Output& output, const Launch& launch_kernel) {
  auto suits = [](const Axis& axis) {
    return axis.taps <= kMostTerms && stride_of(axis) <= axis.taps && has_dense_windows(axis);
  };
  const DataType type = large.tensor.type;
  if (!std::all_of(pooling.axes, pooling.axes + kSpatialRank, suits) || type == DataType::kDouble ||
      pooling.axes[0].taps * pooling.axes[1].taps > kMostTerms || !fits(large.tensor) || !fits(small.tensor) ||
      output.tensor.elements() > INT32_MAX - kThreads)
    return false;

  const Slides slides{slide_of(pooling, 0), slide_of(pooling, 1), slide_of(pooling, 2)};
  auto run = [&](auto shape) {
    using S = decltype(shape);
    const int64_t* const dims = output.tensor.dims;
    const int64_t channels = dims[kC] / S::kLanes, strips = ceil_div(dims[kH], S::kRun);
    const Arguments arguments{slides.rows,
                              slides.columns,
                              strides_of(large.tensor),
                              strides_of(small.tensor),
                              strides_of(large.tensor),
                              Divisor(channels),
                              Divisor(dims[kW]),
                              Divisor(strips),
                              Divisor(dims[kD]),
                              int(dims[kN] * channels * dims[kD] * strips * dims[kW]),
                              large.tensor.nearest_layout() == Layout::kChannelsLast,
                              float(output.alpha),
                              float(output.beta)};
    launch_kernel(shape, arguments, slides);
  };
  auto with_mode = [&](auto lanes) {
    using L = decltype(lanes);
    pooling.mode == PoolingMode::kMax ? run(Sliding<L, true>{}) : run(Sliding<L, false>{});
  };
  const bool has_fours = has_channel_fours(large) && has_channel_fours(small) && is_aligned(indices, kPackBytes);
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) <= sizeof(float))
      has_fours ? with_mode(Lanes<T, 4, false>{}) : with_mode(Lanes<T, 1, false>{});
  });
  return true;
}

}  // namespace
}  // namespace strips

bool sliding_windows_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y,
                             int32_t* indices) {
  using namespace strips;
  return slide_over(
      pooling, x, {y.tensor, y.data}, indices, y, [&](auto shape, const Arguments& arguments, const Slides& slides) {
        using S = decltype(shape);
        using T = typename S::T;
        launch(context, indices != nullptr ? sliding_forward_kernel<S, S::kMax> : sliding_forward_kernel<S, false>,
               grid_of(arguments), arguments, slides, static_cast<const T*>(x.data), static_cast<T*>(y.data), indices);
      });
}

bool sliding_windows_backward(Context& context, const Pooling& pooling, const Input& dy, const int32_t* indices,
                              const Output& dx) {
  using namespace strips;
  if (pooling.mode == PoolingMode::kMax && indices == nullptr) return false;
  return slide_over(pooling, {dx.tensor, dx.data}, dy, indices, dx,
                    [&](auto shape, const Arguments& arguments, const Slides& slides) {
                      using T = typename decltype(shape)::T;
                      launch(context, sliding_backward_kernel<decltype(shape)>, grid_of(arguments), arguments, slides,
                             static_cast<const T*>(dy.data), indices, static_cast<T*>(dx.data));
                    });
}

}  // namespace convprim::gpu
