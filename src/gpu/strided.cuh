#pragma once
#include "core/arithmetic.h"

namespace convprim {

// base + index * stride, for global memory, in one or two instructions. In an unrolled loop the compiler's own sum
// takes up to four, since it goes back to the kernel's parameter each time.
template <class T>
DEVICE T* strided(T* base, uint32_t index, uint32_t stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(stride), "r"(index * uint32_t(sizeof(T))));
  __builtin_assume(__isGlobal(base));
  return base;
}

}  // namespace convprim
