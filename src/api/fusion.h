// From a fusion descriptor to a checked query, and from its values to checked buffers.
#pragma once
#include "api/convolution.h"

// A part that is absent is not set.
struct convprimFusionDescriptor {
  convprimTensorDescriptor input_scale, input_shift;
  convprimActivationDescriptor input_activation;
  int upsampling_rank = 0;
  int64_t upsampling[convprim::kSpatialRank] = {};
  convprim::PaddingMode padding_mode = convprim::PaddingMode::kZeros;

  convprimTensorDescriptor scale, bias, residual, preactivation;
  bool residual_is_late = false;
  convprimActivationDescriptor activation;
  convprimPoolingDescriptor pooling;
  convprimNormDescriptor statistics;

  convprimActivationDescriptor activation_gradient;
  convprimTensorDescriptor activation_saved;
  convprimNormDescriptor norm_gradient;
  convprimTensorDescriptor norm_input, norm_saved;
  convprimTensorDescriptor bias_gradient;
  bool has_filter_scales = false, finds_largest = false;
};

namespace convprim {

// The dims of y in the forward pass.
TensorDescriptor fused_output(convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                              convprimConvolutionDescriptor_t conv, const convprimFusionDescriptor& fusion);

Query fused_query(convprimPass_t pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                  convprimConvolutionDescriptor_t conv, const convprimFusionDescriptor& fusion,
                  convprimTensorDescriptor_t y, convprimAlgorithm_t algorithm, size_t workspace_limit);

// Checks the values of the parts against the fusion and against the tensors in `buffers`, and fills in its epilogue.
// It then points to `checked`.
void add_fusion_data(const Query& query, const convprimFusionDescriptor& fusion, const convprimFusionData_t& data,
                     size_t workspace_bytes, FusionData& checked, Buffers& buffers);

// Of the calls that take no convprimFusionData_t.
inline convprimFusionData_t basic_data(double alpha, double beta, const void* z, const void* bias) {
  return {alpha, beta, nullptr, nullptr, nullptr, z, bias};
}

}  // namespace convprim
