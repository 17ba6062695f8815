// convprim.hpp.
#include <thread>

#include "convprim.hpp"
#include "harness/harness.h"

namespace {

namespace cp = convprim;
using List = std::vector<float>;

cp::Tensor counting(const Device& device, const cp::Shape& shape) {
  List values(product(shape));
  std::iota(values.begin(), values.end(), 0);
  return cp::Tensor::from(shape, values).on(device.ordinal());
}

// Values are packed with the channels last.
cp::Tensor view_of(Values& values) {
  return cp::Tensor::wrap(values.data.data(), values.dims, cp::kDouble, cp::kHost, strides_of(values.dims, kNhwc));
}

std::string difference(const cp::Tensor& tensor, const Values& exact, const Tolerance& tolerance = {}) {
  if (tensor.shape() != exact.dims) return "the shape is " + to_text(tensor.shape());
  Values got(exact.dims);
  view_of(got).assign(tensor);
  return mismatch(got, exact, tensor.type(), tolerance);
}

// Small integers, on the host for the oracle and on the device.
struct Both {
  Values values;
  cp::Tensor tensor;

  Both(const Device& device, const Dims& dims, convprimDataType_t type, convprimLayout_t layout, Random& random)
      : values(random_values(dims, Data::kIntegers, type, random)), tensor(dims, type, device.ordinal(), layout) {
    tensor.assign(view_of(values));
  }
};

std::string refusal(const std::function<void()>& body) {
  try {
    body();
  } catch (const cp::Error& error) {
    return error.status() == CONVPRIM_STATUS_BAD_PARAM ? error.what() : "another status";
  }
  return "no exception";
}

}  // namespace

DEVICE_TEST("C++ views share their elements, and copies do not", "[cpp]") {
  const cp::Tensor all = counting(device, {2, 3, 4}), copy = all.on(all.device());
  CHECK(all.device() == device.ordinal());
  CHECK(all.strides() == Dims{12, 4, 1});
  const cp::Tensor part = all.slice(0, 1, 2).slice(2, 1, 4, 2);
  CHECK(part.offset() == 13);
  CHECK(part.values() == List{13, 15, 17, 19, 21, 23});
  CHECK(part.permute({0, 2, 1}).values() == List{13, 17, 21, 15, 19, 23});
  CHECK(part.cpu().strides() == Dims{6, 2, 1});
  CHECK(all.slice(0, 1, 1).values().empty());

  part.fill(-1);
  CHECK(all.reshape({24}).slice(0, 12, 16).values() == List{12, -1, 14, -1});
  CHECK(copy.reshape({24}).slice(0, 12, 16).values<double>() == std::vector<double>{12, 13, 14, 15});
  part.assign(cp::Tensor::full(part.shape(), 3, cp::kHalf), 2, 1);
  CHECK(part.values() == List(6, 5));

  const cp::Tensor last = copy.to(cp::kChannelsLast).to(cp::kBfloat16);
  CHECK(last.strides() == Dims{12, 1, 3});
  CHECK(last.cpu().layout() == cp::kChannelsLast);
  CHECK(last.values() == copy.values());
}

DEVICE_TEST("a C++ tensor outlives its source and its thread, and may wrap memory", "[cpp]") {
  cp::Tensor view;
  CHECK(!view);
  std::thread([&] { view = counting(device, {1, 1, 6}).slice(2, 4, 6); }).join();
  CHECK(view.values() == List{4, 5});

  const DeviceTensor own(device, kFloat, Values({1, 2, 3}, -2), kOdd);
  const auto wrapped = cp::Tensor::wrap(own.data(), own.dims(), kFloat, device.ordinal(), strides_of(own.dims(), kOdd));
  cp::relu(wrapped, wrapped);
  CHECK(own.mismatch(Values(own.dims(), 0)) == "");
}

DEVICE_TEST("C++ convolutions and their gradients match the oracle", "[cpp]") {
  Random random(1);
  const Case c = "n=2 c=4 k=6 groups=2 size=9x10 filter=3x2 stride=2x3 pad=1 after=0x2 dilation=1x2 flip";
  cp::Conv options{{2, 3}, 1, {1, 2}, 2, cp::PerAxis{0, 2}};
  options.mode = CONVPRIM_MODE_CONVOLUTION;
  for (const auto algorithm : {CONVPRIM_ALGO_AUTO, CONVPRIM_ALGO_DIRECT, CONVPRIM_ALGO_IM2COL, CONVPRIM_ALGO_FFT}) {
    options.algorithm = algorithm;
    const convprimDataType_t type = kTypes[algorithm % 4];
    const convprimLayout_t layout = algorithm % 2 == 0 ? cp::kChannelsLast : cp::kChannelsFirst;
    const Tolerance tolerance{algorithm == CONVPRIM_ALGO_FFT || algorithm == CONVPRIM_ALGO_AUTO ? 1e-4 : 0};
    const Both x(device, c.x_dims(), type, layout, random), w(device, c.w_dims(), type, layout, random);
    const Both dy(device, c.y_dims(), type, layout, random);
    const Both dw(device, c.w_dims(), type == kHalf ? kFloat : type, layout, random);

    const cp::Tensor y = cp::conv(x.tensor, w.tensor, options);
    CHECK(y.layout() == layout);
    CHECK(difference(y, oracle::forward(c, x.values, w.values), tolerance) == "");
    const Values dx = oracle::backward_data(c, w.values, dy.values);
    CHECK(difference(cp::conv_backward_data(dy.tensor, w.tensor, c.x_dims(), options), dx, tolerance) == "");
    CHECK(difference(cp::conv_transpose(dy.tensor, w.tensor, options, 1), dx, tolerance) == "");
    cp::conv_backward_filter(dy.tensor, x.tensor, c.w_dims(), options, {dw.tensor, 2, -1});
    CHECK(difference(dw.tensor, oracle::blend(2, oracle::backward_filter(c, x.values, dy.values), -1, dw.values),
                     tolerance) == "");
  }
}

DEVICE_TEST("C++ bias, activations, pooling and fusion match the oracle", "[cpp]") {
  Random random(2);
  const Case c = "n=2 c=3 k=5 size=7x8 filter=3 pad=1 activation=relu pool_filter=3 pool_stride=2 pool_pad=1 pool_ceil";
  cp::Pool pool{3, 2, 1};
  pool.ceil_mode = true;
  pool.counts_padding = false;
  auto make = [&](const Dims& dims) { return Both(device, dims, kFloat, cp::kChannelsFirst, random); };
  const Both x = make(c.x_dims()), w = make(c.w_dims()), z = make(c.y_dims()), dz = make(c.y_dims());
  const Both bias = make({1, c.k, 1, 1}), dy = make(c.pool->output_dims(c.y_dims()));
  const cp::Tensor flat_bias = bias.tensor.reshape({c.k});
  const Tolerance rounding{1e-4};

  CHECK(difference(cp::relu(z.tensor), oracle::activation_forward(c.activation, z.values)) == "");
  CHECK(difference(cp::relu_backward(dz.tensor, z.tensor),
                   oracle::activation_backward(c.activation, dz.values, z.values)) == "");
  CHECK(difference(cp::activate(z.tensor, {CONVPRIM_ACTIVATION_LEAKY_RELU, 0.5}),
                   oracle::activation_forward({CONVPRIM_ACTIVATION_LEAKY_RELU, 0.5}, z.values)) == "");
  CHECK(difference(cp::max_pool(z.tensor, pool), oracle::pooling_forward(*c.pool, z.values)) == "");
  CHECK(difference(cp::max_pool_backward(dy.tensor, z.tensor, pool),
                   oracle::pooling_backward(*c.pool, dy.values, z.values)) == "");
  const Pool mean = *c.with("pool=average_inside").pool;
  CHECK(difference(cp::average_pool(z.tensor, pool), oracle::pooling_forward(mean, z.values), rounding) == "");
  CHECK(difference(cp::average_pool_backward(dy.tensor, z.tensor, pool),
                   oracle::pooling_backward(mean, dy.values, z.values), rounding) == "");
  CHECK(difference(cp::bias_backward(z.tensor).reshape(bias.values.dims), oracle::bias_backward(z.values)) == "");

  const Values sum =
      oracle::add_bias(oracle::blend(1, oracle::forward(c, x.values, w.values), 1, z.values), bias.values);
  CHECK(difference(cp::fused_conv(x.tensor, w.tensor, {1, 1}, {flat_bias, cp::kRelu, pool, z.tensor}),
                   oracle::pooling_forward(*c.pool, oracle::activation_forward(c.activation, sum)), rounding) == "");
  CHECK(difference(cp::add_bias(cp::conv(x.tensor, w.tensor, {1, 1}, {z.tensor, 1, 1}), flat_bias), sum, rounding) ==
        "");
}

DEVICE_TEST("C++ mistakes throw, with a message", "[cpp]") {
  const cp::Tensor x = counting(device, {1, 2, 4, 4}), w = counting(device, {3, 2, 3, 3});
  CHECK(refusal([&] { cp::conv(x, w.slice(1, 0, 1)); }) ==
        "w has 1 input channels per group, but x has 2 channels in 1 group");
  CHECK(refusal([&] { cp::conv(x, w, {{1, 2, 3}}); }) == "stride has 3 numbers, but there are 2 spatial axes");
  CHECK(refusal([&] { cp::conv(x, w, {}, x); }) == "the output is 1x2x4x4, but must be 1x3x2x2");
  CHECK(refusal([&] { cp::conv(x, {}); }) == "a tensor has no axes: it was never given a shape");
  CHECK(refusal([&] { cp::max_pool(x.reshape({4, 8})); }) == "a tensor of 2 axes has no spatial axis");
  CHECK(refusal([&] { cp::relu(x, {{}, 1, 1}); }) == "beta is not 0, but there is no tensor to add to");
  CHECK(refusal([&] { cp::add_bias(x, w); }) == "a bias has one axis, but this one has 4");
  CHECK(refusal([&] { x.slice(1, 0, 3); }) == "axis 1 of 1x2x4x4 has no slice from 0 to 3 in steps of 1");
  CHECK(refusal([&] { x.permute({0, 1, 2, 2}); }) == "order is 0x1x2x2, but must name each of 4 axes");
  CHECK(refusal([&] { x.slice(3, 0, 2).reshape({16}); }) == "1x2x4x2 at strides 32x16x4x1 cannot be viewed as 16");
  CHECK(refusal([&] { x.assign(w.cpu()); }) == "y is 1x2x4x4, but x is 3x2x3x3");
  CHECK(refusal([&] { cp::Tensor::from({2, 2}, {1, 2, 3}); }) == "shape is 2x2, but there are 3 values");
  CHECK(refusal([&] { cp::Tensor::full({1, -2, 3}, 0); }) == "dims[1] is -2, but must be at least 1");
  if (device.is_gpu())
    CHECK(refusal([&] { cp::conv(x, w.cpu()); }) == "one tensor is on GPU 0, but another is on the host");
}

HOST_TEST("C++ activations have the usual parameters by default", "[cpp]") {
  const auto x = cp::Tensor::from({1, 1, 3}, {-100, 2, 9});
  auto values = [&](const cp::Activation& activation) { return cp::activate(x, activation).values(); };
  CHECK(values({CONVPRIM_ACTIVATION_CLIPPED_RELU}) == std::vector<float>{0, 2, 6});
  CHECK(values({CONVPRIM_ACTIVATION_CLIPPED_RELU, 1}) == std::vector<float>{0, 1, 1});
  CHECK(values({CONVPRIM_ACTIVATION_LEAKY_RELU, 0}) == std::vector<float>{0, 2, 9});
  cp::Activation assigned;
  for (const auto mode : {CONVPRIM_ACTIVATION_LEAKY_RELU, CONVPRIM_ACTIVATION_ELU}) {
    assigned.mode = mode;
    CHECK(std::abs(values(assigned)[0] + 1) < 1e-6);
  }
}

// Whether an expression in a tensor x compiles.
#define COMPILES(...) compiles([](const auto& x) -> decltype(void(__VA_ARGS__)) {})
template <class Use>
constexpr bool compiles(Use /*use*/) {
  return std::is_invocable_v<Use, cp::Tensor>;
}

HOST_TEST("bare numbers that look like a C++ pooling window do not compile", "[cpp]") {
  CHECK(!COMPILES(cp::average_pool(x, {2, 4})));
  CHECK(!COMPILES(cp::max_pool(x, {2, 4, 1}, x)));
  CHECK(!COMPILES(cp::max_pool_backward(x, x, {2, 4})));
  CHECK(!COMPILES(cp::average_pool_backward(x, x, {2, 4})));
  CHECK(!COMPILES(cp::Fusion{x, cp::kRelu, {{2, 4}}}));
  CHECK(COMPILES(cp::Fusion{x, cp::kRelu, cp::Pool{{2, 4}}}));
  CHECK(COMPILES(cp::Fusion{x, cp::kRelu, std::optional<cp::Pool>()}));
  CHECK(COMPILES(cp::Fusion{x, cp::kRelu, std::nullopt}));
  const auto image = cp::Tensor::full({1, 1, 8, 8}, 1);
  CHECK(cp::average_pool(image, {{2, 4}}).shape() == cp::Shape{1, 1, 4, 2});
  CHECK(cp::average_pool(image, cp::Pool{2, 4}).shape() == cp::Shape{1, 1, 2, 2});
  CHECK(cp::average_pool(image, {{2, 4}, 1}).shape() == cp::Shape{1, 1, 7, 5});
  CHECK(cp::average_pool(image, {4}).shape() == cp::Shape{1, 1, 2, 2});
}
