#pragma once
#include "quantized/arithmetic.h"

namespace convprim::quantized {

// By a whole warp, with each lane's largest magnitude. Such floats are in the order of their bits, and so a maximum of
// those is right in any order.
DEVICE void raise_largest(float* largest, float own) {
  if (largest == nullptr) return;
  for (int distance = 1; distance < 32; distance *= 2) own = greater(own, __shfl_xor_sync(~0U, own, distance));
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<unsigned*>(largest), __float_as_uint(own));
}

}  // namespace convprim::quantized
