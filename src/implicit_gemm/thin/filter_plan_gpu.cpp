// Turns a tiling of backward-filter into the kernel's arguments and a plan.
#include "gpu/split_k.h"
#include "implicit_gemm/thin/kernels.h"

namespace convprim::thin {
namespace {

GradientArguments gradient_arguments(const GradientShape& shape, const Tensor& partial) {
  const View& view = shape.view;
  GradientArguments gradient{
      {Patch(view, shape.tile, shape.window_patch), Patch(pointwise_output(view), shape.tile, shape.plain_patch)},
      {shape.window_start(), shape.plain_start()},
      {shape.window_units(), shape.plain_units()},
      {view.bundle_inputs(), view.bundle_outputs()},
      {shape.block_bundles * view.bundle_inputs(), shape.plain_channels()},
      FilterIndex(view, partial, shape.mirrored)};
  for (int axis = kImage; axis < kAxes; ++axis) {
    gradient.tiles[axis] = Divisor(ceil_div(view.axes[axis].rows, shape.tile.size[axis]));
    gradient.tile_size[axis] = Divisor(shape.tile.size[axis]);
  }
  gradient.slabs = Divisor(shape.slabs());
  gradient.window_slabs = Divisor(shape.window.slabs());
  gradient.plain_slabs = Divisor(shape.plain.slabs());
  gradient.teams = Divisor(shape.teams());
  gradient.point_units = Divisor(view.point_units());
  gradient.window_strips = Divisor(shape.window.per_block);
  gradient.plain_strips = Divisor(shape.plain.per_block);
  gradient.window_tiles = shape.window.tiles;
  gradient.plain_tiles = shape.plain.tiles;
  gradient.block_bundles = shape.block_bundles;
  gradient.bundles = view.bundles();
  gradient.team_warps = shape.team_warps;
  gradient.parts = shape.parts;
  gradient.tile_count = int(shape.tile.count(view));
  gradient.rows = shape.rows();
  gradient.tile_rows = shape.tile.rows();
  gradient.filter_elements = int(partial.elements());
  return gradient;
}

}  // namespace

Plan gradient_plan(const Request& request, const GradientShape& shape) {
  const Problem& problem = request.problem;
  const SplitK split(problem.w, problem.w.packed(Layout::kChannelsLast), shape.parts, true);
  const Grid grid = overlapping(shape.slabs() * shape.parts, shape.warps() * kWarpLanes, shape.shared_bytes());
  const auto run = [=, gradient = gradient_arguments(shape, split.partial), mirrored = shape.mirrored,
                    plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, plain.on(buffers)}, buffers.workspace,
              [&](const SumTarget& target) {
                launch_gradient(context, problem, grid, gradient, mirrored ? buffers.y : buffers.x,
                                mirrored ? buffers.x : buffers.y, target.data);
              });
  };
  return {"", shape.microseconds, split.bytes(), partial_sums_bytes(problem.w, 1), run};
}

}  // namespace convprim::thin
