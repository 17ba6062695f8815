// Norms on the context's device. Arguments are valid, and an optional tensor is left out by a null pointer.
// A workspace is aligned to kWorkspaceAlignment.
#pragma once
#include "core/norm.h"
#include "runtime/context.h"
#include "transform/operands.h"

namespace convprim {

// Packed arrays of the norm's parameter type, each null if it is not wanted.
struct NormGradients {
  void *weight = nullptr, *bias = nullptr, *input_sum = nullptr;
};

// What a batch norm moves toward its statistics, unless the arrays are null.
struct RunningStatistics {
  void *mean = nullptr, *variance = nullptr;
  DataType type = DataType::kFloat;
  double momentum = 0;
};

// Enough for any call here on this x, whatever its pointers.
size_t norm_workspace(const DeviceFacts& device, const Norm& norm, const Tensor& x);

void norm_statistics(Context& context, const Norm& norm, const Input& x, char* workspace, void* mean, void* variance);

void norm_apply(Context& context, const Norm& norm, const NormParameters& parameters, const Input& x, const Input& z,
                const Output& y);

// Writes the statistics that `parameters` points to, or keeps them in the workspace if its variance is null.
void norm_forward(Context& context, const Norm& norm, const NormParameters& parameters, const Input& x, const Input& z,
                  char* workspace, const Output& y, const RunningStatistics& running = {});

void norm_backward(Context& context, const Norm& norm, const NormParameters& parameters, const Input& dy,
                   const Input& x, const Input& saved, const Input& skip, char* workspace, const Output& dz,
                   const Output& dx, const NormGradients& gradients);

// dz may be dy.
void norm_backward_sums(Context& context, const Norm& norm, const NormParameters& parameters, const Input& dy,
                        const Input& x, const Input& saved, char* workspace, const Output& dz, void* sums);

// `count` is as for convprimNormBackwardApply.
void norm_backward_apply(Context& context, const Norm& norm, const NormParameters& parameters, const void* sums,
                         double count, const Input& dy, const Input& x, const Input& skip, char* workspace,
                         const Output& dx, const NormGradients& gradients);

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
