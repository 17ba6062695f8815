// What the kernels for depthwise layers in tiles are given.
#pragma once
#include "parts/parts.h"

namespace convprim::tiled {

// A tile is kSide by kSide pixels of the output, or of dy, in kChannels channels. A thread has kLanes channels of a
// strip: half of a column.
constexpr int kSide = 14, kChannels = 32, kLanes = 4, kStrip = kSide / 2, kPacks = kChannels / kLanes;
constexpr int kOctets = kChannels / kOctet, kPixelBytes = kChannels * 2, kResident = 2;
// Of the kernels on tensor cores: the side of a product, and the different registers that one row of a filter fills.
constexpr int kPaddedSide = 16, kBandEntries = 8;
// The vectors in a row of a tile's sums. A gap follows each pair of pixels, for the same reason as in Square.
constexpr int kSumsPitch = kSide * kPacks + kSide / 2 - 1;
static_assert(kSumsPitch % 4 == 2);

// How the tile's pixels read the patch. 3x3 taps do so at a stride of 1, of 2, or as backward-data of a stride of 2,
// and 5x5 and 7x7 taps at a stride of 1.
enum class Stencil { kSame, kDown, kUp, kFive, kSeven };

// Along each axis.
HOST_DEVICE constexpr int taps_of(Stencil stencil) {
  return stencil == Stencil::kSeven ? 7 : stencil == Stencil::kFive ? 5 : 3;
}

// Whether it runs on tensor cores, as bands.cuh describes.
HOST_DEVICE constexpr bool has_bands(Stencil stencil) { return taps_of(stencil) > 3; }

// With bands, the last warp has no strips.
HOST_DEVICE constexpr int threads_of(Stencil stencil) {
  return 2 * (has_bands(stencil) ? kPaddedSide : kSide) * kPacks;
}
HOST_DEVICE constexpr int warps_of(Stencil stencil) { return threads_of(stencil) / 32; }

HOST_DEVICE constexpr int patch_side(Stencil stencil) {
  return stencil == Stencil::kDown ? 2 * kSide + 1
         : stencil == Stencil::kUp ? kSide / 2 + 1
                                   : kSide + taps_of(stencil) - 1;
}

// Where the pixels of a square lie in shared memory. With bands there are gaps, so that the eight lanes which load
// together reach different banks.
struct Square {
  int side;
  bool skews_pairs = false;  // for lanes 2 rows and 2 columns apart, as in the data passes
  bool skews_rows = false;   // for lanes 4 rows and 1 column apart, as in backward-filter

  HOST_DEVICE constexpr unsigned byte(unsigned row, unsigned column) const {
    constexpr int kPair = 2 * kOctets + 1;  // vectors. A row then has 2 more than a multiple of 4.
    if (skews_pairs)
      return (row * (((side / 2 * kPair + 1) & ~3) + 2) + column / 2 * kPair + column % 2 * kOctets) * kVectorBytes;
    return (row * side + column) * kPixelBytes + (skews_rows ? row / 4 * kVectorBytes : 0);
  }
  HOST_DEVICE constexpr int bytes() const { return int(byte(side, 0)); }
};

HOST_DEVICE constexpr Square patch_of(Stencil stencil, bool finds_filter) {
  return {patch_side(stencil), has_bands(stencil) && !finds_filter, has_bands(stencil) && finds_filter};
}

// In backward-filter with bands, a stage also has the tile of dy.
HOST_DEVICE constexpr Square staged_dy() { return {kPaddedSide, false, true}; }

struct Image {
  int height, width;
  int n, h, w;  // strides
};

// Shared memory holds the ring, the input's terms, the store's, and with bands a tile's sums and the filters.
struct Arguments {
  parts::TileWalk walk;
  Divisor across, down;  // the tiles of an image
  Image patched, tiled;  // x and y, or in backward-data dy and dx
  int channels;
  int top_pad, left_pad;  // of the patched tensor; with Stencil::kUp, the problem's own
  PaddingMode padding;
  const uint16_t* input_data;
  parts::InputParts input;

  // Of the data passes. Backward-data at a stride of 1 has the filter reversed.
  const uint16_t* filter;
  int filter_strides[3];  // of the channels, the rows and the columns
  parts::StoreParts store;

  // Of backward-filter.
  const uint16_t* dy;
  float *filters, *biases;  // [share][channel][tap], and null or [share][channel]

  HOST_DEVICE int input_start() const { return walk.stages * walk.stage_bytes; }
  HOST_DEVICE int terms_start() const { return input_start() + kChannels * int(sizeof(float2)); }
  HOST_DEVICE int sums_start() const { return terms_start() + kChannels * int(sizeof(parts::StoreTerms)); }
  HOST_DEVICE int bands_start() const { return sums_start() + kSide * kSumsPitch * kVectorBytes; }
  int shared_bytes(Stencil stencil, Pass pass) const {
    if (pass == Pass::kBackwardFilter) return terms_start();
    return has_bands(stencil) ? bands_start() + taps_of(stencil) * kChannels * kBandEntries * 4 : sums_start();
  }
};

void launch_data(Context& context, DataType type, Stencil stencil, const Arguments& arguments);
void launch_filter(Context& context, DataType type, Stencil stencil, const Arguments& arguments);
void launch_band_filter(Context& context, DataType type, Stencil stencil, const Arguments& arguments);

}  // namespace convprim::tiled
