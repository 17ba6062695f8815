// Turns a shape and a tile into all that a launch needs.
#pragma once
#include "direct/depthwise/kernels.h"
#include "direct/depthwise/shape.h"

namespace convprim::depthwise {

struct Tiling {
  int units[kRank] = {1, 1, 1, 1, 1};  // of a tile, by Dim
  int threads = 0;                     // at most
  int stages = 1;
  int splits = 1;  // the blocks that share a tile of channels
};

// How backward-filter's threads divide a tile among them.
struct Crew {
  int taps = kSegmentTaps;  // the most of a segment that the core keeps sums for
  int batch_segments = 1, batches = 1;
  int sharers = 1;  // 0 if the tile has too many channels
  int threads = 0;
  int sums_bytes = 0;
};

// The channels or octets, and the strips of each, in a tile.
int unit_count(const Shape& shape, const Tiling& tiling);
int64_t strip_count(const Shape& shape, const Tiling& tiling);

Crew crew_of(const Shape& shape, const Tiling& tiling);

// What a unit's weights take in shared memory.
int weight_pitch(const Shape& shape);

struct Program {
  Launch launch;
  Arguments arguments;
  Reduction reduction;
};

Program lay_out(const Shape& shape, const Tiling& tiling);

}  // namespace convprim::depthwise
