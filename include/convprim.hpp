// convprim for C++17: tensors, and operations that size their results and manage the workspace. It is a header over
// the C API, and docs/cpp.md describes it. Every failure is a convprim::Error.
//
//   const auto x = convprim::Tensor::from({1, 1, 4}, {1, 2, 3, 4}), w = convprim::Tensor::from({1, 1, 2}, {10, 1});
//   const std::vector<float> y = convprim::conv(x.gpu(), w.gpu()).values();  // 12, 23, 34
#pragma once
#include "convprim/fusion.hpp"
#include "convprim/norm.hpp"
#include "convprim/options.hpp"

namespace convprim {
inline namespace v1 {

namespace detail {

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
  Tensor y = detail::output_of_sums(into, detail::conv_shape(x, w, detail::describe(options, x)), x);
  detail::run_pass(CONVPRIM_PASS_FORWARD, x, w, y, options, into);
  return y;
}

inline Tensor conv_backward_data(const Tensor& dy, const Tensor& w, const Shape& x_shape, const Conv& options = {},
                                 const Into& into = {}) {
  Tensor dx = detail::output_of_sums(into, x_shape, dy);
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

inline Tensor global_average_pool(const Tensor& x, const Into& into = {}) {
  Shape shape = x.shape();
  for (size_t axis = 2; axis < shape.size(); ++axis) shape[axis] = 1;
  Tensor y = detail::output(into, shape, x);
  check(convprimGlobalAveragePoolingForward(detail::handle_for(x, {&y}), into.alpha, x.descriptor(), x.data(),
                                            into.beta, y.descriptor(), y.data()));
  return y;
}
inline Tensor global_average_pool_backward(const Tensor& dy, const Shape& x_shape, const Into& into = {}) {
  Tensor dx = detail::output(into, x_shape, dy);
  check(convprimGlobalAveragePoolingBackward(detail::handle_for(dy, {&dx}), into.alpha, dy.descriptor(), dy.data(),
                                             into.beta, dx.descriptor(), dx.data()));
  return dx;
}

// ---- Nearest upsampling ----

inline Tensor upsample(const Tensor& x, const PerAxis& factors, const Into& into = {}) {
  Shape shape = x.shape();
  size_t axis = 2;
  for (const int64_t factor : factors.of(x, "factors")) {
    if (factor < 1 || factor > INT64_MAX / shape[axis])
      detail::refuse("an upsampling's factor is " + std::to_string(factor));
    shape[axis++] *= factor;
  }
  Tensor y = detail::output(into, shape, x);
  check(convprimUpsampleForward(detail::handle_for(x, {&y}), into.alpha, x.descriptor(), x.data(), into.beta,
                                y.descriptor(), y.data()));
  return y;
}
inline Tensor upsample_backward(const Tensor& dy, const Shape& x_shape, const Into& into = {}) {
  Tensor dx = detail::output(into, x_shape, dy);
  check(convprimUpsampleBackward(detail::handle_for(dy, {&dx}), into.alpha, dy.descriptor(), dy.data(), into.beta,
                                 dx.descriptor(), dx.data()));
  return dx;
}

}  // namespace v1
}  // namespace convprim
