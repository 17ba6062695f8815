// Forward and backward-data as one kind of product, whose rows read a window of an input tensor.
//
// Three rearrangements fill a tensor core that few channels would leave empty:
//   phases   a row stands for several neighbouring outputs, which multiplies the columns;
//   folding  neighbouring inputs count as channels of one point, which fills the 16-byte units of the reduction;
//   bundles  neighbouring groups count as one, with a block-diagonal filter.
#pragma once
#include "core/problem.h"

namespace convprim::thin {

constexpr int kUnitBytes = 16;  // one row of an ldmatrix

// The axes along which pixels are counted. The batch is a window of one tap.
enum PixelAxis { kImage, kDepth, kHeight, kWidth, kAxes };

// Along one axis, tap r joins input i to output o if i * input_scale = o * output_scale + shift + r * tap_step.
// Row q yields the outputs q * phases + [0, phases) from the inputs q * step + first + [0, size) * spacing.
// That window is read in `jumps` points of `fold` inputs each, and points lie `pitch` inputs apart.
struct Window {
  int input = 1, output = 1, taps = 1;
  int input_scale = 1, output_scale = 1, shift = 0, tap_step = 1;
  int phases = 1, rows = 1, step = 1, first = 0, size = 1, spacing = 1;
  int fold = 1, jumps = 1, pitch = 1;
  int row_points = 1, jump_points = 1;  // from one row to the next, and from one jump to the next

  void set_phases(int count);  // a multiple of input_scale; it also unfolds
  void set_fold(int count);
  int points(int tile_rows) const { return (tile_rows - 1) * row_points + (jumps - 1) * jump_points + 1; }
};

// A tensor's strides. For the filter, `pixel[kImage]` is unused.
struct Strides {
  int pixel[kAxes] = {}, channel = 0;
};

// A problem seen from the tensor that windows slide over.
struct View {
  Window axes[kAxes];
  int element_bytes = 0;
  int groups = 1, group_inputs = 1, group_outputs = 1;  // the last two count channels
  int merged = 1;                                       // groups to a bundle
  Strides input, output;
  int input_alignment = 0, output_alignment = 0;

  // Backward: windows slide over y, and x is the output.
  View(const Problem& problem, bool backward, int x_alignment, int y_alignment);

  int unit_elements() const { return kUnitBytes / element_bytes; }
  int bundles() const { return groups / merged; }
  int bundle_inputs() const { return merged * group_inputs; }
  int bundle_outputs() const { return merged * group_outputs; }
  int folded() const { return axes[kHeight].fold * axes[kWidth].fold; }
  int point_units() const { return ceil_div(bundle_inputs() * folded(), unit_elements()); }
  int jumps() const { return axes[kDepth].jumps * axes[kHeight].jumps * axes[kWidth].jumps; }
  int phases() const { return axes[kDepth].phases * axes[kHeight].phases * axes[kWidth].phases; }
};

// Finds the filter element that joins an element of a window to an output channel.
struct FilterIndex {
  struct Taps {
    Divisor jumps, fold, distance;  // the last is the size of tap_step
    int count, element_step, phase_step, start, stride;
  };
  // One side's share of the offset. Two sides meet only if their groups are equal, and -1 is no group.
  struct Side {
    int offset, group;
  };

  Taps axes[kAxes];
  Divisor bundle_inputs, group_inputs, group_outputs;
  int input_stride, input_group_stride, output_stride, output_group_stride;

  FilterIndex() = default;
  FilterIndex(const View& view, const Tensor& filter, bool backward);

  // `element` counts within the point that `jump` reads: channels, then the folds along W and H.
  HOST_DEVICE Side window_side(int bundle, int jump, int element, const int (&phase)[kAxes]) const {
    int channel = bundle * bundle_inputs.value + bundle_inputs.peel(element);
    int offset = group_inputs.peel(channel) * input_stride;
    bool exists = true;
    for (int axis = kWidth; axis > kImage; --axis) {
      const Taps& taps = axes[axis];
      const int place = taps.jumps.peel(jump) * taps.fold.value + taps.fold.peel(element);
      int tap = taps.start + place * taps.element_step - phase[axis] * taps.phase_step;
      exists &= tap >= 0;
      tap = tap < 0 ? 0 : tap;
      exists &= taps.distance.peel(tap) == 0;
      exists &= tap < taps.count;
      offset += exists ? tap * taps.stride : 0;
    }
    return {offset + channel * input_group_stride, exists && jump == 0 && element == 0 ? channel : -1};
  }

  HOST_DEVICE Side output_side(int channel) const {
    const int offset = group_outputs.peel(channel) * output_stride;
    return {offset + channel * output_group_stride, channel};
  }
};

}  // namespace convprim::thin
