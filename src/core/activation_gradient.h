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
    default:
      return dy;
  }
}

}  // namespace convprim
