// A strided axis of one tap, as a view of the inputs that it reads.
#pragma once
#include <algorithm>

#include "core/geometry.h"

namespace convprim {

// Drops from x the inputs that an axis of one tap never reads, unless padding comes first. Says whether any axis
// changed.
inline bool subsample(Tensor& x, Axis (&axes)[kSpatialRank]) {
  bool changed = false;
  for (int i = 0; i < kSpatialRank; ++i) {
    Axis& axis = axes[i];
    if (axis.taps > 1 || axis.pad != 0 || (axis.stride == 1 && axis.input <= axis.output)) continue;
    x.dims[kD + i] = axis.input = std::min(ceil_div(axis.input, axis.stride), axis.output);
    x.strides[kD + i] *= axis.input > 1 ? axis.stride : 0;
    axis.stride = 1;
    changed = true;
  }
  return changed;
}

}  // namespace convprim
