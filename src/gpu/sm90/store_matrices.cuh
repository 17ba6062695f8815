// stmatrix, the reverse of load_matrices in sm80/mma.cuh.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

// Stores four matrices, of which this lane has one word each.
template <bool kTransposed = false>
DEVICE void store_matrices(uint32_t address, const uint32_t* words) {
#define CONVPRIM_STORE_MATRICES(TRANS)                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                  \
               : "memory")
  if constexpr (kTransposed) {
    CONVPRIM_STORE_MATRICES(".trans");
  } else {
    CONVPRIM_STORE_MATRICES("");
  }
#undef CONVPRIM_STORE_MATRICES
}

}  // namespace convprim
