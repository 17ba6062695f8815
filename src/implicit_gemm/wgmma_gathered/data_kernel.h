// The forward and backward-data passes as one product: rows are output pixels, and columns are output channels.
//
// The reduction runs by chunk of channels, then by tap: one stage each. A patch is the run of input positions that a
// tile reads for a chunk and for all taps of the innermost `patch_axes` axes. It arrives in segments of 32 positions.
#pragma once
#include "implicit_gemm/wgmma_gathered/interleave.h"
#include "implicit_gemm/wgmma_gathered/pixel_map.h"
#include "implicit_gemm/wgmma_gathered/tile.h"
#include "plain/sum.h"

namespace convprim::wgmma_gathered {

constexpr TileShape kDataShapes[] = {
    {false, 3, 1, 128, 32, 1.07}, {false, 2, 2, 128, 32, 1.07},  {false, 2, 1, 128, 32, 1.2},
    {false, 2, 1, 256, 32, 0.96}, {false, 3, 1, 160, 32, 0.971}, {false, 3, 1, 192, 32, 0.96},
    {false, 3, 2, 64, 32, 1.4},   {false, 2, 1, 160, 32, 1.05},  {false, 3, 1, 128, 16, 1.23},
    {false, 2, 2, 128, 16, 1.3},  {false, 2, 1, 256, 16, 1.03},  {true, 3, 1, 128, 16, 1.17},
    {true, 2, 1, 128, 16, 1.3},   {true, 2, 1, 256, 16, 1.17},   {true, 3, 2, 64, 16, 1.58},
    {true, 2, 1, 160, 16, 1.2},
};

constexpr int kSegment = kRowFloats;  // positions
constexpr int kMostDataTaps = 30;     // of all axes added up: a mask shares a word with two flags

// The barriers and the commands, and a table with four words for each of the tile's rows.
constexpr int data_header_bytes(int rows) { return 1024 + 16 * rows; }

// What a chunk of channels is, and how it lies in shared memory. TMA cannot start at each plane whose size is no
// multiple of four, but it can at every fourth. The last two forms read such planes where they lie.
enum class ChunkForm {
  kPlanes,  // neighbouring channels; a segment is one swizzled row of 32 positions for each
  kCombs,   // the same of every fourth channel, whose planes all start equally far behind a multiple of 16 bytes
  kImages,  // neighbouring channels; a segment is their whole planes in one small image, back to back
};

// The filter as the bytes of the stages: [group][column tile][chunk][tap][column] of one swizzled row each.
struct PackedFilter {
  int groups, columns, channels, taps;  // columns and channels of a group
  int64_t group_stride, column_stride, channel_stride, tap_stride;
  int tile_columns, column_tiles, chunks;
  int depth, row_floats;  // a row holds a chunk's channels, and then their corrections if there is room
  ChunkForm form;
  // With pairs, a column of the filter becomes two, which take its taps along W in turn. Each row of so many taps then
  // follows `leading_zeros`, and is filled up to an even length. 0 without pairs.
  int paired_taps, leading_zeros;

  size_t bytes() const {
    return size_t(groups) * column_tiles * chunks * taps * tile_columns * row_floats * sizeof(float);
  }
};

// What one block does from one store to the next.
struct DataTile {
  int phases[kSpatialRank];
  Taps taps[kSpatialRank];
  TapRange live[kSpatialRank];
  int group, column_tile, split, first_chunk, end_chunk;
  int first_pixel, low, high;  // the bounds of its pixels' homes

  HOST_DEVICE int stages() const {
    int count = end_chunk - first_chunk;
    for (const TapRange& range : live) count *= range.end - range.begin;
    return count;
  }
};

struct DataGeometry {
  PixelMap map;
  int slack;
  // Where the kernel pools, a pixel of the map is a pair of outputs, the second so many input rows below the first.
  int pair_step;
  ChunkForm form;
  int plane;                        // floats
  Divisor segment, image_segments;  // the positions of a segment, and the segments of an image
  int segment_bytes, loaded_bytes;  // that a segment takes, and that TMA brings of it
  Taps taps[kSpatialRank][kMostPhases];
  int tap_strides[kSpatialRank];  // in the packed filter

  // A tile's index has these digits, lowest first, and then the group. Tiles that run together share their input.
  Divisor phases[kSpatialRank], column_tiles, splits, row_tiles;
  int tiles;
  Divisor run;  // tiles that a block takes in a row: all phases together cost the same, while single ones do not
  int chunks, filter_taps, columns;

  int patch_axes, patch_segments, patch_slots, filter_slots, filter_offset;

  // Of each phase: how many outputs it has along an axis, and how far the first lies from the output's start.
  int output_sizes[kSpatialRank][kMostPhases], output_offsets[kSpatialRank][kMostPhases];
  // Its output i is element i * period + residue.
  int periods[kSpatialRank], residues[kSpatialRank][kMostPhases];
  int output_strides[kRank];
  StoreLayout store;
  int split_stride;
  int drained_runs;  // in each stage, of the tile before

  HOST_DEVICE bool pools() const { return pair_step > 0; }
  HOST_DEVICE int tile_pixels(int rows) const { return rows >> int(pools()); }
  HOST_DEVICE int pair_distance() const { return pair_step * map.axes[1].pitch; }

  HOST_DEVICE int tile_index(int block, int blocks, int turn) const {
    const int within = run.peel(turn);
    return (turn * blocks + block) * run.value + within;
  }

  HOST_DEVICE DataTile tile(int index, int rows) const {
    const int pixels = tile_pixels(rows);
    DataTile tile{};
    for (int a = kSpatialRank - 1; a >= 0; --a) tile.phases[a] = phases[a].peel(index);
    tile.column_tile = column_tiles.peel(index);
    tile.split = splits.peel(index);
    tile.first_pixel = row_tiles.peel(index) * pixels;
    tile.group = index;
    tile.first_chunk = splits.quotient(tile.split * chunks);
    tile.end_chunk = splits.quotient((tile.split + 1) * chunks);

    const int end = tile.first_pixel + pixels < map.pixels ? tile.first_pixel + pixels : map.pixels;
    const Pixel first = map.pixel(tile.first_pixel), last = map.pixel(end - 1);
    tile.low = map.home(first) - slack;
    tile.high = map.home(last) + slack + pair_distance();
    bool wraps = first.image != last.image;
    for (int a = 0; a < kSpatialRank; ++a) {
      const MappedAxis& axis = map.axes[a];
      tile.taps[a] = taps[a][tile.phases[a]];
      const int from = wraps ? 0 : first.at[a], to = wraps ? axis.outputs.value - 1 : last.at[a];
      tile.live[a] = axis.live_taps(tile.taps[a], from, to);
      if (a == 1) tile.live[a].begin = axis.live_taps(tile.taps[a].moved(pair_step), from, to).begin;
      wraps = wraps || first.at[a] != last.at[a];
    }
    return tile;
  }
};

struct DataPlan {
  int shape;  // in kDataShapes
  DataGeometry geometry;
  Planes input;
  PackedFilter filter;
  int blocks, shared_bytes;
};

void pack_filter(Context& context, const PackedFilter& layout, const void* filter, void* packed);

// Launches the product alone, on prepared planes and a packed filter. `plain` may be empty.
void multiply_data(Context& context, const DataPlan& plan, const float* planes, const void* packed, float* output,
                   const Epilogue<float>& epilogue, const PlainSum& plain);

}  // namespace convprim::wgmma_gathered
