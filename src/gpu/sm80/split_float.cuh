// Float accuracy on tensor cores, from two products.
//
// With a = ah + al and b = bh + bl, where ah and bh are TF32, a b = ah bh + (al b + a bl) nearly. The bracket is 2^-10
// of the whole, so bfloat16 is exact enough for it, and its two terms are neighbours in the reduction of one
// instruction.
//
// The low part of a small float would underflow in bfloat16, so all three terms are made kSplitGain times as large. The
// gain goes to ah, al and bl. A sum within that factor of the largest float then overflows, and its kernel must mend it
// (plain/mend.cuh).
#pragma once
#include "gpu/sm80/mma.cuh"

namespace convprim {

constexpr float kSplitGain = 0x1p10F, kSplitLoss = 1 / kSplitGain;

// Each head is a word for the TF32 product, which ignores its last 13 bits.
struct SplitWords {
  uint32_t head, correction;
};

// For an operand that the tensor cores cut to TF32. A kernel may pass kSplitGain in a way that hides its value.
DEVICE SplitWords split_a(float a, float gain = kSplitGain) {
  const float head = a * gain;
  return {__float_as_uint(head), bfloat16_pair(head - cut_to_tf32(head), a)};
}
// The same, but rounded as by nudge_for_tf32(), which halves the low part.
DEVICE SplitWords split_a_rounded(float a) {
  constexpr float kNudge = 1 + 0x1.7p-12F;
  const float head = a * (kSplitGain * kNudge);
  return {__float_as_uint(head), bfloat16_pair(fmaf(a, kSplitGain, -cut_to_tf32(head)), a)};
}

// Ties go away from zero. The largest floats stay finite.
DEVICE float round_to_tf32(float value) {
  const float rounded = cut_to_tf32(__uint_as_float(__float_as_uint(value) + 0x1000));
  return !isfinite(value) ? value + value : isfinite(rounded) ? rounded : cut_to_tf32(value);
}
DEVICE uint32_t correction_of_b(float b, float head) { return bfloat16_pair(b, (b - head) * kSplitGain); }
DEVICE SplitWords split_b_rounded(float b) {
  const float head = nudge_for_tf32(b);
  return {__float_as_uint(head), correction_of_b(b, cut_to_tf32(head))};
}

}  // namespace convprim
