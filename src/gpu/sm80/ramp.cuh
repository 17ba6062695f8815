// Maxima and piecewise linear activations that keep NaN.
#pragma once
#include "core/activation.h"
#include "core/data_type.h"

namespace convprim {

// NaN wins.
DEVICE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || isnan(a) ? a : b;
#endif
}

DEVICE float smaller(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || isnan(a) ? a : b;
#endif
}

// In place, which a select would not be.
DEVICE void scale_if_negative(float& value, float factor) {
  asm("{ .reg .pred p; setp.lt.f32 p, %0, 0.0; @p mul.f32 %0, %0, %1; }" : "+f"(value) : "f"(factor));
}

DEVICE Half larger(Half a, Half b) {
  asm("max.NaN.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
}
DEVICE Bfloat16 larger(Bfloat16 a, Bfloat16 b) {
  asm("max.NaN.bf16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
}

// Of the two 16-bit values in each word.
template <class T>
DEVICE uint32_t larger_pair(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}
// Minus infinity, twice.
template <class T>
constexpr uint32_t kLowestPair = std::is_same_v<T, Half> ? 0xfc00fc00 : 0xff80ff80;

// An activation as a slope and two bounds, which takes four instructions and no registers.
class Ramp {
 public:
  DEVICE explicit Ramp(const Activation<float>& activation)
      : slope_(activation.mode == ActivationMode::kLeakyRelu ? activation.parameter : 1),
        floor_(activation.mode == ActivationMode::kRelu || activation.mode == ActivationMode::kClippedRelu ? 0
                                                                                                           : -INFINITY),
        ceiling_(activation.mode == ActivationMode::kClippedRelu ? activation.parameter : INFINITY) {}

  // A smooth activation counts as the identity.
  DEVICE void apply(float& value) const {
    scale_if_negative(value, slope_);
    value = smaller(larger(value, floor_), ceiling_);
  }

 private:
  float slope_, floor_, ceiling_;
};

}  // namespace convprim
