// The GPU's side of transform.h, for tensors that are not empty.
#pragma once
#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim::gpu {

// Null data reads as zeros.
void convert(Context& context, const Input& from, const Output& to);
void bias_backward(Context& context, const Input& dy, const Output& dbias);

}  // namespace convprim::gpu
