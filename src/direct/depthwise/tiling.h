// Chooses a depthwise tile by a model of its time.
#pragma once
#include "direct/depthwise/layout.h"

namespace convprim::depthwise {

struct Choice {
  Tiling tiling;
  double microseconds = 0;  // 0 if no tile fits
};

// Fills in the splits, of which the workspace allows `most_splits`.
Choice assess(const Shape& shape, const Tiling& tiling, const DeviceFacts& device, int most_splits);

Choice choose_tiling(const Shape& shape, const DeviceFacts& device, int most_splits);

}  // namespace convprim::depthwise
