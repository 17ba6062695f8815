// The tensors of a call that computes out = alpha * result + beta * out.
#pragma once
#include "core/tensor.h"

namespace convprim {

struct Input {
  Tensor tensor;
  const void* data = nullptr;
};

struct Output {
  Tensor tensor;
  void* data = nullptr;
  double alpha = 1, beta = 0;
};

}  // namespace convprim
