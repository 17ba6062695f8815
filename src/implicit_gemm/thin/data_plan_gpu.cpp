// Turns a tiling of forward or backward-data into the kernels' arguments and a plan.
#include "core/solver.h"
#include "implicit_gemm/thin/kernels.h"

namespace convprim::thin {
namespace {

// How many of a staged store's lanes go along the columns: as many as write neighbours.
int column_lane_bits(const View& view) {
  const int neighbours = view.axes[kWidth].phases * (view.output.channel == 1 ? view.bundle_outputs() : 1);
  int bits = 0;
  while (bits < 5 && 1 << bits < neighbours) ++bits;
  return bits;
}

GatherArguments gather_arguments(const GatherShape& shape) {
  const View& view = shape.view;
  GatherArguments gather{Patch(view, shape.tile, shape.patch), Divisor(shape.slabs())};
  for (int axis = kImage; axis < kAxes; ++axis) {
    gather.tiles[axis] = Divisor(ceil_div(view.axes[axis].rows, shape.tile.size[axis]));
    const int side = shape.store == Store::kMaxima && axis >= kHeight ? 2 : 1;
    gather.tile_size[axis] = Divisor(shape.tile.size[axis] / side);
    gather.outputs[axis] = view.axes[axis].output / side;
    gather.phases[axis] = view.axes[axis].phases;
    gather.output_strides[axis] = view.output.pixel[axis];
  }
  gather.slab_strips = Divisor(shape.slab_strips);
  gather.bundle_strips = Divisor(shape.bundle_strips);
  gather.strips = shape.strips();
  gather.strip_tiles = shape.strip_tiles;
  gather.pieces = shape.pieces();
  gather.rows = shape.row_tiles() * kWarpRows;
  gather.chunks = shape.chunks;
  gather.chunk_units = shape.chunk_units;
  gather.chunk_steps = shape.chunk_steps();
  gather.patch_units = shape.patch_units();
  gather.bundle_inputs = view.bundle_inputs();
  gather.inputs = view.groups * view.group_inputs;
  gather.slab_inputs = ceil_div(shape.slab_strips, shape.bundle_strips) * view.bundle_inputs();
  gather.store = shape.store;
  gather.store_run = shape.store_run;
  gather.column_lane_bits = column_lane_bits(view);
  gather.patch_start = shape.table_bytes();
  gather.stage_start = shape.stage_start();
  return gather;
}

PackArguments pack_arguments(const Problem& problem, const GatherShape& shape) {
  const View& view = shape.view;
  PackArguments pack{FilterIndex(view, problem.w, problem.pass == Pass::kBackwardData),
                     Divisor(shape.strip_tiles),
                     Divisor(shape.chunk_steps()),
                     Divisor(shape.chunks),
                     Divisor(shape.bundle_strips),
                     Divisor(shape.chunk_units),
                     Divisor(view.bundle_outputs())};
  for (int axis = kImage; axis < kAxes; ++axis) pack.phases[axis] = Divisor(view.axes[axis].phases);
  pack.words = int(shape.filter_bytes() / 4);
  pack.strips = shape.strips();
  pack.bundle_columns = view.bundle_outputs() * view.phases();
  pack.phases_first = view.output.channel != 1;
  pack.output = view.output;
  return pack;
}

}  // namespace

Plan gather_plan(const Request& request, const GatherShape& shape) {
  const Problem& problem = request.problem;
  const PackArguments pack = pack_arguments(problem, shape);
  WorkspaceLayout layout;
  const size_t fragments = layout.add(size_t(pack.words) * 4 + size_t(shape.strip_tiles) * kFragmentBytes);
  const size_t unit_bytes = layout.add(size_t(shape.chunk_steps() + 1) * kStepUnits * sizeof(int));
  const size_t columns = layout.add(size_t(pack.strips) * kStripColumns * sizeof(ColumnEntry));
  const size_t affines = layout.add(size_t(pack.strips) * kStripColumns * sizeof(float2));
  const PlainSum plain(request.pooling != nullptr ? request.pooling->covered(problem) : problem);
  const auto run = [=, planned = gather_arguments(shape)](const Buffers& buffers, Context& context) {
    GatherArguments gather = planned;
    if (!buffers.epilogue.activation.is_inline(element_bytes(problem.type()))) {
      gather.store = Store::kStaged;
      gather.store_run = 1;
    }
    const GatherTables tables{reinterpret_cast<uint2*>(buffers.workspace + fragments),
                              reinterpret_cast<int*>(buffers.workspace + unit_bytes),
                              reinterpret_cast<ColumnEntry*>(buffers.workspace + columns),
                              reinterpret_cast<float2*>(buffers.workspace + affines)};
    const Grid grid = overlapping(unsigned(shape.tile.count(shape.view) * shape.slabs()), shape.warps * kWarpLanes,
                                  shape.shared_bytes(gather.store == Store::kStaged));
    launch_gather(context, problem, grid, pack, gather, tables, buffers, plain.on(buffers));
  };
  return {shape.store == Store::kMaxima ? "pooled" : "", shape.microseconds, layout.bytes(), layout.bytes(), run};
}

}  // namespace convprim::thin
