// What becomes of a finished sum, with one rounding:
//   out = activation(alpha * scale[channel] * sum + beta * residual + bias[channel])
#pragma once
#include "core/activation.h"
#include "core/data_type.h"

namespace convprim {

// Its values are run-time data, which no plan holds. Backward-filter has no scale, no bias and no activation.
template <class Real>
struct Epilogue {
  Real alpha = 1, beta = 0;
  const void* residual = nullptr;  // of the output's type and strides, and often the output itself; null if beta is 0
  const void* bias = nullptr;      // of the output's type unless bias_is_float; only element-aligned
  int64_t bias_stride = 0;
  bool bias_is_float = false;
  Activation<Real> activation;
  const void* scale = nullptr;  // packed, and of the type in which the output is summed

  HOST_DEVICE bool depends_on_channel() const { return bias != nullptr || scale != nullptr; }
  // Whether alpha is all there is to apply: worth a path of its own in a tuned kernel.
  HOST_DEVICE bool only_scales() const {
    return residual == nullptr && !depends_on_channel() && activation.mode == ActivationMode::kIdentity;
  }

  // With alpha.
  template <class T>
  HOST_DEVICE Real scale_of(int64_t channel) const {
    return scale == nullptr ? alpha : alpha * Real(static_cast<const Accumulator<T>*>(scale)[channel]);
  }

  template <class T>
  HOST_DEVICE Real bias_of(int64_t channel) const {
    if (bias == nullptr) return 0;
    const int64_t offset = channel * bias_stride;
    return bias_is_float ? Real(static_cast<const float*>(bias)[offset]) : Real(static_cast<const T*>(bias)[offset]);
  }

  // The value of the output's element at `offset`. Inlined, this is some hundred instructions: do not unroll it far.
  template <class T>
  HOST_DEVICE T finish(Real sum, int64_t offset, int64_t channel) const {
    Real value = scale_of<T>(channel) * sum;
    if (residual != nullptr) value += beta * Real(static_cast<const T*>(residual)[offset]);
    if (bias != nullptr) value += bias_of<T>(channel);
    return T(activation(value));
  }

  template <class Other>
  HOST_DEVICE Epilogue<Other> as() const {
    const Activation<Other> other{activation.mode, Other(activation.parameter)};
    return {Other(alpha), Other(beta), residual, bias, bias_stride, bias_is_float, other, scale};
  }
};

}  // namespace convprim
