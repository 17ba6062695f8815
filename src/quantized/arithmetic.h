// From the sum of an 8-bit convolution to its result. Every kernel takes these steps in this order, so that integer
// results have the same bits on all of them. docs/quantization.md states them for users.
#pragma once
#include "core/call.h"
#include "quantized/elements.h"

namespace convprim::quantized {

// Of one channel: value = scale * (sum + addend) + bias.
struct Terms {
  float scale, addend, bias;
};

// What the caller's arrays hold for one channel.
struct GivenTerms {
  float filter_scale, scale;
  int32_t bias_bits;
};

// The output, and all that stands between it and the sums.
struct Target {
  void* data = nullptr;
  DataType type = DataType::kInt32;  // which takes the sums as they are
  int zero_point = 0;
  DataType input_type = DataType::kInt8;
  const int32_t* corrections = nullptr;  // added to each channel's integer sums, for the input's zero point

  float alpha = 1, beta = 0;
  const float *filter_scales = nullptr, *scale = nullptr;
  const void* bias = nullptr;
  int64_t bias_stride = 0;
  bool bias_is_float = false;  // and else int32, in units of the sums
  const void* residual = nullptr;
  DataType residual_type = DataType::kFloat;
  int residual_zero = 0;
  Activation<float> activation;
  // The output's scale is one of these, and the other is 1. A piecewise linear activation lets it go into the terms.
  float early_unit = 1, late_unit = 1;
  float* largest = nullptr;

  Target() = default;
  Target(const Problem& problem, const Buffers& buffers) {
    const Epilogue<double>& epilogue = buffers.epilogue;
    const Requantization& given = buffers.requantization;
    data = buffers.output(problem.pass);
    type = problem.output().type;
    zero_point = given.output.zero_point;
    input_type = problem.input().type;
    activation = epilogue.as<float>().activation;
    (activation.is_piecewise_linear() ? early_unit : late_unit) = given.output.scale;
    if (activation.mode == ActivationMode::kClippedRelu) activation.parameter /= early_unit;
    alpha = float(epilogue.alpha);
    beta = float(epilogue.beta) / early_unit;
    scale = static_cast<const float*>(epilogue.scale);
    filter_scales = given.filter_scales;
    bias = epilogue.bias;
    bias_stride = epilogue.bias_stride;
    bias_is_float = epilogue.bias_is_float;
    residual = epilogue.residual;
    residual_type = given.residual_type;
    residual_zero = given.residual_zero;
    largest = given.largest;
  }

  HOST_DEVICE bool has_addends() const { return bias != nullptr && !bias_is_float; }

  // A kernel may load long before it needs the terms, and so need not wait for the loads.
  HOST_DEVICE GivenTerms load_terms(int64_t channel) const {
    auto entry = [&](const float* scales) { return scales != nullptr ? scales[channel] : 1; };
    GivenTerms given{entry(filter_scales), entry(scale), 0};
    if (bias == nullptr) return given;
    const int64_t at = channel * bias_stride;
    given.bias_bits =
        bias_is_float ? bit_cast<int32_t>(static_cast<const float*>(bias)[at]) : static_cast<const int32_t*>(bias)[at];
    return given;
  }
  HOST_DEVICE Terms terms_of(const GivenTerms& given) const {
    const float own_scale = alpha * (given.filter_scale * given.scale) / early_unit;
    if (has_addends()) return {own_scale, float(given.bias_bits), 0};
    return {own_scale, 0, bit_cast<float>(given.bias_bits) / early_unit};
  }
  HOST_DEVICE Terms terms(int64_t channel) const { return terms_of(load_terms(channel)); }

  // The result in units of the output's scale. The residual has lost its zero point.
  HOST_DEVICE float value(float sum, const Terms& own, float residual_value) const {
    const float linear = std::fma(sum + own.addend, own.scale, own.bias);
    return activation(residual != nullptr ? std::fma(beta, residual_value, linear) : linear) / late_unit;
  }

  // Stores the element at `offset`, and returns the magnitude of its value.
  template <class Real>
  HOST_DEVICE float finish(Real sum, int64_t offset, int64_t channel) const {
    if (type == DataType::kInt32) {
      write(type, data, offset, {sum}, 0);
      return 0;
    }
    const float added = residual != nullptr ? read<float>(residual_type, residual, offset) - float(residual_zero) : 0;
    const float result = value(float(sum), terms(channel), added);
    write(type, data, offset, {result}, zero_point);
    return std::fabs(result);
  }

  // What `largest` gets for a magnitude in units of the output's scale.
  HOST_DEVICE float real_magnitude(float magnitude) const { return magnitude * (early_unit * late_unit); }
};

// How a kernel's filters stand for the caller's `count`. Where pixels come in pairs, those of the second follow those
// of the first. Otherwise any further ones repeat the last.
struct OwnFilters {
  int count = 0;
  bool pairs_pixels = false;

  HOST_DEVICE int of(int filter) const { return filter < count ? filter : pairs_pixels ? filter - count : count - 1; }
};

// Of two magnitudes. NaN wins.
HOST_DEVICE float greater(float a, float b) { return bit_cast<uint32_t>(a) > bit_cast<uint32_t>(b) ? a : b; }

}  // namespace convprim::quantized
