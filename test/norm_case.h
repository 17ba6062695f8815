// One norm with its tensors, run forward and backward against the oracle.
#pragma once
#include <optional>

#include "harness/blend.h"
#include "harness/harness.h"
#include "norm_oracle.h"

namespace test {

constexpr convprimNormMode_t kBatchNorm = CONVPRIM_NORM_BATCH, kGroupNorm = CONVPRIM_NORM_GROUP,
                             kInstanceNorm = CONVPRIM_NORM_INSTANCE, kLayerNorm = CONVPRIM_NORM_LAYER,
                             kRmsNorm = CONVPRIM_NORM_RMS;
constexpr convprimNormMode_t kNormModes[] = {kBatchNorm, kGroupNorm, kInstanceNorm, kLayerNorm, kRmsNorm};

struct NormCase {
  convprimNormMode_t mode = kBatchNorm;
  Dims dims;
  convprimDataType_t type = kFloat;
  Storage storage = kNhwc;
  int64_t groups = 1;
  Activation activation = {};
  bool has_z = false, has_skip = false, has_dz = false;
  bool has_parameters = true, has_float_parameters = true;
  bool in_halves = false, in_place = false, mixes_storage = false;
  double epsilon = 1e-5;
  // Changes x, which starts as normal values.
  std::function<void(Values&)> shape_x = {};
  double mean_over_deviation = 1;  // how much the rounding of a stored mean is magnified

  convprimDataType_t sum_type() const { return type == kDouble ? kDouble : kFloat; }
  convprimDataType_t parameter_type() const { return has_float_parameters ? sum_type() : type; }
  bool is_per_pixel() const { return mode == kLayerNorm || mode == kRmsNorm; }

  Owned<convprimNormDescriptor_t> describe(bool with_activation = true) const {
    Owned<convprimNormDescriptor_t> norm(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
    ok(convprimSetNormDescriptor(norm, mode, groups, epsilon, parameter_type(),
                                 (with_activation ? activation : Activation{}).describe()));
    return norm;
  }
};

inline Buffer norm_workspace(const Device& device, convprimNormDescriptor_t norm, const DeviceTensor& x) {
  size_t bytes = 0;
  ok(convprimGetNormWorkspaceSize(device, norm, x.descriptor(), &bytes));
  Buffer workspace(device, bytes, 1);
  workspace.upload(workspace.blank_image());
  return workspace;
}

void check_norm(const Device& device, const NormCase& c, uint64_t seed = 1);

}  // namespace test
