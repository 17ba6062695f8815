// What the kernels for depthwise layers in tiles are given.
#pragma once
#include "parts/parts.h"

namespace convprim::tiled {

// A tile is kSide by kSide pixels of the output, or of dy, in kChannels channels. A thread has kLanes channels of a
// strip: half of a column.
constexpr int kSide = 14, kChannels = 32, kLanes = 4, kStrip = kSide / 2, kPacks = kChannels / kLanes;
constexpr int kThreads = 2 * kSide * kPacks, kWarps = kThreads / 32, kResident = 2;
constexpr int kPixelBytes = kChannels * 2;

// How the tile's pixels read the patch. 3x3 taps do so at a stride of 1, of 2, or as backward-data of a stride of 2,
// and 5x5 and 7x7 taps at a stride of 1.
enum class Stencil { kSame, kDown, kUp, kFive, kSeven };

// Along each axis.
HOST_DEVICE constexpr int taps_of(Stencil stencil) {
  return stencil == Stencil::kSeven ? 7 : stencil == Stencil::kFive ? 5 : 3;
}

HOST_DEVICE constexpr int patch_side(Stencil stencil) {
  return stencil == Stencil::kDown ? 2 * kSide + 1
         : stencil == Stencil::kUp ? kSide / 2 + 1
                                   : kSide + taps_of(stencil) - 1;
}

struct Image {
  int height, width;
  int n, h, w;  // strides
};

// Shared memory holds the ring, the input's terms, the store's, and filters that are too large for the registers.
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
  HOST_DEVICE int filters_start() const { return terms_start() + kChannels * int(sizeof(parts::StoreTerms)); }
  int shared_bytes(Stencil stencil) const {
    const int taps = taps_of(stencil);
    return filters_start() + (taps > 3 ? taps * taps * kChannels * int(sizeof(float)) : 0);
  }
};

void launch_data(Context& context, DataType type, Stencil stencil, const Arguments& arguments);
void launch_filter(Context& context, DataType type, Stencil stencil, const Arguments& arguments);

}  // namespace convprim::tiled
