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

struct ScaleAndBias {
  DEVICE void operator()(float& sum, float scale, float bias) const { sum = scale * sum + bias; }
};

template <class Fragment>
DEVICE void apply_epilogue(const Epilogue<float>& epilogue, Fragment fragment) {
  fragment.visit_terms(epilogue, ScaleAndBias{});
  if (epilogue.residual != nullptr)
    fragment.visit_residuals(epilogue, [&](float& sum, float residual) { sum += epilogue.beta * residual; });
  if (fragment.takes_over(epilogue.activation)) return;
  if (epilogue.activation.mode == ActivationMode::kRelu) {
    for_each_sum(fragment.sums, [](float& sum) { sum = larger(sum, 0); });
  } else if (epilogue.activation.mode != ActivationMode::kIdentity) {
    const Ramp ramp(epilogue.activation);
    for_each_sum(fragment.sums, [&](float& sum) { ramp.apply(sum); });
  }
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

// A fragment of evenly spaced elements of a tensor of type T, of which the first `present` exist.
template <class T, int kCount, bool kMayBeSmooth>
struct SpacedSums {
  float (&sums)[kCount];
  int offset, offset_step, channel, channel_step;
  int present = kCount;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int own = channel + i * channel_step;
      if (i < present) visit(sums[i], epilogue.scale_of<T>(own), epilogue.bias_of<T>(own));
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i < present) visit(sums[i], float(static_cast<const T*>(epilogue.residual)[offset + i * offset_step]));
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    return kMayBeSmooth && activate_in_a_loop(activation, sums);
  }
};

}  // namespace convprim
