// Backward-filter of layers with few channels to a group: what the plan tells the kernel.
//
// The product is (elements of a window) x (channels of the plain tensor), summed over pixels. Windows slide over x and
// dy is plain, or at unit stride the other way round, so that the tensor with fewer channels can be the one whose taps
// are gathered.
#pragma once
#include <algorithm>
#include <vector>

#include "core/call.h"
#include "implicit_gemm/thin/patch.h"

namespace convprim::thin {

// A warp keeps up to 4 tiles of 16 window elements by 4 tiles of 8 plain channels.
constexpr int kWindowTile = 16, kPlainTile = 8, kMaxWarpTiles = 4;
constexpr int kRowGranule = 16;  // the pixels of one 16-bit instruction
constexpr int kMeetingBytes = kWindowTile * kMaxWarpTiles * kPlainTile * int(sizeof(float));  // of one warp

// How one side of a bundle's product is cut into strips, one to a warp, and how many of them a block takes.
struct Strips {
  int tiles = 1, count = 1, per_block = 1;

  int slabs() const { return ceil_div(count, per_block); }
};

// A block takes a slab of the filter and every `parts`th tile of pixels. The warps of one strip of each side are a
// team, whose `team_warps` members share out the pixels. A block takes several bundles only if it takes them whole.
struct GradientShape {
  View view;
  bool mirrored = false;  // windows slide over dy
  Tile tile;
  PatchShape window_patch, plain_patch;
  Strips window, plain;
  int block_bundles = 1, team_warps = 1, parts = 1;
  double microseconds = 0;

  int teams() const { return block_bundles * window.per_block * plain.per_block; }
  int warps() const { return teams() * team_warps; }
  int slabs() const { return ceil_div(view.bundles(), block_bundles) * window.slabs() * plain.slabs(); }
  int rows() const { return round_up(tile.rows(), kRowGranule); }
  int window_units() const { return block_bundles * view.point_units(); }
  int plain_channels() const {
    return (block_bundles - 1) * view.bundle_outputs() + plain.per_block * plain.tiles * kPlainTile;
  }
  int plain_units() const { return ceil_div(plain_channels(), view.unit_elements()); }
  int window_start() const { return (rows() + kRowGranule) * int(sizeof(int)); }
  int plain_start() const { return window_start() + window_units() * window_patch.plane_bytes(); }
  int shared_bytes() const {
    return std::max(plain_start() + plain_units() * plain_patch.plane_bytes(), warps() * kMeetingBytes);
  }
};

// The shapes worth estimating for a request that the solver takes.
std::vector<GradientShape> gradient_shapes(const Request& request);

Plan gradient_plan(const Request& request, const GradientShape& shape);

}  // namespace convprim::thin
