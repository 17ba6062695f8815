// Each pass as one matrix product per group: output[row][column] = sum over depth of data[row][depth] *
// filter[column][depth].
//
//   pass             data  filter  output  row            depth          column
//   forward          x     w       y       image, pixel   channel, tap   filter
//   backward-data    dy    w       dx      image, pixel   filter, tap    channel    (once for each phase)
//   backward-filter  x     dy      dw      channel, tap   image, pixel   filter
//
// A row and a depth are mixed-radix numbers, and every offset is a sum over their digits. So is the position along each
// spatial axis of the data, which reads as zero where that position is padding.
#pragma once
#include "core/phases.h"
#include "core/problem.h"
#include "gpu/matrix.h"

namespace convprim {

struct Digit {
  int64_t size = 1;
  int axis = kNoAxis;
  // Value i adds first + i * step to the position along the axis, and that times data_stride to the data's offset.
  int64_t first = 0, step = 1, data_stride = 0;
  // The offset that it adds in the other tensor: the output for a row, the filter for a depth.
  int64_t other_first = 0, other_stride = 0;
};

// Narrows a spatial digit of backward-data to the pixels or the taps of one phase. It may be left with no taps.
HOST_DEVICE Digit digit_in_phase(Digit digit, bool of_row, const Axis& axis, int64_t residue) {
  const Phase phase = phase_of(axis, residue);
  digit.size = of_row ? phase.axis.output : phase.axis.taps;
  digit.first = of_row ? -phase.axis.pad : 0;
  digit.step = of_row ? 1 : phase.axis.dilation;
  digit.other_first = digit.other_stride * (of_row ? residue : phase.first_tap);
  digit.other_stride *= digit.size < 2 ? 0 : of_row ? axis.stride : phase.tap_step;
  return digit;
}

// One value for each of a product's tensors.
template <class T>
struct PerTensor {
  T data{}, filter{}, output{};
};

template <class T>
PerTensor<T> by_role(Pass pass, T x, T w, T y) {
  if (pass == Pass::kForward) return {x, w, y};
  return pass == Pass::kBackwardData ? PerTensor<T>{y, w, x} : PerTensor<T>{x, y, w};
}

struct Product {
  Digit rows[kDigits], depth[kDigits];  // innermost first, in the order that suits the tensors' layouts
  int64_t columns = 1, groups = 1;
  PerTensor<int64_t> column_strides, group_strides;
  int64_t extents[kSpatialRank] = {};  // of the data
  // Backward-data's digits mean nothing until they are narrowed to a phase.
  bool has_phases = false;
  Axis axes[kSpatialRank];

  explicit Product(const Problem& problem);

  HOST_DEVICE int64_t phases_along(int axis) const { return has_phases ? phase_count(axes[axis]) : 1; }
  HOST_DEVICE int64_t phases() const { return phases_along(0) * phases_along(1) * phases_along(2); }
  HOST_DEVICE int64_t residue(int64_t phase, int axis) const {
    for (int inner = kSpatialRank - 1; inner > axis; --inner) phase /= phases_along(inner);
    return phase % phases_along(axis);
  }
  // Phase 0 has the most rows. The other passes have that phase alone.
  Product in_phase(int64_t phase) const;

  int64_t row_count() const { return rows[0].size * rows[1].size * rows[2].size * rows[3].size; }
  int64_t depth_count() const { return depth[0].size * depth[1].size * depth[2].size * depth[3].size; }
  // Whether some position along the axis is padding.
  bool meets_padding(int axis) const;
  // Rows by depth, columns by depth, and rows by columns.
  PerTensor<Matrix> matrices() const;
};

// The problem whose output is one partial result of `problem`, as add_partial_sums takes them.
Problem with_partial_output(const Problem& problem);

}  // namespace convprim
