// The running maximum of one word of elements, with the place of each. A word is a float or two 16-bit elements.
#pragma once
#include "gpu/sm80/ramp.cuh"
#include "relu_pool/window.h"
#include "transform/pack.cuh"

namespace convprim::gpu {

template <class T>
struct Best {
  static constexpr int kLanes = 4 / sizeof(T);
  static constexpr uint32_t kEachLane = kLanes == 2 ? 0x10001 : 1;  // a place times this is that place in every lane
  uint32_t values, places;

  DEVICE float value(int lane) const { return bit_cast<Pack<T, kLanes>>(values)[lane]; }
  DEVICE int place(int lane) const { return int(kLanes == 1 ? places : lane == 0 ? places & 0xffff : places >> 16); }

  template <bool kFindsPlace>
  DEVICE void meet(const Best& later) {
    if constexpr (kLanes == 1 && kHasPairs && !kFindsPlace) {
      values = __float_as_uint(larger(value(0), later.value(0)));
    } else if constexpr (kLanes == 1) {
      if (beats(later.value(0), value(0))) *this = later;
    } else {
      const uint32_t taken = take(later.values);
      places = (later.places & taken) | (places & ~taken);
    }
  }

 private:
  // Returns ones in the lanes where the later value wins.
  DEVICE uint32_t take(uint32_t later) {
    uint32_t taken = 0;
#if __CUDA_ARCH__ >= 900
    // An earlier NaN is compared as infinity, which only another NaN exceeds "or is unordered with".
#define CONVPRIM_TAKE(TYPE, INFINITIES)                                                            \
  asm("{ .reg .b32 ordered; min." TYPE " ordered, %1, %3; set.gtu.u32." TYPE " %0, %2, ordered; }" \
      : "=r"(taken)                                                                                \
      : "r"(values), "r"(later), "r"(INFINITIES));                                                 \
  asm("max.NaN." TYPE " %0, %0, %1;" : "+r"(values) : "r"(later))
    if constexpr (std::is_same_v<T, Half>) {
      CONVPRIM_TAKE("f16x2", 0x7c007c00);
    } else {
      CONVPRIM_TAKE("bf16x2", 0x7f807f80);
    }
#undef CONVPRIM_TAKE
#else
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      if (beats(Best{later}.value(lane), value(lane))) taken |= 0xffffU << 16 * lane;
    values = (later & taken) | (values & ~taken);
#endif
    return taken;
  }
};

}  // namespace convprim::gpu
