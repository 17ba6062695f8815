// The checks of 8-bit calls.
#pragma once
#include "api/fusion.h"

namespace convprim {

// Checks the types of a query of which some tensor is not real, and adds their quantizations to it.
void add_quantizations(Query& query, const TensorDescriptor& x, const TensorDescriptor& w, const TensorDescriptor& y);

// The parts of a fusion for such a query, which gets the residual's quantization.
Fusion quantized_parts(Query& query, const convprimFusionDescriptor& fusion, const TensorDescriptor& output);

// Checks the epilogue of a call, and brings the tensors' scales into it. A call on real types stays as it is.
void apply_quantizations(const Context& context, const Query& query, Buffers& buffers);

}  // namespace convprim
