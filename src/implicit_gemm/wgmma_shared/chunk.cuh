// A chunk is 32 pixels by 64 channels of a channels-last tensor. In shared memory it is 32 swizzled lines, one to a
// pixel. A consumer's thread has 16 of its values, which lie in two channels.
#pragma once
#include "gpu/sm90/pipeline.cuh"
#include "implicit_gemm/wgmma_shared/data_kernel.h"
#include "implicit_gemm/wgmma_shared/fragment.cuh"

namespace convprim::wgmma_shared {

constexpr int kChunkValues = kStoreColumns / 2;

// Which of a thread's two channels value i is in.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }

template <class T>
DEVICE float2 widen(uint32_t word) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    return {float(bit_cast<Half>(uint16_t(word))), float(bit_cast<Half>(uint16_t(word >> 16)))};
  }
}

struct Values {
  float at[kChunkValues];

  // at[i] = function(at[i], i)
  template <class Function>
  DEVICE void update(Function function) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) at[i] = function(at[i], i);
  }

  // Zeroes the pixels that do not exist, by the chunk's part of the table of columns.
  DEVICE void mask(const int* columns) {
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 4) {
      const int2 offsets = reinterpret_cast<const int2*>(columns)[i + threadIdx.x % 4];
      if (offsets.x == kNoOffset) at[i] = at[i + 2] = 0;
      if (offsets.y == kNoOffset) at[i + 1] = at[i + 3] = 0;
    }
  }
};

// Values in the tensors' type.
template <class T>
struct Rounded {
  static constexpr int kSecondHalf = 16 * kRowBytes;
  uint32_t words[2][4];

  DEVICE explicit Rounded(uint32_t address) {
    load_matrices<true>(words[0], address);
    load_matrices<true>(words[1], address + kSecondHalf);
  }
  DEVICE explicit Rounded(const Values& values) {
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) words[i / 8][i / 2 % 4] = pack_pair<T>(values.at[i], values.at[i + 1]);
  }

  // A ReLU, or nothing, without a branch. It keeps NaN.
  DEVICE void rectify_if(bool rectifies) {
    const uint32_t floor = rectifies ? 0 : kLowestPair<T>;
#pragma unroll
    for (int i = 0; i < kChunkValues / 2; ++i) words[i / 4][i % 4] = larger_pair<T>(words[i / 4][i % 4], floor);
  }

  DEVICE Values widened() const {
    Values values;
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 2) {
      const float2 pair = widen<T>(words[i / 8][i / 2 % 4]);
      values.at[i] = pair.x;
      values.at[i + 1] = pair.y;
    }
    return values;
  }
  DEVICE void store(uint32_t address) const {
    store_matrices<true>(address, words[0]);
    store_matrices<true>(address + kSecondHalf, words[1]);
  }
};

// Registers have no run-time index, so a tree of branches on the bits of `chunk` leads to the code for each chunk of
// the sums. That does the first of the arithmetic, and is volatile, which keeps the compiler from turning the branches
// into selects.
template <int kFirst = 0, int kBit = 8, int kBlocks, int kCount>
DEVICE void scale_chunk(Values& values, const float (&d)[kBlocks][kCount], int chunk, const float (&scales)[2],
                        const float (&biases)[2]) {
  constexpr int kAcross = kCount / kChunkValues;
  if constexpr (kBit == 0) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i)
      asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                   : "=f"(values.at[i])
                   : "f"(d[kFirst / kAcross][kFirst % kAcross * kChunkValues + i]), "f"(scales[half_of(i)]),
                     "f"(biases[half_of(i)]));
  } else {
    if constexpr (kFirst + kBit < kBlocks * kAcross) {
      if ((chunk & kBit) != 0) return scale_chunk<kFirst + kBit, kBit / 2>(values, d, chunk, scales, biases);
    }
    scale_chunk<kFirst, kBit / 2>(values, d, chunk, scales, biases);
  }
}

}  // namespace convprim::wgmma_shared
