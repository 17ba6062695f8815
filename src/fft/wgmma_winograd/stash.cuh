// From the points' sums to outputs. Tensor cores truncate as they add, so a long sum is taken in parts. There are no
// registers for the earlier parts, and each thread adds them up in words of shared memory of its own: the stash.
#pragma once
#include "fft/wgmma_winograd/products.cuh"

namespace convprim::fft::wgmma_winograd {

// A value for each of a thread's outputs: by the square's column, and then as in Sums.
template <int kFilters>
using Outputs = float[2][kFilters / 2];

// A thread's outputs, still with the gain. A size is |m1| + |m2|, with which the rounding noise of a row's two grows.
template <int kFilters>
struct Totals {
  Outputs<kFilters> outputs;
  float sizes[kFilters / 2];

  // The assembler would find no room for these beside the sums. An addition under a predicate keeps the register of its
  // target, so `positive` is any positive number that the assembler cannot know.
  DEVICE void take(const Sums<kFilters>& sums, int positive) {
    auto add_over = [&](float target, float a, float b) {
      asm("{ .reg .pred p; setp.gt.s32 p, %3, 0; @p add.f32 %0, %1, %2; }"
          : "+f"(target)
          : "f"(a), "f"(b), "r"(positive));
      return target;
    };
#pragma unroll
    for (int i = 0; i < kFilters / 2; ++i) {
      outputs[0][i] = add_over(sums[0][i], sums[0][i], sums[1][i] + sums[2][i]);
      outputs[1][i] = add_over(sums[3][i], sums[1][i] - sums[2][i], -sums[3][i]);
      sizes[i] = add_over(sums[1][i], fabsf(sums[1][i]), fabsf(sums[2][i]));
    }
  }
};

// Its indices are even ones of Outputs, and stand for that and the next: one row of the square in two filters.
class Stash {
 public:
  DEVICE Stash(uint32_t start, unsigned thread) : start_(start), thread_(thread) {}

  // By filter, then by column.
  DEVICE float4& outputs(int index) const {
    return *in_shared<float4>(start_ + index / 2 * kRowBytes + thread_ * uint32_t(sizeof(float4)));
  }

  template <int kCount>
  DEVICE void put(const float (&values)[2][kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) outputs(i) = {values[0][i], values[1][i], values[0][i + 1], values[1][i + 1]};
  }

  template <int kCount>
  DEVICE void get(float (&values)[2][kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float4 four = outputs(i);
      values[0][i] = four.x;
      values[1][i] = four.y;
      values[0][i + 1] = four.z;
      values[1][i + 1] = four.w;
    }
  }

  template <int kFilters>
  DEVICE void put(const Totals<kFilters>& totals) const {
    put(totals.outputs);
#pragma unroll
    for (int i = 0; i < kFilters / 2; i += 2) sizes(i) = bfloat16_pair(totals.sizes[i], totals.sizes[i + 1]);
  }

  template <int kFilters>
  DEVICE void add_to(Totals<kFilters>& totals) const {
#pragma unroll
    for (int i = 0; i < kFilters / 2; i += 2) {
      const float4 part = outputs(i);
      const uint32_t pair = sizes(i);
      totals.outputs[0][i] += part.x;
      totals.outputs[1][i] += part.y;
      totals.outputs[0][i + 1] += part.z;
      totals.outputs[1][i + 1] += part.w;
      totals.sizes[i] += __uint_as_float(pair << 16);
      totals.sizes[i + 1] += __uint_as_float(pair & 0xffff0000);
    }
  }

 private:
  static constexpr int kSizesOffset = kConsumerThreads * sizeof(float4);
  static constexpr int kRowBytes = kSizesOffset + kConsumerThreads * sizeof(uint32_t);
  static_assert(2 * kRowBytes == stash_bytes(8));

  DEVICE uint32_t& sizes(int index) const {
    return *in_shared<uint32_t>(start_ + index / 2 * kRowBytes + kSizesOffset + thread_ * uint32_t(sizeof(uint32_t)));
  }

  uint32_t start_;
  unsigned thread_;
};

}  // namespace convprim::fft::wgmma_winograd
