// What the kernels for thin layers are given, and their launchers.
#pragma once
#include "implicit_gemm/thin/data_tiling.h"
#include "implicit_gemm/thin/filter_tiling.h"
#include "plain/sum.h"
#include "runtime/launch.h"

namespace convprim::thin {

// The workspace. Columns are in the order of the accumulators, kStripColumns to a strip.
struct GatherTables {
  uint2* fragments;  // of the filter: [strip][chunk][step][tile][lane], and one step more, which is only prefetched
  int* unit_bytes;   // where in the patch each unit of a chunk's reduction is, likewise
  ColumnEntry* columns;
  float2* affines;  // each column's scale and bias
};

struct GatherArguments {
  Patch patch;
  Divisor slabs, tiles[kAxes], tile_size[kAxes];
  Divisor slab_strips, bundle_strips;
  int strips, strip_tiles, pieces, rows;
  int chunks, chunk_units, chunk_steps, patch_units;
  int bundle_inputs, slab_inputs, inputs;  // channels
  int outputs[kAxes], phases[kAxes], output_strides[kAxes];
  Store store;
  int store_run;
  int column_lane_bits;  // a staged store has 2^column_lane_bits lanes along the columns, and the rest along the rows
  int patch_start, stage_start;
};

struct PackArguments {
  FilterIndex filter;
  Divisor strip_tiles, chunk_steps, chunks, bundle_strips, chunk_units;
  Divisor bundle_outputs, phases[kAxes];
  int words, strips, bundle_columns;
  bool phases_first;  // whether a bundle's columns count phases faster than channels
  Strides output;
};

// Packs the filter into the tables, and runs forward or backward-data.
void launch_gather(Context& context, const Problem& problem, const Grid& grid, const PackArguments& pack,
                   const GatherArguments& gather, const GatherTables& tables, const Buffers& buffers,
                   const PlainSum& plain);

struct GradientArguments {
  Patch patches[2];  // window, plain
  int starts[2], units[2], bundle_channels[2], block_channels[2];
  FilterIndex filter;
  Divisor tiles[kAxes], tile_size[kAxes];
  Divisor slabs, window_slabs, plain_slabs;
  Divisor teams, window_strips, plain_strips, point_units;  // the strips are a block's
  int window_tiles, plain_tiles, block_bundles, bundles;
  int team_warps, parts, tile_count, rows, tile_rows, filter_elements;
};

// Writes the partial results of backward-filter.
void launch_gradient(Context& context, const Problem& problem, const Grid& grid, const GradientArguments& gradient,
                     const void* window, const void* plain, void* partials);

}  // namespace convprim::thin
