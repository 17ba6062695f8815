// The epilogue (core/epilogue.h) on a fragment: the sums that one thread holds in registers. A kernel says where those
// belong, in a class with these members, and apply_epilogue does the arithmetic.
//
//   sums                              an array of floats, of any rank
//   visit_terms(epilogue, visit)      calls visit(sum, scale, bias) with the terms of each sum's channel
//   visit_residuals(epilogue, visit)  calls visit(sum, residual) with each sum's element of the residual
//   takes_over(activation)            applies an activation that is not piecewise linear, or leaves it to the store; it
//                                     returns false to have the activation applied here
//
// Kernels that store one element at a time call Epilogue::finish instead.
#pragma once
#include <type_traits>

#include "core/epilogue.h"
#include "gpu/quick_activation.cuh"
#include "gpu/sm80/ramp.cuh"

namespace convprim {

template <class Sums, class Visit>
DEVICE void for_each_sum(Sums& sums, const Visit& visit) {
  if constexpr (std::is_array_v<Sums>) {
#pragma unroll
    for (int i = 0; i < int(std::extent_v<Sums>); ++i) for_each_sum(sums[i], visit);
  } else {
    visit(sums);
  }
}

// A smooth activation counts as the identity.
template <class Sums>
DEVICE void activate_linearly(const Activation<float>& activation, Sums& sums) {
  if (activation.mode == ActivationMode::kRelu) {
    for_each_sum(sums, [](float& sum) { sum = larger(sum, 0); });
  } else if (activation.mode == ActivationMode::kClippedRelu) {
    for_each_sum(sums, [ceiling = activation.parameter](float& sum) { sum = smaller(larger(sum, 0), ceiling); });
  } else if (activation.mode == ActivationMode::kLeakyRelu) {
    for_each_sum(sums, [slope = activation.parameter](float& sum) { scale_if_negative(sum, slope); });
  }
}

template <class Fragment>
DEVICE void apply_epilogue(const Epilogue<float>& epilogue, Fragment fragment) {
  fragment.visit_terms(epilogue, [](float& sum, float scale, float bias) { sum = scale * sum + bias; });
  if (epilogue.residual != nullptr)
    fragment.visit_residuals(epilogue, [&](float& sum, float residual) { sum += epilogue.beta * residual; });
  if (!fragment.takes_over(epilogue.activation)) activate_linearly(epilogue.activation, fragment.sums);
}

// A takes_over for sums that are rounded to 16 bits, which has the smooth activations that are common.
template <class Sums>
DEVICE bool activate_if_common(const Activation<float>& activation, Sums& sums) {
  auto apply = [&](ActivationMode mode) {
    for_each_sum(sums, [&](float& sum) { sum = activate_quickly({mode}, sum); });
    return true;
  };
  if (activation.is_piecewise_linear()) return false;
  if (activation.mode == ActivationMode::kGelu) return apply(ActivationMode::kGelu);
  if (activation.mode == ActivationMode::kSilu) return apply(ActivationMode::kSilu);
  return activation.mode == ActivationMode::kHardswish && apply(ActivationMode::kHardswish);
}

// A takes_over for any sums. They pass through local memory, so that the long functions appear once in the code.
template <class Sums>
DEVICE bool activate_in_a_loop(const Activation<float>& activation, Sums& sums) {
  if (activation.is_piecewise_linear()) return false;
  float values[sizeof(Sums) / sizeof(float)];
  int next = 0;
  for_each_sum(sums, [&](float sum) { values[next++] = sum; });
#pragma unroll 1
  for (float& value : values) value = activation.smooth(value);
  next = 0;
  for_each_sum(sums, [&](float& sum) { sum = values[next++]; });
  return true;
}

// A takes_over for any activation of sums that are rounded to T.
template <class T, class Sums>
DEVICE bool activate_if_smooth(const Activation<float>& activation, Sums& sums) {
  return (sizeof(T) <= 2 && activate_if_common(activation, sums)) || activate_in_a_loop(activation, sums);
}

}  // namespace convprim
