// Forward and backward-data on wgmma, for half and bfloat16. It takes 8-bit tensors as 16-bit ones of half the
// channels, and float ones as of twice the channels.
//
// A block stays on its multiprocessor and takes every gridDim-th item. A step is one tap of 64 channels.
//
//   warp 0      loads patches of the input (data_load.cuh, data_padding.cuh)
//   warps 1, 2  move chunks of the output (chunk_mover.cuh), or help with a channels-first input
//   warp 3      loads the filter of each step (data_load.cuh), and pads the patches of runs
//   the rest    two consumer warpgroups, which take whole tiles in turn, with filters as wgmma's rows and pixels as
//               its columns (data_consumer.cuh)
//
// A run of pixels gets one patch for each step, which TMA builds in im2col mode, and which shares the step's barriers.
// Any other tile gets one patch with its halo for all the taps of a plane, in a ring of its own, and each tap is a
// shifted descriptor over it. The columns of a band that lie past the image's width then read on into the next row,
// and are dropped.
//
// The two blocks of a cluster may share the patches or the filters, which TMA then loads into both at once.
//
// Each of the files data_*_sm90.cu adds a store to this.
#pragma once
#include <array>

#include "implicit_gemm/wgmma_shared/data_consumer.cuh"
#include "implicit_gemm/wgmma_shared/data_load.cuh"
#include "implicit_gemm/wgmma_shared/data_padding.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_shared {

constexpr int kThreads = 384, kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kFilterWarp = 3, kLastWarp = kThreads / 32 - 1;  // the second has nothing to do before its turn

// What a store need not say for itself. Store::consume is the loop of a consumer.
struct StoreDefaults {
  static constexpr int kElementBytes = 2;  // of the input
  static constexpr bool kMayReadPlanes = false, kMayPad = false;
  static constexpr bool kWaitsInStore = false;  // a consumer touches global memory only in ChunkStore
  static constexpr bool serves(TileSize /*size*/) { return true; }

  // The loop of warp 1 + group.
  template <int kPixels, int kBlocks>
  static DEVICE void help(const DataParameters& /*parameters*/, uint8_t* /*shared*/, int /*group*/) {}
};

DEVICE Ring chunk_ring(const DataParameters& parameters, Head& head, int group) {
  return {shared_address(head.chunks[group]), parameters.tail.slots};
}

template <int kPixels, int kBlocks, class Store>
__global__ void __launch_bounds__(kThreads, 1) convolve_data(const __grid_constant__ DataParameters parameters) {
  extern __shared__ __align__(kSwizzlePeriod) uint8_t shared[];
  constexpr int kWords = ceil_div(Store::kElementBytes, 2), kConsumerWarps = 4;
  Head& head = head_of(shared);
  const bool is_pair = parameters.schedule.shared != Shared::kNothing, has_halo = parameters.has_halo;
  const Ring patch_ring{shared_address(head.patches), parameters.patch_slots};
  const Ring step_ring{shared_address(head.steps), has_halo ? parameters.filter_slots : parameters.patch_slots,
                       is_pair};
  const bool pads = Store::kMayPad && parameters.padding.mode != PaddingMode::kZeros;
  const Turns turns{shared_address(head.turns)};
  const uint32_t patches = shared_address(shared) + parameters.fixed_bytes();
  const uint32_t filters = patches + parameters.patch_slots * parameters.patch_slot_bytes;
  const int warp = warp_index();
  const bool planes = Store::kMayReadPlanes && parameters.planes.vector > 0;

  if (warp == 0 && elect_one()) {
    if (!planes) prefetch_map(parameters.input_maps[0]);
    prefetch_map(parameters.filter_maps[0][0]);
    if (parameters.stores_by_tma) prefetch_map(parameters.output_map);
  } else if (warp == 1 && elect_one()) {
    turns.init();
    for (const uint64_t* barrier : {head.arrivals, head.arrivals + 1, &head.landing})
      barrier_init(shared_address(barrier), 1);
  }
  __syncwarp();
  if (has_halo || pads)
    Ring{has_halo ? patch_ring.barriers : landing_of(step_ring, 0), patch_ring.slots}.init(kConsumerWarps);
  step_ring.init(kConsumerWarps, 1 + (has_halo ? 0 : planes ? kPixels / kBlock * 32 : 1));
  for (int group = 0; group < 2; ++group) chunk_ring(parameters, head, group).init(kConsumerWarps);
  barrier_init_fence();
  __syncthreads();
  if (is_pair) meet_cluster();
  allow_next_kernel();
  if (warp == 2) prefetch(parameters.lookahead);
  if (warp == kLastWarp && elect_one()) {
    if (!planes) prefetch_last_map(parameters.input_maps, parameters.channels);
    prefetch_last_maps(parameters.filter_maps, parameters.channels, parameters.filters);
  }
  // The roles that a tile's first product waits for work out that tile before they wait for the previous kernel.
  const bool waits_later = warp >= 4 ? Store::kWaitsInStore : warp == kFilterWarp || (warp == 0 && !planes && !pads);
  if (!waits_later) wait_for_previous_kernel();

  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == kFilterWarp && pads && !has_halo) {
      produce_filters<kBlocks, false, 1>(parameters, filters, step_ring, RunEdges(parameters, shared));
    } else if (warp == kFilterWarp) {
      if (elect_one()) produce_filters<kBlocks, Store::kElementBytes != 2, kWords>(parameters, filters, step_ring);
    } else if (planes) {
      if (warp < kPixels / kBlock) produce_planes(parameters, patches, step_ring, warp);
    } else if (warp == 0 && pads && has_halo) {
      produce_padded_patches(parameters, patches, patch_ring, shared_address(&head.landing));
    } else if (warp == 0) {
      produce_patches<kWords, Store::kMayReadPlanes>(parameters, patches, has_halo ? patch_ring : step_ring, pads);
    } else if (Store::kMayReadPlanes && parameters.streams.boxes > 0) {
      copy_streams(parameters.streams, patches - warp * kBoxBytes, shared_address(head.arrivals + warp - 1));
    } else {
      Store::template help<kPixels, kBlocks>(parameters, shared, warp - 1);
    }
  } else {
    grow_registers<kConsumerRegisters>();
    Store::template consume<kPixels, kBlocks>(parameters, shared,
                                              {patch_ring, step_ring, turns, patches, filters, warp / 4 - 1});
  }
}

// Store::serves says which tiles it is built for.
template <class Store, int kSize = 0>
void launch_with(Context& context, int size, int blocks, const DataParameters& parameters) {
  if constexpr (kSize < int(std::size(kDataTiles))) {
    constexpr TileSize kTile = kDataTiles[kSize];
    if (size != kSize) return launch_with<Store, kSize + 1>(context, size, blocks, parameters);
    if constexpr (Store::serves(kTile)) {
      launch(context, convolve_data<kTile.pixels, kTile.filters / kBlock, Store>,
             overlapping(dim3(blocks), kThreads, parameters.shared_bytes(),
                         parameters.schedule.shared == Shared::kNothing ? 1 : 2),
             parameters);
    }
  }
}

}  // namespace convprim::wgmma_shared
