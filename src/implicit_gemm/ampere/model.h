// The time that the mma.sync kernel takes.
#pragma once
#include "implicit_gemm/ampere/arguments.h"

namespace convprim::ampere {

struct KernelFacts {
  int step_bytes, resident;
  int products;  // tensor-core instructions to a slice
};

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel);

}  // namespace convprim::ampere
