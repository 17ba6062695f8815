// What the kernels of implicit_gemm.resident are given. They see a tensor as rows of pixels, along which the taps lie.
// The pixels of a 1x1 layer are one row, or one for each image.
#pragma once
#include <algorithm>

#include "gpu/lookahead.h"
#include "parts/parts.h"

namespace convprim::resident {

constexpr int kSlice = 32;  // the channels of a warp's tile, along either side
constexpr int kDataWarps = 16, kStepPixels = 32;
constexpr int kFilterWarps = 12, kFilterStepPixels = 16, kUnits = 3;

using parts::pitch_for;

struct Rows {
  int row_stride, pixel_stride, length, channels;
};

// A tile of a tensor in shared memory, as a line for each pixel. A thread copies one octet of every step-th pixel.
struct Patch {
  Rows rows;
  const uint16_t* data;
  int first, pixels;  // the first counts from the tile's own first pixel
  Divisor octets;     // those past the tensor's channels are zeros
  int step;

  HOST_DEVICE int pitch() const { return pitch_for(octets.value); }
  HOST_DEVICE int bytes() const { return pixels * pitch(); }
};

struct Tiles {
  parts::TileWalk walk;
  Divisor along;  // the tiles of a row
  int pixels;
  int lanes, steps;  // so many warps share out a tile's pixels, and each takes so many steps
  Divisor slices;    // of the output's channels, or of dy's, that a block has
  Divisor taps;
  int dilation;
};

// Shared memory holds the ring, the filter, the store's terms and the input's.
struct DataArguments {
  Tiles tiles;
  Patch patch;
  Rows output;
  const uint16_t* filter;
  int filter_stride, tap_stride;  // of w, whose taps backward-data takes from the last to the first
  bool is_backward;
  Divisor filter_lines, filter_pieces;  // the lines of a tap in shared memory, and the copies of a line
  parts::InputParts input;
  parts::StoreParts store;
  Lookahead lookahead;

  HOST_DEVICE int filters() const { return tiles.slices.value * kSlice; }
  HOST_DEVICE int filter_pitch() const { return is_backward ? pitch_for(filters() / kOctet) : patch.pitch(); }
  HOST_DEVICE int filter_start() const { return tiles.walk.stages * tiles.walk.stage_bytes; }
  HOST_DEVICE int terms_start() const {
    return filter_start() + tiles.taps.value * filter_lines.value * filter_pitch();
  }
  HOST_DEVICE int input_start() const { return terms_start() + filters() * int(sizeof(parts::StoreTerms)); }
  int shared_bytes() const { return input_start() + patch.rows.channels * int(sizeof(float2)); }
};

// A unit is kSlice channels of one tap. A warp sums kSlice filters by `units` units, and `groups` warps cover them all.
// Shared memory holds the input's terms, and then the ring, whose stages have x and then dy.
struct FilterArguments {
  Tiles tiles;
  Patch x, dy;
  Divisor groups, channel_slices;
  int units;
  parts::InputParts input;
  float *filters, *biases;  // [share][filter][tap][channel], and null or [share][filter]

  HOST_DEVICE int ring_start() const { return x.rows.channels * int(sizeof(float2)); }
  HOST_DEVICE int lane_threads() const { return 32 * tiles.slices.value * groups.value; }
  int shared_bytes() const {
    constexpr int kThreadBytes = (kUnits * kSlice + 8) * sizeof(float);  // the lanes add their sums through the ring
    const int ring = tiles.walk.stages * tiles.walk.stage_bytes + kSlice * 2;  // a slice may overhang its line
    return ring_start() + std::max(ring, tiles.lanes > 1 ? lane_threads() * kThreadBytes : 0);
  }
};

void launch_data(Context& context, DataType type, const DataArguments& arguments);
void launch_filter(Context& context, DataType type, const FilterArguments& arguments);

}  // namespace convprim::resident
