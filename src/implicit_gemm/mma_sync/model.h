// The time that the mma.sync kernel takes.
#pragma once
#include "implicit_gemm/mma_sync/arguments.h"

namespace convprim::mma_sync {

struct KernelFacts {
  int step_bytes, resident;
  int products;  // tensor-core instructions to a slice
  bool is_asynchronous = true;
};

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel);

}  // namespace convprim::mma_sync
