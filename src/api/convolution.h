// From descriptors to a checked query, and from pointers to a run.
#pragma once
#include "api/descriptors.h"
#include "select/run.h"

namespace convprim {

// What messages call x, w and y in a pass.
struct OperandNames {
  const char *x, *w, *y;
};
OperandNames operand_names(Pass pass);
const char* output_name(Pass pass);

// Checks x, w and conv against each other, and returns the dims of y.
TensorDescriptor convolution_output(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                                    convprimConvolutionDescriptor_t conv, Axis (&axes)[kSpatialRank]);

Query checked_query(Pass pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, const TensorDescriptor* y, convprimAlgorithm_t algorithm);

// The same for a query, in which the pass is the caller's too.
Query limited_query(convprimPass_t pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t y, convprimAlgorithm_t algorithm,
                    size_t workspace_limit);

// `filter` describes the memory at Buffers::w, which for a prepared filter is not the problem's w.
void check_buffers(const Query& query, size_t workspace_bytes, const Tensor& filter, const Buffers& buffers);
using Runs = void (*)(Context&, Query, Buffers);
// Checks the pointers and runs. `buffers` has them as the caller gave them.
void run_checked(Context& context, Query query, size_t workspace_bytes, Buffers buffers, Runs runs = run_convolution);

size_t preferred_workspace(Context& context, const Query& query);
convprimAlgorithmResult_t to_result(const Context& context, const Candidate& candidate);
void check_results(int capacity, const int* count, const convprimAlgorithmResult_t* results);
void write_results(const Context& context, const std::vector<Candidate>& ranking, int capacity, int* count,
                   convprimAlgorithmResult_t* results);

}  // namespace convprim
