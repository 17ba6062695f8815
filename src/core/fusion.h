// The parts of a fused call, where they are more than an Epilogue and pooling.
//
//   x'  = pad(upsample(input_activation(input_scale * x + input_shift)))
//   u   = alpha * scale * conv(x', w) + bias (+ beta * residual)          `preactivation` gets this
//   out = activation(u), or u * activation'(saved)  (+ beta * residual, if it is late)
//
// and then pooling, and then a norm's statistics or the first half of its gradient. Backward-filter may also sum dy.
#pragma once
#include <optional>

#include "core/call.h"
#include "core/norm.h"
#include "core/resampling.h"

namespace convprim {

// A Problem that goes with this has the caller's x, and the axes of x'.
struct Fusion {
  std::optional<Tensor> input_scale, input_shift;
  Activation<double> input_activation;
  Resampling resampling;

  std::optional<Tensor> scale, bias, residual, preactivation;
  bool residual_is_late = false;
  Activation<double> activation;
  std::optional<Tensor> saved, norm_input;
  std::optional<Norm> norm;  // its gradient with a norm_input, and else its statistics
  std::optional<Tensor> bias_gradient;

  bool transforms_input() const {
    return input_scale || input_shift || input_activation.mode != ActivationMode::kIdentity;
  }
  bool scales_each_image() const { return scale && scale->dims[kN] > 1; }
  bool biases_each_image() const { return bias && bias->dims[kN] > 1; }
  // Whether the scale must be copied before an Epilogue can point to it.
  bool converts_scale() const {
    return scale && !scales_each_image() && (element_bytes(scale->type) == 2 || !scale->has_unit_stride(kC));
  }
  bool transforms_each_image() const {
    return (input_scale && input_scale->dims[kN] > 1) || (input_shift && input_shift->dims[kN] > 1);
  }
  // The one that the store applies, or whose derivative it takes.
  const Activation<double>& stored_activation() const { return norm_input ? norm->activation : activation; }
  bool differentiates() const { return saved || norm_input; }
  bool finds_statistics() const { return norm && !norm_input; }
  // Calls visit(tensor) for those of the output's shape.
  template <class Visit>
  void for_each_companion(Visit visit) const {
    for (const auto* tensor : {&residual, &preactivation, &saved, &norm_input})
      if (*tensor) visit(**tensor);
  }
  bool has_other_strides(const Tensor& output) const {
    bool differs = false;
    for_each_companion([&](const Tensor& tensor) { differs |= !tensor.same_strides(output); });
    return differs;
  }
  // Those after the convolution that an Epilogue cannot describe. No kernel takes a scale for each image.
  unsigned parts(const Tensor& output) const {
    return (finds_statistics() ? kStatistics : 0U) | (preactivation ? kPreactivation : 0U) |
           (differentiates() ? kGradient : 0U) | (residual_is_late ? kLateResidual : 0U) |
           (bias_gradient ? kBiasGradient : 0U) | (biases_each_image() ? kImageBias : 0U) |
           (has_other_strides(output) ? kOtherStrides : 0U);
  }
  bool is_epilogue(const Tensor& output) const {
    return !transforms_input() && resampling.is_identity() && !converts_scale() && !scales_each_image() &&
           parts(output) == 0;
  }

  // The plain convolution of x'.
  Problem resampled(Problem problem) const {
    if (resampling.is_identity()) return problem;
    const Layout layout = problem.x.nearest_layout();
    for (int i = 0; i < kSpatialRank; ++i) problem.x.dims[kD + i] = problem.axes[i].input;
    problem.x = problem.x.packed(layout);
    return problem;
  }
};

// The memory of those parts. That of the scale, the bias and the residual is in the Epilogue.
struct FusionData {
  const void *input_scale = nullptr, *input_shift = nullptr;
  void* preactivation = nullptr;
  const void *saved = nullptr, *norm_input = nullptr;
  NormParameters norm;
  void *mean = nullptr, *variance = nullptr, *sums = nullptr;
  void* bias_gradient = nullptr;
};

}  // namespace convprim
