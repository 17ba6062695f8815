// Neighbouring elements that a thread moves with one instruction.
#pragma once
#include "core/data_type.h"

namespace convprim::gpu {

// Whether the card has instructions for pairs of both 16-bit types.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

constexpr int kPackBytes = 16;
template <class T>
constexpr int kPackLanes = kPackBytes / int(sizeof(T));

template <class T, int kLanes = kPackLanes<T>>
struct Pack {
  static constexpr int kBytes = kLanes * int(sizeof(T));
  using Bits =
      std::conditional_t<kBytes == 16, uint4,
                         std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

  T lanes[kLanes];

  DEVICE static Pack load(const T* from) { return bit_cast<Pack>(Bits(*reinterpret_cast<const Bits*>(from))); }
  // Zeros unless `exists`. Choosing between whole words keeps the lanes packed.
  DEVICE static Pack load_if(bool exists, const T* from) {
    Bits bits{};
    if (exists) bits = *reinterpret_cast<const Bits*>(from);
    return bit_cast<Pack>(bits);
  }
  DEVICE void store(T* to) const { *reinterpret_cast<Bits*>(to) = bit_cast<Bits>(*this); }
  DEVICE Accumulator<T> operator[](int lane) const {
    // The compiler would take two instructions for the upper bfloat16 of a word, where a mask is enough.
    if constexpr (std::is_same_v<T, Bfloat16> && kLanes > 1) {
      uint32_t word;
      asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(lanes[lane & ~1].bits), "h"(lanes[lane | 1].bits));
      return bit_cast<float>(lane % 2 == 0 ? word << 16 : word & 0xffff0000);
    } else {
      return Accumulator<T>(lanes[lane]);
    }
  }

  // Conversions run at an eighth of the rate of arithmetic, so 16-bit lanes are rounded in pairs.
  template <class Real>
  DEVICE static Pack rounded(const Real (&values)[kLanes]) {
    if constexpr (kHasPairs && sizeof(T) == 2 && kLanes > 1) {
      uint32_t pairs[kLanes / 2];
#pragma unroll
      for (int i = 0; i < kLanes / 2; ++i) {
        const float low = float(values[2 * i]), high = float(values[2 * i + 1]);
        if constexpr (std::is_same_v<T, Half>) {
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(high), "f"(low));
        } else {
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(high), "f"(low));
        }
      }
      return bit_cast<Pack>(pairs);
    } else {
      Pack pack;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) pack.lanes[i] = T(Accumulator<T>(values[i]));
      return pack;
    }
  }

  // A ReLU in the instruction that rounds, and a ceiling on two lanes at a time. Both keep NaN. They need kHasPairs.
  DEVICE static Pack rectified(const float (&values)[kLanes]) {
    uint32_t pairs[kLanes / 2];
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      } else {
        asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
      }
    }
    return bit_cast<Pack>(pairs);
  }
  // Lane by lane, rounded once.
  DEVICE Pack times(const Pack& other) const {
    auto pairs = bit_cast<Pack<uint32_t, kLanes / 2>>(*this);
    const auto factors = bit_cast<Pack<uint32_t, kLanes / 2>>(other);
    constexpr uint32_t kMinusZeros = 0x80008000;  // which leave a product's sign as it is
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pairs.lanes[i]) : "r"(factors.lanes[i]), "r"(kMinusZeros));
      } else {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pairs.lanes[i]) : "r"(factors.lanes[i]), "r"(kMinusZeros));
      }
    }
    return bit_cast<Pack>(pairs);
  }
  DEVICE Pack capped(T ceiling) const {
    auto pairs = bit_cast<Pack<uint32_t, kLanes / 2>>(*this);
#pragma unroll
    for (uint32_t& pair : pairs.lanes) {
      if constexpr (std::is_same_v<T, Half>) {
        asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(ceiling.bits * 0x10001U));
      } else {
        asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(ceiling.bits * 0x10001U));
      }
    }
    return bit_cast<Pack>(pairs);
  }
};

inline bool is_aligned(const void* pointer, size_t bytes) { return uintptr_t(pointer) % bytes == 0; }

}  // namespace convprim::gpu
