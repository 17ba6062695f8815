// A kernel that starts before the last one has ended gets each multiprocessor as it comes free, and fills it. A grid
// that is smaller than the card holds would then crowd on some multiprocessors, and leave the others idle.
#pragma once
#include <algorithm>

#include "core/arithmetic.h"
#include "gpu/residency.h"
#include "runtime/launch.h"

namespace convprim {

// The grid, with so much shared memory that no multiprocessor can take more than its share of the blocks. The
// kernel declares `static_bytes` itself. This may keep the next kernel from starting early, which costs about 0.2 us.
inline Grid spread(const DeviceFacts& device, Grid grid, int static_bytes = 0) {
  constexpr unsigned kLeastBlocks = 8;
  constexpr int kMostThreads = 2048, kGranule = 256;  // of a multiprocessor, and of its shared memory in bytes
  const int share = ceil_div(int(grid.blocks.x), device.multiprocessors);
  if (device.is_hopper() && grid.blocks.x >= kLeastBlocks && share < kMostThreads / grid.threads)
    grid.shared_bytes = std::max(grid.shared_bytes, shared_share(device, share + 1) + kGranule - static_bytes);
  return grid;
}

}  // namespace convprim
