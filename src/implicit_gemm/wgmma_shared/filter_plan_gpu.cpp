// Plans for the backward-filter pass on half and bfloat16.
#include <algorithm>
#include <memory>

#include "core/error.h"
#include "core/fusion.h"
#include "core/solver.h"
#include "core/subsample.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_shared/filter_tiling.h"
#include "runtime/front.h"
#include "transform/transform.h"

namespace convprim::wgmma_shared {
namespace {

constexpr int kLeastSlots = 3, kMaxSlots = 12, kMostWaves = 4;
constexpr size_t kMaxPartialBytes = size_t(60) << 20;

// How inputs that are not channels-last reach the kernel.
enum class Feed { kStaged, kPlanes, kStreamed };

TileShape shape_of(const FilterTile& tile, const Gradient& gradient) {
  if (!tile.square) return TileShape::kRun;
  return gradient.block.is_line() && gradient.problem.y.dims[kH] == 1 ? TileShape::kRow : TileShape::kStrip;
}

bool make_tiling(FilterTiling& tiling, const Gradient& gradient, const DeviceFacts& device) {
  const Problem& problem = gradient.problem;
  const FilterTile& tile = kFilterTiles[tiling.size];
  const TapBlock block = tile.square ? gradient.block : TapBlock{1, 1};
  const int sides[kSpatialRank] = {1, block.height, block.width};
  tiling.steps = PixelTiles(shape_of(tile, gradient), tile.pixels, problem.batch(), problem.y.dims + kD);
  int64_t units = ceil_div(problem.group_channels(), kBlock);
  for (int i = 0; i < kSpatialRank; ++i) units *= tiling.taps[i] = ceil_div(problem.axes[i].taps, sides[i]);
  if (!tile.square && tile.units > units) return false;
  if (!is_worth_offering(tile.filters(), problem.group_filters())) return false;
  tiling.unit_tiles = tile.square ? units : ceil_div(units, tile.units);
  tiling.filter_tiles = ceil_div(problem.group_filters(), tile.filters());
  tiling.tiles = tiling.unit_tiles * tiling.filter_tiles * problem.groups;
  tiling.slot_bytes = tile.dy_bytes() + tile.units * kBoxBytes;
  if (tile.square) {
    const int64_t width = tiling.steps.width + (block.width - 1) * problem.axes[2].dilation;
    const int64_t height = tiling.steps.height + (block.height - 1) * problem.axes[1].dilation;
    if (width > kMostBoxSide || height > kMostBoxSide) return false;
    tiling.patch_width = int(width);
    tiling.patch_height = int(height);
    tiling.slot_bytes = tile.dy_bytes() + round_up(tiling.patch_bytes(), kSwizzlePeriod);
  }
  tiling.slots = std::min(kMaxSlots, (usable_shared_bytes(device, tiling.quad_bytes()) -
                                      filter_fixed_bytes(tile, tiling.x.streamed() || tiling.dy.streamed())) /
                                         tiling.slot_bytes);
  const bool needs_helpers = tiling.dy_vector > 0 || tiling.x.streamed() || tiling.dy.streamed();
  tiling.loaders = std::min(tiling.slots, 4 - (needs_helpers ? kHelperWarps : gradient.dbias ? kSumWarps : 0));
  return tiling.slots >= kLeastSlots && tiling.tiles < INT32_MAX / 2;
}

bool can_pair(const FilterTiling& tiling, const DeviceFacts& device) {
  if (device.most_cluster < 2) return false;
  if (tiling.pairing == Pairing::kSharesX) return tiling.x_vector == 0 && tiling.filter_tiles % 2 == 0;
  if (tiling.pairing == Pairing::kSharesDy) return tiling.dy_vector == 0 && tiling.unit_tiles % 2 == 0;
  return 2 * tiling.tiles <= device.multiprocessors && tiling.steps.count > 1 &&
         inbox_bytes(kFilterTiles[tiling.size]) <= tiling.slots * tiling.slot_bytes;
}

Route route_of(const Problem& problem, int results, size_t room) {
  if (results > 1 || problem.w.type == DataType::kFloat) return Route::kPartials;
  const bool fits = round_up(problem.w.bytes(), kWorkspaceAlignment) <= room;
  return !problem.w.has_unit_stride(kC) && fits ? Route::kTransposed : Route::kDirect;
}

Tensor written_tensor(const Problem& problem, Route route) {
  Tensor tensor = route == Route::kDirect ? problem.w : problem.w.packed(Layout::kChannelsLast);
  if (route == Route::kPartials) tensor.type = DataType::kFloat;
  return tensor;
}

// The best of no split and of the splits that fill whole waves.
int choose_splits(const FilterTiling& tiling, size_t room, const Gradient& gradient, const DeviceFacts& device) {
  const auto fitting = int64_t(std::min(room, kMaxPartialBytes) /
                               round_up(partial_sums_bytes(gradient.problem.w, 1), kWorkspaceAlignment));
  const int together = tiling.pairing == Pairing::kAdds ? 2 : 1;
  auto time_of = [&](int splits) {
    return estimate(tiling, splits, route_of(gradient.problem, tiling.results(splits), room), gradient.problem, device);
  };
  int best = together;
  double least = time_of(best);
  for (int waves = 1; waves <= (together > 1 ? 1 : kMostWaves); ++waves) {
    const int64_t most = std::min(waves * tiling.blocks(device) / tiling.tiles, tiling.steps.count);
    const int splits = together * int(std::min(most / together, fitting));
    if (splits <= best) continue;
    const double time = time_of(splits);
    if (time < least) {
      best = splits;
      least = time;
    }
  }
  return best;
}

// All but what depends on the pointers.
FilterParameters make_parameters(const FilterTiling& tiling, Route route, const Gradient& gradient) {
  const Problem& problem = gradient.problem;
  const Tensor output = written_tensor(problem, route);
  FilterParameters parameters{};
  parameters.x_planes = {nullptr, SmallTensor(problem.x), tiling.x_vector};
  parameters.dy_planes = {nullptr, SmallTensor(problem.y), tiling.dy_vector};
  parameters.input_type = problem.type();
  const int alignment = route == Route::kDirect ? gradient.alignment.w : kVectorBytes;
  const bool vectors = has_channel_vectors(output, alignment, kOctet) && output.dims[kC] % kOctet == 0;
  parameters.destination = {nullptr, output.type, int(output.strides[kN]), false, vectors ? kOctet : 1};
  parameters.output = SmallTensor(output);
  parameters.steps = tiling.steps;
  parameters.filter_tiles = Divisor(tiling.filter_tiles);
  parameters.unit_tiles = Divisor(tiling.unit_tiles);
  parameters.groups = Divisor(problem.groups);
  parameters.pairing = tiling.pairing;
  parameters.items = int(tiling.tiles * tiling.splits);
  parameters.splits = tiling.splits;
  parameters.split_stride = int(output.elements());
  parameters.group_channels = int(problem.group_channels());
  parameters.group_filters = int(problem.group_filters());
  // A square tile that mends its own sums would look at those of channels that are not loaded.
  const int grain = kFilterTiles[tiling.size].square && route != Route::kPartials ? kBlock : kOctet;
  parameters.channels = {problem.group_channels(), grain};
  parameters.filters = {problem.group_filters(), grain};
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = problem.axes[i];
    parameters.taps[i] = Divisor(tiling.taps[i]);
    parameters.stride[i] = int(axis.stride);
    parameters.pad[i] = int(axis.pad);
    parameters.dilation[i] = int(axis.dilation);
  }
  parameters.im2col_rank = gradient.im2col.rank;
  parameters.block = gradient.block;
  parameters.group_bytes = (tiling.steps.shape == TileShape::kRow ? kStripWidth : tiling.patch_width) * kRowBytes;
  parameters.consumer_bytes = kRowBytes * (gradient.block.is_line() ? kSquareSide * parameters.dilation[2]
                                                                    : tiling.patch_width * parameters.dilation[1]);
  parameters.patch_pixels = tiling.patch_width * tiling.patch_height;
  parameters.slot_bytes = tiling.slot_bytes;
  parameters.slots = tiling.slots;
  parameters.loaders = tiling.loaders;
  return parameters;
}

void run(const FilterTiling& tiling, const Gradient& gradient, const Buffers& buffers, Context& context) {
  const Problem& problem = gradient.problem;
  const void* const x = tiling.x.address(buffers.x, buffers.workspace);
  const void* const dy = tiling.dy.address(buffers.y, buffers.workspace);
  // A copy would round the sums before beta * dw is added.
  const Route route = tiling.route == Route::kTransposed && buffers.epilogue.beta != 0 ? Route::kDirect : tiling.route;
  FilterParameters parameters = make_parameters(tiling, route, gradient);
  parameters.x_planes.data = static_cast<const uint16_t*>(x);
  parameters.dy_planes.data = static_cast<const uint16_t*>(dy);
  void* const result = parameters.destination.data =
      route == Route::kDirect ? buffers.w : buffers.workspace + tiling.result;
  parameters.destination.epilogue = buffers.epilogue.as<float>();

  const bool square = kFilterTiles[tiling.size].square;
  if (square) {
    Problem written = problem;
    if (route == Route::kTransposed) written.w = written_tensor(problem, route);
    parameters.plain = PlainSum(written).on(buffers);
  }
  if (tiling.x_vector == 0) {
    const TensorView view = channels_last_view(tiling.x.tensor, square ? kRank : gradient.im2col.rank);
    parameters.channels.make_maps(parameters.x_maps, [&](int channels) {
      return square ? tiled_map(view, x, {channels, tiling.patch_width, tiling.patch_height, 1, 1})
                    : im2col_map(view, x, gradient.im2col.traversal, channels, kBlock);
    });
  }
  if (tiling.dy_vector == 0) {
    parameters.filters.make_maps(parameters.dy_maps, [&](int filters) {
      return square ? tiled_map(channels_last_view(tiling.dy.tensor), dy,
                                {filters, tiling.steps.width, tiling.steps.height, 1, 1})
                    : tiled_map(flat_view(tiling.dy.tensor), dy, {filters, kBlock, 1, 1, 1});
    });
  }
  if (gradient.dbias) parameters.biases = reinterpret_cast<float*>(buffers.workspace + tiling.biases);
  parameters.streams = stage(context, {tiling.x, buffers.x, gradient.x_sweeps},
                             {tiling.dy, buffers.y, gradient.dy_sweeps}, buffers.workspace);
  launch_filter_kernel(context, tiling.size, std::min(parameters.items, tiling.blocks(context.facts)), parameters);
  Front::record(context, nullptr);
  const Tensor packed = problem.w.packed(Layout::kChannelsLast);
  if (route == Route::kTransposed) convert(context, packed, result, problem.w, buffers.w);
  const auto biases = bias_sums(parameters.biases, tiling.bias_parts(), gradient.dbias, buffers);
  if (route == Route::kPartials) {
    const bool discards = pays_to_discard(problem, context.facts);
    add_partial_sums(context,
                     {packed, result, tiling.results(tiling.splits), problem.w, buffers.w, buffers.epilogue, discards},
                     parameters.plain, biases);
  } else if (biases) {
    add_partial_sums(context, *biases);
  }
}

void offer(const std::shared_ptr<const Gradient>& gradient, int size, Feed feed, Pairing pairing,
           const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = gradient->problem;
  const Alignment& alignment = gradient->alignment;
  const FilterTile& tile = kFilterTiles[size];
  const bool by_planes = feed == Feed::kPlanes;
  FilterTiling tiling{size, pairing};
  if (by_planes) {
    tiling.dy_vector = pixel_vector(problem.y, alignment.y, shape_of(tile, *gradient));
    tiling.x_vector = problem.is_pointwise() ? pixel_vector(problem.x, alignment.x, TileShape::kRun) : 0;
    if (tiling.dy_vector == 0) return;
  }

  WorkspaceLayout workspace;
  const bool dy_suits = suits_tma(problem.y, alignment.y) && (tile.square || has_flat_batch(problem.y));
  tiling.x = StagedTensor(problem.x, tiling.x_vector > 0 || suits_tma(problem.x, alignment.x), workspace);
  tiling.dy = StagedTensor(problem.y, by_planes || dy_suits, workspace);
  if (feed == Feed::kStreamed) {
    tiling.x.stream(alignment.x, workspace);
    tiling.dy.stream(alignment.y, workspace, tiling.x.boxes);
    if (!tiling.x.streamed() && !tiling.dy.streamed()) return;
  }
  if (!make_tiling(tiling, *gradient, request.device)) return;
  if (pairing != Pairing::kNone && !can_pair(tiling, request.device)) return;
  // There is room for the most splits.
  const int64_t most_shares =
      tiling.unit_tiles * std::max<int64_t>(1, kMostWaves * request.device.multiprocessors / tiling.tiles);
  if (gradient->dbias) tiling.biases = workspace.add(partial_sums_bytes(*gradient->dbias, most_shares * kSumWarps));
  const size_t staged = workspace.bytes(), room = request.workspace_limit - std::min(request.workspace_limit, staged);
  const size_t least =
      staged + (problem.w.type == DataType::kFloat ? round_up(problem.w.bytes(), kWorkspaceAlignment) : 0);
  tiling.splits = choose_splits(tiling, room, *gradient, request.device);
  tiling.route = route_of(problem, tiling.results(tiling.splits), room);
  if (tiling.route != Route::kDirect)
    tiling.result = workspace.add(written_tensor(problem, tiling.route).bytes() * tiling.results(tiling.splits));

  // A cluster's tiles along the filters and the units, and its splits.
  constexpr const char* kPairs[] = {"", "_2x1", "_1x2", "_1x1x2"};
  const std::string shape =
      tile.square ? text(gradient->block.is_line() ? "line_" : "square_", tiling.steps.width, "x", tiling.steps.height)
                  : text("run_", tile.filters(), "x", tile.units * kBlock);
  const double bias_time =  // partial sums of dw would share their launch
      gradient->dbias && tiling.route != Route::kPartials
          ? partial_sums_microseconds(request.device, *gradient->dbias, tiling.bias_parts())
          : 0;
  plans.push_back(
      {(gradient->dbias ? "fused_" : "") + shape + kPairs[int(pairing)] +
           (by_planes                 ? "_planes"
            : feed == Feed::kStreamed ? "_streamed"
                                      : ""),
       estimate(tiling, tiling.splits, tiling.route, problem, request.device) + bias_time, workspace.bytes(), least,
       [tiling, gradient](const Buffers& buffers, Context& context) { run(tiling, *gradient, buffers, context); }});
}

}  // namespace

Refusal plan_gradient(const Request& request, std::vector<Plan>& plans) {
  if (request.problem.group_channels() % 2 != 0) return "needs an even number of channels";  // they are stored in pairs
  const auto gradient = std::make_shared<Gradient>(Gradient{request.problem, request.alignment});
  Problem& problem = gradient->problem;
  subsample(problem.x, problem.axes);
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = problem.axes[i];
    gradient->x_sweeps[i] = {axis.input, axis.output, axis.stride, -axis.pad, axis.reach()};
    gradient->dy_sweeps[i] = {axis.output, axis.output, 1, 0, 1};
  }
  gradient->im2col = Im2col(gradient->x_sweeps);

  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  const bool squares = rows.stride == 1 && columns.stride == 1 && columns.taps > 1;
  if (rows.taps == 1) gradient->block = kTapLine;
  if (request.fusion != nullptr) gradient->dbias = request.fusion->bias_gradient;
  for (int size = 0; size < int(std::size(kFilterTiles)); ++size) {
    if (kFilterTiles[size].square ? !squares : gradient->im2col.rank == 0) continue;
    for (const Feed feed : {Feed::kStaged, Feed::kPlanes, Feed::kStreamed})
      for (const Pairing pairing : {Pairing::kNone, Pairing::kSharesX, Pairing::kSharesDy, Pairing::kAdds})
        if (feed == Feed::kStaged || !gradient->dbias) offer(gradient, size, feed, pairing, request, plans);
  }
  return plans.empty() ? "needs padding, dilation and stride within TMA's range" : nullptr;
}

}  // namespace convprim::wgmma_shared
