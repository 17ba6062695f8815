// The part of a tensor that one tile of rows reads, as it lies in shared memory.
//
// A patch has one plane for each 16-byte unit of channels, and a plane has one slot for each point. A row's unit at a
// jump is at the sum of the row's slot, the jump's slot and the plane's start, so no tap is ever copied. Where rows lie
// 2 or 4 points apart, the points of a line are dealt into as many sections: eight neighbouring rows then read
// neighbouring slots, which are in different banks.
#pragma once
#include "implicit_gemm/thin/window.h"

namespace convprim::thin {

constexpr int kWarpLanes = 32;
constexpr int kItemSlots = 4;  // what a thread loads for each position that it decodes
// A folded point has a bit for each of its columns and lines, and a table entry for each element.
constexpr int kMaxFoldWidth = 23, kMaxFoldElements = 64;

enum class Loader {
  kChannels,  // channels are contiguous: copies `vector` bytes at a time
  kPixels,    // any strides: transposes runs of `vector` contiguous pixels
  kFolded,    // any strides: gathers each element
};

// A box of rows.
struct Tile {
  int size[kAxes] = {1, 1, 1, 1};

  int rows() const { return size[kImage] * size[kDepth] * size[kHeight] * size[kWidth]; }
  int64_t count(const View& view) const;
};

// The tile of at most `rows` rows that covers the view most cheaply, if a point costs `point_cost` rows and the rows of
// a tile are paid for in multiples of `granule`. Its height and width are multiples of `side`, 1 or 2, as the view's
// are.
Tile choose_tile(const View& view, int rows, int granule, double point_cost, int side = 1);

// As much of a patch as a cost model needs.
struct PatchShape {
  Loader loader = Loader::kPixels;
  int vector = 1;
  int lane_bits = 0;     // 2^lane_bits neighbouring lanes load different channels of the same points
  int section_bits = 0;  // a line has 2^section_bits sections
  int section_slots = 0, plane_slots = 0;
  int points[kAxes] = {}, slot_strides[kAxes] = {};
  int lead = 0;          // pixels of a line's first run that come before its first point
  int runs = 0;          // items along a line
  bool is_flat = false;  // the lines are whole and adjoin, and are loaded as one

  PatchShape() = default;
  // A block loads `units` planes at a time, starting at a multiple of `channel_step` channels.
  PatchShape(const View& view, const Tile& tile, int units, int channel_step);

  int lines() const { return points[kImage] * points[kDepth] * points[kHeight]; }
  HOST_DEVICE int plane_bytes() const { return plane_slots * kUnitBytes; }
  HOST_DEVICE int line_slot(int point) const {
    return (point & ((1 << section_bits) - 1)) * section_slots + (point >> section_bits);
  }
};

struct Patch : PatchShape {
  struct FoldedElement {
    int offset;
    uint32_t needs;  // the bits of its column and line; all bits for an element that only fills up a unit
  };

  Strides strides;
  int size[kAxes];
  int first[kAxes], tile_step[kAxes], pitch[kAxes];  // point i of tile t is at first + t * tile_step + i * pitch
  int flat_step = 0;                                 // what a step of the tile along H adds along W
  Divisor items[kAxes];
  int row_slots[kAxes], jump_points[kAxes];
  Divisor jumps[kAxes];
  int fold[kAxes], spacing[kAxes];
  FoldedElement elements[kMaxFoldElements];

  Patch() = default;
  Patch(const View& view, const Tile& tile, const PatchShape& shape);

  HOST_DEVICE int jump_slot(int jump) const {
    int slot = line_slot(jumps[kWidth].peel(jump) * jump_points[kWidth]);
    for (int axis = kHeight; axis > kImage; --axis)
      slot += jumps[axis].peel(jump) * jump_points[axis] * slot_strides[axis];
    return slot;
  }
  HOST_DEVICE int row_slot(const int (&row)[kAxes]) const {
    int slot = 0;
    for (int axis = kImage; axis < kAxes; ++axis) slot += row[axis] * row_slots[axis];
    return slot;
  }
};

// Splits an index into its place along each axis, W fastest, and returns what is left over.
HOST_DEVICE int split_index(int index, const Divisor (&sizes)[kAxes], int (&place)[kAxes]) {
  for (int axis = kWidth; axis >= kImage; --axis) place[axis] = sizes[axis].peel(index);
  return index;
}

// The same tiles of the view's output, as the input of a window of one tap.
View pointwise_output(const View& view);

// Whether a tensor's runs of `run` elements along `axis` (kAxes: along the channels) are aligned vectors.
bool has_vectors(const Strides& strides, int axis, int run, int element_bytes, int alignment);

}  // namespace convprim::thin
