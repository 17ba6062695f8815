// A norm that has passed validation: y = activation(weight * (x - mean) / sqrt(variance + epsilon) + bias + z).
#pragma once
#include "core/activation.h"
#include "core/data_type.h"

namespace convprim {

enum class NormMode { kBatch, kGroup, kInstance, kLayer, kRms };

struct Norm {
  NormMode mode = NormMode::kBatch;
  DataType parameter_type = DataType::kFloat;
  int64_t groups = 1;  // of kGroup; 1 in the other modes
  double epsilon = 0;
  Activation<double> activation;
  // How the statistics are stored: as the data's type, and with the inverse deviation for the variance.
  bool has_narrow_statistics = false, has_inverted_variance = false;

  HOST_DEVICE bool is_per_image() const { return mode == NormMode::kGroup || mode == NormMode::kInstance; }
  HOST_DEVICE bool is_per_pixel() const { return mode == NormMode::kLayer || mode == NormMode::kRms; }
};

// Packed arrays. The weight and bias have the norm's parameter type and may be null. The statistics have the type in
// which the data is summed.
struct NormParameters {
  const void *weight = nullptr, *bias = nullptr;
  const void *mean = nullptr, *variance = nullptr;
};

}  // namespace convprim
