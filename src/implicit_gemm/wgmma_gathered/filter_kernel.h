// The backward-filter pass as one product over pixels: rows are taps and channels of x, and columns are filters.
//
// A stage is 32 pixels. A unit is one tap of a block of channels: a warp's rows, or else a single channel, with which
// the rows lie as in a channels-first dw. Units are numbered by the taps that share a patch, then by block, then by the
// other taps, and a tile is a run of units. A patch is the run of positions that a stage reads for one block and for
// all taps of none, one or two of the innermost axes.
#pragma once
#include "implicit_gemm/wgmma_gathered/pixel_map.h"
#include "implicit_gemm/wgmma_gathered/tile.h"
#include "plain/sum.h"

namespace convprim::wgmma_gathered {

constexpr TileShape kFilterShapes[] = {
    {false, 3, 1, 128, 32, 1.22}, {false, 2, 2, 128, 32, 1.18}, {false, 2, 1, 256, 32, 1.04},
    {false, 3, 1, 160, 32, 1.11}, {false, 3, 1, 64, 32, 1.55},  {false, 3, 2, 64, 32, 1.45},
    {true, 3, 1, 128, 32, 1.4},   {true, 3, 1, 64, 32, 1.7},    {true, 2, 1, 160, 32, 1.52},
};

constexpr int kStagePixels = kRowFloats;
constexpr int kMostFilterTaps = 22;  // of all axes added up: a mask shares a word with a place in the patch
// Narrower tiles are too quick for the arithmetic that a tap for each row takes.
constexpr int kLeastColumnsForSingleChannels = 128;
constexpr int kFilterHeaderBytes = 2048;

struct FilterUnit {
  int patch;  // counted through all tiles
  int first_channel, taps[kSpatialRank];
  bool exists;
};

struct FilterTile {
  int group, first_unit, first_column, split, first_stage, end_stage;
};

struct FilterGeometry {
  PixelMap map;
  Taps taps[kSpatialRank];
  // Pixels are cut into stages image by image, or through all images at once if these are joined.
  Divisor image_stages;
  int image_pixels, stages;

  Divisor patch_taps, channel_blocks, tap_digits[kSpatialRank];
  int channels, columns;     // of a group
  int unit_channels, units;  // the units of a tile
  // In positions: 4 more than a multiple of 8, which spreads 8 channels over the banks, or one swizzled row. Single
  // channels take 8 less than a multiple of 32, which spreads the rows of two small windows.
  int patch_width;
  int patches, boxes;  // of a stage; with one tap or single channels, a box holds many patches
  int slots, slot_bytes;

  Divisor row_tiles, column_tiles, splits;  // the digits of a tile's index, below the group
  int tiles;

  int group_stride, channel_stride, tap_stride, split_stride;  // of the output
  StoreLayout store;

  HOST_DEVICE bool is_swizzled() const { return patch_width == kRowFloats; }

  HOST_DEVICE FilterTile tile(int index, int tile_columns) const {
    FilterTile tile{};
    tile.first_unit = row_tiles.peel(index) * units;
    tile.first_column = column_tiles.peel(index) * tile_columns;
    tile.split = splits.peel(index);
    tile.group = index;
    int each = stages;
    const int longer = splits.peel(each);  // so many splits get one more stage
    tile.first_stage = tile.split * each + (tile.split < longer ? tile.split : longer);
    tile.end_stage = tile.first_stage + each + (tile.split < longer ? 1 : 0);
    return tile;
  }

  HOST_DEVICE FilterUnit unit(int index) const {
    FilterUnit unit{};
    const int inner_tap = patch_taps.peel(index);
    unit.patch = index;
    unit.first_channel = channel_blocks.peel(index) * unit_channels;
    index = index * patch_taps.value + inner_tap;
    for (int a = kSpatialRank - 1; a >= 0; --a) unit.taps[a] = tap_digits[a].peel(index);
    unit.exists = index == 0;
    return unit;
  }

  HOST_DEVICE int offset(const FilterUnit& unit) const {
    int offset = 0;
    for (int a = 0; a < kSpatialRank; ++a) offset += map.axes[a].offset(taps[a], unit.taps[a]);
    return offset;
  }
};

struct FilterPlan {
  int shape;  // in kFilterShapes
  FilterGeometry geometry;
  Planes gathered, streamed;  // x and dy, or the reverse
  int blocks, shared_bytes;
};

// Launches the product alone, on prepared planes.
void multiply_filter(Context& context, const FilterPlan& plan, const float* gathered, const float* streamed,
                     float* output, const Epilogue<float>& epilogue, const PlainSum& plain);

}  // namespace convprim::wgmma_gathered
