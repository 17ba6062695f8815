// What the kernels of forward and backward-data are given.
#pragma once
#include "implicit_gemm/thin/gather.h"

namespace convprim::thin {

// A place packs an output's coordinates within its tile into one word, with a guard bit above each. Taken from the
// last place that the tile has, it leaves all guards set only if the output exists. The top field marks filling.
struct OutputBox {
  static constexpr uint32_t kFilling = 1U << 29;

  int size[kAxes], extent[kAxes], strides[kAxes], shifts[kAxes];
  uint32_t guards = 1U << 31;
  bool fits = false;  // in a word

  OutputBox() = default;
  OutputBox(const View& view, const Tile& tile);

  HOST_DEVICE Entry entry(const int (&coordinates)[kAxes]) const {
    Entry entry{0, 0};
    for (int axis = kImage; axis < kAxes; ++axis)
      entry.offset += coordinates[axis] * strides[axis], entry.place += coordinates[axis] << shifts[axis];
    return entry;
  }
  // The offset of a tile's first output, and the place of its last, with the guards.
  HOST_DEVICE Entry bounds(const int (&tile)[kAxes]) const {
    Entry entry{0, guards};
    for (int axis = kImage; axis < kAxes; ++axis) {
      const int first = tile[axis] * extent[axis];
      entry.offset += first * strides[axis];
      entry.place += (std::min(size[axis] - first, extent[axis]) - 1) << shifts[axis];
    }
    return entry;
  }
};

// The workspace, which a first kernel fills. Columns and slots are in the order of the accumulators.
struct GatherTables {
  char* filter;   // [strip][chunk][step][tile], and one step more, which is only prefetched
  char* rows;     // an Entry for each row; the byte of its slot; the byte of each unit of a chunk's reduction
  char* columns;  // for each strip an Entry for each column, then a bias for each
};

struct GatherArguments {
  Patch patch;
  OutputBox box;
  Divisor slabs, tiles[kAxes];
  Divisor slab_strips, bundle_strips, chunks;
  int strips, strip_tiles, strip_places, pieces, rows, warp_rows;
  int chunk_units, chunk_steps, chunk_bytes, patch_units;
  int bundle_inputs, slab_inputs, inputs;  // channels
  Store store;
  int store_run;
  int column_lane_bits;  // a staged store has 2^column_lane_bits lanes along the columns, and the rest along the rows
  int table_bytes, column_bytes, column_start, stage_start;
  Ring ring;
  int parts, tile_count, filter_start;  // the last counts within a stage if the filter streams
  bool streams;
};

struct PackArguments {
  FilterIndex filter;
  Divisor strip_tiles, strip_places, chunk_steps, chunk_units;
  Divisor bundle_outputs, phases[kAxes], tile_size[kAxes];
  int words, unit_entries, bundle_columns, channel_stride;
  bool phases_first;  // whether a bundle's columns count phases faster than channels
};

struct GatherLaunch {
  GatherArguments gather;
  PackArguments pack;
  DataType type;
  Math math;
  int pack_threads, blocks, threads, shared_bytes;
};

struct GatherBuffers {
  const void *input, *filter;
  void* output;
  GatherTables tables;
  Epilogue<float> epilogue;
};

void launch_gather(Context& context, const GatherLaunch& plan, const GatherBuffers& buffers);
void launch_ring_gather(Context& context, const GatherLaunch& plan, const GatherBuffers& buffers);

}  // namespace convprim::thin
