// The activation functions, as PyTorch defines them. NaN propagates through each.
#pragma once
#include <cmath>

#include "core/arithmetic.h"

namespace convprim {

enum class ActivationMode { kIdentity, kRelu, kLeakyRelu, kClippedRelu, kSigmoid, kTanh, kElu, kSilu, kGelu };

// Real is float or double.
template <class Real>
struct Activation {
  ActivationMode mode = ActivationMode::kIdentity;
  Real parameter = 0;

  HOST_DEVICE bool is_piecewise_linear() const { return mode <= ActivationMode::kClippedRelu; }

  // A few selects, so cheap enough to unroll.
  HOST_DEVICE Real piecewise_linear(Real x) const {
    const Real below = mode == ActivationMode::kIdentity ? x : mode == ActivationMode::kLeakyRelu ? x * parameter : 0;
    return x < 0 ? below : mode == ActivationMode::kClippedRelu && x > parameter ? parameter : x;
  }

  HOST_DEVICE Real smooth(Real x) const {
    constexpr Real kSqrtHalf = Real(0.70710678118654752440);
    switch (mode) {
      case ActivationMode::kTanh:
        return std::tanh(x);
      case ActivationMode::kElu:
        return x > 0 ? x : parameter * std::expm1(x);
      case ActivationMode::kGelu:
        return Real(0.5) * x * (1 + std::erf(x * kSqrtHalf));
      default:
        return (mode == ActivationMode::kSilu ? x : 1) / (1 + std::exp(-x));
    }
  }

  HOST_DEVICE Real operator()(Real x) const { return is_piecewise_linear() ? piecewise_linear(x) : smooth(x); }
};

// Calls body(activation), inlined once for each mode from kMode on, which is a constant there.
template <int kMode = 0, class Real, class Body>
HOST_DEVICE void with_constant_mode(const Activation<Real>& activation, const Body& body) {
  if (int(activation.mode) == kMode) {
    body(Activation<Real>{ActivationMode(kMode), activation.parameter});
  } else if constexpr (kMode < int(ActivationMode::kGelu)) {
    with_constant_mode<kMode + 1>(activation, body);
  }
}

}  // namespace convprim
