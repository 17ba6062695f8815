// Layout and type conversion, and bias, on the context's device. Arguments are valid, and tensors may be empty.
// With beta = 0 the output is not read. None of these needs a workspace.
#pragma once
#include "core/tensor.h"
#include "runtime/context.h"

namespace convprim {

// to = alpha * from + beta * to, between any strides (negative and zero too) and types of equal dims.
void convert(Context& context, const Tensor& from_tensor, const void* from, const Tensor& to_tensor, void* to,
             double alpha = 1, double beta = 0);

// data = beta * data
void scale(Context& context, const Tensor& tensor, void* data, double beta);

// dbias = alpha * (dy summed over all but its channels) + beta * dbias
void bias_backward(Context& context, const Tensor& dy_tensor, const void* dy, const Tensor& dbias_tensor, void* dbias,
                   double alpha, double beta);

}  // namespace convprim
