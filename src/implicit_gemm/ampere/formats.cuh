// The kinds of arithmetic. Each multiplies a warp's fragments of one slice: eight words of the depth.
#pragma once
#include "core/problem.h"
#include "gpu/ampere/mma.cuh"

namespace convprim::ampere {

// Four words for each 16 rows or columns.
template <int kCount>
using Fragments = uint32_t[kCount][4];

// B has two words for each 8 columns, in arrays of two or of four.
template <class T, int kRows, int kColumns, int kCount, int kWords>
DEVICE void multiply_fragments(float (&sums)[kRows][kColumns][4], const Fragments<kRows>& a,
                               const uint32_t (&b)[kCount][kWords]) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kColumns; j += 2)
      mma<T>(sums[i][j / 2], a[i], b[j / kWords][j % kWords], b[j / kWords][j % kWords + 1]);
  }
}

template <int kCount, int kWords, class Function>
DEVICE void transform(uint32_t (&fragments)[kCount][kWords], Function function) {
#pragma unroll
  for (int i = 0; i < kCount * kWords; ++i) {
    uint32_t& word = fragments[i / kWords][i % kWords];
    word = function(__uint_as_float(word));
  }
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

// Calls function(Format{}) with the problem's arithmetic.
template <class Function>
void with_format(const Problem& problem, Function&& function) {
  if (problem.type() == DataType::kHalf) return function(Narrow<Half>{});
  if (problem.type() == DataType::kBfloat16) return function(Narrow<Bfloat16>{});
  problem.math == Math::kTf32 ? function(Tf32{}) : function(SplitFloat{});
}

}  // namespace convprim::ampere
