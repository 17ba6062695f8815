// How the kernel for small layers shares out a problem, and where its operands lie in shared memory.
//
// The padded images are numbered as one line of slots, in which the padding after a row is also that before the next.
// A pixel's input at a tap is then at the sum of their slots, and a tile of pixels reads one range of slots: its patch.
// "Filters" are the output's channels and "channels" the summed ones, in backward-data too.
#pragma once
#include "core/solver.h"
#include "runtime/context.h"

namespace convprim::small {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kSliceBytes = 32;  // of channels, in one instruction
constexpr int kAhead = 2;        // pieces on their way while one is multiplied
constexpr int kMostCluster = 8;
constexpr int kNowhere = -1;

// From an index that counts along W, H, D and the images to an offset.
struct Walk {
  Divisor sizes[kSpatialRank];
  int limits[kSpatialRank + 1], strides[kSpatialRank + 1];

  // kNowhere if a digit is at its limit or beyond.
  HOST_DEVICE int offset(int index) const {
    int sum = 0;
    bool exists = index >= 0;
    for (int i = 0; i <= kSpatialRank; ++i) {
      const int digit = i < kSpatialRank ? sizes[i].peel(index) : index;
      exists &= digit < limits[i];
      sum = int(uint32_t(sum) + uint32_t(digit) * uint32_t(strides[i]));
    }
    return exists ? sum : kNowhere;
  }
};

// What depends on the problem alone. Offsets into tensors are in bytes, but for the output's.
struct Geometry {
  Walk slot_offsets, pixel_offsets;  // in the data, and in the output
  Walk pixel_slots, tap_slots;
  int pixels;        // with the gap after each row, where that keeps a warp's slots together
  int origin;        // the slot of the first pixel's first tap
  int vector_slots;  // that are copied together
  int element_bytes, taps, filters, channels, groups;
  int data_channel_stride, output_filter_stride;
  bool backward;
  bool data_channels_last, filter_channels_last;

  // The most slots that a tile of this many pixels reads, in whole vectors.
  int patch_slots(int tile_pixels) const;
};

// Fills `geometry` unless it refuses.
Refusal examine(const Request& request, Geometry& geometry);

struct WarpTile {
  int filters, pixels;
};
constexpr WarpTile kWarpTiles[] = {{32, 56}, {32, 32}, {64, 32}};

struct Division {
  int tile;                       // in kWarpTiles
  int filter_warps, pixel_warps;  // the other warps split each piece
  int cluster;                    // blocks that share out the pieces
  int piece;                      // channels

  int filters() const { return kWarpTiles[tile].filters * filter_warps; }
  int pixels() const { return kWarpTiles[tile].pixels * pixel_warps; }
  int splits() const { return kWarps / (filter_warps * pixel_warps); }
};

// One piece of an operand. It is copied as `lines` evenly spaced lines, each of `places` vectors that a table locates.
struct Box {
  int places, lines, vector_bytes;
  int line_stride, line_pitch;     // in the tensor, and in shared memory
  int index_pitch, channel_pitch;  // from one slot or filter, and from one channel, to the next
  int run;                         // places that are contiguous

  HOST_DEVICE int bytes() const { return lines * line_pitch; }
};

struct alignas(8) Place {
  int from, to;
};

// Shared memory starts with a ring of pieces, which in the end holds each warp's sums. The rest is at these offsets.
struct Memory {
  Box data, filter;
  int stage_bytes;
  int inbox, data_places, filter_places, outputs, barrier, bytes;

  Memory(const Geometry& geometry, const Division& division);
};

void launch_kernel(Context& context, const Problem& problem, const Geometry& geometry, const Division& division,
                   const Buffers& buffers);

}  // namespace convprim::small
