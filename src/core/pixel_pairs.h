// A layer of one group as one with half as many pixels along W, and twice the channels and filters.
//
// x and y stay as they lie. With lead = pad % 2, the wide filter's tap t, from the input a of a pair to the output b,
// is the given filter's tap 2 t + a - b - lead, or zero if there is none.
#pragma once
#include "core/problem.h"

namespace convprim {

inline bool can_pair_pixels(const Problem& problem) {
  const Axis& axis = problem.axes[2];
  return problem.x.is_packed(Layout::kChannelsLast) && problem.y.is_packed(Layout::kChannelsLast) &&
         axis.stride * axis.dilation == 1 && (axis.input | axis.output) % 2 == 0;
}

// Its filter is packed, with channels last.
inline Problem in_pixel_pairs(Problem problem) {
  Axis& axis = problem.axes[2];
  const int64_t pad = ceil_div(axis.pad, 2);
  axis = {axis.input / 2, axis.output / 2, floor_div<int64_t>(axis.taps - axis.pad, 2) + pad + 1, 1, 1, pad};
  problem.x.dims[kW] = axis.input;
  problem.y.dims[kW] = axis.output;
  problem.w.dims[kW] = axis.taps;
  problem.w.dims[kN] *= 2;
  for (Tensor* tensor : {&problem.x, &problem.w, &problem.y}) {
    tensor->dims[kC] *= 2;
    *tensor = tensor->packed(Layout::kChannelsLast);
  }
  return problem;
}

}  // namespace convprim
