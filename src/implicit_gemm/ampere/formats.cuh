// The kinds of arithmetic. Each multiplies a warp's fragments of one slice: eight words of the depth.
#pragma once
#include "gpu/ampere/mma.cuh"

namespace convprim::ampere {

// Four words for each 16 rows or columns.
template <int kCount>
using Fragments = uint32_t[kCount][4];

template <class T, int kRows, int kColumns>
DEVICE void multiply_fragments(float (&sums)[kRows][2 * kColumns][4], const Fragments<kRows>& a,
                               const Fragments<kColumns>& b) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kColumns; ++j) mma<T>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
  }
}

template <int kCount, class Function>
DEVICE void transform(Fragments<kCount>& fragments, Function function) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) fragments[i / 4][i % 4] = function(__uint_as_float(fragments[i / 4][i % 4]));
}

template <class T>
struct Narrow {
  using Element = T;
  static constexpr int kProducts = 1;

  template <class Sums, class A, class B>
  static DEVICE void multiply(Sums& sums, A& a, B& b) {
    multiply_fragments<T>(sums, a, b);
  }
};

struct Tf32 {
  using Element = float;
  static constexpr int kProducts = 1;

  template <class Sums, class A, class B>
  static DEVICE void multiply(Sums& sums, A& a, B& b) {
    // The tensor core truncates. Growing a value by half a step of TF32, on average, makes that round without bias, in
    // one instruction that keeps TF32 values, NaN and the largest floats as they are.
    auto round = [](float x) { return __float_as_uint(__fmul_rz(x, 1 + 0x1.7p-12F)); };
    transform(a, round), transform(b, round);
    multiply_fragments<float>(sums, a, b);
  }
};

// Float accuracy from two products. With xh the TF32 part of x and xl the rest, x w = xh wh + (xl w + xh wl). The
// bracket is 2^-10 of the whole, so bfloat16 is exact enough for it, and its terms are neighbours in the depth of one
// instruction.
struct SplitFloat {
  using Element = float;
  static constexpr int kProducts = 2;

  static DEVICE float high(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }
  // Saturates, so that the largest floats do not round up to infinity. An infinite input has a NaN for its rest.
  static DEVICE uint32_t pack(float first, float second) {
    uint32_t word;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
  }

  template <class Sums, class A, class B>
  static DEVICE void multiply(Sums& sums, A& a, B& b) {
    multiply_fragments<float>(sums, a, b);
    transform(a, [](float x) { return pack(x - high(x), high(x)); });
    transform(b, [](float w) { return pack(w, w - high(w)); });
    multiply_fragments<Bfloat16>(sums, a, b);
  }
};

}  // namespace convprim::ampere
