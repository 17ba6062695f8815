// Part of convprim.hpp: convolutions with what surrounds them, which docs/fusion.md describes.
#pragma once
#include "norm.hpp"

namespace convprim {
inline namespace v1 {

// Each part is optional. A scale, shift or bias has a value for each channel, or the two axes N and C.
//
//   x' = pad(upsample(input_activation(input_scale * x + input_shift)))
//   y  = max_pool(activation(scale * conv(x', w) + residual + bias))
struct Fusion {
  Tensor bias = {};
  Activation activation = {};
  detail::OptionalPool max_pool = {};
  Tensor residual = {};
  Tensor scale = {};
  convprimResidualOrder_t residual_order = CONVPRIM_RESIDUAL_BEFORE_ACTIVATION;
  Tensor preactivation = {};  // is written

  Tensor input_scale = {}, input_shift = {};
  Activation input_activation = {};
  std::optional<PerAxis> upsampling = {};
  convprimPaddingMode_t padding = CONVPRIM_PADDING_ZEROS;

  // With a norm alone, the call writes the output's statistics.
  std::optional<Norm> norm = {};
  Statistics statistics = {};
  // With `norm_input` too, it does what norm_backward_sums does: it reads the statistics, writes `sums`, and gives dz.
  Tensor norm_input = {}, sums = {};
  // Without `norm_input`, this puts the derivative of `activation` at these values in the activation's place.
  Tensor saved = {};
  Tensor bias_gradient = {};  // is written by backward-filter

  // For 8-bit calls, packed floats: the filter's further scale for each channel of the output, and one element that
  // gets the largest magnitude of the results.
  Tensor filter_scales = {}, largest_magnitude = {};
};

namespace detail {

// A scale, shift or bias has the rank of its data in the C API.
inline OptionalDescriptor describe_per_channel(const Tensor& values, const Tensor& data) {
  if (!values) return OptionalDescriptor(values);
  if (values.rank() > 2)
    refuse("a scale, shift or bias has one or two axes, but this one has " + std::to_string(values.rank()));
  Shape dims(data.shape().size(), 1), strides = dims;
  std::copy(values.shape().begin(), values.shape().end(), dims.begin() + (2 - values.rank()));
  std::copy(values.strides().begin(), values.strides().end(), strides.begin() + (2 - values.rank()));
  return OptionalDescriptor(Tensor::wrap(values.data(), dims, values.type(), values.device(), strides));
}

// For what the C API takes by its address alone.
inline float* packed_floats(const Tensor& values, int64_t count, const std::string& name) {
  if (values && (values.type() != kFloat || values.shape() != Shape{count} || (count > 1 && values.strides()[0] != 1)))
    refuse(name + " must be " + std::to_string(count) + " packed floats on one axis");
  return static_cast<float*>(values.data());
}

// The parts that decide the output's shape. `like` has the data's rank.
inline FusionDescriptor describe_resampling(const Fusion& parts, const Tensor& like) {
  FusionDescriptor fusion;
  if (parts.upsampling)
    check(convprimSetFusionUpsampling(fusion, like.rank() - 2, parts.upsampling->of(like, "upsampling").data()));
  if (parts.max_pool) check(convprimSetFusionPooling(fusion, describe(*parts.max_pool, CONVPRIM_POOLING_MAX, like)));
  check(convprimSetFusionPaddingMode(fusion, parts.padding));
  return fusion;
}

inline void describe_norm(const Fusion& parts, const Tensor& output, const FusionDescriptor& fusion,
                          convprimFusionData_t& data) {
  if (!parts.norm) {
    if (parts.statistics.mean || parts.statistics.variance || parts.norm_input || parts.sums)
      refuse("the fusion has statistics, sums or a norm's input, but no norm");
    return;
  }
  const NormOver over(*parts.norm, output);
  if (parts.norm_input) {
    check(convprimSetFusionNormGradient(fusion, over, parts.norm_input.descriptor(), OptionalDescriptor(parts.saved)));
    data.normInput = parts.norm_input.data();
    data.norm = over.parameters(parts.statistics);
    data.sums = over.sums(parts.sums);
  } else {
    check(convprimSetFusionStatistics(fusion, over));
    data.mean = over.statistic(parts.statistics.mean, "mean");
    data.variance = over.statistic(parts.statistics.variance, "variance");
  }
}

// `into` is the one of x, w and y that the pass writes.
inline void run_fused(convprimPass_t pass, const Tensor& x, const Tensor& w, const Tensor& y, const Conv& options,
                      const Fusion& parts, const Into& into) {
  Handle& handle = handle_for(x, {&w, &y, &parts.bias, &parts.residual, &parts.scale, &parts.preactivation,
                                  &parts.input_scale, &parts.input_shift, &parts.norm_input, &parts.saved,
                                  &parts.bias_gradient, &parts.filter_scales, &parts.largest_magnitude});
  const FusionDescriptor fusion = describe_resampling(parts, x);
  convprimFusionData_t data{};
  data.alpha = into.alpha;
  data.beta = parts.residual ? 1 : into.beta;
  data.inputScale = parts.input_scale.data();
  data.inputShift = parts.input_shift.data();
  data.scale = parts.scale.data();
  data.z = parts.residual.data();
  data.bias = parts.bias.data();
  data.preactivation = parts.preactivation.data();
  data.saved = parts.saved.data();

  auto per_channel = [&](const Tensor& values) { return describe_per_channel(values, x); };
  if (parts.input_scale || parts.input_shift || parts.input_activation.mode != CONVPRIM_ACTIVATION_IDENTITY)
    check(convprimSetFusionInput(fusion, per_channel(parts.input_scale), per_channel(parts.input_shift),
                                 describe(parts.input_activation)));
  check(convprimSetFusionScale(fusion, per_channel(parts.scale)));
  check(convprimSetFusionBias(fusion, per_channel(parts.bias)));
  check(convprimSetFusionResidual(fusion, OptionalDescriptor(parts.residual)));
  check(convprimSetFusionResidualOrder(fusion, parts.residual_order));
  check(convprimSetFusionPreactivation(fusion, OptionalDescriptor(parts.preactivation)));
  if (parts.saved && !parts.norm_input) {
    check(convprimSetFusionActivationGradient(fusion, describe(parts.activation), parts.saved.descriptor()));
  } else if (parts.activation.mode != CONVPRIM_ACTIVATION_IDENTITY) {
    check(convprimSetFusionActivation(fusion, describe(parts.activation)));
  }
  describe_norm(parts, into.tensor, fusion, data);
  check(convprimSetFusionBiasGradient(fusion, per_channel(parts.bias_gradient)));
  data.biasGradient = parts.bias_gradient.data();
  check(convprimSetFusionFilterScales(fusion, parts.filter_scales ? 1 : 0));
  data.filterScales = packed_floats(parts.filter_scales, padded(into.tensor.shape())[1], "filter_scales");
  check(convprimSetFusionLargestMagnitude(fusion, parts.largest_magnitude ? 1 : 0));
  data.largestMagnitude = packed_floats(parts.largest_magnitude, 1, "largest_magnitude");

  const ConvolutionDescriptor conv = describe(options, x);
  const TensorDescriptor x_descriptor = x.descriptor(), w_descriptor = w.descriptor(), y_descriptor = y.descriptor();
  convprimAlgorithmResult_t kernel;
  check(convprimGetFusedKernel(handle, pass, x_descriptor, w_descriptor, conv, fusion, y_descriptor, options.algorithm,
                               SIZE_MAX, &kernel));
  check(convprimFusedConvolution(handle, pass, x_descriptor, x.data(), w_descriptor, w.data(), conv, options.algorithm,
                                 handle.workspace(kernel.workspace), kernel.workspace, fusion, &data, y_descriptor,
                                 y.data()));
}

}  // namespace detail

// Without pooling, an early residual may be `into`.
inline Tensor fused_conv(const Tensor& x, const Tensor& w, const Conv& options, const Fusion& parts,
                         const Tensor& into = {}) {
  Shape shape = x.shape();
  check(convprimGetFusedOutputDims(x.descriptor(), w.descriptor(), detail::describe(options, x),
                                   detail::describe_resampling(parts, x), shape.data()));
  Tensor y = detail::output_of_sums(into, shape, x);
  detail::run_fused(CONVPRIM_PASS_FORWARD, x, w, y, options, parts, y);
  return y;
}

// The input's parts apply to dy here, and x_shape is that before any upsampling.
inline Tensor fused_conv_backward_data(const Tensor& dy, const Tensor& w, const Shape& x_shape, const Conv& options,
                                       const Fusion& parts, const Tensor& into = {}) {
  Tensor dx = detail::output_of_sums(into, x_shape, dy);
  detail::run_fused(CONVPRIM_PASS_BACKWARD_DATA, dx, w, dy, options, parts, dx);
  return dx;
}

// Takes the parts that come before the convolution, and the bias's gradient.
inline Tensor fused_conv_backward_filter(const Tensor& dy, const Tensor& x, const Shape& w_shape, const Conv& options,
                                         const Fusion& parts, const Into& into = {}) {
  Tensor dw = detail::output(into, w_shape, x);
  detail::run_fused(CONVPRIM_PASS_BACKWARD_FILTER, x, dw, dy, options, parts, {dw, into.alpha, into.beta});
  return dw;
}

}  // namespace v1
}  // namespace convprim
