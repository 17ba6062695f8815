// The kinds of arithmetic. A format says how a word is prepared on its way to shared memory, and multiplies fragments.
#pragma once
#include "core/problem.h"
#include "gpu/ampere/mma.cuh"

namespace convprim::thin {

template <class T>
struct SixteenBit {
  using Element = T;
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

// Float accuracy from two products. With a' for a less its rounding to TF32, a b = the TF32 product + a' b + a b',
// nearly. The last two are 2^-11 of the whole, so bfloat16 serves, and are neighbours in one instruction's reduction.
struct SplitFloat {
  using Element = float;
  template <int kWords>
  struct Fragment {
    uint32_t words[kWords], corrections[kWords];

    DEVICE void prepare(bool is_a) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const float whole = __uint_as_float(words[i]), head = nudge_for_tf32(whole), rest = whole - cut_to_tf32(head);
        words[i] = __float_as_uint(head);
        corrections[i] = is_a ? bfloat16_pair(rest, whole) : bfloat16_pair(whole, rest);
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
    for (int i = 0; i < 4; ++i) sums[i] += product[i];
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
