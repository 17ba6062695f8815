// How a GPU kernel replaces sums that are not finite with the plain sum, before its epilogue.
//
// A product with a structural zero is exact unless the other factor is NaN or infinite, so a finite sum is right. On
// ordinary data a kernel pays only for the test.
#pragma once
#include <cfloat>

#include "plain/sum.h"

namespace convprim {

// The output's sum again, from every `lanes`th term. Types lists what the problem's type may be. The sums of
// backward-filter are long, so they stop at the first term that is not finite, and `spoiled` then stands.
template <class... Types>
DEVICE double sum_again(const PlainSum& plain, const Terms& terms, float spoiled, int lane = 0, int lanes = 1) {
  const float enough = plain.pass == Pass::kBackwardFilter ? FLT_MAX : INFINITY;
  PlainResult result;
  auto add_as = [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof...(Types) > 1) {
      if (plain.type != kDataType<T>) return;
    }
    result = plain.add<T>(terms, enough, lane, lanes);
  };
  (add_as(Types{}), ...);
  return result.is_whole ? result.value : spoiled;
}

template <class... Types>
__device__ __attribute__((noinline)) float sum_again_at(const PlainSum& plain, int64_t offset, float spoiled) {
  return float(sum_again<Types...>(plain, plain.terms_at(offset), spoiled));
}

// For a kernel that stores its sums one by one. `offset` is the output's.
template <class... Types>
DEVICE float mended(const PlainSum& plain, int64_t offset, float sum) {
  return isfinite(sum) ? sum : sum_again_at<Types...>(plain, offset, sum);
}

DEVICE double sum_of_lanes(double sum) {
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  return sum;
}

// The plain sum, made by a whole warp.
template <class... Types>
__device__ __attribute__((noinline)) float sum_again_in_warp(const PlainSum& plain, int64_t offset, float spoiled) {
  return float(sum_of_lanes(sum_again<Types...>(plain, plain.terms_at(offset), spoiled, int(threadIdx.x % 32), 32)));
}

struct Coordinates {
  int64_t at[kRank];
};

template <class... Types>
__device__ __attribute__((noinline)) float sum_again_of(const PlainSum& plain, Coordinates output, float spoiled) {
  return float(sum_again<Types...>(plain, plain.terms_of(output.at), spoiled));
}

// The forward sum where the padding repeats the data: one tap at a time, since those then have no even steps.
template <class... Types>
__device__ __attribute__((noinline)) float sum_again_padded(const PlainSum& plain, PaddingMode mode,
                                                            Coordinates output) {
  double sum = 0;
#pragma unroll 1
  for (int tap = 0;; ++tap) {
    Terms terms = plain.first_terms(output.at);
    int rest = tap;
#pragma unroll
    for (int i = 0; i < kSumIndices; ++i) {
      const SumIndex& index = plain.indices[i];
      terms.counts[i] = index.dim < kD ? index.weights : 1;
      if (index.dim < kD) continue;
      const int digit = peel(rest, index.weights);
      const int position = int(output.at[index.dim] * index.output_step + index.shift + digit * index.step.value);
      terms.signal += repeated_position(mode, position, int(index.limit)) * index.signal_stride;
      terms.weights += digit * index.weight_stride;
    }
    if (rest > 0) return float(sum);
    sum += sum_again<Types...>(plain, terms, 0);
  }
}

// For a warp's sums in registers, as an array of floats of any rank. Only those for which watches(index) holds are
// tested: a value that spoils one sum of a tensor-core product spoils its whole row or column.
// locate(index, at) gives a sum's coordinates in the output, or false if it is not stored.
template <class... Types, class Sums, class Watches, class Locate>
DEVICE void mend_sums(const PlainSum& plain, Sums& array, const Watches& watches, const Locate& locate,
                      PaddingMode padding = PaddingMode::kZeros) {
  constexpr int kCount = sizeof(Sums) / sizeof(float);
  auto& sums = reinterpret_cast<float(&)[kCount]>(array);
  float totals[2] = {};  // two chains of additions take half as long
  int watched = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    if (watches(i)) totals[watched++ % 2] += sums[i];
  if (__builtin_expect(__all_sync(~0U, isfinite(totals[0] + totals[1])), 1)) return;

  float values[kCount];  // in local memory, which frees the registers and has a run-time index
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = sums[i];
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    Coordinates output;
    if (isfinite(values[i]) || !locate(i, output.at)) continue;
    values[i] = padding == PaddingMode::kZeros ? sum_again_of<Types...>(plain, output, values[i])
                                               : sum_again_padded<Types...>(plain, padding, output);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = values[i];
}

}  // namespace convprim
