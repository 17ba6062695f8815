// Backward-data at a stride of 2 along a contiguous W. Two phases of a tile interleave, so they are stored together, as
// one word for each pixel of dy. The next row of dx shares sectors with this one, so at a stride of 2 along H its two
// phases go at the same time. A warp takes kStoredRows channels at a time through its part of the staging memory.
#pragma once
#include "implicit_gemm/wgmma_shared/staging.cuh"

namespace convprim::wgmma_shared {

// The last two of the phases make one row of dx. If `above` is not 0, the first two make the row so many elements
// before.
template <int kBlocks, int kWords>
DEVICE void store_pairs(const uint32_t (&phases)[4][kBlocks][kWords], const AnyStaging& staging, int above) {
  constexpr int kPixels = 4 * kWords, kPieces = kPixels / 32, kBatchLines = 4;  // the swizzle's period
  const int lane = int(threadIdx.x % 32), warp = int(threadIdx.x / 32 % 4);
  auto* const lines = reinterpret_cast<uint32_t(*)[2][kPixels]>(staging.memory) + warp * kStoredRows;
  const uint32_t stride = staging.destination.row_stride;
  OutputColumn columns[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) columns[i] = {staging.destination, staging.columns[32 * i + lane], staging.end_row};
#pragma unroll
  for (int half = 0; half < 2 * kBlocks; ++half) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int word = i / 2 * 2 + half % 2, pixel = (i / 2 * 8 + lane % 4 * 2) ^ lane / 4 % 4 * 8;
      const uint32_t even = phases[i % 2 * 2][half / 2][word], odd = phases[i % 2 * 2 + 1][half / 2][word];
      *reinterpret_cast<uint2*>(&lines[lane / 4][i % 2][pixel]) = {__byte_perm(even, odd, 0x5410),
                                                                   __byte_perm(even, odd, 0x7632)};
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < kStoredRows; first += kBatchLines) {
      uint32_t words[kBatchLines * kPieces][2];
#pragma unroll
      for (int i = 0; i < 2 * kBatchLines * kPieces; ++i) {
        const int line = i / (2 * kPieces);
        words[i / 2][i % 2] = lines[first + line][i % 2][i / 2 % kPieces * 32 + (lane ^ line * 8)];
      }
#pragma unroll
      for (int i = 0; i < kBatchLines * kPieces; ++i) {
        const int row = staging.stored_row(half) + first + i / kPieces;
        columns[i % kPieces].store(above != 0 ? row : INT32_MAX, row * stride - above, words[i][0]);
        columns[i % kPieces].store(row, row * stride, words[i][1]);
      }
    }
  }
}

}  // namespace convprim::wgmma_shared
