// Estimates the time of a depthwise kernel on a given tile.
#pragma once
#include <algorithm>

#include "direct/depthwise/layout.h"
#include "gpu/residency.h"

namespace convprim::depthwise {

// A block's tables have room for the origins of this many tiles. It also keeps backward-filter's float sums short.
constexpr int kMostBlockTiles = 64;
constexpr int kSharedGrain = 128;  // bytes, in which a block is given shared memory

// What one tile asks of a multiprocessor, in its cycles.
struct TileCost {
  bool fits = false;
  int channel_tiles = 0, pixel_tiles = 0, batches = 1, warps = 0;
  int stage_bytes = 0, other_bytes = 0, final_bytes = 0;  // of shared memory; the last may overlay the others
  float issue = 0, banks = 0, tensor = 0, memory = 0;     // how long each of these is busy
  float chain = 0;  // how long a block alone would take, but for waiting on memory
  float setup = 0;  // the instructions of a block before and after its tiles

  // Without the padding that spreads rows over the banks, which takes too long to work out for every tile.
  int shared_bytes(int stages) const { return std::max(stages * stage_bytes + other_bytes, final_bytes); }
};

class Model {
 public:
  // Shared memory is taken to be `shared_overhead` times what a TileCost says.
  Model(const Shape& shape, const DeviceFacts& device, float shared_overhead);

  // Reads the tiling's units and threads.
  TileCost cost(const Tiling& tiling) const;
  // The blocks that a multiprocessor holds at once, which may be none.
  int resident(const TileCost& cost, int stages) const;
  float microseconds(const TileCost& cost, int stages, int splits) const;

 private:
  struct Item {
    float issue, banks, tensor;
  };

  const Shape& shape_;
  const DeviceFacts& device_;
  Item item_;  // for a group of strips, through all segments
  int weight_pitch_, most_warps_;
  float shared_overhead_, bytes_per_cycle_, least_bytes_;
};

}  // namespace convprim::depthwise
