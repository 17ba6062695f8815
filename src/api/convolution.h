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

// The same for a query, in which the pass is the caller's too.
Query limited_query(convprimPass_t pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t y, convprimAlgorithm_t algorithm,
                    size_t workspace_limit);
Query fused_query(convprimTensorDescriptor_t x, convprimTensorDescriptor_t w, convprimConvolutionDescriptor_t conv,
                  const convprimFusionDescriptor& fusion, const TensorDescriptor& y, convprimAlgorithm_t algorithm);
Epilogue<double> checked_epilogue(const convprimFusionDescriptor& fusion, double alpha, double beta, const void* z,
                                  const void* bias, const Operand& y);

// `filter` describes the memory at Buffers::w, which for a prepared filter is not the problem's w.
void check_buffers(const Query& query, size_t workspace_bytes, const Tensor& filter, const Tensor& residual,
                   const Buffers& buffers);
// Checks the pointers and runs. `buffers` has them as the caller gave them. `residual` describes the epilogue's.
void run_checked(Context& context, Query query, size_t workspace_bytes, const Tensor& residual, Buffers buffers);

size_t preferred_workspace(Context& context, const Query& query);
convprimAlgorithmResult_t to_result(const Context& context, const Candidate& candidate);

}  // namespace convprim
