// What the kernel of chain.depthwise is given: a 1x1 expansion, a depthwise 3x3 layer and a 1x1 projection, of which
// the first or the last may be absent.
#pragma once
#include <utility>

#include "gpu/lookahead.h"
#include "runtime/context.h"

namespace convprim::chain::depthwise {

// A row of a patch has kColumns pixels, and so has a line of results: one row of a tile at stride 1, and two at stride
// 2. A group of channels is one mma's rows. A warp projects kLines lines onto kGroup filters at a time.
constexpr int kColumns = 16, kGroup = 16, kTaps = 3, kLines = 4;

HOST_DEVICE constexpr int tile_width(int stride) { return (kColumns - kTaps) / stride + 1; }

// The expansion's steps of 16 channels that are compiled. With 0 there is no expansion.
using Depths = std::integer_sequence<int, 0, 1, 2, 4, 6, 8>;
// Of a multiprocessor, as the registers allow.
HOST_DEVICE constexpr int most_warps(int depth) { return depth <= 2 ? 20 : 16; }

struct Image {
  int height, width, channels;
  int n, h, w;  // strides
};

struct Layer {
  const uint16_t* filter;  // null if the layer is absent
  int filter_stride;
  Epilogue<float> epilogue;
  float ceiling;  // of a ReLU
};

// Shared memory holds the patch of x, and then the depthwise layer's results.
struct Arguments {
  Divisor across, down;  // the tiles of an image
  bool reversed;
  int stride, rows, patch_rows;
  int band_rows, items;    // a warp's item is one group of a band of the tile's rows
  Divisor groups, octets;  // the octets are those of a pixel of the patch, and zeros past x's channels
  Divisor filter_groups;   // of the projection
  int channels;            // of the depthwise layer
  int top_pad, left_pad, row_stride, column_stride;  // the last two are the depthwise filter's
  Image x, y;
  const uint16_t* input;
  uint16_t* output;
  Layer expansion, depthwise, projection;
  bool clips;             // the activations before the projection are ReLUs
  uint16_t ceiling_bits;  // the depthwise layer's ceiling in the data's type
  Lookahead lookahead;

  // An odd number of octets puts 8 pixels in different banks.
  HOST_DEVICE int pixel_bytes() const { return (octets.value | 1) * 16; }
  HOST_DEVICE int results_start() const { return round_up(patch_rows * kColumns * pixel_bytes(), 128); }
  HOST_DEVICE int line_bytes() const { return round_up(channels, 2 * kGroup) * kColumns * 2; }
  HOST_DEVICE int lines() const { return ceil_div(rows, stride); }
  int shared_bytes() const { return results_start() + lines() * line_bytes(); }
};

void launch(Context& context, DataType type, int depth, int blocks, int warps, const Arguments& arguments);

}  // namespace convprim::chain::depthwise
