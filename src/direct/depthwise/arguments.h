// What a depthwise kernel is told. Layout, rank, filter size, stride, dilation and the pass are all data here.
//
// A block keeps one tile of channels and streams tiles of pixels through shared memory, each with its halo and with
// zeros for padding. It does its index arithmetic once, into tables that serve all its tiles.
//
// A *strip* is a few outputs in a line along the *slide* axis, which share most of their inputs. A *segment* is up to
// seven taps along that axis: the inputs of a strip are loaded once for all of them. Backward-data has a list of
// segments for each stride phase. "In" is x and "out" is y or dy, except in backward-data, where they are dy and dx.
#pragma once
#include "core/tensor.h"

namespace convprim::depthwise {

// How the products are formed.
enum class Core {
  kScalar,    // on the float units: a lane owns a strip of single elements
  kDiagonal,  // channels last, on tensor cores: a warp owns 16 strips of 8 channels, and a tap is a diagonal matrix
  kBanded,    // channels first, on tensor cores: a warp owns 16 strips of 8 columns, and a filter row is a band matrix
};

constexpr int kWarp = 32;
constexpr int kMostThreads = 256;
constexpr int kSegmentTaps = 7, kLongestStrip = 14;
constexpr int kMostStages = 3;
constexpr int kMostSegments = 64, kMostPhases = 16;
constexpr int kGroupStrips = 16;  // the rows of a tensor-core product
constexpr int kWindow = 16;       // its depth
constexpr int kZeroBytes = 16;    // shared memory starts with these, for strips that do not exist

// One axis of a Box. The axis that is contiguous in both memories counts chunks, and the others count elements.
struct Side {
  Divisor spread;                            // the positions that threads take side by side
  int size = 1;                              // of the tensor
  int step = 0, lead = 0;                    // tile i starts at i * step - lead
  int global_stride = 0, shared_stride = 0;  // bytes
};

// A copy between a tile of a tensor and shared memory. Sides are in memory order, innermost first.
// Threads take *starts*, which spread over all sides, and from each they walk along one side.
struct Box {
  Side sides[kRank];
  int shared_offset = 0;
  int chunk = 0;   // bytes that move at once
  int starts = 0;  // the product of the spreads
  int walk_side = 0, walk_extent = 1, walk_size = 1, walk_step = 1, walk_shared_stride = 0;
  int64_t walk_global_stride = 0;
  int pixel_sizes[kRank - 1] = {};  // of the sides but that of the channels
  int start_table = 0, origin_table = 0;
};

// The bytes of an entry in each table.
constexpr int kStartBytes = 16, kOriginBytes = 32, kPlaceBytes = 8;
constexpr int kOffsetBits = 18;  // enough for shared memory; the rest of a word can hold something else
constexpr int kMostSpread = 1 << (31 - kOffsetBits);

// Where a strip starts, as byte offsets in shared memory, and its channel within the tile.
struct Place {
  int in = 0, out = 0, channel = 0;
};

// Numbers the strips of a tile, in mixed radix.
struct Lattice {
  static constexpr int kMostDigits = 7;  // five axes, the channel multiplier, and strips that a dilation interleaves
  struct Digit {
    Divisor count;
    Place step;
  };
  Digit digits[kMostDigits];
  int rank = 0, size = 1;

  HOST_DEVICE Place locate(int index) const {
    Place place;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < kMostDigits; ++i) {
      if (i == rank) break;
      const int digit = digits[i].count.peel(index);
      place.in += digit * digits[i].step.in;
      place.out += digit * digits[i].step.out;
      place.channel += digit * digits[i].step.channel;
    }
    return place;
  }
};

struct Segment {
  int in;          // the byte offset of the first strip's first input
  int taps;        // how many
  int last_alike;  // the last of the phase's segments that has as many
  int weights;     // where they are in a unit's table, in bytes
  int w;           // where the first is in a channel's filter, in elements
  int band;        // see Band
};

struct PhaseRange {
  int out;  // the byte offset of the first strip's first output
  int end;  // its segments follow those of the phase before, up to this one
};

// Which tap joins column k of a window of inputs to column n of an octet of outputs, if any.
struct Band {
  int k_step = 0, n_step = 0, taps = 1;
  int windows = 1;  // the segments, side by side, that cover a filter row
  Divisor dilation;

  HOST_DEVICE int tap(const Segment& segment, int k, int n) const {
    const int distance = k * k_step + n * n_step + segment.band, tap = dilation.quotient(distance < 0 ? 0 : distance);
    return tap * dilation.value == distance && tap < taps ? tap : -1;
  }
};

// One axis of the output's tile in shared memory.
struct OutAxis {
  int dim = kN, step = 0;  // tile i starts at i * step
  Divisor stride;          // bytes
};

struct Arguments {
  // A block is a batch of segments (in backward-filter), a tile of channels, and every splits-th tile of pixels.
  Divisor batches, channel_tiles, splits;
  Divisor tiles[kRank];  // along each side, with one for the channels
  int tile_count = 1, channel_side = 0;
  int stages = 1, stage_bytes = 0;     // of the tiles that are loaded
  int clear_begin = 0, clear_end = 0;  // shared memory that must be zero wherever no box writes
  Box boxes[2];                        // in, out
  // Where the kernel pools, the box of `out` has single elements, each the first corner of a window. These are the
  // bytes from there to the next ones.
  int corner_below = 0, corner_right = 0;

  OutAxis out_axes[kRank];  // by side
  int out_start = 0;

  int channels = 0, tile_channels = 0;  // of the output
  // Strips are numbered within a unit, which is the channel or octet of channels that a warp or thread works on.
  Lattice units, strips;
  Divisor groups;  // of the strips that one warp takes at once
  int unit_table = 0, strip_table = 0;
  // The byte offsets along a strip. As a list they need no additions.
  int in_rows[kLongestStrip + kSegmentTaps - 1] = {}, out_rows[kLongestStrip] = {};

  int weight_table = 0, weight_pitch = 0;  // bytes for each unit; in backward-filter, the diagonal sums
  int w_channel_stride = 0, w_tap_stride = 0, w_column_stride = 0;  // elements of w, dw or the partial sums
  Band band;

  int phase_count = 0;
  Divisor segment_count;
  PhaseRange phases[kMostPhases];
  Segment segments[kMostSegments];
};

// The rest of backward-filter's arguments.
struct Reduction {
  int batch_segments = 1;
  Divisor sharers;  // the threads (scalar core) or warps (banded core) that divide a unit's strips among them
  int64_t split_elements = 0;
  bool writes_float = false;
};

// The bytes that a segment's weights take in the table of one unit.
HOST_DEVICE constexpr int segment_weight_bytes(Core core, int taps) {
  if (core == Core::kScalar) return round_up(taps, 4) * 4;          // floats, in whole vectors
  return core == Core::kDiagonal ? kOctet * 16 : taps * kWarp * 8;  // a vector for each channel; operand B for each tap
}

// The scalar core keeps this many segments' sums in registers, in its kernel for segments of `taps`.
HOST_DEVICE constexpr int scalar_batch_segments(int taps) { return taps == 3 ? 9 : taps; }

}  // namespace convprim::depthwise
