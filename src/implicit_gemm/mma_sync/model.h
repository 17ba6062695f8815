// The time that the mma.sync kernel takes.
#pragma once
#include "implicit_gemm/mma_sync/kernels.h"

namespace convprim::mma_sync {

struct KernelFacts {
  const Tile& tile;
  int resident;
  int products;  // tensor-core instructions to a slice
};

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel);

}  // namespace convprim::mma_sync
