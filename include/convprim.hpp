// convprim for C++17: tensors, and operations that size their results and manage the workspace. It is a header over
// the C API, and docs/cpp.md describes it. Every failure is a convprim::Error.
//
//   const auto x = convprim::Tensor::from({1, 1, 4}, {1, 2, 3, 4}), w = convprim::Tensor::from({1, 1, 2}, {10, 1});
//   const std::vector<float> y = convprim::conv(x.gpu(), w.gpu()).values();  // 12, 23, 34
#pragma once
#include <initializer_list>
#include <optional>
#include <type_traits>

#include "convprim/tensor.hpp"

namespace convprim {
inline namespace v1 {

// One number for all spatial axes, or one for each.
class PerAxis {
 public:
  PerAxis(int64_t all) : numbers_{all} {}
  PerAxis(std::initializer_list<int64_t> each) : numbers_(each) {}
  PerAxis(Shape each) : numbers_(std::move(each)) {}

  Shape of(const Tensor& tensor, const char* name) const {
    if (tensor.rank() < 3) detail::refuse("a tensor of " + std::to_string(tensor.rank()) + " axes has no spatial axis");
    const size_t axes = tensor.shape().size() - 2;
    if (numbers_.size() != 1 && numbers_.size() != axes) {
      detail::refuse(std::string(name) + " has " + std::to_string(numbers_.size()) + " numbers, but there are " +
                     std::to_string(axes) + " spatial axes");
    }
    return numbers_.size() == axes ? numbers_ : Shape(axes, numbers_[0]);
  }

 private:
  Shape numbers_;
};

struct Conv {
  PerAxis stride = 1, pad = 0, dilation = 1;
  int64_t groups = 1;
  std::optional<PerAxis> pad_after = {};  // by default as `pad`
  convprimAlgorithm_t algorithm = CONVPRIM_ALGO_AUTO;
  convprimMath_t math = CONVPRIM_MATH_DEFAULT;
  convprimConvolutionMode_t mode = CONVPRIM_MODE_CROSS_CORRELATION;
};

struct Pool {
  PerAxis window = 2;
  std::optional<PerAxis> stride = {};  // by default as `window`
  PerAxis pad = 0, dilation = 1;
  std::optional<PerAxis> pad_after = {};  // by default as `pad`
  bool ceil_mode = false;
  bool counts_padding = true;  // in an average
};

namespace detail {

// Where a Pool is expected, {2, 4} looks like a 2x4 window, and would be a window of 2 with a stride of 4. Overloads
// that take this keep it from compiling. Write Pool{{2, 4}} for the one, and Pool{2, 4} for the other.
template <size_t kCount>
using BareNumbers = const int64_t (&)[kCount];
template <size_t kCount>
using IfSeveral = std::enable_if_t<(kCount > 1), int>;

struct OptionalPool : std::optional<Pool> {
  using optional::optional;
  using optional::operator=;
  OptionalPool() = default;
  OptionalPool(const std::optional<Pool>& pool) : optional(pool) {}
  template <size_t kCount, IfSeveral<kCount> = 0>
  OptionalPool(BareNumbers<kCount>) = delete;  // write Pool{{2, 4}} for a 2x4 window
};

}  // namespace detail

struct Activation {
  convprimActivationMode_t mode = CONVPRIM_ACTIVATION_IDENTITY;
  std::optional<double> parameter = {};  // by default 6 for clipped ReLU, 0.01 for leaky ReLU and 1 for ELU
};
constexpr Activation kRelu{CONVPRIM_ACTIVATION_RELU};

// max_pool(activation(conv(x, w) + residual + bias)), where each part is optional.
struct Fusion {
  Tensor bias = {};
  Activation activation = {};
  detail::OptionalPool max_pool = {};
  Tensor residual = {};
};

// Where an operation puts its result: tensor = alpha * result + beta * tensor. Without a tensor it makes a new one.
struct Into {
  Tensor tensor;
  double alpha = 1, beta = 0;

  Into() = default;
  Into(Tensor tensor, double alpha = 1, double beta = 0) : tensor(std::move(tensor)), alpha(alpha), beta(beta) {}
};

namespace detail {

// The handle for tensors that must share a device. Absent ones are left out.
inline Handle& handle_for(const Tensor& first, std::initializer_list<const Tensor*> others) {
  auto place = [](int device) { return device == kHost ? "the host" : "GPU " + std::to_string(device); };
  for (const Tensor* other : others)
    if (*other && other->device() != first.device())
      refuse("one tensor is on " + place(first.device()) + ", but another is on " + place(other->device()));
  return Handle::of(first.device());
}

// A new tensor takes its type, device and layout from `like`.
inline Tensor output(const Into& into, const Shape& shape, const Tensor& like) {
  if (!into.tensor && into.beta != 0) refuse("beta is not 0, but there is no tensor to add to");
  if (!into.tensor) return Tensor(shape, like.type(), like.device(), like.layout());
  if (into.tensor.shape() != shape)
    refuse("the output is " + text(into.tensor.shape()) + ", but must be " + text(shape));
  return into.tensor;
}

inline ConvolutionDescriptor describe(const Conv& options, const Tensor& x) {
  const Shape before = options.pad.of(x, "pad"), after = options.pad_after.value_or(options.pad).of(x, "pad_after");
  const Shape stride = options.stride.of(x, "stride"), dilation = options.dilation.of(x, "dilation");
  ConvolutionDescriptor conv;
  check(convprimSetConvolutionDescriptor(conv, x.rank() - 2, before.data(), after.data(), stride.data(),
                                         dilation.data(), options.groups));
  check(convprimSetConvolutionMath(conv, options.math));
  check(convprimSetConvolutionMode(conv, options.mode));
  return conv;
}

inline PoolingDescriptor describe(const Pool& options, convprimPoolingMode_t mode, const Tensor& x) {
  const Shape window = options.window.of(x, "window"), stride = options.stride.value_or(options.window).of(x, "stride");
  const Shape before = options.pad.of(x, "pad"), after = options.pad_after.value_or(options.pad).of(x, "pad_after");
  const Shape dilation = options.dilation.of(x, "dilation");
  PoolingDescriptor pool;
  check(convprimSetPoolingDescriptor(pool, mode, x.rank() - 2, window.data(), before.data(), after.data(),
                                     stride.data(), dilation.data(), options.ceil_mode ? 1 : 0));
  return pool;
}

inline ActivationDescriptor describe(const Activation& options) {
  ActivationDescriptor activation;
  const double usual = options.mode == CONVPRIM_ACTIVATION_CLIPPED_RELU ? 6
                       : options.mode == CONVPRIM_ACTIVATION_LEAKY_RELU ? 0.01
                       : options.mode == CONVPRIM_ACTIVATION_ELU        ? 1
                                                                        : 0;
  check(convprimSetActivationDescriptor(activation, options.mode, options.parameter.value_or(usual)));
  return activation;
}

// A bias has one axis here, and the rank of its data in the C API.
inline TensorDescriptor describe_bias(const Tensor& bias, const Tensor& data) {
  if (bias.rank() != 1) refuse("a bias has one axis, but this one has " + std::to_string(bias.rank()));
  Shape dims(padded(data.shape()).size(), 1), strides = dims;
  dims[1] = bias.shape()[0], strides[1] = bias.strides()[0];
  return Tensor::wrap(bias.data(), dims, bias.type(), bias.device(), strides).descriptor();
}

inline Shape conv_shape(const Tensor& x, const Tensor& w, const ConvolutionDescriptor& conv) {
  Shape shape = x.shape();
  check(convprimGetConvolutionOutputDims(x.descriptor(), w.descriptor(), conv, shape.data()));
  return shape;
}

inline Shape pooled_shape(const PoolingDescriptor& pool, Shape shape) {
  check(convprimGetPoolingOutputDims(pool, Tensor::wrap(nullptr, shape).descriptor(), shape.data()));
  return shape;
}

inline void run_pass(convprimPass_t pass, const Tensor& x, const Tensor& w, const Tensor& y, const Conv& options,
                     const Into& into) {
  Handle& handle = handle_for(x, {&w, &y});
  const ConvolutionDescriptor conv = describe(options, x);
  size_t bytes = 0;
  check(convprimGetConvolutionWorkspaceSize(handle, pass, x.descriptor(), w.descriptor(), conv, y.descriptor(),
                                            options.algorithm, &bytes));
  auto run = [&](auto function, const Tensor& first, const Tensor& second, const Tensor& result) {
    check(function(handle, into.alpha, first.descriptor(), first.data(), second.descriptor(), second.data(), conv,
                   options.algorithm, handle.workspace(bytes), bytes, into.beta, result.descriptor(), result.data()));
  };
  if (pass == CONVPRIM_PASS_FORWARD) run(convprimConvolutionForward, x, w, y);
  if (pass == CONVPRIM_PASS_BACKWARD_DATA) run(convprimConvolutionBackwardData, w, y, x);
  if (pass == CONVPRIM_PASS_BACKWARD_FILTER) run(convprimConvolutionBackwardFilter, x, y, w);
}

inline convprimPoolingMode_t average_mode(const Pool& options) {
  return options.counts_padding ? CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING : CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING;
}

inline Tensor pool_forward(convprimPoolingMode_t mode, const Tensor& x, const Pool& options, const Into& into) {
  const PoolingDescriptor pool = describe(options, mode, x);
  Tensor y = output(into, pooled_shape(pool, x.shape()), x);
  check(convprimPoolingForward(handle_for(x, {&y}), pool, into.alpha, x.descriptor(), x.data(), into.beta,
                               y.descriptor(), y.data()));
  return y;
}

inline Tensor pool_backward(convprimPoolingMode_t mode, const Tensor& dy, const Tensor& x, const Pool& options,
                            const Into& into) {
  Tensor dx = output(into, x.shape(), x);
  check(convprimPoolingBackward(handle_for(dy, {&x, &dx}), describe(options, mode, x), into.alpha, dy.descriptor(),
                                dy.data(), x.descriptor(), x.data(), into.beta, dx.descriptor(), dx.data()));
  return dx;
}

}  // namespace detail

// ---- Convolution ----

inline Tensor conv(const Tensor& x, const Tensor& w, const Conv& options = {}, const Into& into = {}) {
  Tensor y = detail::output(into, detail::conv_shape(x, w, detail::describe(options, x)), x);
  detail::run_pass(CONVPRIM_PASS_FORWARD, x, w, y, options, into);
  return y;
}

inline Tensor conv_backward_data(const Tensor& dy, const Tensor& w, const Shape& x_shape, const Conv& options = {},
                                 const Into& into = {}) {
  Tensor dx = detail::output(into, x_shape, dy);
  detail::run_pass(CONVPRIM_PASS_BACKWARD_DATA, dx, w, dy, options, into);
  return dx;
}

// For a float gradient from 16-bit data, give a float tensor as `into`.
inline Tensor conv_backward_filter(const Tensor& dy, const Tensor& x, const Shape& w_shape, const Conv& options = {},
                                   const Into& into = {}) {
  Tensor dw = detail::output(into, w_shape, x);
  detail::run_pass(CONVPRIM_PASS_BACKWARD_FILTER, x, dw, dy, options, into);
  return dw;
}

// The first axis of w runs over x's channels, as in PyTorch.
inline Tensor conv_transpose(const Tensor& x, const Tensor& w, const Conv& options = {},
                             const PerAxis& output_padding = 0, const Into& into = {}) {
  Shape shape = x.shape();
  check(convprimGetConvolutionInputDims(x.descriptor(), w.descriptor(), detail::describe(options, x),
                                        output_padding.of(x, "output_padding").data(), shape.data()));
  return conv_backward_data(x, w, shape, options, into);
}

// Without pooling, the residual may be `into`.
inline Tensor fused_conv(const Tensor& x, const Tensor& w, const Conv& options, const Fusion& parts,
                         const Tensor& into = {}) {
  Handle& handle = detail::handle_for(x, {&w, &parts.bias, &parts.residual, &into});
  const ConvolutionDescriptor conv = detail::describe(options, x);
  Shape shape = detail::conv_shape(x, w, conv);
  const FusionDescriptor fusion;
  check(convprimSetFusionActivation(fusion, detail::describe(parts.activation)));
  if (parts.bias) check(convprimSetFusionBias(fusion, detail::describe_bias(parts.bias, x)));
  if (parts.residual) check(convprimSetFusionResidual(fusion, parts.residual.descriptor()));
  if (parts.max_pool) {
    const PoolingDescriptor pool = detail::describe(*parts.max_pool, CONVPRIM_POOLING_MAX, x);
    check(convprimSetFusionPooling(fusion, pool));
    shape = detail::pooled_shape(pool, shape);
  }
  Tensor y = detail::output(into, shape, x);
  size_t bytes = 0;
  check(convprimGetFusedConvolutionWorkspaceSize(handle, x.descriptor(), w.descriptor(), conv, fusion, y.descriptor(),
                                                 options.algorithm, &bytes));
  check(convprimFusedConvolutionForward(
      handle, 1, x.descriptor(), x.data(), w.descriptor(), w.data(), conv, options.algorithm, handle.workspace(bytes),
      bytes, fusion, parts.residual ? 1 : 0, parts.residual.data(), parts.bias.data(), y.descriptor(), y.data()));
  return y;
}

// ---- Bias, with one value per channel ----

// In place.
inline Tensor add_bias(const Tensor& y, const Tensor& bias) {
  check(convprimAddBias(detail::handle_for(y, {&bias}), 1, detail::describe_bias(bias, y), bias.data(), 1,
                        y.descriptor(), y.data()));
  return y;
}

inline Tensor bias_backward(const Tensor& dy, const Into& into = {}) {
  Tensor dbias = detail::output(into, {detail::padded(dy.shape())[1]}, dy);
  check(convprimBiasBackward(detail::handle_for(dy, {&dbias}), into.alpha, dy.descriptor(), dy.data(), into.beta,
                             detail::describe_bias(dbias, dy), dbias.data()));
  return dbias;
}

// ---- Activations. `into` may be an input. ----

inline Tensor activate(const Tensor& x, const Activation& activation, const Into& into = {}) {
  Tensor y = detail::output(into, x.shape(), x);
  check(convprimActivationForward(detail::handle_for(x, {&y}), detail::describe(activation), into.alpha, x.descriptor(),
                                  x.data(), into.beta, y.descriptor(), y.data()));
  return y;
}

inline Tensor activate_backward(const Tensor& dy, const Tensor& x, const Activation& activation,
                                const Into& into = {}) {
  Tensor dx = detail::output(into, x.shape(), x);
  check(convprimActivationBackward(detail::handle_for(dy, {&x, &dx}), detail::describe(activation), into.alpha,
                                   dy.descriptor(), dy.data(), x.descriptor(), x.data(), into.beta, dx.descriptor(),
                                   dx.data()));
  return dx;
}

inline Tensor relu(const Tensor& x, const Into& into = {}) { return activate(x, kRelu, into); }
// The forward output also serves as x.
inline Tensor relu_backward(const Tensor& dy, const Tensor& x, const Into& into = {}) {
  return activate_backward(dy, x, kRelu, into);
}

// ---- Pooling ----

inline Tensor max_pool(const Tensor& x, const Pool& options = {}, const Into& into = {}) {
  return detail::pool_forward(CONVPRIM_POOLING_MAX, x, options, into);
}
inline Tensor max_pool_backward(const Tensor& dy, const Tensor& x, const Pool& options = {}, const Into& into = {}) {
  return detail::pool_backward(CONVPRIM_POOLING_MAX, dy, x, options, into);
}
inline Tensor average_pool(const Tensor& x, const Pool& options = {}, const Into& into = {}) {
  return detail::pool_forward(detail::average_mode(options), x, options, into);
}
// Reads none of x's elements.
inline Tensor average_pool_backward(const Tensor& dy, const Tensor& x, const Pool& options = {},
                                    const Into& into = {}) {
  return detail::pool_backward(detail::average_mode(options), dy, x, options, into);
}

template <size_t kCount, detail::IfSeveral<kCount> = 0>
Tensor max_pool(const Tensor&, detail::BareNumbers<kCount>, const Into& = {}) = delete;  // a 2x4 window is {{2, 4}}
template <size_t kCount, detail::IfSeveral<kCount> = 0>
Tensor average_pool(const Tensor&, detail::BareNumbers<kCount>, const Into& = {}) = delete;  // a 2x4 window is {{2, 4}}
template <size_t kCount, detail::IfSeveral<kCount> = 0>
Tensor max_pool_backward(const Tensor&, const Tensor&, detail::BareNumbers<kCount>, const Into& = {}) = delete;
template <size_t kCount, detail::IfSeveral<kCount> = 0>
Tensor average_pool_backward(const Tensor&, const Tensor&, detail::BareNumbers<kCount>, const Into& = {}) = delete;

}  // namespace v1
}  // namespace convprim
