// The norms and the fused calls of convprim.hpp. The fused calls are held against the same steps called one by one.
#include "convprim.hpp"
#include "harness/harness.h"

namespace {

namespace cp = convprim;
using List = std::vector<double>;

class Maker {
 public:
  explicit Maker(const Device& device) : device_(device.ordinal()) {}

  cp::Tensor random(const cp::Shape& shape) {
    List values(product(shape));
    for (double& value : values) value = random_.normal();
    return of(shape, values);
  }
  cp::Tensor of(const cp::Shape& shape, const List& values) const {
    return cp::Tensor::from(shape, values).on(device_);
  }
  cp::Tensor blank(const cp::Shape& shape) const { return cp::Tensor::full(shape, NAN, kDouble, device_); }

 private:
  int device_;
  Random random_{1};
};

bool near(const cp::Tensor& got, const List& exact) {
  const List values = got.values<double>();
  return std::equal(values.begin(), values.end(), exact.begin(), exact.end(),
                    [](double a, double b) { return std::abs(a - b) < 1e-9; });
}
bool near(const cp::Tensor& got, const cp::Tensor& exact) {
  return got.shape() == exact.shape() && near(got, exact.values<double>());
}

std::string refusal(const std::function<void()>& call) try {
  call();
  return "no refusal";
} catch (const cp::Error& error) {
  return error.what();
}

}  // namespace

DEVICE_TEST("C++ norms, upsampling and global pooling give the values worked by hand", "[cpp][norm]") {
  Maker make(device);
  const cp::Tensor x = make.of({2, 2}, {1, 10, 3, 20});
  const cp::Norm norm{CONVPRIM_NORM_BATCH, make.of({2}, {2, 3}), make.of({2}, {1, 0}), cp::kRelu, 1, 0};
  const cp::Statistics statistics = cp::norm_statistics(x, norm), running{make.of({2}, {0, 5}), make.of({2}, {6, 0})};
  CHECK(near(statistics.mean, {2, 15}));
  CHECK(near(statistics.variance, {1, 25}));
  CHECK(near(cp::normalize(x, norm), {0, 0, 3, 3}));
  CHECK(near(cp::norm_apply(x, norm, statistics, x), {0, 7, 6, 23}));
  CHECK(cp::norm_statistics(make.random({2, 4, 3, 5}), {CONVPRIM_NORM_LAYER}).mean.shape() == cp::Shape{2, 3, 5});

  // Two values are always normalised to -1 and 1, so x has no gradient but the skip's.
  const cp::NormGradients gradients{make.blank({2}), make.blank({2}), make.blank({2})};
  CHECK(near(cp::norm_backward(x, x, norm, statistics, gradients, {}, x), x));
  CHECK(near(gradients.weight, {3, 20}));
  CHECK(near(gradients.input_sum, {4, 30}));

  cp::update_running_statistics({{statistics, running, 2, 0.5}});
  CHECK(near(running.variance, {4, 25}));
  const cp::BatchNormFold fold{norm, running, make.blank({2}), make.blank({2})};
  cp::fold_batch_norms({fold});
  CHECK(near(fold.scale, {1, 0.6}));
  CHECK(near(fold.shift, {0, -6}));

  const cp::Tensor row = make.of({1, 1, 2}, {1, 4});
  CHECK(near(cp::upsample(row, 2), {1, 1, 4, 4}));
  CHECK(near(cp::upsample_backward(row, {1, 1, 1}), List{5}));
  CHECK(near(cp::global_average_pool(row), List{2.5}));
  CHECK(near(cp::global_average_pool_backward(make.of({1, 1, 1}, {6}), {1, 1, 2}), {3, 3}));
}

DEVICE_TEST("C++ fused calls are their steps", "[cpp][norm]") {
  Maker make(device);
  const cp::Tensor x = make.random({2, 3, 4, 4}), w = make.random({4, 3, 3, 3}), dy = make.random({2, 4, 8, 8});
  const cp::Conv conv{1, 1};
  cp::Fusion before;
  before.input_shift = make.random({3});
  before.input_activation = cp::kRelu;
  before.upsampling = 2;
  const cp::Tensor input = cp::upsample(cp::relu(cp::add_bias(x.on(x.device()), before.input_shift)), 2);
  CHECK(near(cp::fused_conv_backward_filter(dy, x, w.shape(), conv, before),
             cp::conv_backward_filter(dy, input, w.shape(), conv)));

  cp::Fusion forward = before;
  forward.scale = cp::Tensor::full({2, 4}, 3, kDouble, x.device());
  forward.norm = {CONVPRIM_NORM_GROUP, make.random({4}), make.random({4}), cp::kRelu, 2};
  forward.statistics = {make.blank({2, 2}), make.blank({2, 2})};
  const cp::Tensor y = cp::fused_conv(x, w, conv, forward);
  CHECK(near(y, cp::conv(input, w, conv, {make.blank(y.shape()), 3})));
  CHECK(near(forward.statistics.variance, cp::norm_statistics(y, *forward.norm).variance));

  const cp::Tensor next = make.random({4, 4, 3, 3}), plain = cp::conv_backward_data(dy, next, y.shape(), conv);
  cp::Fusion backward;
  backward.norm = forward.norm;
  backward.statistics = forward.statistics;
  backward.norm_input = y;
  backward.sums = make.blank({2, 2, 4});
  const cp::Tensor dz = cp::fused_conv_backward_data(dy, next, y.shape(), conv, backward);
  CHECK(near(backward.sums, cp::norm_backward_sums(plain, y, *forward.norm, forward.statistics)));
  cp::Norm linear = *forward.norm;
  linear.activation = {};
  CHECK(near(cp::norm_backward_apply(dz, y, linear, forward.statistics, backward.sums),
             cp::norm_backward(plain, y, *forward.norm, forward.statistics)));

  cp::Fusion gradient{{}, cp::kRelu};
  gradient.saved = y;
  CHECK(near(cp::fused_conv_backward_data(dy, next, y.shape(), conv, gradient), cp::relu_backward(plain, y)));
}

HOST_TEST("C++ norms refuse arrays that the C API could not check", "[cpp][norm]") {
  Maker make(device);
  const cp::Tensor x = make.random({2, 3, 4});
  auto with_weight = [&](const cp::Tensor& weight) {
    cp::normalize(x, {CONVPRIM_NORM_BATCH, weight, make.random({3})});
  };
  CHECK(refusal([&] { with_weight(make.random({2})); }) == "weight has 2 values, but needs 3");
  CHECK(refusal([&] { with_weight(make.random({6}).slice(0, 0, 6, 2)); }) == "weight is not packed");
  CHECK(refusal([&] {
          cp::norm_apply(x, {}, {make.random({3}).to(kFloat), make.random({3})});
        }) == "mean does not have the type that goes with the other tensors");
  CHECK(refusal([&] { cp::upsample(x, 0); }) == "an upsampling's factor is 0");
}

DEVICE_TEST("C++ tensors carry their quantization through calls and copies", "[cpp][quantized]") {
  const Maker make(device);
  const cp::Tensor x = make.of({1, 1, 4}, {-1, 0.5, 2, 3}).to(cp::kUint8, {0.5, 10});
  const cp::Tensor w = make.of({2, 1, 2}, {1, 2, -1, 1}).to(cp::kInt8, {0.25});
  CHECK(x.cpu().with({1, 0}).values<double>() == List{8, 11, 14, 16});
  CHECK(x.slice(2, 1, 3).values<double>() == List{0.5, 2});
  CHECK(cp::max_pool(x).values<double>() == List{0.5, 3});
  CHECK(cp::conv(x, w).type() == kFloat);
  CHECK(cp::conv(x, w).values<double>() == List{0, 4.5, 8, 1.5, 1.5, 1});

  cp::Fusion parts{make.of({2}, {-2, 0}).to(kFloat), cp::kRelu};
  parts.filter_scales = make.of({2}, {1, 3}).to(kFloat);
  parts.largest_magnitude = make.blank({1}).to(kFloat);
  const cp::Tensor y = cp::Tensor({1, 2, 3}, cp::kInt8, device.ordinal()).with({1, -5});
  CHECK(cp::fused_conv(x, w, {}, parts, y).values<double>() == List{0, 2, 6, 4, 4, 3});
  CHECK(parts.largest_magnitude.values<double>() == List{6});
  parts.filter_scales = make.of({2}, {1, 3});
  CHECK(refusal([&] { cp::fused_conv(x, w, {}, parts); }) == "filter_scales must be 2 packed floats on one axis");
}

DEVICE_TEST("C++ backward-filter gives the bias's gradient too", "[cpp][fusion]") {
  Maker make(device);
  const cp::Tensor x = make.random({2, 3, 9}), dy = make.random({2, 4, 7});
  cp::Fusion parts;
  parts.bias_gradient = make.blank({4});
  CHECK(near(cp::fused_conv_backward_filter(dy, x, {4, 3, 3}, {}, parts), cp::conv_backward_filter(dy, x, {4, 3, 3})));
  CHECK(near(parts.bias_gradient, cp::bias_backward(dy)));
}
