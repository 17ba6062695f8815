// Passes over memory for the types that are not real, on the context's device. They take any strides, need no
// workspace, and tensors may be empty.
#pragma once
#include "core/geometry.h"
#include "quantized/arithmetic.h"
#include "runtime/context.h"

namespace convprim::quantized {

// A tensor of any type.
struct Operand {
  Tensor tensor;
  const void* data = nullptr;
  Quantization quantization;
};

// to = alpha * from + beta * to, of the values that they stand for.
void convert(Context& context, const Operand& from, const Operand& to, double alpha = 1, double beta = 0);
// y = alpha * pool(x) + beta * y, likewise.
void pool(Context& context, const Pooling& pooling, const Operand& x, const Operand& y, double alpha, double beta);

// Takes sums that are int32, float or double through the target's arithmetic, into `output`.
void finish(Context& context, const Operand& sums, const Tensor& output, const Target& target);
// Comes before any kernel that raises Target::largest.
void clear_largest(Context& context, float* largest);

// The most that an integer sum can be in size. It is 0 for fp8.
double largest_sum(const Problem& problem);
// TF32 and half hold any 8-bit value. Tensor cores align their terms with fewer spare bits than the float units do.
constexpr double kLargestExactOnTensorCores = 0x1p22;
// For the kernels that keep integer sums in 32 bits.
Refusal refuse_operands(const Problem& problem);

}  // namespace convprim::quantized
