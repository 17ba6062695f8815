// Backward-data as forward convolutions of unit stride.
//
// Along an axis, the elements of dx whose index has one residue modulo the stride meet the same taps. They form a
// phase: a unit-stride convolution of dy with those taps in reverse, written to every stride-th element of dx.
#pragma once
#include "core/geometry.h"

namespace convprim {

struct Phase {
  // Its input is dy, and its output i is dx[residue + i * stride]. The padding may be negative. There may be no taps,
  // and the outputs must still be written.
  Axis axis;
  int64_t first_tap,
      tap_step;  // tap j of the phase is tap first_tap + j * tap_step of the filter; the step is negative
};

// A stride beyond the input leaves the later residues with no elements.
HOST_DEVICE int64_t phase_count(const Axis& axis) { return axis.stride < axis.input ? axis.stride : axis.input; }

HOST_DEVICE Phase phase_of(const Axis& axis, int64_t residue) {
  int64_t common = axis.stride;  // the greatest common divisor of stride and dilation
  for (int64_t other = axis.dilation; other != 0;) {
    const int64_t rest = common % other;
    common = other;
    other = rest;
  }
  const int64_t period = axis.stride / common;
  Phase phase{{axis.output, ceil_div(axis.input - residue, axis.stride), 0, 1, axis.dilation / common, 0}, 0, -period};
  for (int64_t tap = axis.taps - 1; tap >= 0 && tap >= axis.taps - period; --tap) {
    const int64_t distance = tap * axis.dilation - axis.pad - residue;
    if (distance % axis.stride != 0) continue;
    phase.first_tap = tap;
    phase.axis.taps = tap / period + 1;
    phase.axis.pad = distance / axis.stride;
    break;
  }
  return phase;
}

}  // namespace convprim
