// Activations for results that are rounded to 16 bits. They trade the last bits of a float for fewer instructions.
#pragma once
#include "core/activation.h"

namespace convprim {

// The standard normal distribution at x, by formula 26.2.17 of Abramowitz and Stegun.
struct Normal {
  float density, below;

  DEVICE explicit Normal(float x) {
    density = 0.39894228F * __expf(-0.5F * x * x);
    const float t = __fdividef(1, 1 + 0.2316419F * fabsf(x));
    const float tail =
        density * t * (0.31938153F + t * (-0.35656378F + t * (1.7814779F + t * (-1.821256F + t * 1.3302744F))));
    below = x < 0 ? tail : 1 - tail;
  }
};

// The mode should be a constant: see with_constant_mode.
DEVICE float activate_quickly(const Activation<float>& activation, float x) {
  switch (activation.mode) {
    case ActivationMode::kSigmoid:
      return __fdividef(1, 1 + __expf(-x));
    case ActivationMode::kSilu:
      return __fdividef(x, 1 + __expf(-x));
    case ActivationMode::kGelu:
      return x * Normal(x).below;
    default:
      return activation(x);
  }
}

}  // namespace convprim
