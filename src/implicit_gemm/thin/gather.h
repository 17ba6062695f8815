// Forward and backward-data of layers with few channels to a group: the ways to divide the work.
#pragma once
#include <vector>

#include "core/solver.h"
#include "implicit_gemm/thin/patch.h"
#include "implicit_gemm/thin/ring.h"

namespace convprim::thin {

// A warp's piece of work is one strip of columns, in tiles of 8. Its sums are two squares of 32 rows by 32 columns,
// one above the other or side by side.
constexpr int kSquare = 32, kTileColumns = 8, kSquareTiles = kSquare / kTileColumns;
constexpr int kStepUnits = 2;  // of the reduction, in one instruction
constexpr int kFragmentBytes = kTileColumns * kStepUnits * kUnitBytes;
constexpr int kGroupWarps = 4;  // that issue a wgmma together

// How a warp's sums reach the output.
enum class Store {
  kChannels,  // a thread holds `store_run` contiguous channels, and writes them as a vector
  kPixels,    // the same, with four contiguous pixels
  kStaged,    // through shared memory, element by element: any strides
};
// A warp stages one square at a time. The pitch spreads a fragment over the banks.
constexpr int kStagePitch = 36, kStageBytes = kSquare * kStagePitch * int(sizeof(float));

// An output's offset from the tile's first is its row's plus its column's, and so is its place: see OutputBox.
struct alignas(8) Entry {
  int offset;
  uint32_t place;
};

// A block takes one slab of strips, and has a tile's input channels in a patch. If they do not fit, it loads them in
// chunks, and each warp has just one piece.
struct GatherShape {
  View view;
  bool is_split = false;  // float as two products
  Tile tile;
  PatchShape patch;
  int strip_tiles = 0, bundle_strips = 0, slab_strips = 0;
  int chunks = 1, chunk_units = 0;  // of a bundle
  int warps = 0;                    // that multiply
  Store store = Store::kStaged;
  int store_run = 0;
  // With a ring, a block takes every `parts`th tile and has the filter in shared memory: all its chunks, or if
  // `streams` one in each stage. Without, a block takes one tile.
  Ring ring;
  int parts = 0;
  bool streams = false;
  double microseconds = 0;

  bool has_ring() const { return ring.loader_warps > 0; }
  int warp_rows() const { return has_ring() && (is_split || strip_tiles > kSquareTiles) ? kSquare : 2 * kSquare; }
  int piece_rows() const { return warp_rows() * (has_ring() ? kGroupWarps : 1); }
  int rows() const { return round_up(tile.rows(), piece_rows()); }
  int pieces() const { return rows() / piece_rows() * slab_strips; }
  int strips() const { return view.bundles() * bundle_strips; }
  int slabs() const { return ceil_div(strips(), slab_strips); }
  int strip_places() const { return round_up(strip_tiles * kTileColumns, kSquare); }
  int patch_units() const { return ceil_div(slab_strips, bundle_strips) * chunk_units; }
  int patch_bytes() const { return patch_units() * patch.plane_bytes(); }
  int chunk_steps() const { return ceil_div(view.jumps() * chunk_units, kStepUnits); }
  // Of one strip's filter.
  int chunk_bytes() const { return chunk_steps() * strip_tiles * kFragmentBytes * (has_ring() && is_split ? 2 : 1); }
  // The rows' entries and slots, and the units' places, of which some more are only prefetched.
  int unit_entries() const { return round_up((chunk_steps() + 2) * kStepUnits, 4); }
  int table_bytes() const { return rows() * int(sizeof(Entry) + sizeof(int)) + unit_entries() * int(sizeof(int)); }
  int column_bytes() const { return strip_places() * int(sizeof(Entry) + sizeof(float)); }  // of a strip
  int staging_bytes() const { return store == Store::kStaged ? warps * kStageBytes : 0; }

  // Where things start in shared memory. Without a ring, a block whose warps have one piece each stages its output
  // where the patch was.
  int column_start() const { return kBarrierBytes + table_bytes(); }
  int stage_start() const {
    if (has_ring()) return column_start() + slab_strips * column_bytes();
    return table_bytes() + (pieces() > warps ? patch_bytes() : 0);
  }
  int filter_start() const { return round_up(stage_start() + staging_bytes(), kBarrierBytes); }
  int shared_bytes() const {
    return has_ring() ? ring.end() : std::max(table_bytes() + patch_bytes(), stage_start() + staging_bytes());
  }
};

// The shapes worth estimating for a request that the solver takes.
std::vector<GatherShape> gather_shapes(const Request& request);

Plan gather_plan(const Request& request, const GatherShape& shape);

}  // namespace convprim::thin
