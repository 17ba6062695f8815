// Pooling by the windows that networks use: 2x2 and 3x3 at stride 2, and 3x3 at stride 1, in any layout.
//
// A thread owns a strip: a few windows below each other, in one float channel, or in two or four 16-bit ones. All its
// loads are independent, a row is reduced once for all the windows that hold it, and neighbouring threads share the
// rest through the first cache. Going backward it owns the inputs between those windows' corners, and also looks at the
// windows that reach in from above and from the left.
//
// A max window reads the nearest edge in place of padding, which changes neither the maximum nor its first place. A
// place is numbered kWindow * h + w from the thread's first corner, which is the tap's number plus a constant.
#pragma once
#include <algorithm>

#include "gpu/overlap.cuh"
#include "relu_pool/best.cuh"
#include "relu_pool/gpu.h"

namespace convprim::gpu::strips {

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

struct Strides {
  int n, c, d, h, w;
};

// Left to itself, the compiler works out each address anew from the tensor's start.
template <class T>
DEVICE T* advance(T* pointer, int count, int stride) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(count), "r"(stride * int(sizeof(T))), "l"(pointer));
  __builtin_assume(__isGlobal(result));
  return result;
}

struct Arguments {
  Line rows, columns;
  Strides x, y, dx;  // y stands for dy and the indices too
  Divisor channels, cells, strips, depth;
  int threads;
  bool channels_last;
  float alpha, beta;
  int last_pair = 0;  // of channels that lie apart. Of an odd number, it overlaps the one before, or is one twice.
};

// A thread's channels are neighbours in memory, unless kApart.
template <class Element, int kChannels, bool kIsApart>
struct Lanes {
  using T = Element;
  static constexpr int kLanes = kChannels, kWords = ceil_div(kLanes, Best<T>::kLanes);
  static constexpr bool kApart = kIsApart;
};

template <class L, int kWindowSide, int kStep, bool kIsMax>
struct Shape : L {
  static constexpr int kWindow = kWindowSide, kStride = kStep;
  static constexpr bool kMax = kIsMax;
  static constexpr int kReachBack = (kWindow - 1) / kStride;  // earlier windows that overlap a window
  static constexpr int kRun = kStride == 1 && !kMax ? 7 : 4;  // windows to a strip
};

// The thread's channels at one position along W.
template <class S, class T, bool kApart = S::kApart>
class Column {
 public:
  using Values = Pack<std::remove_const_t<T>, S::kLanes>;

  DEVICE Column(T* plane, const Strides& strides, int w) : top_(advance(plane, w, strides.w)), strides_(strides) {}

  DEVICE Values load(int h, bool exists = true) const {
    if constexpr (!kApart) return Values::load_if(exists, at(h, 0));
    Values values{};
#pragma unroll
    for (int lane = 0; lane < S::kLanes; ++lane)
      if (T* const from = at(h, lane); exists) values.lanes[lane] = *from;
    return values;
  }
  DEVICE void store(int h, const Values& values, bool exists) const {
#pragma unroll
    for (int lane = 0; lane < (kApart ? S::kLanes : 1); ++lane) {
      T* const to = at(h, lane);
      if (exists && kApart) *to = values.lanes[lane];
      if (exists && !kApart) values.store(to);
    }
  }

 private:
  DEVICE T* at(int h, int lane) const {
    return advance(lane == 0 ? top_ : advance(top_, lane, strides_.c), h, strides_.h);
  }

  T* top_;
  const Strides& strides_;
};

template <class S>
struct Strip {
  int n, c, d, p, q;  // p and q are of its first window

  DEVICE Strip(const Arguments& arguments, int index) {
    if (arguments.channels_last) c = arguments.channels.peel(index) * S::kLanes;
    q = arguments.columns.first_cell + arguments.cells.peel(index);
    p = arguments.rows.first_cell + arguments.strips.peel(index) * S::kRun;
    d = arguments.depth.peel(index);
    if (!arguments.channels_last) c = arguments.channels.peel(index) * S::kLanes;
    if (S::kApart) c = min(c, arguments.last_pair);
    n = index;
  }
  template <class T>
  DEVICE T* plane(T* data, const Strides& strides) const {
    return advance(advance(advance(data, n, strides.n), c, strides.c), d, strides.d);
  }
};

// The maxima of kDown by kAcross windows, from window (p, q) on.
template <class S, int kDown, int kAcross, class T = typename S::T>
struct Maxima {
  Best<T> best[kDown][kAcross][S::kWords];

  template <bool kFindsPlace>
  DEVICE void find(const Arguments& arguments, const T* x, int p, int q) {
    constexpr int kRows = (kDown - 1) * S::kStride + S::kWindow, kColumns = (kAcross - 1) * S::kStride + S::kWindow;
    const int top = p * S::kStride - arguments.rows.pad, left = q * S::kStride - arguments.columns.pad;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int h = arguments.rows.clamped(top + i);
      Best<T> line[kColumns][S::kWords];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int w = arguments.columns.clamped(left + j);
        const auto values = Column<S, const T>(x, arguments.x, w).load(h);
        const auto bits = bit_cast<typename Pack<T, S::kLanes>::Bits>(values);
        if constexpr (S::kWords == 2) {
          line[j][0].values = bits.x;
          line[j][1].values = bits.y;
        } else {
          line[j][0].values = bits;
        }
#pragma unroll
        for (Best<T>& word : line[j]) word.places = (w - left) * Best<T>::kEachLane;
      }
#pragma unroll
      for (int item = 0; item < kAcross * S::kWords; ++item) {
        const int across = item / S::kWords, word = item % S::kWords, first = across * S::kStride;
        Best<T> row = line[first][word];
#pragma unroll
        for (int j = first + 1; j < first + S::kWindow; ++j) row.template meet<kFindsPlace>(line[j][word]);
        row.places += (h - top) * (S::kWindow * Best<T>::kEachLane);
#pragma unroll
        for (int down = 0; down < kDown; ++down) {
          const int r = i - down * S::kStride;
          if (r == 0) best[down][across][word] = row;
          if (r > 0 && r < S::kWindow) best[down][across][word].template meet<kFindsPlace>(row);
        }
      }
    }
  }

  DEVICE float value(int down, int across, int lane) const {
    return best[down][across][lane / Best<T>::kLanes].value(lane % Best<T>::kLanes);
  }
  DEVICE int tap(int down, int across, int lane) const {
    return best[down][across][lane / Best<T>::kLanes].place(lane % Best<T>::kLanes) -
           (S::kWindow * down + across) * S::kStride;
  }
};

// Applies alpha and beta to those rows from `top` on that lie below `height`.
template <class Column, int kRows, int kLanes>
DEVICE void write_column(const Arguments& arguments, const Column& column, int top, int height,
                         float (&values)[kRows][kLanes]) {
  auto exists = [&](int row) { return unsigned(top + row) < unsigned(height); };
  if (arguments.alpha != 1 || arguments.beta != 0) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto prior = column.load(top + row, arguments.beta != 0 && exists(row));
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        values[row][lane] = arguments.alpha * values[row][lane] + arguments.beta * prior[lane];
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) column.store(top + row, Column::Values::rounded(values[row]), exists(row));
}

// Leaves room for strides in bytes, and for padding.
inline bool fits(const Tensor& tensor) {
  auto is_small = [](int64_t number) { return number < INT32_MAX / 8; };
  return std::all_of(tensor.dims, tensor.dims + kRank, is_small) &&
         std::all_of(tensor.strides, tensor.strides + kRank, is_small);
}

inline bool has_channel_fours(const Input& input) {
  const Tensor& tensor = input.tensor;
  const int64_t* strides = tensor.strides;
  return strides[kC] == 1 && is_aligned(input.data, 4 * element_bytes(tensor.type)) &&
         (tensor.dims[kC] | strides[kN] | strides[kD] | strides[kH] | strides[kW]) % 4 == 0;
}

// No window is dilated, or meets only padding.
inline bool has_dense_windows(const Axis& axis) {
  return axis.dilation == 1 && axis.pad < axis.taps && axis.position(axis.output - 1, 0) < axis.input;
}

inline Line line_of(const Pooling& pooling, int index, int64_t first_cell = 0) {
  const Axis& axis = pooling.axes[index];
  const bool padded = pooling.mode == PoolingMode::kAverageIncludePadding;
  const int64_t before = padded ? axis.pad : 0, after = padded ? std::min(pooling.pad_after[index], axis.taps) : 0;
  return {int(axis.input), int(axis.output), int(axis.pad), int(-before), int(axis.input + after), int(first_cell)};
}

inline Strides strides_of(const Tensor& tensor) {
  auto along = [&](int dim) { return int(tensor.strides[dim]); };
  return {along(kN), along(kC), along(kD), along(kH), along(kW)};
}

inline Grid grid_of(const Arguments& arguments, int warp_strips = 32) {
  return overlapping(unsigned(ceil_div(int64_t(arguments.threads), kThreads / 32 * warp_strips)), kThreads);
}

// Calls launch_kernel(Shape{}, arguments) if there is a kernel for the problem. `large` is dx, or x going forward.
template <class Launch>
bool dispatch(const Pooling& pooling, const Input& x, const Input& y, const Input& large, const Output& output,
              const int32_t* indices, bool backward, const Launch& launch_kernel) {
  const Axis &rows = pooling.axes[1], &columns = pooling.axes[2];
  // An axis with one output has no stride to speak of.
  const int64_t window = rows.taps, stride = rows.output > 1 ? rows.stride : columns.output > 1 ? columns.stride : 2;
  auto suits = [&](const Axis& axis) {
    return axis.taps == window && (axis.stride == stride || axis.output == 1) && has_dense_windows(axis);
  };
  if (!pooling.axes[0].is_pointwise() || !suits(rows) || !suits(columns) || x.tensor.type == DataType::kDouble ||
      !fits(x.tensor) || !fits(y.tensor) || !fits(large.tensor))
    return false;

  auto run = [&](auto shape) {
    using S = decltype(shape);
    auto line = [&](int index) { return line_of(pooling, index, backward ? pooling.axes[index].pad / stride : 0); };
    auto cells = [&](const Axis& axis) {
      return backward ? ceil_div(axis.input + axis.pad, stride) - axis.pad / stride : axis.output;
    };
    const int64_t* dims = y.tensor.dims;
    const int64_t channels = ceil_div(dims[kC], S::kLanes), strips = ceil_div(cells(rows), S::kRun);
    const int64_t threads = dims[kN] * channels * dims[kD] * strips * cells(columns);
    if (threads > INT32_MAX - kThreads) return false;
    const Arguments arguments{line(1),
                              line(2),
                              strides_of(x.tensor),
                              strides_of(y.tensor),
                              strides_of(large.tensor),
                              Divisor(channels),
                              Divisor(cells(columns)),
                              Divisor(strips),
                              Divisor(dims[kD]),
                              int(threads),
                              large.tensor.nearest_layout() == Layout::kChannelsLast,
                              float(output.alpha),
                              float(output.beta),
                              int(std::max<int64_t>(dims[kC] - 2, 0))};
    launch_kernel(shape, arguments);
    return true;
  };
  auto with_window = [&](auto lanes, auto is_max) {
    using L = decltype(lanes);
    if (window == 2 && stride == 2) return run(Shape<L, 2, 2, is_max>{});
    if (window == 3 && stride == 2) return run(Shape<L, 3, 2, is_max>{});
    return window == 3 && stride == 1 && run(Shape<L, 3, 1, is_max>{});
  };
  auto with_mode = [&](auto lanes) {
    return pooling.mode == PoolingMode::kMax ? with_window(lanes, std::true_type{})
                                             : with_window(lanes, std::false_type{});
  };
  if (x.tensor.type == DataType::kFloat) return with_mode(Lanes<float, 1, false>{});
  auto with_lanes = [&](auto zero) {
    using T = decltype(zero);
    if (has_channel_fours(x) && has_channel_fours(y) && has_channel_fours(large) &&
        is_aligned(indices, 4 * sizeof(int32_t)))
      return with_mode(Lanes<T, 4, false>{});
    // Where pairs overlap, two threads write a channel, so neither may read it.
    return (x.tensor.dims[kC] % 2 == 0 || output.beta == 0) && with_mode(Lanes<T, 2, true>{});
  };
  return x.tensor.type == DataType::kHalf ? with_lanes(Half{}) : with_lanes(Bfloat16{});
}

}  // namespace convprim::gpu::strips
