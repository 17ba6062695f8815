// What the elements of 8-bit tensors stand for.
#pragma once
#include "core/data_type.h"

namespace convprim {

// An element q stands for scale * (q - zero_point).
struct Quantization {
  float scale = 1;
  int zero_point = 0;

  bool is_identity() const { return scale == 1 && zero_point == 0; }
};

// What an 8-bit call has beside its Epilogue, whose alpha and beta hold the scales of the tensors that are read.
struct Requantization {
  Quantization output;
  DataType residual_type = DataType::kFloat;
  int residual_zero = 0;
  const float* filter_scales = nullptr;  // one for each channel of the output
  float* largest = nullptr;              // gets the largest magnitude of the results, before they are rounded
};

}  // namespace convprim
