#include "harness/huge.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <stdexcept>

#include "harness/report.h"

namespace test {
namespace {

constexpr int64_t kPeriod = 262139;
constexpr int kSamples = 64, kLongSamples = 3;  // the latter where each is a sum over all pixels

// N, C and three spatial axes.
using Index = std::array<int64_t, 5>;
using Formula = std::function<double(const Index&)>;

Index widened(const Dims& numbers, int64_t filler) {
  Index index{numbers[0], numbers[1], filler, filler, filler};
  std::copy_backward(numbers.begin() + 2, numbers.end(), index.end());
  return index;
}
Index per_axis(Dims spatial, int64_t filler) {
  spatial.insert(spatial.begin(), 2, filler);
  return widened(spatial, filler);
}

class HugeTensor {
 public:
  HugeTensor(const Device& device, convprimDataType_t type, const Dims& dims, const Storage& storage, uint64_t seed)
      : device_(device),
        type_(type),
        rank_(dims.size()),
        dims_(widened(dims, 1)),
        strides_(widened(strides_of(dims, storage), 0)),
        descriptor_(describe_tensor(type, dims, strides_of(dims, storage))),
        buffer_(device, (offset(last()) + 1) * bytes_of(type)),
        pattern_(std::min(kPeriod, offset(last()) + 1)) {
    Random random(seed);
    Buffer::Image bytes(pattern_.size() * bytes_of(type));
    for (size_t i = 0; i < pattern_.size(); ++i) {
      pattern_[i] = float(random.between(-2, 2));
      encode(type, pattern_[i], &bytes[i * bytes_of(type)]);
    }
    buffer_.fill_with_nan();
    ok(convprimMemcpy(device, data(), bytes.data(), bytes.size()));
    for (size_t done = bytes.size(); done < buffer_.bytes(); done *= 2)
      ok(convprimMemcpy(device, data() + done, data(), std::min(done, buffer_.bytes() - done)));
  }

  convprimTensorDescriptor_t descriptor() const { return descriptor_; }
  char* data() const { return buffer_.data(); }
  int64_t size(int axis) const { return dims_[axis]; }
  void fill_with_nan() const { buffer_.fill_with_nan(); }
  // The value that the constructor wrote.
  double operator[](const Index& at) const { return pattern_[offset(at) % kPeriod]; }

  using Samples = std::vector<std::pair<Index, double>>;
  // The last element, the first, and others whose coordinates are often at an end.
  Samples sample(int count, const Formula& formula) const {
    Random random(1);
    Samples samples;
    for (int i = 0; i < count; ++i) {
      Index at = i == 1 ? Index{} : last();
      for (int64_t& coordinate : at)
        if (i > 1 && !random.one_in(4)) coordinate = random.between(0, coordinate);
      samples.emplace_back(at, formula(at));
    }
    return samples;
  }

  void expect_to_hold(const Samples& samples, const Tolerance& tolerance = {}) const {
    Values got({int64_t(samples.size()), 1, 1}), exact = got;
    for (size_t i = 0; i < samples.size(); ++i) {
      double element = 0;
      ok(convprimMemcpy(device_, &element, data() + offset(samples[i].first) * bytes_of(type_), bytes_of(type_)));
      got.data[i] = decode(type_, &element);
      exact.data[i] = samples[i].second;
    }
    const std::string wrong = mismatch(got, exact, type_, tolerance) + buffer_.damage();
    expect(wrong.empty(), "among the samples, " + wrong);
    expect(std::isfinite(sum()), "some elements were not written");
  }

 private:
  Index last() const {
    Index at = dims_;
    for (int64_t& coordinate : at) --coordinate;
    return at;
  }
  int64_t offset(const Index& at) const {
    return std::inner_product(at.begin(), at.end(), strides_.begin(), int64_t(0));
  }
  double sum() const {
    Dims dims(rank_, 1);
    dims[1] = dims_[1];
    const DeviceTensor sums(device_, type_ == kDouble ? kDouble : kFloat, dims);
    ok(convprimBiasBackward(device_, 1, descriptor_, data(), 0, sums.descriptor(), sums.data()));
    const Values values = sums.read();
    return std::accumulate(values.data.begin(), values.data.end(), 0.0);
  }

  Device device_;
  convprimDataType_t type_;
  size_t rank_;
  Index dims_, strides_;
  TensorDescriptor descriptor_;
  Buffer buffer_;
  std::vector<float> pattern_;
};

// Calls visit(index) for each index below `end` along the spatial axes. N and C are as in `at`.
template <class Visit>
void for_each_place(Index at, const Index& end, const Visit& visit) {
  for (at[2] = 0; at[2] < end[2]; ++at[2])
    for (at[3] = 0; at[3] < end[3]; ++at[3])
      for (at[4] = 0; at[4] < end[4]; ++at[4]) visit(at);
}

class HugeConvolution {
 public:
  HugeConvolution(const Device& device, const Case& c)
      : device_(device),
        case_(c),
        x_(device, c.type, c.x_dims(), c.x, 1),
        w_(device, c.w_type(), c.w_dims(), c.w, 2),
        y_(device, c.type, c.y_dims(), c.y, 3),
        conv_(c.describe()) {
    const Window full = c.expanded(c.size.size());
    taps_ = per_axis(full.filter, 1);
    stride_ = per_axis(full.stride, 1);
    dilation_ = per_axis(full.dilation, 1);
    pad_ = per_axis(full.pad, 0);
  }

  Coverage check(const std::string& prefix) const {
    const convprimPass_t pass = case_.pass.value_or(kForward);
    const HugeTensor& output = pass == kForward ? y_ : pass == kBackwardData ? x_ : w_;
    const HugeTensor &first = pass == kBackwardData ? w_ : x_, &second = pass == kForward ? w_ : y_;
    const auto function = pass == kForward        ? convprimConvolutionForward
                          : pass == kBackwardData ? convprimConvolutionBackwardData
                                                  : convprimConvolutionBackwardFilter;
    const auto samples = output.sample(pass == kBackwardFilter ? kLongSamples : kSamples, [&](const Index& at) {
      return pass == kForward ? forward(at) : pass == kBackwardData ? backward_data(at) : backward_filter(at);
    });
    const double length =
        case_.multiply_adds() / double(product(pass == kBackwardFilter ? case_.w_dims() : case_.y_dims()));
    Coverage coverage;
    for (const convprimAlgorithmResult_t& kernel : best_of_each_solver(prefix)) {
      with_note(kernel.kernel, [&] {
        const Buffer workspace(device_, kernel.workspace);
        workspace.fill_with_nan();
        output.fill_with_nan();
        ok(convprimSetConvolutionKernel(conv_, kernel.kernel));
        ok(function(device_, 1, first.descriptor(), first.data(), second.descriptor(), second.data(), conv_,
                    kernel.algorithm, workspace.data(), workspace.bytes(), 0, output.descriptor(), output.data()));
        // The bound of docs/api.md, on sums of products of variance 4.
        const Tolerance rounding{5e-6 * 2 * (4 * std::sqrt(length) + 12), 5e-6};
        output.expect_to_hold(samples, kernel.algorithm == CONVPRIM_ALGO_FFT ? rounding : Tolerance{});
        expect(workspace.damage().empty(), "the workspace's guards were overwritten");
      });
      ++coverage.runs[kernel.kernel];
    }
    return coverage;
  }

 private:
  std::vector<convprimAlgorithmResult_t> best_of_each_solver(const std::string& prefix) const {
    std::vector<convprimAlgorithmResult_t> listed(1024), best;
    int count = 0;
    ok(convprimListConvolutionKernels(device_, case_.pass.value_or(kForward), x_.descriptor(), w_.descriptor(), conv_,
                                      y_.descriptor(), SIZE_MAX, int(listed.size()), &count, listed.data()));
    std::set<std::string> solvers;
    for (int i = 0; i < std::min(count, int(listed.size())); ++i) {
      const std::string name = listed[i].kernel;
      if (listed[i].status == CONVPRIM_STATUS_SUCCESS && is_wanted(name, prefix) &&
          solvers.insert(name.substr(0, name.find('/'))).second)
        best.push_back(listed[i]);
    }
    return best;
  }

  // The product of the x that an output and a weight meet, and `other`.
  double times_x(const Index& output, const Index& weight, double other) const {
    Index at{output[0], output[1] / (case_.k / case_.groups) * w_.size(1) + weight[1]};
    for (int axis = 2; axis < 5; ++axis) {
      at[axis] = output[axis] * stride_[axis] + weight[axis] * dilation_[axis] - pad_[axis];
      if (at[axis] < 0 || at[axis] >= x_.size(axis)) return 0;
    }
    return x_[at] * other;
  }

  double forward(const Index& at) const {
    double sum = 0;
    for (int64_t c = 0; c < w_.size(1); ++c)
      for_each_place({at[1], c}, taps_, [&](const Index& weight) { sum += times_x(at, weight, w_[weight]); });
    return sum;
  }

  double backward_data(const Index& at) const {
    const int64_t group_k = case_.k / case_.groups, first_k = at[1] / w_.size(1) * group_k;
    double sum = 0;
    for (int64_t k = first_k; k < first_k + group_k; ++k)
      for_each_place({k, at[1] % w_.size(1)}, taps_, [&](const Index& weight) {
        Index output{at[0], k};
        for (int axis = 2; axis < 5; ++axis) {
          const int64_t distance = at[axis] + pad_[axis] - weight[axis] * dilation_[axis];
          output[axis] = distance / stride_[axis];
          if (distance < 0 || distance % stride_[axis] != 0 || output[axis] >= y_.size(axis)) return;
        }
        sum += y_[output] * w_[weight];
      });
    return sum;
  }

  double backward_filter(const Index& at) const {
    double sum = 0;
#pragma omp parallel for collapse(3) reduction(+ : sum)
    for (int64_t n = 0; n < y_.size(0); ++n)
      for (int64_t d = 0; d < y_.size(2); ++d)
        for (int64_t h = 0; h < y_.size(3); ++h)
          for (Index output{n, at[0], d, h, 0}; output[4] < y_.size(4); ++output[4])
            sum += times_x(output, at, y_[output]);
    return sum;
  }

  Device device_;
  Case case_;
  HugeTensor x_, w_, y_;
  Owned<convprimConvolutionDescriptor_t> conv_;
  Index taps_, stride_, dilation_, pad_;
};

void unless_out_of_memory(const Case& c, const std::function<void()>& body) {
  try {
    with_note("the huge case '" + c.text() + "'", body);
  } catch (const std::runtime_error& error) {
    const std::string what = error.what();
    if (what.find(convprimGetErrorString(CONVPRIM_STATUS_ALLOC_FAILED)) != 0)
      throw std::runtime_error("'" + c.text() + "': " + what);
    std::printf("Left out, for want of memory: %s\n", c.text().c_str());
  }
}

}  // namespace

Coverage check_huge(const Device& device, const Case& c, const std::string& prefix) {
  Coverage coverage;
  for (const convprimPass_t pass : {kForward, kBackwardData, kBackwardFilter}) {
    if (c.pass && pass != *c.pass) continue;
    Case one = c;
    one.pass = pass;
    one.float_dw = true;
    unless_out_of_memory(one, [&] {
      const Coverage ran = HugeConvolution(device, one).check(prefix);
      expect(ran.count() > 0 || !is_wanted("", prefix), "no solver takes it");
      coverage += ran;
    });
  }
  return coverage;
}

void check_huge_layers(const Device& device, const Case& c) {
  unless_out_of_memory(c, [&] {
    const Pool pool = c.pool.value_or(Pool{});
    const auto descriptor = pool.describe(c.size.size());
    const Index window = per_axis(pool.expanded(c.size.size()).filter, 1);
    const HugeTensor x(device, c.type, c.x_dims(), c.x, 1), y(device, c.type, pool.output_dims(c.x_dims()), c.x, 2);
    auto winner_of = [&](const Index& output) {
      std::optional<Index> best;
      for_each_place(output, window, [&](Index at) {
        for (int axis = 2; axis < 5; ++axis) at[axis] += output[axis] * window[axis];
        if (!best || x[at] > x[*best]) best = at;
      });
      return best.value_or(output);
    };
    auto gradient = [&](const Index& at) {
      Index output = at;
      for (int axis = 2; axis < 5; ++axis)
        if (output[axis] /= window[axis]; output[axis] >= y.size(axis)) return 0.0;
      return winner_of(output) == at ? y[output] : 0;
    };
    {
      const HugeTensor dx(device, c.type, c.x_dims(), c.x, 3);
      dx.fill_with_nan();
      ok(convprimPoolingBackward(device, descriptor, 1, y.descriptor(), y.data(), x.descriptor(), x.data(), 0,
                                 dx.descriptor(), dx.data()));
      dx.expect_to_hold(dx.sample(kSamples, gradient));
      dx.fill_with_nan();
      ok(convprimActivationForward(device, Activation{CONVPRIM_ACTIVATION_RELU}.describe(), 1, x.descriptor(), x.data(),
                                   0, dx.descriptor(), dx.data()));
      dx.expect_to_hold(dx.sample(kSamples, [&](const Index& at) { return std::max(x[at], 0.0); }));
    }
    y.fill_with_nan();
    ok(convprimPoolingForward(device, descriptor, 1, x.descriptor(), x.data(), 0, y.descriptor(), y.data()));
    y.expect_to_hold(y.sample(kSamples, [&](const Index& at) { return x[winner_of(at)]; }));

    const HugeTensor converted(device, c.type, c.x_dims(), c.y, 3);
    converted.fill_with_nan();
    ok(convprimTransformTensor(device, 1, x.descriptor(), x.data(), 0, converted.descriptor(), converted.data()));
    converted.expect_to_hold(converted.sample(kSamples, [&](const Index& at) { return x[at]; }));
  });
}

}  // namespace test
