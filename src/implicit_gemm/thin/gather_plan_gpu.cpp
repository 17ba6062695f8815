#include "implicit_gemm/thin/gather_arguments.h"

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
  GatherArguments gather{Patch(view, shape.tile, shape.patch), OutputBox(view, shape.tile), Divisor(shape.slabs())};
  for (int axis = kImage; axis < kAxes; ++axis)
    gather.tiles[axis] = Divisor(ceil_div(view.axes[axis].rows, shape.tile.size[axis]));
  gather.slab_strips = Divisor(shape.slab_strips), gather.bundle_strips = Divisor(shape.bundle_strips);
  gather.chunks = Divisor(shape.chunks);
  gather.strips = shape.strips(), gather.strip_tiles = shape.strip_tiles, gather.strip_places = shape.strip_places();
  gather.pieces = shape.pieces(), gather.rows = shape.rows(), gather.warp_rows = shape.warp_rows();
  gather.chunk_units = shape.chunk_units, gather.chunk_steps = shape.chunk_steps();
  gather.chunk_bytes = shape.chunk_bytes(), gather.patch_units = shape.patch_units();
  gather.bundle_inputs = view.bundle_inputs(), gather.inputs = view.groups * view.group_inputs;
  gather.slab_inputs = ceil_div(shape.slab_strips, shape.bundle_strips) * view.bundle_inputs();
  gather.store = shape.store, gather.store_run = shape.store_run, gather.column_lane_bits = column_lane_bits(view);
  gather.table_bytes = shape.table_bytes(), gather.column_bytes = shape.column_bytes();
  gather.column_start = shape.column_start(), gather.stage_start = shape.stage_start();
  gather.ring = shape.ring, gather.parts = shape.parts, gather.tile_count = int(shape.tile.count(view));
  gather.streams = shape.streams;
  gather.filter_start = shape.streams ? round_up(shape.patch_bytes(), kBarrierBytes) : shape.filter_start();
  return gather;
}

PackArguments pack_arguments(const Problem& problem, const GatherShape& shape) {
  const View& view = shape.view;
  PackArguments pack{FilterIndex(view, problem.w, problem.pass == Pass::kBackwardData),
                     Divisor(shape.strip_tiles),
                     Divisor(shape.strip_places()),
                     Divisor(shape.chunk_steps()),
                     Divisor(shape.chunk_units),
                     Divisor(view.bundle_outputs())};
  for (int axis = kImage; axis < kAxes; ++axis)
    pack.phases[axis] = Divisor(view.axes[axis].phases), pack.tile_size[axis] = Divisor(shape.tile.size[axis]);
  pack.words = shape.strips() * shape.chunks * shape.chunk_steps() * shape.strip_tiles * kFragmentBytes / 4;
  pack.unit_entries = shape.unit_entries(), pack.bundle_columns = view.bundle_outputs() * view.phases();
  pack.channel_stride = view.output.channel, pack.phases_first = view.output.channel != 1;
  return pack;
}

}  // namespace

Plan gather_plan(const Request& request, const GatherShape& shape) {
  const Problem& problem = request.problem;
  GatherLaunch plan{gather_arguments(shape), pack_arguments(problem, shape), problem.type(), problem.math};
  plan.pack_threads = std::max(plan.pack.words, shape.rows());
  plan.blocks = shape.slabs() * (shape.has_ring() ? shape.parts : plan.gather.tile_count);
  plan.threads = (shape.warps + shape.ring.loader_warps) * kWarpLanes, plan.shared_bytes = shape.shared_bytes();
  WorkspaceLayout layout;
  const size_t filter = layout.add(size_t(shape.strips()) * shape.chunks * shape.chunk_bytes() +
                                   size_t(shape.strip_tiles) * kFragmentBytes);
  const size_t rows = layout.add(shape.table_bytes());
  const size_t columns = layout.add(size_t(shape.strips()) * shape.column_bytes());
  const auto run = [=, launch = shape.has_ring() ? launch_ring_gather : launch_gather,
                    forward = problem.pass == Pass::kForward](const Buffers& buffers, Context& context) {
    char* workspace = buffers.workspace;
    launch(context, plan,
           {forward ? buffers.x : buffers.y,
            buffers.w,
            forward ? buffers.y : buffers.x,
            {workspace + filter, workspace + rows, workspace + columns},
            buffers.epilogue.as<float>()});
  };
  return {shape.has_ring() ? "wgmma" : "mma", shape.microseconds, layout.bytes(), layout.bytes(), run};
}

}  // namespace convprim::thin
