// The activation functions, as PyTorch defines them. NaN propagates through each.
#pragma once
#include <cmath>

#include "core/arithmetic.h"

namespace convprim {

enum class ActivationMode {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kClippedRelu,
  kSigmoid,
  kTanh,
  kElu,
  kSilu,
  kGelu,
  kGeluTanh,
  kHardsigmoid,
  kHardswish,
  kMish,
  kLast = kMish
};

// GELU's tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr double kGeluLinear = 1.59576912160573071176, kGeluCubic = 0.044715 * kGeluLinear;
template <class Real>
HOST_DEVICE Real gelu_tanh_logit(Real x) {
  return x * (Real(kGeluLinear) + Real(kGeluCubic) * x * x);
}

// Mish is x * tanh(softplus(x)). That gate is n / (n + 2), which is 1 in any type from the cap on.
template <class Real>
struct MishGate {
  Real exponential, n;

  HOST_DEVICE explicit MishGate(Real x) : exponential(std::exp(x > 20 ? 20 : x)), n(exponential * (exponential + 2)) {}
  HOST_DEVICE Real value() const { return n / (n + 2); }
};

// Real is float or double.
template <class Real>
struct Activation {
  ActivationMode mode = ActivationMode::kIdentity;
  Real parameter = 0;

  HOST_DEVICE bool is_piecewise_linear() const { return mode <= ActivationMode::kClippedRelu; }

  // Those that follow most layers, and are short in 16 bits. Tuned kernels have them inline.
  HOST_DEVICE bool is_common() const {
    return is_piecewise_linear() || mode == ActivationMode::kSilu || mode == ActivationMode::kGelu ||
           mode == ActivationMode::kHardswish;
  }

  HOST_DEVICE bool is_inline(int element_bytes) const {
    return element_bytes == 2 ? is_common() : is_piecewise_linear();
  }

  // Whether it never falls, and is piecewise linear: a maximum may then come before it.
  HOST_DEVICE bool keeps_order() const {
    return mode == ActivationMode::kLeakyRelu ? parameter > 0 : is_piecewise_linear();
  }

  // A few selects, so cheap enough to unroll.
  HOST_DEVICE Real piecewise_linear(Real x) const {
    const Real below = mode == ActivationMode::kIdentity ? x : mode == ActivationMode::kLeakyRelu ? x * parameter : 0;
    return x < 0 ? below : mode == ActivationMode::kClippedRelu && x > parameter ? parameter : x;
  }

  // Any other mode.
  HOST_DEVICE Real smooth(Real x) const {
    constexpr Real kSqrtHalf = Real(0.70710678118654752440);
    switch (mode) {
      case ActivationMode::kTanh:
        return std::tanh(x);
      case ActivationMode::kElu:
        return x > 0 ? x : parameter * std::expm1(x);
      case ActivationMode::kGelu:
        return Real(0.5) * x * (1 + std::erf(x * kSqrtHalf));
      case ActivationMode::kHardsigmoid:
      case ActivationMode::kHardswish:
        return (mode == ActivationMode::kHardswish ? x : 1) * (x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * Real(1.0 / 6));
      case ActivationMode::kMish:
        return x * MishGate<Real>(x).value();
      default:
        return (mode == ActivationMode::kSigmoid ? 1 : x) /
               (1 + std::exp(mode == ActivationMode::kGeluTanh ? -gelu_tanh_logit(x) : -x));
    }
  }

  HOST_DEVICE Real operator()(Real x) const { return is_piecewise_linear() ? piecewise_linear(x) : smooth(x); }
};

// Calls body(activation), inlined once for each mode from kMode on, which is a constant there.
template <int kMode = 0, class Real, class Body>
HOST_DEVICE void with_constant_mode(const Activation<Real>& activation, const Body& body) {
  if (int(activation.mode) == kMode) {
    body(Activation<Real>{ActivationMode(kMode), activation.parameter});
  } else if constexpr (kMode < int(ActivationMode::kLast)) {
    with_constant_mode<kMode + 1>(activation, body);
  }
}

}  // namespace convprim
