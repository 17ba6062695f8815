// How the pixels of a batch are cut into tiles, and where a tile's pixels lie in a tensor.
#pragma once
#include "core/tensor.h"

namespace convprim::wgmma_shared {

constexpr int kBlock = 64;             // wgmma's rows, and the 16-bit values in a row of shared memory
constexpr int kRowBytes = 2 * kBlock;  // one turn of the swizzle
constexpr int kBoxBytes = kBlock * kRowBytes;
constexpr int kStripWidth = 8;  // wgmma takes rows in groups of 8, and can step from group to group

// Tiles of 192 filters are for the counts that they fit as well as tiles of 128 do.
inline bool is_worth_offering(int tile_filters, int64_t filters) {
  return tile_filters <= 2 * kBlock || round_up(filters, tile_filters) <= round_up(filters, 2 * kBlock);
}

struct Pixel {
  int n, at[kSpatialRank];  // D, H, W
};

enum class TileShape {
  kRun,    // consecutive pixels, through rows and images
  kStrip,  // 8 wide, in one plane
  kRow,    // part of one row
  kBand,   // whole rows, each with its halo and filled up to a power of two, so that the patch is as wide as the tile
};

struct PixelTiles {
  TileShape shape = TileShape::kRun;
  int pixels = 0;             // of a tile: its columns
  int width = 1, height = 1;  // 1 for runs
  int width_bits = 0;         // of a column's index, that count along W
  int64_t count = 0;
  Divisor along[kSpatialRank];  // the pixels along each axis for runs, else the tiles

  PixelTiles() = default;
  PixelTiles(TileShape shape, int pixels, int64_t batch, const int64_t* sizes, int band_width = 0)
      : shape(shape), pixels(pixels) {
    if (shape != TileShape::kRun) {
      width = shape == TileShape::kStrip ? kStripWidth : shape == TileShape::kBand ? band_width : pixels;
      height = pixels / width;
      while (1 << width_bits < width) ++width_bits;
    }
    along[0] = Divisor(sizes[0]);
    along[1] = Divisor(ceil_div(sizes[1], height));
    along[2] = Divisor(ceil_div(sizes[2], width));
    count = batch * along[0].value * along[1].value * along[2].value;
    if (shape == TileShape::kRun) count = ceil_div(count, pixels);
  }

  // Of runs, by its index among all pixels.
  HOST_DEVICE Pixel run_pixel(int index) const {
    const int w = along[2].peel(index), h = along[1].peel(index), d = along[0].peel(index);
    return {index, {d, h, w}};
  }
  // It may lie beyond the image or the batch.
  HOST_DEVICE Pixel pixel(int tile, int column) const {
    int index = shape == TileShape::kRun ? tile * pixels + column : tile;
    const int w = along[2].peel(index) * width, h = along[1].peel(index) * height, d = along[0].peel(index);
    if (shape == TileShape::kRun) return {index, {d, h, w}};
    return {index, {d, h + (column >> width_bits), w + (column & ((1 << width_bits) - 1))}};
  }
};

// A tensor whose offsets fit 31 bits.
struct SmallTensor {
  int dims[kRank] = {}, strides[kRank] = {};

  SmallTensor() = default;
  explicit SmallTensor(const Tensor& tensor) {
    for (int dim = 0; dim < kRank; ++dim) {
      dims[dim] = int(tensor.dims[dim]);
      strides[dim] = int(tensor.strides[dim]);
    }
  }
  HOST_DEVICE bool contains(const Pixel& p) const {
    return p.n < dims[kN] && p.at[0] < dims[kD] && p.at[1] < dims[kH] && p.at[2] < dims[kW];
  }
  // Of channel 0.
  HOST_DEVICE int offset(const Pixel& p) const {
    return p.n * strides[kN] + p.at[0] * strides[kD] + p.at[1] * strides[kH] + p.at[2] * strides[kW];
  }
};

// 8 or 4 if that many columns of a tile are always neighbours in a 16-bit tensor, aligned, and inside or outside it
// together. Otherwise 0.
inline int pixel_vector(const Tensor& tensor, int alignment, TileShape shape) {
  if (tensor.pixel_stride() != 1) return 0;
  int64_t bits = alignment / 2 | tensor.strides[kN] | tensor.strides[kC];
  if (shape == TileShape::kRun && tensor.is_flat_from(kD)) {
    bits |= tensor.pixels();
  } else {
    bits |= tensor.dims[kW] | tensor.strides[kH] | tensor.strides[kD];
  }
  return bits % 8 == 0 ? 8 : bits % 4 == 0 ? 4 : 0;
}

// Whether every `count` channels, from a multiple of it, are neighbours in a 16-bit tensor, and aligned.
inline bool has_channel_vectors(const Tensor& tensor, int alignment, int count) {
  const int64_t* strides = tensor.strides;
  return tensor.has_unit_stride(kC) &&
         (alignment / 2 | strides[kN] | strides[kD] | strides[kH] | strides[kW]) % count == 0;
}

}  // namespace convprim::wgmma_shared
