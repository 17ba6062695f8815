// Forward and backward-data of layers with few channels to a group: what the plan tells the kernel.
#pragma once
#include <algorithm>
#include <vector>

#include "core/call.h"
#include "implicit_gemm/thin/patch.h"

namespace convprim::thin {

// A warp's piece of work is 64 rows by a strip of up to four tiles of 8 columns.
constexpr int kWarpRows = 64, kTileColumns = 8, kMaxStripTiles = 4, kStripColumns = kMaxStripTiles * kTileColumns;
constexpr int kStepUnits = 2;  // of the reduction, in one instruction
constexpr int kFragmentBytes = kTileColumns * kStepUnits * kUnitBytes;
constexpr int kMaxPhases = 31;  // along one axis: see RowEntry

// How a warp's sums reach the output.
enum class Store {
  kChannels,  // a thread holds `store_run` contiguous channels, and writes them as a vector
  kPixels,    // the same, with four contiguous pixels
  kStaged,    // through shared memory, element by element: any strides, any epilogue
  kMaxima,    // a thread holds whole 2x2 windows of rows, and writes their maxima, `store_run` channels at a time
};
// A warp stages half of its rows at a time. The pitch spreads a fragment over the banks.
constexpr int kStagePitch = 36, kStageBytes = kStripColumns * kStagePitch * int(sizeof(float));

// An output is at a row's offset plus a column's. It exists if the row has room for the column's phase along each axis.
// Both keep those three numbers in fields of 6 bits, so that one subtraction compares them all.
constexpr int kPhaseBits = 6, kRoomBits = 3 * kPhaseBits;
struct alignas(8) RowEntry {
  int offset;
  uint32_t slot_and_room;
};
struct alignas(8) ColumnEntry {
  int offset;
  uint32_t needs;
};
constexpr int kMaxPlaneSlots = 1 << (32 - kRoomBits);

// One way to divide the work. A block takes one tile of rows and one slab of strips, and has its input channels in a
// patch. If they do not fit, it loads them in chunks, and each warp has just one piece.
struct GatherShape {
  View view;  // with kMaxima, its output has the pooled tensor's strides
  Tile tile;
  PatchShape patch;
  int strip_tiles = 0, bundle_strips = 0, slab_strips = 0;
  int chunks = 1, chunk_units = 0;  // of a bundle
  int warps = 0;
  Store store = Store::kStaged;
  int store_run = 0;
  double microseconds = 0;

  int row_tiles() const { return ceil_div(tile.rows(), kWarpRows); }
  int pieces() const { return row_tiles() * slab_strips; }
  int strips() const { return view.bundles() * bundle_strips; }
  int slabs() const { return ceil_div(strips(), slab_strips); }
  int patch_units() const { return ceil_div(slab_strips, bundle_strips) * chunk_units; }
  int chunk_steps() const { return ceil_div(view.jumps() * chunk_units, kStepUnits); }
  int64_t filter_bytes() const { return int64_t(strips()) * chunks * chunk_steps() * strip_tiles * kFragmentBytes; }
  int table_bytes() const { return row_tiles() * kWarpRows * int(sizeof(RowEntry)); }
  // A block whose warps have one piece each stages its output where the patch was.
  int stage_start() const { return table_bytes() + (pieces() > warps ? patch_units() * patch.plane_bytes() : 0); }
  int shared_bytes(bool staged) const {
    const int plain = table_bytes() + patch_units() * patch.plane_bytes();
    return staged ? std::max(plain, stage_start() + warps * kStageBytes) : plain;
  }
};

// The shapes worth estimating for a request that the solver takes.
std::vector<GatherShape> gather_shapes(const Request& request);

Plan gather_plan(const Request& request, const GatherShape& shape);

}  // namespace convprim::thin
