// A block's place in its cluster and in the result.
#pragma once
#include "gpu/sm90/pipeline.cuh"
#include "implicit_gemm/wgmma_cooperative/kernel.h"

namespace convprim::wgmma_cooperative {

// Named barriers.
constexpr int kSetUpBarrier = 0, kAllConsumersBarrier = 1, kFirstConsumerBarrier = 2;

// The two halves of meet_cluster.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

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

template <Form kForm>
struct Place {
  static constexpr bool kIsGradient = kForm == Form::kGradient, kIsScattered = kForm == Form::kScattered;
  int across, down, deep;  // in the cluster
  int first_tile, end_tile, result, first_step, splits, phase = 0;
  int residue, row_shift, column_shift;
  int first_column;         // in the result, and so negative in a first tile that is shifted
  wgmma_shared::Tap tap{};  // of backward-filter. A data pass has its residue there.

  DEVICE Place(const Parameters& parameters, int width) {
    result = int(blockIdx.x);
    across = parameters.across.peel(result);
    down = parameters.down.peel(result);
    deep = kForm != Form::kPlanes ? parameters.deep.peel(result) : 0;
    first_column = (parameters.column_clusters.peel(result) * parameters.across.value + across) * width;
    residue = kIsGradient || kIsScattered ? parameters.residues.peel(result) : 0;
    row_shift = shift_of(residue, parameters.row_channels);
    column_shift = shift_of(residue, parameters.columns);
    first_column -= column_shift;
    if (kIsGradient && parameters.feed == Feed::kWindows) tap = parameters.phases[0].windows.peel_tap(result);
    if (!kIsGradient) tap.index = residue;
    first_tile = parameters.row_clusters.peel(result) * parameters.down.value + down;
    if (kIsScattered) phase = result;
    end_tile = parameters.row_tiles;
    if (!kIsGradient && !kIsScattered) {
      first_tile += result * parameters.round_tiles;
      end_tile = min(end_tile, (result + 1) * parameters.round_tiles);
    }
    if (!kIsGradient) result = 0;
    first_step = result * parameters.deep.value + deep;
    splits = kForm != Form::kPlanes ? parameters.splits : 1;
  }

  DEVICE bool stores_by_tma(const Parameters& parameters) const {
    return !(kIsGradient || kIsScattered) || parameters.stores_by_tma;
  }
  DEVICE const Phase& phase_in(const Parameters& parameters) const { return parameters.phases[phase]; }
  DEVICE int rank(const Parameters& parameters) const { return rank_in_cluster(parameters, across, down, deep); }

  // Calls body(first row, whether it is the first) for each of the block's tiles.
  template <class Body>
  DEVICE void for_each_tile(const Parameters& parameters, Body body) const {
    int tile = first_tile;
#pragma unroll 1
    do {
      body((parameters.reversed ? parameters.row_tiles - 1 - tile : tile) * parameters.row_step, tile == first_tile);
    } while ((tile += parameters.row_clusters.value * parameters.down.value) < end_tile);
  }
};

}  // namespace convprim::wgmma_cooperative
