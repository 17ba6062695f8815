// Activations and pooling, on the context's device: out = alpha * result + beta * out.
// Arguments are valid, the tensors of a call share a type, and they may be empty. None of these needs a workspace.
#pragma once
#include "core/activation.h"
#include "core/geometry.h"
#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim {

// The output may be an input, with equal strides.
void activation_forward(Context& context, const Activation<double>& activation, const Input& x, const Output& y);
void activation_backward(Context& context, const Activation<double>& activation, const Input& dy, const Input& x,
                         const Output& dx);

// `indices` is null, or gets the winning tap of each max window, at y's strides.
void pooling_forward(Context& context, const Pooling& pooling, const Input& x, const Output& y, int32_t* indices);
// Max pooling reads `indices`, at dy's strides, unless it is null, and x otherwise. Average pooling reads neither.
void pooling_backward(Context& context, const Pooling& pooling, const Input& dy, const Input& x, const int32_t* indices,
                      const Output& dx);

}  // namespace convprim
