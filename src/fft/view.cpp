#include "fft/view.h"

#include <algorithm>

namespace convprim::fft {
namespace {

// What the three views share.
View view_of(const Tensor& tensor, const Lowering& lowering, const Tiling& tiling) {
  View view;
  view.type = tensor.type;
  for (int index = 0; index < kSpatialRank; ++index) {
    const LoweredAxis& lowered = lowering.axes[index];
    ViewAxis& axis = view.axes[index];
    axis.splits = Divisor(lowered.splits);
    axis.tiles = Divisor(tiling.tiles[index]);
    axis.phases = Divisor(lowered.phases);
    axis.gaps = Divisor(lowered.gaps);
    axis.size = tensor.dims[kD + index];
    axis.stride = tensor.strides[kD + index];
  }
  return view;
}

// x or y. The signal's planes are as long as the transform, and overlap.
View image_view(const Tensor& tensor, Role channels, bool is_signal, const Lowering& lowering, const Tiling& tiling) {
  View view = view_of(tensor, lowering, tiling);
  view.image_stride = tensor.strides[kN];
  view.group_stride = tensor.dims[kC] / lowering.groups * tensor.strides[kC];
  (channels == Role::kChannel ? view.channel_stride : view.filter_stride) = tensor.strides[kC];
  const bool sums_tiles = lowering.pass == Pass::kBackwardFilter;
  view.row_role = sums_tiles ? channels : Role::kTile;
  view.column_role = sums_tiles ? Role::kTile : channels;
  for (int index = 0; index < kSpatialRank; ++index) {
    ViewAxis& axis = view.axes[index];
    axis.map = channels == Role::kChannel ? lowering.axes[index].x : lowering.axes[index].y;
    axis.tile_step = tiling.valid[index] * axis.map.step;
    axis.gap_step = 1;
    axis.count = is_signal ? tiling.lengths[index] * (index == lowering.fold ? 2 : 1) : tiling.valid[index];
    view.strides[index] = axis.stride * axis.map.step;
  }
  return view;
}

// A transform's error grows with all that it is given, so dy leaves out the windows that meet only padding.
void drop_idle_windows(View& dy, const Problem& problem) {
  for (int index = 0; index < kSpatialRank; ++index) {
    const Axis& window = problem.axes[index];
    ViewAxis& axis = dy.axes[index];
    axis.size = std::min(axis.size, (window.input - 1 + window.pad) / window.stride + 1);
    axis.first = std::min(axis.size, ceil_div(std::max<int64_t>(window.pad - window.reach() + 1, 0), window.stride));
  }
}

View filter_view(const Problem& problem, const Lowering& lowering, const Tiling& tiling) {
  View view = view_of(problem.w, lowering, tiling);
  view.filter_stride = problem.w.strides[kN];
  view.channel_stride = problem.w.strides[kC];
  view.group_stride = lowering.filters * view.filter_stride;
  view.row_role = lowering.pass == Pass::kForward ? Role::kFilter : Role::kChannel;
  view.column_role = lowering.pass == Pass::kForward ? Role::kChannel : Role::kFilter;
  for (int index = 0; index < kSpatialRank; ++index) {
    const LoweredAxis& lowered = lowering.axes[index];
    ViewAxis& axis = view.axes[index];
    const int64_t step = lowered.x.step / problem.axes[index].dilation;
    axis.map = {0, step, 0, 1};
    axis.count = int(lowered.taps);
    if (lowering.pass == Pass::kBackwardData) {
      // Positions count from the last tap, and a gap moves the whole plane off the filter.
      view.origin += (axis.size - 1) * axis.stride;
      axis.stride = -axis.stride;
      axis.map = {axis.size - 1 - (lowered.taps - 1) * step, step, 0, -1};
      axis.gap_step = -axis.size;
    }
    view.strides[index] = axis.stride * step;
  }
  return view;
}

}  // namespace

Operands::Operands(const Problem& problem, const Lowering& lowering, const Tiling& tiling, const Buffers& buffers,
                   const Marks& marks)
    : destination_{buffers.epilogue, PlainSum(problem).on(buffers), 1.0 / tiling.points(), marks} {
  const bool backward_data = problem.pass == Pass::kBackwardData;
  const ViewedData x{image_view(problem.x, Role::kChannel, !backward_data, lowering, tiling), buffers.x};
  ViewedData y{image_view(problem.y, Role::kFilter, backward_data, lowering, tiling), buffers.y};
  if (problem.pass != Pass::kForward) drop_idle_windows(y.view, problem);
  const ViewedData w{filter_view(problem, lowering, tiling), buffers.w};
  signal = backward_data ? y : x;
  kernel = problem.pass == Pass::kBackwardFilter ? y : w;
  result = problem.pass == Pass::kForward ? y : backward_data ? x : w;
  result.view.group_outputs = backward_data ? problem.group_channels() : problem.group_filters();
  signal.is_signal = true;
}

}  // namespace convprim::fft
