// Winograd's F(2, 3) along W, nested in a direct sum along H: 24 products give a square of 2x2 outputs from 3x3 taps,
// in place of 36. Either data pass is a forward convolution here.
//
// From four inputs d and three taps g of a row, the four points are
//   m0 = (d0 - d2) g0     m1 = (d1 + d2) (g0 + g1 + g2) / 2     m2 = (d2 - d1) (g0 - g1 + g2) / 2     m3 = (d1 - d3) g2
// Each is summed over the channels and the filter's rows. The outputs are then m0 + m1 + m2 and m1 - m2 - m3.
#pragma once
#include "core/call.h"
#include "gpu/sm90/warpgroup.h"
#include "plain/marks.h"

namespace convprim::fft::wgmma_winograd {

constexpr int kTaps = 3, kPoints = 4;  // along one axis
constexpr int kStepChannels = 8;       // the reduction of one TF32 instruction
constexpr int kConsumerThreads = 2 * kGroupThreads, kTileSquares = kConsumerThreads / 4;
constexpr int kPatchWarps = 3, kMostBoxes = 32 * kPatchWarps;  // of a patch: one to a lane
// The sums of the four points take two registers for each filter, so no wider tile fits.
constexpr int kTileFilters[] = {64, 80, 88};

// A stage is one row of the filter for a step's channels. Each filter has a swizzled row of 128 bytes with the heads of
// its four points. As many rows of corrections follow (split_float.cuh).
constexpr int kStageRowBytes = 128, kPointBytes = kStepChannels * sizeof(float);
constexpr int stage_bytes(int filters) { return 2 * filters * kStageRowBytes; }

// What a thread keeps in shared memory for each eight filters of a tile: eight outputs, and four sizes in bfloat16.
constexpr int kStashThreadBytes = 40;
constexpr int stash_bytes(int filters) { return filters / 8 * kConsumerThreads * kStashThreadBytes; }

constexpr int kHeaderBytes = 1024;  // which hold the barriers, and align the stages
// A step is longer than a load's latency, so more patches would gain nothing.
constexpr int kPatchSlots = 2, kMostFilterSlots = 8;

// A sample is one tap of the channels of two steps, whose |x| |w| the guard adds up. The steps lie equally far from
// the two ends, so that dead channels at one end cost nothing. The next sample has another tap and other steps.
constexpr int kSampleChannels = 2 * kStepChannels;
struct Sample {
  int row, column;  // of the tap
  int steps[2];
};

// The transformed filter: stages by [tile][step][row], and then the samples' |w| in bfloat16 by [tile][sample][filter].
// A word of those has one channel of each step. Last come floats by [tile][pair of steps][filter], which add up to each
// filter's mean |w|.
struct PackedFilter {
  int filters, channels;
  int tile_filters, tiles, steps, samples;
  Divisor step_pairs;
  // In the filter itself.
  int first_tap, filter_stride, channel_stride, row_stride, column_stride;

  HOST_DEVICE size_t stages_offset(int tile) const { return size_t(tile) * steps * kTaps * stage_bytes(tile_filters); }
  HOST_DEVICE size_t sample_offset(int tile, int sample) const {
    return stages_offset(tiles) + size_t(tile * samples + sample) * tile_filters * kSampleChannels * sizeof(Bfloat16);
  }
  HOST_DEVICE size_t means_offset(int tile) const {
    return sample_offset(tiles, 0) + size_t(tile * step_pairs.value) * tile_filters * sizeof(float);
  }
  size_t bytes() const { return means_offset(tiles); }

  // The middle one of an odd number of steps is paired with one past the last, so that no term counts twice.
  HOST_DEVICE int partner_of(int step) const { return 2 * step + 1 == steps ? steps : steps - 1 - step; }

  // Samples are stored by pair of steps and then by tap. This is where the guard finds the one for its `turn`.
  HOST_DEVICE int sample_index(int turn) const {
    constexpr int kCentre = 4;  // the first tap, since it meets padding least often
    const int pair = step_pairs.peel(turn);
    return pair * kTaps * kTaps + (kCentre + turn + pair) % (kTaps * kTaps);
  }
  HOST_DEVICE Sample sample(int index) const {
    const int column = peel(index, kTaps), row = peel(index, kTaps);
    return {row, column, {index, partner_of(index)}};
  }
};

struct Square {
  int image, panel;
  int down, across;  // its place among the squares of the panel
  int row, column;   // of its first output
  bool exists;
};

// Each image is cut into panels side by side. Squares are numbered in raster order through one panel after another,
// and a tile is a run of them. Its patch is a run of boxes, each with some pairs of a panel's padded input rows.
//
// A flat box takes whole rows of the only panel as one line, so that they need not be aligned. A row's padding is then
// the end of the row beside it, and must not be read.
struct Tiling {
  static constexpr int kMargin = 4;  // columns on each side of a box that is not flat

  int pad_top, pad_left;
  Divisor squares_across, squares_down, panels;
  int squares;

  bool is_flat;
  int lead;  // floats of a box before its first row's first column
  Divisor box_pairs, panel_boxes;
  int box_floats, row_bytes, box_bytes;  // a line; the pitch of the rows; all of a box

  // The middle two of a square's four input columns are an aligned pair. With an even padding, that makes the first
  // square start left of the output.
  HOST_DEVICE int first_column() const { return pad_left % 2 - 1; }
  HOST_DEVICE int channel_bytes() const { return box_floats * int(sizeof(float)); }

  // The last square stands in for those past the end.
  HOST_DEVICE Square square(int index) const {
    Square square{};
    square.exists = index < squares;
    square.image = square.exists ? index : squares - 1;
    square.across = squares_across.peel(square.image);
    square.down = squares_down.peel(square.image);
    square.panel = panels.peel(square.image);
    square.row = 2 * square.down;
    square.column = 2 * (square.panel * squares_across.value + square.across) + first_column();
    return square;
  }

  // The box with a square's upper pair of input rows (0) or its lower (1). Boxes are numbered through all panels.
  HOST_DEVICE int box_of(const Square& square, int half) const {
    return (square.image * panels.value + square.panel) * panel_boxes.value + box_pairs.quotient(square.down + half);
  }

  // Bytes from the start of that box to the square's middle columns in the first row of the pair.
  HOST_DEVICE int offset_in_box(const Square& square, int half) const {
    int pair = square.down + half;
    const int column = lead + 2 * square.across + first_column() - pad_left + 1;
    return box_pairs.peel(pair) * 2 * row_bytes + column * int(sizeof(float));
  }
};

struct Geometry {
  Tiling tiling;
  PackedFilter filter;
  Tensor input, output;
  Divisor filter_tiles;  // the lowest digit of a tile's index, so that blocks which run together share their input
  int tiles;
  int part_steps;  // of a sum, that the tensor cores add up before it goes to the stash
  int patch_bytes, filter_slots;
  bool stores_pairs;  // each row of a square is an aligned pair of the output

  // Shared memory holds the header, the ring of stages, the ring of patches and the stash.
  HOST_DEVICE int patches_offset() const { return kHeaderBytes + filter_slots * stage_bytes(filter.tile_filters); }
  HOST_DEVICE int stash_offset() const { return patches_offset() + kPatchSlots * patch_bytes; }
  int shared_bytes() const { return stash_offset() + stash_bytes(filter.tile_filters); }
};

struct Arguments {
  Geometry geometry;
  const float* input;
  const char* packed;
  float* output;
  Epilogue<float> epilogue;
  Marks marks;
};

void transform_filter(Context& context, const PackedFilter& layout, const void* filter, char* packed);

// Writes every output but those that it marks.
void convolve(Context& context, const Arguments& arguments);

}  // namespace convprim::fft::wgmma_winograd
