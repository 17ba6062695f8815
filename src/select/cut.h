// Cuts a sliding window along its axis into parts that are convolutions of their own.
#pragma once
#include <algorithm>
#include <optional>

#include "core/arithmetic.h"
#include "core/problem.h"

namespace convprim {

struct AxisPart {
  Axis axis;
  int64_t first_input = 0, first_output = 0;
};

// The part for the outputs from `first` up to `end`. In backward-data it writes the inputs from the first of those
// windows up to the next window, and so has the earlier outputs that reach them too. Nothing where the part would lie
// wholly in the padding.
inline std::optional<AxisPart> cut_axis(const Axis& whole, Pass pass, int64_t first, int64_t end) {
  const int64_t first_input = std::max<int64_t>(whole.position(first, 0), 0);
  int64_t end_input = std::min(whole.position(end - 1, whole.taps - 1) + 1, whole.input);
  if (pass == Pass::kBackwardData) {
    end_input = end == whole.output ? whole.input : std::min(whole.position(end, 0), whole.input);
    first = std::max<int64_t>(first - (whole.reach() - 1) / whole.stride, 0);
  }
  if (end_input <= first_input) return std::nullopt;
  Axis axis = whole;
  axis.input = end_input - first_input;
  axis.output = end - first;
  axis.pad = first_input - whole.position(first, 0);
  if (axis.output == 1) axis.stride = 1;
  return AxisPart{axis, first_input, first};
}

}  // namespace convprim
