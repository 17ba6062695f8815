// Instructions name shared memory by 32-bit addresses.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// The load stays where it is written, so that several can be in flight.
DEVICE uint4 load_shared_vector(uint32_t address) {
  uint4 vector;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(address)
               : "memory");
  return vector;
}

}  // namespace convprim
