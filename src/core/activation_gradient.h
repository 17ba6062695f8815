// The activations' gradients.
#pragma once
#include "core/activation.h"

namespace convprim {

// dy * f'(x)
template <class Real>
HOST_DEVICE Real gradient(const Activation<Real>& activation, Real dy, Real x) {
  constexpr Real kSqrtHalf = Real(0.70710678118654752440), kNormalPeak = Real(0.39894228040143267794);
  auto sigmoid = [](Real value) { return Activation<Real>{ActivationMode::kSigmoid}.smooth(value); };
  switch (activation.mode) {
    case ActivationMode::kRelu:
      return x <= 0 ? 0 : dy;
    case ActivationMode::kLeakyRelu:
      return dy * (x > 0 ? 1 : activation.parameter);
    case ActivationMode::kClippedRelu:
      return ((x <= 0) | (x >= activation.parameter)) ? 0 : dy;
    case ActivationMode::kSigmoid: {
      const Real smaller = sigmoid(-std::abs(x));  // the slope is even, and this side does not cancel
      return dy * smaller * (1 - smaller);
    }
    case ActivationMode::kTanh: {
      const Real smaller = sigmoid(-2 * std::abs(x));
      return dy * 4 * smaller * (1 - smaller);
    }
    case ActivationMode::kElu:
      return x > 0 ? dy : dy * activation.parameter * std::exp(x);
    case ActivationMode::kSilu: {
      const Real gate = sigmoid(x);
      return dy * gate * (1 + x * (1 - gate));
    }
    case ActivationMode::kGelu:
      return dy * (Real(0.5) * (1 + std::erf(x * kSqrtHalf)) + x * kNormalPeak * std::exp(Real(-0.5) * x * x));
    case ActivationMode::kGeluTanh: {
      const Real gate = sigmoid(gelu_tanh_logit(x)), smaller = sigmoid(-std::abs(gelu_tanh_logit(x)));
      if (smaller == 0) return dy * gate;  // the cube of x may have overflowed
      return dy * (gate + smaller * (1 - smaller) * x * (Real(kGeluLinear) + Real(3 * kGeluCubic) * x * x));
    }
    case ActivationMode::kHardsigmoid:
      return ((x > -3) & (x < 3)) ? dy * Real(1.0 / 6) : 0;
    case ActivationMode::kHardswish:
      return x <= -3 ? 0 : x < 3 ? dy * (x * Real(1.0 / 3) + Real(0.5)) : dy;
    case ActivationMode::kMish: {
      const MishGate<Real> gate(x);
      const Real inverse = 1 / (gate.n + 2), slope = 4 * gate.exponential * inverse * (gate.exponential + 1) * inverse;
      return x > 20 ? dy : dy * (gate.n * inverse + x * slope);
    }
    default:
      return dy;
  }
}

}  // namespace convprim
