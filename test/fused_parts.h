// Checks a fused call with any parts on every kernel that takes it, against plain loops in double.
#pragma once
#include "harness/harness.h"

namespace test {

// `convolution` is a Case, whose size is that of x before upsampling, and which gives the activation, the residual
// (`z` with `beta`) and the pooling. `parts` has more words:
//   input_scale input_shift scale bias        each for every channel, or with =image for every image too
//   float_terms                               those four are float, and not of the data's type
//   input_activation=relu upsample=2x2 padding=reflect|replicate|circular|symmetric
//   bias_gradient                             of backward-filter, as float with float_terms
//   late preactivation statistics=batch|group|instance|layer
//   gradient                                  the case's activation is differentiated
//   norm_gradient=batch|group|instance saved  the same, as a norm's activation
// Groups have 4 channels. Returns the kernels that ran, of those whose names start with `prefix`.
// The prefix "auto" leaves the choice to the library.
Coverage check_fused(const Device& device, const std::string& convolution, const std::string& parts,
                     const std::string& prefix = "");

}  // namespace test
