// The kernel for forward passes that are too small to fill the card, as its plan sees it.
#pragma once
#include "gpu/lookahead.h"
#include "gpu/sm90/tensor_map.h"
#include "implicit_gemm/wgmma_shared/transfers.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

constexpr int kSmallFilters[] = {32, 64};  // of a tile, which has kBlock pixels
constexpr int kMostSmallSteps = 16;        // of a block
constexpr int kRowPairs = kBlock / 2;      // a thread's two rows of sums, 8 apart, stay together

struct SmallParameters {
  CUtensorMap input_map, filter_map;
  PixelTiles tiles;
  Divisor cluster, filter_tiles;               // the digits of a block's index; the tile of pixels is the rest
  Divisor channel_blocks, taps[kSpatialRank];  // those of a step
  int stride[kSpatialRank], lower[kSpatialRank], dilation[kSpatialRank];
  int im2col_rank;
  int steps, block_steps;  // of a tile, and the most that a block has
  Divisor share;           // the pairs of rows that a block finishes
  int pixels, filters, pixel_stride;
  void* output;
  Epilogue<float> epilogue;
  Lookahead lookahead;

  // Shared memory has the barriers and the terms, a slot for each step, the sums that arrive, and the residual.
  HOST_DEVICE int inbox_at(int tile_filters) const {
    return kBarrierBytes + block_steps * (kBlock + tile_filters) * kRowBytes;
  }
  HOST_DEVICE int residual_at(int tile_filters) const {
    return inbox_at(tile_filters) + cluster.value * share.value * 2 * tile_filters * int(sizeof(float));
  }
  int shared_bytes(int tile_filters) const { return residual_at(tile_filters) + share.value * 2 * tile_filters * 2; }
};

// `size` is an index into kSmallFilters.
void launch_small_kernel(Context& context, int size, DataType type, int blocks, const SmallParameters& parameters);

}  // namespace convprim::wgmma_shared
