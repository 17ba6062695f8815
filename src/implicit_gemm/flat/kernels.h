// What the kernels for small groups of channels-first planes are given.
//
// A 3x3 layer that keeps the size of its planes can take them as flat lines of pixels. A tap is then a shift along the
// line, and only the neighbours across the ends of a row must be masked. So a tile is one contiguous run of each
// channel, whatever the width of the image.
#pragma once
#include "core/call.h"
#include "plain/sum.h"

namespace convprim::flat {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kSide = 3, kTaps = kSide * kSide;
constexpr int kStepPixels = 16;  // which a warp takes at a time

// Names one kernel. A warp's registers hold a bundle's whole filter, or its gradient.
struct Shape {
  bool reduces;  // in backward-filter
  int element_bytes;
  int octets;  // of channels, on either side of a bundle

  constexpr int least_octets() const { return 4 / element_bytes; }
  constexpr int most_octets() const { return reduces || element_bytes == 4 ? 3 : 4; }
  constexpr int channels() const { return octets * kOctet; }
  // Of a multiprocessor. The filter or its gradient takes most of their registers.
  constexpr int blocks() const { return octets < 3 ? 4 : octets == 3 && element_bytes == 2 && !reduces ? 3 : 2; }
  // A data pass has the filter and two floats for each channel in shared memory, ahead of its stages.
  constexpr int filter_bytes() const { return channels() * channels() * kTaps * element_bytes; }
  constexpr int stages_start() const { return reduces ? 0 : filter_bytes() + 2 * channels() * int(sizeof(float)); }
};

struct Planes {
  int image_stride, channel_stride;
  Divisor group_channels;
  int bundle_channels;
  int halo;   // pixels at each end of a run
  int pitch;  // bytes from one channel's run in a stage to the next
};

// A block keeps one bundle, and takes every splits-th tile.
struct Arguments {
  Shape shape;
  Planes in, out;  // x and y, but the other way round in backward-data
  Divisor bundles, image_tiles, width;
  int pixels, tile_pixels, tiles, splits;
  int chunk_bytes;  // 8 or 16, which move at once
  int stage_bytes, shared_bytes;
};

void launch_data(Context& context, const Problem& problem, const Arguments& arguments, const Buffers& buffers,
                 const PlainSum& plain);

// Each split's partial result is packed, with channels last.
void launch_filter(Context& context, DataType type, const Arguments& arguments, const Buffers& buffers,
                   float* partials);

}  // namespace convprim::flat
