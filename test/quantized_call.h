// Checks an 8-bit call on every kernel that takes it, bit for bit, against the arithmetic of docs/quantization.md.
#pragma once
#include "harness/harness.h"

namespace test {

// `convolution` is a Case with a pass, whose type is ignored. It gives the residual, the activation, and a bias that is
// float with `float_bias`, and int32 with `bias`. `words` has:
//   input=T filter=T output=T residual=T   T is int8, uint8, fp8, int32, float, half or bfloat16. Each is int8 unless
//                                          the input is fp8, and the residual has the output's type.
//   input_zero=N filter_zero=N output_zero=N residual_zero=N
//   filter_scales scale largest            those parts
//   prepared                               it runs through a plan with a prepared filter
// Returns the kernels that ran, of those whose names start with `prefix`.
Coverage check_quantized(const Device& device, const std::string& convolution, const std::string& words,
                         const std::string& prefix = "");

}  // namespace test
