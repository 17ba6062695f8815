// A plan for the backward-filter pass.
#pragma once
#include <optional>

#include "core/solver.h"
#include "implicit_gemm/wgmma_shared/filter_kernel.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"

namespace convprim::wgmma_shared {

// The problem with x subsampled, the same for all tiles.
struct Gradient {
  Problem problem;
  Alignment alignment;
  Sweep x_sweeps[kSpatialRank], dy_sweeps[kSpatialRank];
  Im2col im2col;
  TapBlock block;
  std::optional<Tensor> dbias;
};

// How the sums reach dw.
enum class Route {
  kDirect,
  kTransposed,  // through a channels-last copy, because the kernel would scatter single elements over dw
  kPartials,    // as floats, one channels-last result per split
};

struct FilterTiling {
  int size;
  Pairing pairing;
  int x_vector, dy_vector;  // 0 unless the kernel reads that tensor by planes
  PixelTiles steps;
  int64_t taps[kSpatialRank];  // or squares of them
  int64_t filter_tiles, unit_tiles, tiles;
  int splits;
  Route route;
  int patch_width, patch_height, slot_bytes, slots, loaders;
  StagedTensor x, dy;
  size_t result, biases;  // their offsets in the workspace; the direct route has no result there

  int results(int of_splits) const { return pairing == Pairing::kAdds ? of_splits / 2 : of_splits; }
  int blocks(const DeviceFacts& device) const { return device.multiprocessors & (pairing == Pairing::kNone ? ~0 : ~1); }
  // What a step loads by 8 bytes.
  int quad_bytes() const {
    return (dy_vector == 4 ? kFilterTiles[size].dy_bytes() : 0) +
           (x_vector == 4 ? kFilterTiles[size].units * kBoxBytes : 0);
  }
  int patch_bytes() const { return patch_width * patch_height * kRowBytes; }
  int bias_parts() const { return int(splits * unit_tiles * kSumWarps); }
};

// For a request that check_request accepts.
Refusal plan_gradient(const Request& request, std::vector<Plan>& plans);

// In microseconds, for these splits and this route in the place of the tiling's own.
double estimate(const FilterTiling& tiling, int splits, Route route, const Problem& problem, const DeviceFacts& device);

}  // namespace convprim::wgmma_shared
