#include "gpu/product.h"

#include <algorithm>

namespace convprim {
namespace {

// Whether a tensor's channels (for kN: its images or filters) lie closer together than its pixels.
bool is_innermost(const Tensor& tensor, int dim) {
  return tensor.strides[dim] > 0 && tensor.strides[dim] < std::abs(tensor.pixel_stride());
}

// The three spatial digits start at index 0, and the fourth digit goes before or after them.
void place(Digit (&digits)[kDigits], const Digit& digit, bool innermost) {
  digits[kSpatialRank] = digit;
  if (innermost) std::rotate(digits, digits + kSpatialRank, digits + kDigits);
}

}  // namespace

Product::Product(const Problem& problem) : groups(problem.groups), has_phases(problem.pass == Pass::kBackwardData) {
  const Tensor &x = problem.x, &w = problem.w, &y = problem.y, &data = has_phases ? y : x;
  const bool sums_pixels = problem.pass == Pass::kBackwardFilter;
  Digit(&pixels)[kDigits] = sums_pixels ? depth : rows;
  Digit(&taps)[kDigits] = sums_pixels ? rows : depth;
  const Tensor& paired = has_phases ? x : y;  // the other tensor that has pixels
  for (int a = 0; a < kSpatialRank; ++a) {
    const Axis& axis = axes[a] = problem.axes[a];
    const int dim = kD + a, digit = kSpatialRank - 1 - a;
    extents[a] = data.dims[dim];
    pixels[digit] = {paired.dims[dim], a, -axis.pad, axis.stride, data.strides[dim], 0, paired.strides[dim]};
    taps[digit] = {axis.taps, a, 0, axis.dilation, data.strides[dim], 0, w.strides[dim]};
  }
  const int summed = has_phases ? kN : kC, kept = has_phases ? kC : kN;  // the filter's axes that meet the data, or not
  const int64_t sizes[] = {problem.group_filters(), problem.group_channels()};
  place(pixels, {problem.batch(), kNoAxis, 0, 1, data.strides[kN], 0, paired.strides[kN]},
        is_innermost(data, kN) && is_innermost(paired, kN));
  place(taps, {sizes[summed], kNoAxis, 0, 1, data.strides[kC], 0, w.strides[summed]},
        is_innermost(data, kC) || is_innermost(w, summed));

  columns = sizes[kept];
  column_strides = has_phases ? by_role<int64_t>(problem.pass, x.strides[kC], w.strides[kC], 0)
                              : by_role<int64_t>(problem.pass, 0, w.strides[kN], y.strides[kC]);
  if (groups > 1)
    group_strides =
        by_role(problem.pass, sizes[kC] * x.strides[kC], sizes[kN] * w.strides[kN], sizes[kN] * y.strides[kC]);
}

Product Product::in_phase(int64_t phase) const {
  Product narrowed = *this;
  narrowed.has_phases = false;
  if (!has_phases) return narrowed;
  auto narrow = [&](Digit& digit, bool of_row) {
    if (digit.axis != kNoAxis) digit = digit_in_phase(digit, of_row, axes[digit.axis], residue(phase, digit.axis));
  };
  for (Digit& digit : narrowed.rows) narrow(digit, true);
  for (Digit& digit : narrowed.depth) narrow(digit, false);
  return narrowed;
}

bool Product::meets_padding(int axis) const {
  int64_t lowest = 0, highest = 0;
  for (const Digit* digits : {rows, depth}) {
    const Digit& digit = *std::find_if(digits, digits + kDigits, [&](const Digit& d) { return d.axis == axis; });
    lowest += digit.first;
    highest += digit.first + (digit.size - 1) * digit.step;
  }
  return lowest < 0 || highest >= extents[axis];
}

PerTensor<Matrix> Product::matrices() const {
  PerTensor<Matrix> all;
  bool padded[kSpatialRank];
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    padded[axis] = meets_padding(axis);
    if (padded[axis]) {
      all.data.extents[axis] = extents[axis];
      all.data.has_padding = true;
    }
  }
  auto walk = [&](const Digit(&digits)[kDigits], MatrixWalk& data, MatrixWalk& other) {
    for (const Digit& digit : digits) {
      const int axis = digit.axis != kNoAxis && padded[digit.axis] ? digit.axis : kNoAxis;
      if (axis != kNoAxis) data.first_positions[axis] = digit.first;
      data.first_offset += digit.first * digit.data_stride;
      other.first_offset += digit.other_first;
      data.append({digit.size, digit.step * digit.data_stride, axis, digit.step});
      other.append({digit.size, digit.other_stride});
    }
  };
  walk(rows, all.data.walks[0], all.output.walks[0]);
  walk(depth, all.data.walks[1], all.filter.walks[1]);
  all.filter.walks[0].append({columns, column_strides.filter});
  all.output.walks[1].append({columns, column_strides.output});
  all.data.group_stride = group_strides.data;
  all.filter.group_stride = group_strides.filter;
  all.output.group_stride = group_strides.output;
  return all;
}

Problem with_partial_output(const Problem& problem) {
  Problem partial = problem;
  Tensor& output = *by_role(problem.pass, &partial.x, &partial.w, &partial.y).output;
  output = output.packed(output.nearest_layout());
  return partial;
}

}  // namespace convprim
