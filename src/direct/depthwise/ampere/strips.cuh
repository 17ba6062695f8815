// What the depthwise kernels of all passes share.
#pragma once
#include "direct/depthwise/ampere/box.cuh"
#include "gpu/ampere/mma.cuh"

namespace convprim::depthwise {

// Calls function(std::integral_constant<int, taps>), so that a segment's loops unroll.
template <int kFirst = 1, int kLast = kSegmentTaps, class Function>
DEVICE void with_taps(int taps, Function&& function) {
  constexpr int kMiddle = (kFirst + kLast) / 2;
  if constexpr (kFirst == kLast) {
    function(std::integral_constant<int, kFirst>{});
  } else if (taps <= kMiddle) {
    with_taps<kFirst, kMiddle>(taps, function);
  } else {
    with_taps<kMiddle + 1, kLast>(taps, function);
  }
}

DEVICE int lane_index() { return int(threadIdx.x) % kWarp; }
// By a shuffle, which tells the compiler that the whole warp agrees.
DEVICE int warp_index() { return __shfl_sync(~0U, int(threadIdx.x) / kWarp, 0); }
DEVICE int warp_count() { return int(blockDim.x) / kWarp; }

template <bool kTransposed = false, int kCount>
DEVICE void load_matrices_at(uint32_t (&to)[kCount], int offset) {
  load_matrices<kTransposed>(to, shared_address(shared_memory) + offset);
}

// d += a * b over four words: the first half of an mma.
template <class T>
DEVICE void half_mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#define CONVPRIM_HALF_MMA(TYPES)                                                                               \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                         \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, Half>) {
    CONVPRIM_HALF_MMA("f16.f16");
  } else {
    CONVPRIM_HALF_MMA("bf16.bf16");
  }
#undef CONVPRIM_HALF_MMA
}

}  // namespace convprim::depthwise
