#include "harness/oracle.h"

#include <algorithm>
#include <cmath>

namespace test::oracle {
namespace {

constexpr double kWorthThreads = 3e7;  // multiply-adds
constexpr int64_t kPadding = -1, kBeyondPadding = -2;

// Which pixel of an input image each tap of each output pixel reads.
class Taps {
 public:
  Taps(const Window& window, const Dims& input_dims, const Dims& output_dims) {
    const size_t rank = input_dims.size() - 2;
    const Window full = window.expanded(rank);
    for (size_t i = 0; i < rank; ++i)
      axes_[3 - rank + i] = {input_dims[2 + i], output_dims[2 + i], full.filter[i], full.stride[i],
                             full.dilation[i],  full.pad[i],        full.after[i]};
  }
  int64_t count() const { return axes_[0].taps * axes_[1].taps * axes_[2].taps; }

  // Per tap: a pixel, kPadding or kBeyondPadding.
  std::vector<int64_t> of(int64_t output) const {
    const Axis &d = axes_[0], &h = axes_[1], &w = axes_[2];
    const int64_t o = output / w.output / h.output, p = output / w.output % h.output, q = output % w.output;
    std::vector<int64_t> pixels;
    pixels.reserve(count());
    for (int64_t t = 0; t < d.taps; ++t)
      for (int64_t r = 0; r < h.taps; ++r)
        for (int64_t s = 0; s < w.taps; ++s) {
          const int64_t plane = d.read(o, t), row = h.read(p, r), column = w.read(q, s);
          const int64_t least = std::min({plane, row, column});
          pixels.push_back(least < 0 ? least : (plane * h.input + row) * w.input + column);
        }
    return pixels;
  }

 private:
  struct Axis {
    int64_t input = 1, output = 1, taps = 1, stride = 1, dilation = 1, before = 0, after = 0;

    int64_t read(int64_t index, int64_t tap) const {
      const int64_t position = index * stride + tap * dilation - before;
      return position >= input + after ? kBeyondPadding : position < 0 || position >= input ? kPadding : position;
    }
  };
  Axis axes_[3];
};

// Calls visit(x offset, w offset, y offset) for each run of c / groups products, for the given output pixels (counted
// through the batch) and filters.
template <class Visit>
void for_each_run(const Case& c, int64_t first_pixel, int64_t end_pixel, int64_t first_k, int64_t end_k, Visit visit) {
  const Taps taps(c, c.x_dims(), c.y_dims());
  const int64_t inputs = product(c.size), outputs = product(c.y_dims(), 2), count = taps.count();
  const int64_t group_c = c.c / c.groups, group_k = c.k / c.groups;
  std::vector<int64_t> first_channel(c.k);
  for (int64_t k = first_k; k < end_k; ++k) first_channel[k] = k / group_k * group_c;
  for (int64_t pixel = first_pixel; pixel < end_pixel; ++pixel) {
    const std::vector<int64_t> read = taps.of(pixel % outputs);
    for (int64_t tap = 0; tap < count; ++tap) {
      if (read[tap] < 0) continue;
      const int64_t x = (pixel / outputs * inputs + read[tap]) * c.c, weight = c.flip ? count - 1 - tap : tap;
      for (int64_t k = first_k; k < end_k; ++k)
        visit(x + first_channel[k], (k * count + weight) * group_c, pixel * c.k + k);
    }
  }
}

// Splits [0, count) among threads.
void in_parallel(const Case& c, int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t parts = c.multiply_adds() > kWorthThreads ? std::min<int64_t>(count, 16) : 1;
#pragma omp parallel for schedule(dynamic) if (parts > 1)
  for (int64_t part = 0; part < parts; ++part) body(count * part / parts, count * (part + 1) / parts);
}

void add_scaled(double* to, double scale, const double* from, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] += scale * from[i];
}

struct Point {
  double value, slope;
};

Point evaluate(const Activation& activation, double x) {
  const double a = activation.parameter, sigmoid = 1 / (1 + std::exp(-x)), below = std::erfc(-x / std::sqrt(2.0)) / 2;
  switch (activation.mode) {
    case CONVPRIM_ACTIVATION_RELU:
      return x <= 0 ? Point{0, 0} : Point{x, 1};
    case CONVPRIM_ACTIVATION_LEAKY_RELU:
      return x > 0 ? Point{x, 1} : Point{a * x, a};
    case CONVPRIM_ACTIVATION_CLIPPED_RELU:
      return x <= 0 ? Point{0, 0} : x >= a ? Point{a, 0} : Point{x, 1};
    case CONVPRIM_ACTIVATION_SIGMOID:
      return {sigmoid, sigmoid * (1 - sigmoid)};
    case CONVPRIM_ACTIVATION_TANH:
      return {std::tanh(x), 1 - std::tanh(x) * std::tanh(x)};
    case CONVPRIM_ACTIVATION_ELU:
      return x > 0 ? Point{x, 1} : Point{a * std::expm1(x), a * std::exp(x)};
    case CONVPRIM_ACTIVATION_SILU:
      return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
    case CONVPRIM_ACTIVATION_GELU:
      return {x * below, below + x * std::exp(-x * x / 2) / std::sqrt(2 * M_PI)};
    case CONVPRIM_ACTIVATION_GELU_TANH: {
      const double root = std::sqrt(2 / M_PI), t = std::tanh(root * (x + 0.044715 * x * x * x));
      return {x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) / 2 * root * (1 + 3 * 0.044715 * x * x)};
    }
    case CONVPRIM_ACTIVATION_HARDSIGMOID:
      return {x <= -3 ? 0 : x >= 3 ? 1 : x / 6 + 0.5, std::abs(x) < 3 ? 1.0 / 6 : 0};
    case CONVPRIM_ACTIVATION_HARDSWISH:
      return {x <= -3 ? 0 : x >= 3 ? x : x * (x + 3) / 6, x <= -3 ? 0 : x < 3 ? x / 3 + 0.5 : 1};
    case CONVPRIM_ACTIVATION_MISH: {
      const double t = std::tanh(std::log1p(std::exp(x)));
      return {x * t, t + x * (1 - t * t) * sigmoid};
    }
    default:
      return {x, 1};
  }
}

// One channel of one pooling window.
struct Pooled {
  int64_t output;                    // the index into y
  const std::vector<int64_t>& read;  // per tap
  int64_t origin, step;              // pixel i of this image and channel is x[origin + i * step]

  int64_t input(int64_t tap) const { return origin + read[tap] * step; }
  // As in PyTorch, the first maximum wins, or the last NaN.
  int32_t winner(const Values& x) const {
    int32_t best = -1;
    for (int32_t tap = 0; tap < int32_t(read.size()); ++tap)
      if (read[tap] >= 0 && (best < 0 || x.data[input(tap)] > x.data[input(best)] || std::isnan(x.data[input(tap)])))
        best = tap;
    return best;
  }
  double divisor(const Pool& pool) const {
    const int64_t least = pool.mode == CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING ? kPadding : 0;
    return std::max(1.0, double(std::count_if(read.begin(), read.end(), [&](int64_t at) { return at >= least; })));
  }
};

void for_each_window(const Pool& pool, const Dims& x_dims, const std::function<void(const Pooled&)>& visit) {
  const Dims y_dims = pool.output_dims(x_dims);
  const Taps taps(pool, x_dims, y_dims);
  const int64_t channels = x_dims[1], inputs = product(x_dims, 2), outputs = product(y_dims, 2);
  for (int64_t pixel = 0; pixel < x_dims[0] * outputs; ++pixel) {
    const std::vector<int64_t> read = taps.of(pixel % outputs);
    for (int64_t c = 0; c < channels; ++c)
      visit({pixel * channels + c, read, pixel / outputs * inputs * channels + c, channels});
  }
}

}  // namespace

Values forward(const Case& c, const Values& x, const Values& w) {
  Values y(c.y_dims());
  const int64_t length = c.c / c.groups;
  in_parallel(c, c.n * y.pixels(), [&](int64_t first, int64_t end) {
    for_each_run(c, first, end, 0, c.k, [&](int64_t x_at, int64_t w_at, int64_t y_at) {
      const double *input = &x.data[x_at], *weight = &w.data[w_at];
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < length; ++i) sum += input[i] * weight[i];
      y.data[y_at] += sum;
    });
  });
  return y;
}

Values backward_data(const Case& c, const Values& w, const Values& dy) {
  Values dx(c.x_dims());
  const int64_t length = c.c / c.groups;
  in_parallel(c, c.n, [&](int64_t first, int64_t end) {
    for_each_run(c, first * dy.pixels(), end * dy.pixels(), 0, c.k, [&](int64_t x_at, int64_t w_at, int64_t y_at) {
      add_scaled(&dx.data[x_at], dy.data[y_at], &w.data[w_at], length);
    });
  });
  return dx;
}

Values backward_filter(const Case& c, const Values& x, const Values& dy) {
  Values dw(c.w_dims());
  const int64_t length = c.c / c.groups;
  in_parallel(c, c.k, [&](int64_t first, int64_t end) {
    for_each_run(c, 0, c.n * dy.pixels(), first, end, [&](int64_t x_at, int64_t w_at, int64_t y_at) {
      add_scaled(&dw.data[w_at], dy.data[y_at], &x.data[x_at], length);
    });
  });
  return dw;
}

Values blend(double alpha, Values result, double beta, const Values& prior) {
  for (size_t i = 0; i < result.data.size(); ++i)
    result.data[i] = alpha * result.data[i] + (beta == 0 ? 0 : beta * prior.data[i]);
  return result;
}

Values add_bias(Values y, const Values& bias) {
  for (size_t i = 0; i < y.data.size(); ++i) y.data[i] += bias.data[i % bias.data.size()];
  return y;
}

Values bias_backward(const Values& dy) {
  Dims dims(dy.dims.size(), 1);
  dims[1] = dy.channels();
  Values sums(dims);
  for (size_t i = 0; i < dy.data.size(); ++i) sums.data[i % sums.data.size()] += dy.data[i];
  return sums;
}

Values activation_forward(const Activation& activation, Values x) {
  if (activation.mode == CONVPRIM_ACTIVATION_IDENTITY) return x;
  for (double& value : x.data) value = evaluate(activation, value).value;
  return x;
}

Values activation_backward(const Activation& activation, Values dy, const Values& x) {
  for (size_t i = 0; i < dy.data.size(); ++i) dy.data[i] *= evaluate(activation, x.data[i]).slope;
  return dy;
}

Values pooling_forward(const Pool& pool, const Values& x, std::vector<int32_t>* winners) {
  Values y(pool.output_dims(x.dims));
  for_each_window(pool, x.dims, [&](const Pooled& window) {
    double& result = y.data[window.output];
    if (pool.mode == CONVPRIM_POOLING_MAX) {
      const int32_t winner = window.winner(x);
      result = winner < 0 ? -double(INFINITY) : x.data[window.input(winner)];
      if (winners != nullptr) winners->push_back(winner);
      return;
    }
    for (int64_t tap = 0; tap < int64_t(window.read.size()); ++tap)
      if (window.read[tap] >= 0) result += x.data[window.input(tap)];
    result /= window.divisor(pool);
  });
  return y;
}

Values pooling_backward(const Pool& pool, const Values& dy, const Values& x) {
  Values dx(x.dims);
  for_each_window(pool, x.dims, [&](const Pooled& window) {
    if (pool.mode == CONVPRIM_POOLING_MAX) {
      if (const int32_t winner = window.winner(x); winner >= 0) dx.data[window.input(winner)] += dy.data[window.output];
      return;
    }
    const double share = dy.data[window.output] / window.divisor(pool);
    for (int64_t tap = 0; tap < int64_t(window.read.size()); ++tap)
      if (window.read[tap] >= 0) dx.data[window.input(tap)] += share;
  });
  return dx;
}

}  // namespace test::oracle
