// Searches for a depthwise kernel's quickest tile.
#pragma once
#include "direct/depthwise/model.h"

namespace convprim::depthwise {

struct Choice {
  Tiling tiling;
  float microseconds = 0;  // 0 if no tile fits
  int shared_bytes = 0;    // as the model counts them
  int resident = 0;        // the blocks that it counts on a multiprocessor running at once

  bool beats(const Choice& other) const {
    return microseconds > 0 && (other.microseconds == 0 || microseconds < other.microseconds);
  }
};

Choice choose_tiling(const Shape& shape, const DeviceFacts& device, int most_splits, float shared_overhead);

}  // namespace convprim::depthwise
