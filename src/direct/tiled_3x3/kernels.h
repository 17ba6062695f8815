// What the kernels for depthwise 3x3 layers in tiles are given.
#pragma once
#include "parts/parts.h"

namespace convprim::tiled_3x3 {

// A tile is kSide by kSide pixels of the output, or of dy, in kChannels channels. A thread has kLanes channels of a
// strip: half of a column.
constexpr int kSide = 14, kChannels = 32, kLanes = 4, kStrip = kSide / 2, kPacks = kChannels / kLanes;
constexpr int kThreads = 2 * kSide * kPacks, kWarps = kThreads / 32, kResident = 2;
constexpr int kTaps = 3, kPixelBytes = kChannels * 2;

// How the tile's pixels read the patch: at a stride of 1, of 2, or as backward-data of a stride of 2.
enum class Scale { kSame, kDown, kUp };

HOST_DEVICE constexpr int patch_side(Scale scale) {
  return scale == Scale::kSame ? kSide + 2 : scale == Scale::kDown ? 2 * kSide + 1 : kSide / 2 + 1;
}

struct Image {
  int height, width;
  int n, h, w;  // strides
};

// Shared memory holds the ring, the input's terms and the store's.
struct Arguments {
  parts::TileWalk walk;
  Divisor across, down;  // the tiles of an image
  Image patched, tiled;  // x and y, or in backward-data dy and dx
  int channels;
  int top_pad, left_pad;  // of the patched tensor; with Scale::kUp, the problem's own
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
  int shared_bytes() const { return terms_start() + kChannels * int(sizeof(parts::StoreTerms)); }
};

void launch_data(Context& context, DataType type, Scale scale, const Arguments& arguments);
void launch_filter(Context& context, DataType type, Scale scale, const Arguments& arguments);

}  // namespace convprim::tiled_3x3
