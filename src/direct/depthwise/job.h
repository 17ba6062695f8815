// What a depthwise kernel is told. Layout, rank, filter size, stride, dilation and the pass are all data here.
//
// A block copies a tile of the input, with its halo and zeros for padding, to shared memory. A *strip* is a few outputs
// in a line along the *slide* axis, which share most of their inputs. A *segment* is up to seven taps along that axis:
// the inputs of a strip are loaded once for all of them. Backward-data has a list of segments for each stride phase.
// "In" is x and "out" is y or dy, except in backward-data, where they are dy and dx.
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
constexpr int kSegmentTaps = 7;
constexpr int kMostSegments = 64, kMostPhases = 16;
constexpr int kGroupStrips = 16;  // the rows of a tensor-core product
constexpr int kOctet = 8;         // its columns: 16 bytes of channels or of a row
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
// Threads spread over all sides, and then each walks along one of them.
struct Box {
  Side sides[kRank];
  int shared_offset = 0;
  int chunk = 0;   // bytes that move at once
  int starts = 0;  // the product of the spreads
  int walk_side = 0, walk_extent = 1, walk_size = 1, walk_step = 1, walk_shared_stride = 0;
  int64_t walk_global_stride = 0;
};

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
  int in;    // the byte offset of the first strip's first input
  int tap;   // the first, as an index into a channel's filter
  int taps;  // how many
  int band;  // see Band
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

struct Job {
  Divisor tiles[kRank];  // in memory order
  int channel_side = 0;
  Box in, out, w;
  int cleared_bytes = 0;  // shared memory is zero up to here wherever no box writes

  int channels = 0, tile_channels = 0;  // of the output
  int w_offset = 0, w_pitch = 0;        // the filters in shared memory, and the bytes from one channel's to the next

  // Strips are numbered within a unit, which is the channel or octet of channels that a warp or thread works on.
  Lattice units, strips;
  Divisor groups;                   // of the strips that one warp takes at once
  int in_pitch = 0, out_pitch = 0;  // bytes along a strip
  int tap_step = 0;                 // along a segment
  Band band;

  int phase_count = 0, segment_count = 0;
  PhaseRange phases[kMostPhases];
  Segment segments[kMostSegments];
};

// Backward-filter. A block owns one tile of channels and one batch of segments, and takes every splits-th tile.
struct Reduction {
  Divisor channel_tiles, batches;
  int splits = 1, tiles = 1;  // of one channel tile
  int batch_segments = 1;
  Divisor sharers;  // the threads (scalar core) or warps (banded core) that divide a unit's strips among them
  int sums_offset = 0;

  Divisor filter_width, filter_height;
  int taps = 1;
  Tensor target;  // dw, or one split's partial sums
};

// The scalar core keeps this many segments' sums in registers, in its kernel for segments of `taps`.
HOST_DEVICE constexpr int scalar_batch_segments(int taps) { return taps == 3 ? 9 : taps; }

}  // namespace convprim::depthwise
