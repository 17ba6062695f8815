// Instructions name shared memory by 32-bit addresses.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

DEVICE uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

}  // namespace convprim
