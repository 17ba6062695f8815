// The mean and the sum of squared deviations of each row of a tile, from its rounded values.
//
// A row lies in the four lanes of a quad. They sum the distances from the row's first value, and their squares: that
// value is near enough to the mean that little cancels, however far both are from zero.
#pragma once
#include "implicit_gemm/wgmma_shared/data_kernel.h"
#include "implicit_gemm/wgmma_shared/staging.cuh"

namespace convprim::wgmma_shared {

template <class T>
DEVICE float2 widen(uint32_t word) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    return {float(bit_cast<Half>(uint16_t(word))), float(bit_cast<Half>(uint16_t(word >> 16)))};
  }
}

DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// Puts each row's first value, which adds nothing, in the columns that do not exist. Returns how many do.
template <int kBlocks, int kWords>
DEVICE float mask_columns(uint32_t (&words)[kBlocks][kWords], const uint32_t (&firsts)[2 * kBlocks],
                          const int* columns) {
  int count = 0;
#pragma unroll
  for (int j = 0; j < kWords / 2; ++j) {
    const int2 offsets = reinterpret_cast<const int2*>(columns)[4 * j + threadIdx.x % 4];
    const bool low = offsets.x != kNoOffset, high = offsets.y != kNoOffset;
    const uint32_t bytes = (low ? 0x10 : 0x54) | (high ? 0x3200 : 0x5400);
    count += int(low) + int(high);
#pragma unroll
    for (int row = 0; row < 2 * kBlocks; ++row)
      words[row / 2][2 * j + row % 2] = __byte_perm(words[row / 2][2 * j + row % 2], firsts[row], bytes);
  }
  return quad_sum(float(count));
}

// With `masks`, the staging's table says which columns exist, and the words are spoilt. Else all do.
template <int kBlocks, int kWords>
DEVICE void write_statistics(uint32_t (&words)[kBlocks][kWords], const ChannelStaging& staging, bool masks,
                             const Partials& partials, int part) {
  constexpr int kRows = 2 * kBlocks;
  uint32_t firsts[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) firsts[row] = __shfl_sync(~0U, words[row / 2][row % 2], 0, 4);
  const float count = masks ? mask_columns(words, firsts, staging.columns) : 4 * kWords;

  float origins[kRows], sums[kRows] = {}, squares[kRows] = {};
  auto add_all = [&](auto zero) {
    using T = decltype(zero);
#pragma unroll
    for (int row = 0; row < kRows; ++row) origins[row] = widen<T>(firsts[row]).x;
#pragma unroll
    for (int i = 0; i < kWords / 2 * kRows; ++i) {
      const int row = i % kRows;
      const float2 pair = widen<T>(words[row / 2][i / kRows * 2 + row % 2]);
      const float low = pair.x - origins[row], high = pair.y - origins[row];
      sums[row] += low + high;
      squares[row] = fmaf(high, high, fmaf(low, low, squares[row]));
    }
  };
  staging.destination.type == DataType::kHalf ? add_all(Half{}) : add_all(Bfloat16{});

  const float share = count > 0 ? __fdividef(1, count) : 0;
  float2* const pairs = partials.pairs + int64_t(part) * partials.channels;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = quad_sum(sums[row]), step = sum * share, spread = quad_sum(squares[row]) - sum * step;
    const int channel = staging.first_row + row / 2 * kBlock + row % 2 * 8 + own_row();
    if (threadIdx.x % 4 == row % 4 && channel < staging.end_row)
      pairs[channel] = {origins[row] + step, spread < 0 ? 0 : spread};
  }
  if (staging.first_row == 0 && threadIdx.x % 128 == 0) partials.counts[part] = count;
}

}  // namespace convprim::wgmma_shared
