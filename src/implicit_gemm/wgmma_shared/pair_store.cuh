// Backward-data at a stride of 2 along a contiguous W. Two phases of a tile interleave, so they are stored together, as
// one word for each pixel of dy. A warp turns its 16 rows, 32 pixels at a time, in a part of the staging buffer.
#pragma once
#include "implicit_gemm/wgmma_shared/staging.cuh"

namespace convprim::wgmma_shared {

template <int kBlocks, int kWords>
DEVICE void store_pairs(const uint32_t (&even)[kBlocks][kWords], const uint32_t (&odd)[kBlocks][kWords],
                        const Destination& destination, uint8_t* staging, const int* columns, int first_row,
                        int end_row) {
  constexpr int kWarpRows = 16, kPixels = 32;
  const int lane = int(threadIdx.x % 32), warp = int(threadIdx.x / 32 % 4);
  staging += warp * kWarpRows * kRowBytes;
#pragma unroll
  for (int m = 0; m < kBlocks; ++m)
#pragma unroll
    for (int chunk = 0; chunk < kWords / 8; ++chunk) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t a = even[m][8 * chunk + i], b = odd[m][8 * chunk + i];
        const int line = lane / 4 + i % 2 * 8, position = (i / 2 * 32 + lane % 4 * 8) ^ line % 4 * 32;
        *reinterpret_cast<uint2*>(staging + line * kRowBytes + position) = {__byte_perm(a, b, 0x5410),
                                                                            __byte_perm(a, b, 0x7632)};
      }
      __syncwarp();
      const int start = columns[chunk * kPixels + lane], row = first_row + m * kBlock + warp * kWarpRows;
      const int rows = start == kNoOffset ? 0 : end_row - row;
      uint16_t* to = static_cast<uint16_t*>(destination.data) + start + int64_t(row) * destination.row_stride;
      uint32_t words[kWarpRows];
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i)
        words[i] = *reinterpret_cast<uint32_t*>(staging + i * kRowBytes + (4 * lane ^ i % 4 * 32));
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i, to += destination.row_stride)
        if (i < rows) *reinterpret_cast<uint32_t*>(to) = words[i];
    }
}

}  // namespace convprim::wgmma_shared
