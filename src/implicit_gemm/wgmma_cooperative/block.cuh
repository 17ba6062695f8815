// A block's place in its cluster and in the result.
#pragma once
#include "gpu/sm90/pipeline.cuh"
#include "implicit_gemm/wgmma_cooperative/kernel.h"

namespace convprim::wgmma_cooperative {

// Named barriers.
constexpr int kAllConsumersBarrier = 1, kFirstConsumerBarrier = 2;

// The start of shared memory. The slots of the rows follow it.
struct Head {
  uint64_t ring[2 * kMostSlots];
  uint64_t arrival;  // of other blocks' sums
  alignas(16) float2 terms[kWidths[std::size(kWidths) - 1]];
};
static_assert(sizeof(Head) <= kHeadBytes);

DEVICE int rank_in_cluster(const Parameters& parameters, int across, int down, int deep) {
  return across + parameters.across.value * (down + parameters.down.value * deep);
}

struct Place {
  bool is_gradient;
  int across, down, deep;  // in the cluster
  int first_column, first_tile, result, first_step, splits;
  wgmma_shared::Tap tap{};  // of backward-filter

  DEVICE Place(const Parameters& parameters, int width, Form form) : is_gradient(form == Form::kGradient) {
    result = int(blockIdx.x);
    across = parameters.across.peel(result);
    down = parameters.down.peel(result);
    deep = form != Form::kPlanes ? parameters.deep.peel(result) : 0;
    first_column = (parameters.column_clusters.peel(result) * parameters.across.value + across) * width;
    if (is_gradient) tap = parameters.windows.peel_tap(result);
    first_tile = parameters.row_clusters.peel(result) * parameters.down.value + down;
    if (!is_gradient) result = 0;
    first_step = result * parameters.deep.value + deep;
    splits = form != Form::kPlanes ? parameters.splits : 1;
  }

  DEVICE int rank(const Parameters& parameters) const { return rank_in_cluster(parameters, across, down, deep); }

  // Calls body(first row, whether it is the first) for each of the block's tiles.
  template <class Body>
  DEVICE void for_each_tile(const Parameters& parameters, Body body) const {
    int tile = first_tile;
#pragma unroll 1
    do {
      body((parameters.reversed ? parameters.row_tiles - 1 - tile : tile) * parameters.row_step, tile == first_tile);
    } while ((tile += parameters.row_clusters.value * parameters.down.value) < parameters.row_tiles);
  }
};

}  // namespace convprim::wgmma_cooperative
