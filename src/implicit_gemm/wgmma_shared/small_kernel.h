// The kernel for layers that are too small to fill the card, as its plan sees it.
// A tile has 64 of the rows that matrix_pass.h describes.
#pragma once
#include "core/problem.h"
#include "gpu/lookahead.h"
#include "implicit_gemm/wgmma_shared/boxes.h"
#include "implicit_gemm/wgmma_shared/transfers.h"
#include "implicit_gemm/wgmma_shared/windows.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

constexpr int kSmallColumns[] = {32, 64, 128};  // the backward passes load their columns in boxes of 64
constexpr int kMostSmallSlots = 16, kMostSmallCluster = 8;
constexpr int kRefillWarps = 3;        // a ring has as many slots at least, so that none of them gets a lap ahead
constexpr int kRowPairs = kBlock / 2;  // a thread's two rows of sums, 8 apart, stay together
constexpr int kSmallHeadBytes = 2 * kBarrierBytes;

struct SmallParameters {
  BoxCut image_channels;
  BoxCut outputs;  // of the matrix: the columns of backward-data, the rows of backward-filter, and whole in forward
  Divisor cluster, column_tiles, row_tiles;  // the digits of a block's index; backward-filter's tap is the rest
  Divisor channel_blocks;                    // the lowest digit of a step of the other passes
  Windows windows;
  int column_step;   // from one tile to the next: the forward pass shares its filters out evenly, and loads no others
  int steps, slots;  // of a tile, and of a block's ring
  Divisor share;     // the pairs of rows that a block finishes
  int rows, columns, row_stride, tap_stride;
  bool writes_floats;
  void* output;
  Epilogue<float> epilogue;
  Lookahead lookahead;

  bool has_short_boxes() const { return image_channels.short_size + outputs.short_size > 0; }
  int block_steps() const { return ceil_div(steps, cluster.value); }
  // Shared memory has the barriers and the terms, the slots, the sums that arrive, and the residual.
  HOST_DEVICE int inbox_at(int tile_columns) const {
    return kSmallHeadBytes + slots * (kBlock + tile_columns) * kRowBytes;
  }
  HOST_DEVICE int residual_at(int tile_columns) const {
    return inbox_at(tile_columns) + cluster.value * share.value * 2 * tile_columns * int(sizeof(float));
  }
  int shared_bytes(int tile_columns, bool has_residual) const {
    return residual_at(tile_columns) + (has_residual ? share.value * 2 * tile_columns * 2 : 0);
  }
};

// Of the tensor that the taps slide over, and of w, or in backward-filter dy. Short boxes would cost every layer a
// fiftieth of its time, so only the kernels with two kinds of box have them.
template <int kKinds>
struct SmallMaps {
  CUtensorMap image[kKinds], matrix[kKinds][kKinds];
};

// `size` is an index into kSmallColumns.
void launch_small_kernel(Context& context, Pass pass, int size, DataType type, int blocks,
                         const SmallParameters& parameters, const SmallMaps<kBoxKinds>& maps);

}  // namespace convprim::wgmma_shared
