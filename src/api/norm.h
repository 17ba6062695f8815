// The checks of a norm that the fused call shares.
#pragma once
#include "api/descriptors.h"

namespace convprim {

// The statistics have their plain form, the norm's groups divide x's channels, and its parameter type goes with x's.
// Where x's own statistics are to be applied to it, `is_training` refuses a batch or instance norm of one value for
// each channel.
void require_norm_fits(const Norm& norm, const TensorDescriptor& x, const char* x_name, bool is_training);

// Checks the pointers of the four arrays for this x.
NormParameters checked_norm_parameters(const Norm& norm, const Tensor& x, const convprimNormParameters_t& parameters);

}  // namespace convprim
