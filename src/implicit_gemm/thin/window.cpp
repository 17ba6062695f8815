#include "implicit_gemm/thin/window.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace convprim::thin {
namespace {

Strides strides_of(const Tensor& tensor) {
  const auto stride = [&](int dim) { return int(tensor.strides[dim]); };
  return {{stride(kN), stride(kD), stride(kH), stride(kW)}, stride(kC)};
}

}  // namespace

void Window::set_phases(int count) {
  phases = count;
  rows = ceil_div(output, phases);
  step = phases * output_scale / input_scale;
  const int reach = (taps - 1) * tap_step;
  first = -floor_div(-shift - std::min(reach, 0), input_scale);
  const int last = floor_div((phases - 1) * output_scale + shift + std::max(reach, 0), input_scale);
  spacing = input_scale > 1 ? 1 : std::max(1, std::gcd(taps > 1 ? tap_step : 0, phases > 1 ? output_scale : 0));
  size = (last - first) / spacing + 1;
  set_fold(1);
}

void Window::set_fold(int count) {
  fold = count;
  jumps = ceil_div(size, fold);
  pitch = jumps > 1 ? std::gcd(step, fold * spacing) : step;
  row_points = step / pitch;
  jump_points = fold * spacing / pitch;
}

View::View(const Problem& problem, bool backward, int x_alignment, int y_alignment)
    : element_bytes(convprim::element_bytes(problem.type())),
      groups(int(problem.groups)),
      group_inputs(int(backward ? problem.group_filters() : problem.group_channels())),
      group_outputs(int(backward ? problem.group_channels() : problem.group_filters())),
      input(strides_of(backward ? problem.y : problem.x)),
      output(strides_of(backward ? problem.x : problem.y)),
      input_alignment(backward ? y_alignment : x_alignment),
      output_alignment(backward ? x_alignment : y_alignment) {
  axes[kImage].input = axes[kImage].output = axes[kImage].rows = int(problem.batch());
  for (int index = kDepth; index < kAxes; ++index) {
    const Axis& axis = problem.axes[index - kDepth];
    const int x = int(axis.input), y = int(axis.output), taps = int(axis.taps);
    const int stride = int(axis.stride), pad = int(axis.pad), dilation = int(axis.dilation);
    axes[index] =
        backward ? Window{y, x, taps, stride, 1, pad, -dilation} : Window{x, y, taps, 1, stride, -pad, dilation};
    axes[index].set_phases(axes[index].input_scale);
  }
}

FilterIndex::FilterIndex(const View& view, const Tensor& filter, bool backward)
    : bundle_inputs(view.bundle_inputs()), group_inputs(view.group_inputs), group_outputs(view.group_outputs) {
  const Strides strides = strides_of(filter);
  const int filter_stride = int(filter.strides[kN]);
  input_stride = backward ? filter_stride : strides.channel;
  output_stride = backward ? strides.channel : filter_stride;
  input_group_stride = backward ? view.group_inputs * filter_stride : 0;
  output_group_stride = backward ? 0 : view.group_outputs * filter_stride;
  for (int axis = kImage; axis < kAxes; ++axis) {
    const Window& window = view.axes[axis];
    const int sign = window.tap_step < 0 ? -1 : 1;
    axes[axis] = {Divisor(window.jumps),
                  Divisor(window.fold),
                  Divisor(std::abs(window.tap_step)),
                  window.taps,
                  sign * window.spacing * window.input_scale,
                  sign * window.output_scale,
                  sign * (window.first * window.input_scale - window.shift),
                  strides.pixel[axis]};
  }
}

}  // namespace convprim::thin
