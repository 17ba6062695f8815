// Activations for results that are rounded to 16 bits. They trade the last bits of a float for fewer instructions,
// since a pass over 16-bit data has about 15 of them for each element before arithmetic is its limit.
//
// The mode should be a constant: see with_constant_mode.
#pragma once
#include "core/activation_gradient.h"

namespace convprim {

// These two flush subnormal numbers to zero, which saves the instructions that would rescale them.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float quick_sigmoid(float x) {
  x = 1 + quick_exp2(-1.44269504F * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The standard normal distribution beyond |x|, within 2.1e-7. Its logarithm is a minimax polynomial in the distance,
// which stops where the tail is too small to matter.
struct NormalTail {
  float distance, tail;

  DEVICE explicit NormalTail(float x) : distance(fminf(fabsf(x), 9)) {
    const float a = distance;
    const float high = 0.00787572987F + a * (-0.000711417785F + a * 2.71678559e-5F);
    tail = quick_exp2(-1 + a * (-1.15112455F + a * (-0.459019646F + a * (-0.0530806325F + a * high))));
  }
};

DEVICE float activate_quickly(const Activation<float>& activation, float x) {
  switch (activation.mode) {
    case ActivationMode::kSigmoid:
      return quick_sigmoid(x);
    case ActivationMode::kSilu:
      return x * quick_sigmoid(x);
    case ActivationMode::kGeluTanh:
      return x * quick_sigmoid(gelu_tanh_logit(x));
    case ActivationMode::kMish: {
      const float n = MishGate<float>(x).n;
      return x * __fdividef(n, n + 2);
    }
    case ActivationMode::kGelu: {
      const NormalTail normal(x);
      // This ReLU is exact, and makes NaN of minus infinity, as GELU's product does.
      return fmaf(0.5F, fabsf(x), 0.5F * x) - normal.distance * normal.tail;
    }
    default:
      return activation(x);
  }
}

// Calls body(activation) with a constant mode, unless that is the identity or is not common.
template <class Body>
DEVICE void with_common_mode(const Activation<float>& activation, const Body& body) {
  auto call = [&](ActivationMode mode) { body(Activation<float>{mode, activation.parameter}); };
  if (activation.mode == ActivationMode::kRelu) return call(ActivationMode::kRelu);
  if (activation.mode == ActivationMode::kSilu) return call(ActivationMode::kSilu);
  if (activation.mode == ActivationMode::kGelu) return call(ActivationMode::kGelu);
  if (activation.mode == ActivationMode::kHardswish) return call(ActivationMode::kHardswish);
  if (activation.mode == ActivationMode::kClippedRelu) return call(ActivationMode::kClippedRelu);
  if (activation.mode == ActivationMode::kLeakyRelu) call(ActivationMode::kLeakyRelu);
}

// dy * f'(x)
DEVICE float gradient_quickly(const Activation<float>& activation, float dy, float x) {
  switch (activation.mode) {
    case ActivationMode::kSilu: {
      const float gate = quick_sigmoid(x), value = x * gate;
      return dy * (gate + (value - value * gate));
    }
    case ActivationMode::kGelu: {
      const float tail = NormalTail(x).tail, density = quick_exp2(-0.72134752F * x * x - 1.32574806F);
      return dy * ((x < 0 ? tail : 1 - tail) + x * density);
    }
    default:
      return gradient(activation, dy, x);
  }
}

}  // namespace convprim
