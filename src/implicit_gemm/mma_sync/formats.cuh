// The kinds of arithmetic. Each multiplies a warp's fragments of one slice: eight words of the depth.
#pragma once
#include "gpu/sm80/split_float.cuh"

namespace convprim::mma_sync {

// Four words for each 16 rows or columns.
template <int kCount>
using Fragments = uint32_t[kCount][4];

// Each product shares an operand with the one before it, which the tensor core then need not read from the registers.
template <class T, int kRows, int kColumns>
DEVICE void multiply_fragments(float (&sums)[kRows][2 * kColumns][4], const Fragments<kRows>& a,
                               const Fragments<kColumns>& b) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int step = 0; step < 2 * kColumns; ++step) {
      const int j = i % 2 == 0 ? step : 2 * kColumns - 1 - step;
      mma<T, true>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
}

template <int kCount, class Function>
DEVICE void transform(Fragments<kCount>& to, const Fragments<kCount>& from, Function function) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) to[i / 4][i % 4] = function(__uint_as_float(from[i / 4][i % 4]));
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
    auto round = [](float x) { return __float_as_uint(nudge_for_tf32(x)); };
    transform(a, a, round);
    transform(b, b, round);
    multiply_fragments<float>(sums, a, b);
  }
};

// Float accuracy: see split_float.cuh. The sums are kSplitGain times too large.
struct SplitFloat {
  using Element = float;
  static constexpr int kProducts = 2;

  template <class Sums, class A, class B>
  static DEVICE void multiply(Sums& sums, A& a, B& b) {
    A a_heads;
    B b_heads;
    transform(a_heads, a, [](float x) { return split_a_rounded(x).head; });
    transform(b_heads, b, [](float w) { return split_b_rounded(w).head; });
    multiply_fragments<float>(sums, a_heads, b_heads);
    transform(a, a, [](float x) { return split_a_rounded(x).correction; });
    transform(b, b, [](float w) { return split_b_rounded(w).correction; });
    multiply_fragments<Bfloat16>(sums, a, b);
  }
};

}  // namespace convprim::mma_sync
