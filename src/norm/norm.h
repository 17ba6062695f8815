// Norms on the context's device. Arguments are valid, and an optional tensor is left out by a null pointer.
// A workspace is aligned to kWorkspaceAlignment.
#pragma once
#include "core/norm.h"
#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim {

// Enough for any call here on this x, whatever its pointers.
size_t norm_workspace(const DeviceFacts& device, const Norm& norm, const Tensor& x);

void norm_statistics(Context& context, const Norm& norm, const Input& x, char* workspace, void* mean, void* variance);

// dz may be dy.
void norm_backward_sums(Context& context, const Norm& norm, const NormParameters& parameters, const Input& dy,
                        const Input& x, const Input& saved, char* workspace, const Output& dz, void* sums);

// What a GPU kernel leaves of a reduction over pixels, for a norm that is not per pixel. A part is some pixels in all
// the channels. For a norm that is per image, each image has the same number of parts, which lie side by side.
struct PartialReduction {
  int64_t images, channels, parts;
  const float* pairs;   // [part][channel][2]
  const float* counts;  // [part], of statistics alone: the pixels of each part, which may be none
};

// From each part's mean and sum of squared deviations, combined in a fixed order.
void combine_statistics(Context& context, const Norm& norm, const PartialReduction& partial, float* mean,
                        float* variance);
// From each part's sum of dz and sum of dz times the normalised x.
void combine_backward_sums(Context& context, const Norm& norm, const PartialReduction& partial, float* sums);

}  // namespace convprim
