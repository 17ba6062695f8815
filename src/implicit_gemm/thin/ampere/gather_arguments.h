// What the kernels of gather.cu are given.
#pragma once
#include <vector_types.h>

#include "implicit_gemm/thin/gather.h"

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

}  // namespace convprim::thin
