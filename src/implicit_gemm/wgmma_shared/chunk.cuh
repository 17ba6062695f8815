// A chunk is 32 pixels by 64 channels of a channels-last tensor. In shared memory it is 32 swizzled lines, one to a
// pixel. A thread sees it in two ways: as 16 values of a wgmma fragment, which lie in two channels, and as 16-byte
// pieces of two lines, which it moves to and from the tensor.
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
    store_fragment(address, true, words[0]);
    store_fragment(address + kSecondHalf, true, words[1]);
  }
};

// Registers have no run-time index, so a tree of branches leads to the code for each chunk of the sums. That does the
// first of the arithmetic, and is volatile, which keeps the compiler from turning the branches into selects.
template <int kFirst, int kEnd, int kBlocks, int kCount>
DEVICE void scale_chunk(Values& values, const float (&d)[kBlocks][kCount], int chunk, const float (&scales)[2],
                        const float (&biases)[2]) {
  constexpr int kAcross = kCount / kChunkValues, kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i)
      asm volatile("fma.rn.f32 %0, %1, %2, %3;"
                   : "=f"(values.at[i])
                   : "f"(d[kFirst / kAcross][kFirst % kAcross * kChunkValues + i]), "f"(scales[half_of(i)]),
                     "f"(biases[half_of(i)]));
  } else if (chunk < kMiddle) {
    scale_chunk<kFirst, kMiddle>(values, d, chunk, scales, biases);
  } else {
    scale_chunk<kMiddle, kEnd>(values, d, chunk, scales, biases);
  }
}

// Where a thread's parts of the first chunk lie, in shared memory and in the tile.
struct Places {
  uint32_t fragment, piece, column;  // addresses
  int channel;

  DEVICE explicit Places(const ChannelStaging& staging) {
    const uint32_t line = threadIdx.x % 128 / 8, memory = shared_address(staging.memory);
    fragment = settled(memory + fragment_offset(true, 0));
    piece = settled(memory + line * kRowBytes + (threadIdx.x ^ line) % 8 * kVectorBytes);
    column = settled(shared_address(staging.columns + line));
    channel = int(settled(staging.first_row + threadIdx.x % 8 * 8));
  }
};

// A thread's two pieces of a chunk.
class Pieces {
 public:
  DEVICE Pieces(const Places& places, int end_row, int block, int across) {
    const int channel = places.channel + block * kBlock;
    const auto* const columns = static_cast<const int*>(__cvta_shared_to_generic(places.column));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int start = columns[across * kStoreColumns + 16 * i];
      exists_[i] = start != kNoOffset && channel < end_row;
      offsets_[i] = exists_[i] ? start + channel : 0;
    }
  }

  // What does not exist arrives as zeros.
  DEVICE void load(uint32_t address, const uint16_t* tensor) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) copy_async<kVectorBytes>(address + i * kApart, tensor + offsets_[i], exists_[i]);
  }
  DEVICE void prefetch(const uint16_t* tensor) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (exists_[i]) prefetch_to_l2(tensor + offsets_[i]);
  }
  DEVICE void store(uint32_t address, void* tensor) const {
    uint4 pieces[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) pieces[i] = *static_cast<const uint4*>(__cvta_shared_to_generic(address + i * kApart));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (exists_[i]) *reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor) + offsets_[i]) = pieces[i];
  }

 private:
  static constexpr int kApart = 16 * kRowBytes;
  int offsets_[2];
  bool exists_[2];
};

}  // namespace convprim::wgmma_shared
