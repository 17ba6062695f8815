// The maxima of a tile's 2x2 windows, as a tile of a quarter of the columns.
//
// In a strip or a band of even height a thread holds whole windows: one in each octet of columns of an even row. Those
// octets are numbered through the tile, and two neighbours fill an octet of the maxima, in turns.
#pragma once
#include "gpu/sm80/ramp.cuh"
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

// Where that octet lies among all those of a tile.
DEVICE constexpr int upper_octet(int octet, int row_octets) { return octet + (octet & -row_octets); }

// The window in a column of the maxima, for columns below a quarter of the tile's.
DEVICE Pixel window_of(const PixelTiles& tiles, int tile, int column) {
  Pixel window = tiles.pixel(tile, 8 * upper_octet(column / 8 * 2 + column % 2, tiles.width / 8) + column % 8 / 2 * 2);
  window.at[1] /= 2;
  window.at[2] /= 2;
  return window;
}

// A thread has two of `pairs` in each octet of a tile that is `width` wide, or kWidth if that is more.
template <int kWidth, int kBlocks, int kPairs, int kRoom>
DEVICE void join_rows(float (&maxima)[kBlocks][kRoom], const float (&pairs)[kBlocks][kPairs], int width) {
  if constexpr (kWidth <= kBlock && 2 * kPairs % kWidth == 0) {
    if (width > kWidth) return join_rows<2 * kWidth>(maxima, pairs, width);
#pragma unroll
    for (int m = 0; m < kBlocks; ++m)
#pragma unroll
      for (int i = 0; i < kPairs / 2; ++i) {
        const int upper = 2 * upper_octet(i / 4 * 2 + i % 2, kWidth / 8) + i / 2 % 2;
        maxima[m][i] = larger(pairs[m][upper], pairs[m][upper + kWidth / 4]);
      }
  }
}

// Along the rows first, which frees the registers for the rest.
template <int kBlocks, int kCount, int kRoom>
DEVICE void take_maxima(float (&maxima)[kBlocks][kRoom], const float (&d)[kBlocks][kCount], int width) {
  float pairs[kBlocks][kCount / 2];
#pragma unroll
  for (int m = 0; m < kBlocks; ++m)
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs[m][i] = larger(d[m][2 * i], d[m][2 * i + 1]);
  join_rows<kStripWidth>(maxima, pairs, width);
}

}  // namespace convprim::wgmma_shared
