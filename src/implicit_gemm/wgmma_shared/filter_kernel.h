// The kernel of the backward-filter pass, as its plan sees it.
//
// dw is cut into units: 64 channels of one tap. A block sums some filters by some units over its share of the pixels.
#pragma once
#include "implicit_gemm/wgmma_shared/boxes.h"
#include "implicit_gemm/wgmma_shared/stream.h"
#include "implicit_gemm/wgmma_shared/transfers.h"
#include "plain/sum.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

struct FilterTile {
  int units;   // of a consumer, which has 64 filters
  int pixels;  // of a step
  // The steps are strips, and three consumers share 64 filters and 64 channels: each has three neighbouring taps of
  // a 3x3 square or of a line of 9 (see TapBlock). Otherwise the steps are runs, and the consumers share their units.
  bool square;
  int consumers = square ? 3 : 2;

  HOST_DEVICE constexpr int filters() const { return square ? kBlock : consumers * kBlock; }
  // The room for dy in a slot: whole boxes, whichever way it is loaded.
  HOST_DEVICE constexpr int dy_bytes() const { return filters() / kBlock * ceil_div(pixels, kBlock) * kBoxBytes; }
};

constexpr int kSquareSide = 3;
// Of the four producer warps, so many load planes or copy streams, or sum dy. Those with no such job drive TMA.
constexpr int kHelperWarps = 3, kSumWarps = 2;
constexpr FilterTile kFilterTiles[] = {{4, 64, false}, {3, 64, false}, {2, 64, false}, {1, 64, false},
                                       {3, 128, true}, {3, 112, true}, {3, 64, true},  {3, 64, false, 3}};

// The taps of a square tile along H and W.
struct TapBlock {
  int height = kSquareSide, width = kSquareSide;

  HOST_DEVICE bool is_line() const { return height == 1; }
};
constexpr TapBlock kTapLine{1, kSquareSide* kSquareSide};

// A unit's tap, and its first channel within the group.
struct Unit {
  int tap[kSpatialRank], channel;
};

// How the two blocks of a cluster work together. They have two tiles of filters and load x once, or two tiles of units
// and load dy once. Or they have two splits of one tile, and add those in shared memory: each block then has one item.
enum class Pairing { kNone, kSharesX, kSharesDy, kAdds };

// What a block receives of its partner's sums.
constexpr int inbox_bytes(const FilterTile& tile) { return ceil_div(tile.consumers, 2) * tile.units * 2 * kBoxBytes; }

struct FilterParameters {
  Planes x_planes, dy_planes;  // x is read by planes only if dy is
  DataType input_type;
  Destination destination;
  PlainSum plain;      // for a square tile
  SmallTensor output;  // dw, or one partial sum of it
  PixelTiles steps;
  // An item's digits, lowest first. Taps count in blocks along H and W for a square tile.
  Divisor filter_tiles, unit_tiles, groups, taps[kSpatialRank];
  Pairing pairing;
  int items, splits;  // of the pixels; split s sums the steps s, s + splits, ...
  int split_stride;   // elements between two outputs
  int group_channels, group_filters;
  BoxCut channels, filters;  // of a group
  int stride[kSpatialRank], pad[kSpatialRank], dilation[kSpatialRank];
  int im2col_rank;
  TapBlock block;                   // this and the next three are for a square tile
  int group_bytes, consumer_bytes;  // from 8 pixels to the next, and from a consumer's taps to the next one's
  int patch_pixels;
  float* biases;  // null, or the sums of dy as [split][unit tile][summing warp][filter]
  int slot_bytes, slots;
  int loaders;      // the warps that drive TMA
  Streams streams;  // x and dy, unless dy is read by planes
  CUtensorMap x_maps[kBoxKinds], dy_maps[kBoxKinds];

  // Units are numbered with the taps fastest. One past the end has a channel past the end.
  HOST_DEVICE Unit unit(int index) const {
    const int w = taps[2].peel(index), h = taps[1].peel(index), d = taps[0].peel(index);
    return {{d, h, w}, index * kBlock};
  }
};

// What precedes the ring in shared memory.
HOST_DEVICE constexpr int filter_fixed_bytes(const FilterTile& tile, bool streams) {
  return kHeadBytes + (tile.consumers + (streams ? kHelperWarps : 0)) * kBoxBytes;
}

// `size` is an index into kFilterTiles.
void launch_filter_kernel(Context& context, int size, int blocks, const FilterParameters& parameters);

}  // namespace convprim::wgmma_shared
