// Instructions name shared memory by 32-bit addresses.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

template <class T>
DEVICE T* in_shared(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace convprim
