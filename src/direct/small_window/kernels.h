// What the kernels for depthwise layers with small windows are given.
#pragma once
#include "core/call.h"
#include "gpu/lookahead.h"
#include "gpu/partial_sums.h"

namespace convprim::small_window {

constexpr int kThreads = 128;
constexpr int kSide = 3, kWideSide = 5, kWidestSide = 7, kStrip = 7, kPackChannels = 4;

struct Image {
  int height, width;
  int n, c, h, w;  // strides

  explicit Image(const Tensor& tensor)
      : height(int(tensor.dims[kH])),
        width(int(tensor.dims[kW])),
        n(int(tensor.strides[kN])),
        c(int(tensor.strides[kC])),
        h(int(tensor.strides[kH])),
        w(int(tensor.strides[kW])) {}
};

// What depends on a call's pointers and values.
struct Call {
  bool is_plain = false;          // there is no epilogue
  bool has_packed_terms = false;  // the scale and the bias are contiguous, and aligned to kVectorBytes
  bool reversed = false;          // the blocks go from the last pixels to the first
  Lookahead lookahead;

  Call() = default;
  Call(Context& context, const Problem& problem, const Buffers& buffers);
};

constexpr int most_strip_lanes(int side, int element_bytes) {
  return side == kSide ? kPackChannels : side == kWideSide ? 4 / element_bytes : 1;
}

struct Arguments {
  Image in, out;
  Divisor packs, columns, strips;
  int threads, top_pad, left_pad;
  int side, stride;  // of the filter
  int lanes;         // the channels of a thread, up to most_strip_lanes
  bool is_backward;
  Call call;
};

void launch_data(Context& context, const Problem& problem, Arguments arguments, const Buffers& buffers);

// Backward-data at a stride of 2 has square filters from kSide to kWidestSide, or without packs to kWideSide.
constexpr int most_cell_lanes(int width) { return width <= 4 ? kPackChannels : 2; }
// The filters take most of a thread's registers.
constexpr int cells_residency(int width, int lanes) {
  const int weights = width * width * lanes;
  return lanes == 1 ? 8 : weights <= 36 ? 5 : weights <= 50 ? 4 : weights <= 72 ? 3 : 2;
}

struct CellArguments {
  Image in, out;
  int width, lanes, top_pad, left_pad;
  Divisor packs, columns, strips;  // the digits of a thread's index; the image is the rest
  int strip_cells, threads;
  Call call;
};

void launch_cells(Context& context, const Problem& problem, CellArguments arguments, const Buffers& buffers);

constexpr int kPatchChannels = 32, kPatchLanes = kPatchChannels / 2;  // of a block, and of half a warp

// A block's tile is `rows` rows of `strips` strips.
struct PatchArguments {
  Image in, out;
  int channels, top_pad, left_pad;
  int filter_height, filter_width;
  bool is_backward;
  Divisor rows, pitch;  // the second is the patch's width, made odd
  int strips;
  Divisor channel_tiles, across, down;  // the digits of a block's index; the image is the rest
  Call call;

  HOST_DEVICE int taps() const { return filter_height * filter_width; }
  HOST_DEVICE int items() const { return rows.value * strips; }
  HOST_DEVICE int patch_pixels() const { return (rows.value + filter_height - 1) * pitch.value; }
  // Shared memory holds the filters as floats, the filters as they came, and the patch.
  HOST_DEVICE int given_start() const { return taps() * kPatchChannels * 4; }
  HOST_DEVICE int patch_start() const { return taps() * kPatchChannels * 6; }
  int shared_bytes() const { return patch_start() + patch_pixels() * kPatchChannels * 2; }
};

void launch_patch(Context& context, const Problem& problem, PatchArguments arguments, int blocks, int threads,
                  const Buffers& buffers);

// The square filters whose gradient is compiled.
struct Square {
  int taps, stride;
};
constexpr Square kSquares[] = {{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}};
constexpr int kFilterThreads = 256;
constexpr int filter_residency(int taps) { return taps == 3 ? 3 : taps == 5 ? 2 : 1; }

struct FilterArguments {
  Image x, dy;
  int channels, top_pad, left_pad;
  Divisor pairs;          // of channels, in a block
  int strip_lanes;        // the threads of a block that share a pair
  Divisor channel_tiles;  // the lowest digit of a block's index; its split is the rest
  Divisor across, down;   // the digits of a strip's number; the image is the rest
  int strips, split_strips;
};

// The partial results are [split][tap][channel].
void launch_filter(Context& context, DataType type, int square, const FilterArguments& arguments,
                   const Buffers& buffers, float* partials);

constexpr int columns_residency(int taps) { return taps == 3 ? 4 : 2; }

struct ColumnArguments {
  Image x, dy;
  int top_pad, left_pad;
  Divisor channels;       // the lowest digit of a block's index; its split is the rest
  Divisor columns, down;  // of dy, and the strips of a column
  int strips, split_strips;
  int threads, strip_lanes;  // a power of two, and those that share a column
  bool writes_partials;
  int tap_sharers;  // a power of two
};

void launch_columns(Context& context, DataType type, int square, const ColumnArguments& arguments,
                    const Buffers& buffers, const SumTarget& target);

}  // namespace convprim::small_window
