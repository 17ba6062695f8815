// The arithmetic of arithmetic.h on the sums that a thread holds, for an 8-bit output. A kernel says how they make up
// the words of that, in a class with these members:
//
//   kWords                   how many
//   value(word, byte)        the sum, as a float&
//   visit_terms(visit)       calls visit(sum, terms) with the Terms of each sum's channel
//   visit_residuals(visit)   calls visit(word, the residual's word)
//   activate_smoothly(a)     applies an activation that is not piecewise linear
//   store(pack)              stores pack(word) for each
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "quantized/largest.cuh"

namespace convprim::quantized {

// The low or the high two fp8 values of a word, as halves. Only Hopper's code has the instructions for fp8: that of all
// other cards is made from compute_80.
DEVICE uint32_t float8_as_halves(uint32_t word, int high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(word >> 16 * high)));
#else
  // Moved into a half's fields, a value is 256 times too small. The carry of NaN's seven ones fills the exponent.
  constexpr uint32_t kPairOf256 = 0x5c005c00;
  const uint32_t bytes = __byte_perm(word, 0, high != 0 ? 0x3424 : 0x1404), sizes = (bytes & 0x7f007f00) >> 1;
  const uint32_t small = (bytes & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(kPairOf256));
#endif
  return pair;
}

DEVICE void widen_float8(uint32_t word, float (&values)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = float(bit_cast<Half>(uint16_t(float8_as_halves(word, i / 2) >> i % 2 * 16)));
}

// Rounds to nearest even, and saturates.
template <class T>
DEVICE uint32_t pack_bytes(float a, float b, float c, float d) {
  uint32_t word = 0;
#define CONVPRIM_PACK(TYPE)                                                                   \
  asm("{ .reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." TYPE                      \
      ".s32.b32 high, d, c, 0;"                                                               \
      "cvt.pack.sat." TYPE ".s32.b32 %0, b, a, high; }"                                       \
      : "=r"(word)                                                                            \
      : "f"(a), "f"(b), "f"(c), "f"(d))
  if constexpr (std::is_same_v<T, int8_t>) {
    CONVPRIM_PACK("s8");
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    CONVPRIM_PACK("u8");
  } else {
#if __CUDA_ARCH__ >= 900
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
#else
    word = Float8(a).bits | Float8(b).bits << 8 | Float8(c).bits << 16 | uint32_t(Float8(d).bits) << 24;
#endif
  }
#undef CONVPRIM_PACK
  return word;
}

// Clears the bytes whose sign is set, which takes half the instructions of a ReLU on the values. NaN has no sign here.
DEVICE uint32_t rectify_bytes_if(bool rectifies, uint32_t bytes) {
  constexpr uint32_t kSpreadSigns = 0xba98, kZeros = 0x4444;
  uint32_t negative;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(negative) : "r"(bytes), "r"(rectifies ? kSpreadSigns : kZeros));
  return bytes & ~negative;
}

template <class Fragment, class Visit>
DEVICE void for_each_value(Fragment& fragment, Visit visit) {
#pragma unroll
  for (int i = 0; i < 4 * Fragment::kWords; ++i) visit(fragment.value(i / 4, i % 4));
}

template <class Fragment>
DEVICE void add_residual(const Target& target, Fragment& fragment) {
  auto add = [&](int word, int byte, float residual) {
    fragment.value(word, byte) = fmaf(target.beta, residual, fragment.value(word, byte));
  };
  if (target.residual_type == DataType::kFloat8) {
    return fragment.visit_residuals([&](int word, uint32_t bytes) {
      float values[4];
      widen_float8(bytes, values);
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) add(word, byte, values[byte]);
    });
  }
  // An unsigned byte in the last bits of 2^23 is that much more.
  const uint32_t signs = target.residual_type == DataType::kInt8 ? 0x80808080 : 0;
  const float zero = 0x1p23F + float(target.residual_zero - lowest(target.residual_type));
  fragment.visit_residuals([&](int word, uint32_t bytes) {
#pragma unroll
    for (int byte = 0; byte < 4; ++byte)
      add(word, byte, __uint_as_float(__byte_perm(bytes ^ signs, 0x4b000000, 0x7650 + byte)) - zero);
  });
}

// exists(word, byte) says whether an element does. `largest` is this thread's, in units of the output's scale.
template <class Fragment, class Exists>
DEVICE void store_results(const Target& target, Fragment& fragment, float& largest, Exists exists) {
  if (target.has_addends()) fragment.visit_terms([](float& sum, const Terms& own) { sum += own.addend; });
  fragment.visit_terms([](float& sum, const Terms& own) { sum = fmaf(sum, own.scale, own.bias); });
  if (target.residual != nullptr) add_residual(target, fragment);
  const Activation<float>& activation = target.activation;
  const bool rectifies_bytes =
      activation.mode == ActivationMode::kRelu && target.zero_point == 0 && target.largest == nullptr;
  if (!activation.is_piecewise_linear()) {
    fragment.activate_smoothly(activation);
    const float inverse = __fdividef(1, target.late_unit);
    for_each_value(fragment, [&](float& value) { value *= inverse; });
  } else if (!rectifies_bytes) {
    activate_linearly(activation, fragment.sums);
  }
  if (target.largest != nullptr) {
#pragma unroll
    for (int i = 0; i < 4 * Fragment::kWords; ++i)
      asm volatile(
          "{ .reg .pred p; .reg .f32 size; setp.ne.b32 p, %2, 0; abs.f32 size, %1; @p max.NaN.f32 %0, %0, size; }"
          : "+f"(largest)
          : "f"(fragment.value(i / 4, i % 4)), "r"(int(exists(i / 4, i % 4))));
  }
  if (target.zero_point != 0) {
    constexpr float kRounder = 0x1.8p23F;  // it rounds before the zero point is added, which could turn a tie
    const float rest = float(target.zero_point) - kRounder;
    for_each_value(fragment, [&](float& value) { value = __fadd_rn(__fadd_rn(value, kRounder), rest); });
  }
  auto store = [&](auto zero) {
    fragment.store([&](int word) {
      using T = decltype(zero);
      const uint32_t bytes = pack_bytes<T>(fragment.value(word, 0), fragment.value(word, 1), fragment.value(word, 2),
                                           fragment.value(word, 3));
      return std::is_same_v<T, uint8_t> ? bytes : rectify_bytes_if(rectifies_bytes, bytes);
    });
  };
  if (target.type == DataType::kUint8) return store(uint8_t{});
  target.type == DataType::kInt8 ? store(int8_t{}) : store(Float8{});
}

// What a block keeps in shared memory for each of its channels.
struct alignas(16) ChannelTerms {
  Terms terms;
  int correction;
};

// A thread's kLanes neighbouring channels of kPixels pixels, which it stores from its registers.
template <int kPixels, int kLanes>
struct PixelFragment {
  static constexpr int kPixelWords = kLanes / 4, kWords = kPixels * kPixelWords;
  using Bytes = Lanes<uint32_t, kPixelWords>;

  const Target& target;
  const ChannelTerms* table;  // the channels' entries lie `table_step` apart
  int table_step;
  const uint32_t (&offsets)[kPixels];  // of the pixels, to which `channel` is added
  int channel, present;
  float sums[kPixels][kLanes];

  DEVICE float& value(int word, int byte) { return sums[word / kPixelWords][word % kPixelWords * 4 + byte]; }
  template <class Visit>
  DEVICE void visit_terms(Visit visit) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const Terms own = table[lane * table_step].terms;
#pragma unroll
      for (int i = 0; i < kPixels; ++i) visit(sums[i][lane], own);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      Bytes bytes{};
      if (i < present)
        bytes = *reinterpret_cast<const Bytes*>(static_cast<const uint8_t*>(target.residual) + offset(i));
#pragma unroll
      for (int word = 0; word < kPixelWords; ++word) visit(i * kPixelWords + word, bytes.at[word]);
    }
  }
  DEVICE void activate_smoothly(const Activation<float>& activation) { activate_if_smooth<int8_t>(activation, sums); }
  template <class Pack>
  DEVICE void store(Pack pack) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      Bytes bytes;
#pragma unroll
      for (int word = 0; word < kPixelWords; ++word) bytes.at[word] = pack(i * kPixelWords + word);
      if (i < present) *reinterpret_cast<Bytes*>(static_cast<uint8_t*>(target.data) + offset(i)) = bytes;
    }
  }
  DEVICE uint32_t offset(int pixel) const { return offsets[pixel] + channel; }

  // sum(pixel, lane) is an int or a float. Of the lanes, `lanes` exist, which is all of them for an 8-bit output.
  template <class Sum>
  DEVICE void finish(Sum sum, int lanes, float& largest) {
    using Word = decltype(sum(0, 0));
    auto corrected = [&](int i, int lane) {
      return std::is_same_v<Word, int> ? sum(i, lane) + table[lane * table_step].correction : sum(i, lane);
    };
    if (target.type == DataType::kInt32) {
#pragma unroll
      for (int i = 0; i < kPixels * kLanes; ++i)
        if (i / kLanes < present && i % kLanes < lanes)
          static_cast<Word*>(target.data)[offset(i / kLanes) + i % kLanes] = corrected(i / kLanes, i % kLanes);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPixels * kLanes; ++i)
      sums[i % kPixels][i / kPixels] = float(corrected(i % kPixels, i / kPixels));
    store_results(target, *this, largest, [&](int word, int) { return word / kPixelWords < present; });
  }
};

}  // namespace convprim::quantized
