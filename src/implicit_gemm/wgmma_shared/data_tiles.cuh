// How the warps of data_pipeline.cuh go through a block's tiles, and where they meet in shared memory.
#pragma once
#include "gpu/sm90/pipeline.cuh"
#include "implicit_gemm/wgmma_shared/data_kernel.h"

namespace convprim::wgmma_shared {

// The start of shared memory. The consumers' staging memory, the patches and the filters follow it.
struct Head {
  struct Slot {
    uint64_t full, empty;
  };
  Slot patches[kMostPatchSlots], steps[kMostStepSlots], chunks[2][kMostChunkSlots];
  uint64_t turns[2];
  uint64_t landing;      // of a patch whose padding is still to be filled
  uint64_t arrivals[2];  // of a stream's boxes, or of an 8-bit residual

  // For each consumer, the offset in the output of each column of its tile.
  alignas(kBarrierBytes) int columns[2][kMaxColumns];
};
static_assert(sizeof(Head) == kDataHeadBytes);

// The patches of runs take only some of the steps' slots. Those that need padding land on the others' barriers.
DEVICE uint32_t landing_of(const Ring& steps, int slot) { return steps.full(kMostStreamedSlots + slot); }

DEVICE Head& head_of(uint8_t* shared) { return *reinterpret_cast<Head*>(shared); }
DEVICE uint8_t* staging_memory(const DataParameters& parameters, uint8_t* shared, int group) {
  return shared + kDataHeadBytes + group * parameters.staging_bytes;
}

// Calls body(item, phase) for this block's tiles, in the order that all its warps follow.
template <class Body>
DEVICE void for_each_tile(const Schedule& schedule, Body body) {
#pragma unroll 1
  for (int item = int(blockIdx.x); item < schedule.items; item += int(gridDim.x))
#pragma unroll 1
    for (int phase = 0; phase < schedule.phases; ++phase) body(item, phase);
}

DEVICE Reduction reduction_of(const DataParameters& parameters, int item, int phase) {
  if (parameters.knows_reductions) return parameters.reductions[phase];
  return parameters.reduction_of(parameters.schedule.work(item, phase));
}

// The two consumers take tiles in turn. A tile with nothing to multiply goes with the one before it.
struct Owner {
  int group = 1;

  DEVICE int of_next_tile(int steps) { return group ^= int(steps > 0); }
};

DEVICE Pixel output_pixel(const Schedule& schedule, const Work& work, int column) {
  Pixel pixel = schedule.tiles.pixel(work.pixel_tile, column);
#pragma unroll
  for (int i = 0; i < kSpatialRank; ++i)
    pixel.at[i] = pixel.at[i] * schedule.tap_axes[i].output_stride + work.residues[i];
  return pixel;
}

}  // namespace convprim::wgmma_shared
