// The kinds of arithmetic. A format says how a word is prepared on its way to shared memory, and multiplies fragments.
#pragma once
#include "core/problem.h"
#include "gpu/sm80/split_float.cuh"

namespace convprim::thin {

template <class T>
struct SixteenBit {
  using Element = T;
  static constexpr bool kIsSplit = false;
  template <int kWords>
  struct Fragment {
    uint32_t words[kWords];
    DEVICE void prepare(bool /*is_a*/) {}
  };

  static DEVICE uint32_t stage(uint32_t word) { return word; }
  static DEVICE void multiply(float (&sums)[4], const Fragment<4>& a, const Fragment<2>& b) {
    mma<T>(sums, a.words, b.words[0], b.words[1]);
  }
};

struct Tf32 : SixteenBit<float> {
  // Adds half of TF32's last place, so that the tensor core's truncation rounds. Rounding toward zero keeps it finite.
  static DEVICE uint32_t stage(uint32_t word) {
    return __float_as_uint(__fmaf_rz(__uint_as_float(word & 0xff800000), 0x1p-11F, __uint_as_float(word)));
  }
};

// Float accuracy: see split_float.cuh.
struct SplitFloat {
  using Element = float;
  static constexpr bool kIsSplit = true;
  template <int kWords>
  struct Fragment {
    uint32_t words[kWords], corrections[kWords];

    DEVICE void prepare(bool is_a) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const float whole = __uint_as_float(words[i]);
        const SplitWords split = is_a ? split_a_rounded(whole) : split_b_rounded(whole);
        words[i] = split.head;
        corrections[i] = split.correction;
      }
    }
  };

  static DEVICE uint32_t stage(uint32_t word) { return word; }
  // Tensor cores truncate their sums, so the long sum is kept by the float units.
  static DEVICE void multiply(float (&sums)[4], const Fragment<4>& a, const Fragment<2>& b) {
    float product[4] = {};
    mma<Bfloat16>(product, a.corrections, b.corrections[0], b.corrections[1]);
    mma<float>(product, a.words, b.words[0], b.words[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += kSplitLoss * product[i];
  }
};

// Calls function(Format{}).
template <class Function>
void with_format(DataType type, Math math, Function&& function) {
  if (type == DataType::kBfloat16) return function(SixteenBit<Bfloat16>{});
  if (type == DataType::kHalf) return function(SixteenBit<Half>{});
  if (math == Math::kTf32) return function(Tf32{});
  function(SplitFloat{});
}

}  // namespace convprim::thin
