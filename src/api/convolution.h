// From descriptors to a checked query, and from pointers to a run.
#pragma once
#include "api/descriptors.h"
#include "select/candidates.h"

namespace convprim {

// What messages call x, w and y in a pass.
struct OperandNames {
  const char *x, *w, *y;
};
OperandNames operand_names(Pass pass);

// Checks x, w and conv against each other, and returns the dims of y.
TensorDescriptor convolution_output(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                                    convprimConvolutionDescriptor_t conv, Axis (&axes)[kSpatialRank]);

Query checked_query(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, const TensorDescriptor* y, convprimAlgorithm_t algorithm);

// Checks the pointers and runs. `buffers` has them as the caller gave them. `residual` describes the epilogue's.
void run_checked(Context& context, Query query, size_t workspace_bytes, const Tensor& residual, Buffers buffers);

size_t preferred_workspace(Context& context, const Query& query);

}  // namespace convprim
