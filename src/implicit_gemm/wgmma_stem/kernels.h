// What the kernels of implicit_gemm.hopper_stem are given.
//
// A layer joins a *narrow* tensor of a few channels to a *wide* one. A pixel of the wide tensor meets a window of the
// narrow one, whose rows are runs of neighbouring elements once the channels lie last. A *patch* holds the narrow
// tensor so in shared memory, for a tile of the wide one's pixels.
#pragma once
#include <vector_types.h>

#include "core/call.h"
#include "gpu/sm90/warpgroup.h"
#include "quantized/arithmetic.h"
#include "runtime/launch.h"

namespace convprim::wgmma_stem {

// Wide position o meets the narrow ones from o * stride - pad on.
struct WindowAxis {
  int narrow, wide, taps, stride, pad;
  int narrow_stride, wide_stride;
};

struct Geometry {
  WindowAxis depth, rows, columns;
  Divisor channels;                                            // of the narrow tensor
  int filters;                                                 // the wide one's channels
  int narrow_image, narrow_channel, wide_image, wide_channel;  // strides

  int tile_rows;
  Divisor tile_columns;
  Divisor across, down, planes;  // the tiles of an image
  // The first tile's corner, and how many rows and columns a tile shares with the next. Only pooling has these.
  int first_row, first_column, shared_rows, shared_columns;
  int tiles;

  // An operand of 16-bit values has two in a word. Where those are not neighbours at an even place of the run, each
  // element gets a word of its own, and shares it with the element `partner` places on.
  int element_step, partner;
  int patch_rows, patch_run, patch_pitch;  // of each of the patch's planes; the pitch is in bytes
  int skew;  // 1 where a window begins in the second half of a word of the narrow tensor, and so of the patch
  bool copies_vectors;  // the narrow tensor's rows are runs of aligned vectors
  Divisor row_vectors;  // of the patch, if so

  HOST_DEVICE int window_run() const { return columns.taps * channels.value; }
  HOST_DEVICE int window_rows() const { return depth.taps * rows.taps; }
  HOST_DEVICE int patch_lead() const { return 4 * partner; }  // bytes before its first row
  HOST_DEVICE int patch_bytes() const {
    return round_up(patch_lead() + depth.taps * patch_rows * patch_pitch, kVectorBytes);
  }
  // From one pixel's window to the next one's.
  HOST_DEVICE int row_bytes() const { return rows.stride * patch_pitch; }
  HOST_DEVICE int column_bytes() const { return columns.stride * channels.value * element_step; }
  // From a window's start.
  HOST_DEVICE int bytes_to(int row, int place) const {
    return (row / rows.taps * patch_rows + row % rows.taps) * patch_pitch + place * element_step;
  }
};

// ---- The forward pass, or backward-data at unit stride, which write the wide tensor ----

constexpr int kDataGroups = 4;     // at most, in the one block of a multiprocessor
constexpr int kRoundFilters = 32;  // that pass through shared memory at a time
constexpr int kMostDataFilters = 128;

struct DataArguments {
  Geometry geometry;
  int block_filters, groups, shares;
  Divisor slices;
  int row_words, steps;  // a window's row as words of the operand, and wgmma's steps over the window: an even number
  int store_bytes;       // of neighbouring pixels that a thread stores at once, or 0 if it stores neighbouring filters
  int staging_pitch;
  int pooled_rows, pooled_columns;
  int w_origin, w_filter, w_channel, w_taps[kSpatialRank];  // strides

  const void *narrow, *filter;
  void* wide;
  Epilogue<float> epilogue;

  // Shared memory holds the filter, as [step][half of it][filter][16 bytes], then a table of where each word of a
  // window lies, the scales and biases, and each warpgroup's patch and staging.
  HOST_DEVICE int filter_bytes() const { return steps * block_filters * 2 * kVectorBytes; }
  HOST_DEVICE int terms_start() const { return filter_bytes() + steps * 4 * kVectorBytes; }
  HOST_DEVICE int group_bytes() const { return geometry.patch_bytes() + kRoundFilters * staging_pitch; }
  HOST_DEVICE int group_start(int group) const {
    return terms_start() + block_filters * int(sizeof(float4)) + group * group_bytes();
  }
  Grid grid() const { return overlapping(slices.value * shares, groups * kGroupThreads, group_start(groups)); }
};

// Max pooling by windows of 2 or 3 at a stride of 2. A lane has two neighbouring columns, and gets a third from the
// lane of the next pixel, which the last lanes of a warp lack.
constexpr int kMostPooledFilters = 96;
HOST_DEVICE constexpr int pooled_columns_of_warp(int shared_columns) { return 8 - shared_columns; }

void pack_filter(Context& context, DataType type, const DataArguments& arguments, const void* w, void* to);
void launch_data(Context& context, DataType type, const DataArguments& arguments);
// The wide tensor's strides are those of the maxima.
void launch_pooled(Context& context, DataType type, const DataArguments& arguments);

// An 8-bit forward pass runs on halves, which hold its values exactly.
constexpr int kMost8BitFilters = 64;
void pack_8bit_filter(Context& context, const Problem& problem, const DataArguments& arguments, const void* w,
                      void* to);
void launch_8bit(Context& context, const Problem& problem, const DataArguments& arguments,
                 const quantized::Target& target);

// ---- Backward-filter, which reads it ----

// A warpgroup's sums: so many times 64 elements of the window, by so many filters.
struct GradientTile {
  int parts, filters;

  constexpr int most_groups() const {
    return parts * filters <= 64 ? 4 : 3;
  }  // that a multiprocessor has registers for
};
constexpr GradientTile kGradientTiles[] = {{1, 32}, {1, 64}, {1, 128}, {3, 64}, {2, 96}};
constexpr int kStages = 4, kLineBytes = 128, kSwizzleAlignment = 1024;
constexpr int kStageCells = kLineBytes / kVectorBytes;

struct FilterArguments {
  Geometry geometry;
  int variant, groups, shares;
  Divisor window_slices, filter_slices;
  bool has_planes;   // a stage's lines are filters, or else pixels
  bool is_mirrored;  // the narrow tensor is dy, and the taps are reversed
  int copy_bytes;
  int tile_stages, stage_bytes;

  const void *narrow, *wide;
  float* sums;  // [share][filter][element of the window]

  // Shared memory holds the stages, a table of where each cell's windows lie in the patch, and the patch.
  HOST_DEVICE int patch_start() const { return kStages * stage_bytes + tile_stages * kStageCells * int(sizeof(int)); }
  int shared_bytes() const { return kSwizzleAlignment + patch_start() + geometry.patch_bytes(); }
};

void launch_filter(Context& context, DataType type, const FilterArguments& arguments);

}  // namespace convprim::wgmma_stem
