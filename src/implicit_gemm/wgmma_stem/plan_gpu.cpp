// implicit_gemm.hopper_stem: the passes that read a tensor of a few channels through windows.
#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "gpu/derived_filter.h"
#include "gpu/residency.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_stem/model.h"

namespace convprim::wgmma_stem {
namespace {

constexpr int kMostChannels = 16, kMostWindow = 1024, kMostStride = 16, kMostFilters = 1 << 16;
constexpr Refusal kNoRoom = "needs a patch that fits shared memory";

// A mirrored layer has y for its narrow tensor, and its taps in reverse.
Geometry geometry_of(const Problem& problem, bool is_mirrored) {
  const Tensor &narrow = is_mirrored ? problem.y : problem.x, &wide = is_mirrored ? problem.x : problem.y;
  auto window = [&](int dim) {
    const Axis& axis = problem.axes[dim - kD];
    return WindowAxis{int(narrow.dims[dim]),
                      int(wide.dims[dim]),
                      int(axis.taps),
                      int(axis.stride),
                      int(is_mirrored ? axis.taps - 1 - axis.pad : axis.pad),
                      int(narrow.strides[dim]),
                      int(wide.strides[dim])};
  };
  Geometry geometry{window(kD),
                    window(kH),
                    window(kW),
                    Divisor(narrow.dims[kC]),
                    int(wide.dims[kC]),
                    int(narrow.strides[kN]),
                    int(narrow.strides[kC]),
                    int(wide.strides[kN]),
                    int(wide.strides[kC])};
  geometry.planes = Divisor(geometry.depth.wide);
  return geometry;
}

// Calls visit() for each size of tile that is worth trying, as long as it returns true for the lower ones. Tiles are as
// even as their number allows, and their width is a multiple of `unit`.
template <class Visit>
void for_each_tile(Geometry& geometry, int64_t batch, int unit, const Visit& visit) {
  constexpr int kMostPixels = 4096;
  const WindowAxis &rows = geometry.rows, &columns = geometry.columns;
  for (const int width : {64, 256, 1024}) {
    geometry.across = Divisor(ceil_div(columns.wide, width));
    const int even = round_up(ceil_div(columns.wide, geometry.across.value), geometry.across.value > 1 ? 16 : unit);
    geometry.tile_columns = Divisor(even);
    geometry.patch_run = ((even - 1) * columns.stride + columns.taps) * geometry.channels.value;
    geometry.patch_pitch = round_up(geometry.patch_run * geometry.element_step, 4);
    for (const int height : {1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 24, 32}) {
      geometry.tile_rows = height;
      geometry.down = Divisor(ceil_div(rows.wide, height));
      geometry.patch_rows = (height - 1) * rows.stride + rows.taps;
      geometry.tiles = int(batch) * geometry.planes.value * geometry.down.value * geometry.across.value;
      if (height > rows.wide || height * even > kMostPixels ||
          int64_t(geometry.depth.taps) * geometry.patch_rows * geometry.patch_pitch > 1 << 20 || !visit())
        break;
    }
    if (width >= columns.wide) break;
  }
}

// Whether each `run` neighbours along a row are one aligned vector.
bool has_runs_of_pixels(const Geometry& geometry, int run) {
  return geometry.columns.wide_stride == 1 &&
         (geometry.wide_image | geometry.wide_channel | geometry.depth.wide_stride | geometry.rows.wide_stride |
          geometry.columns.wide) %
                 run ==
             0;
}

// The same for tiles of whole rows, whose vectors may go on into the next row.
bool has_runs_across_rows(const Geometry& geometry, int run) {
  const int width = geometry.columns.wide;
  return geometry.columns.wide_stride == 1 && geometry.across.value == 1 && geometry.rows.wide_stride == width &&
         (geometry.wide_image | geometry.wide_channel | geometry.depth.wide_stride | geometry.tile_rows * width |
          geometry.rows.wide * width) %
                 run ==
             0;
}

bool has_runs_of_filters(const Geometry& geometry, int run) {
  return geometry.wide_channel == 1 && (geometry.filters | geometry.wide_image | geometry.depth.wide_stride |
                                        geometry.rows.wide_stride | geometry.columns.wide_stride) %
                                               run ==
                                           0;
}

int store_bytes_of(const Geometry& geometry, int bytes, int alignment) {
  if (alignment == kVectorBytes && has_runs_of_filters(geometry, kVectorBytes / bytes)) return 0;
  for (const int vector : {kVectorBytes, 4})
    if (alignment >= vector &&
        (has_runs_of_pixels(geometry, vector / bytes) || has_runs_across_rows(geometry, vector / bytes)))
      return vector;
  return bytes;
}

DataArguments data_arguments(const Problem& problem) {
  const bool is_mirrored = problem.pass == Pass::kBackwardData;
  const int bytes = element_bytes(problem.type());
  DataArguments arguments{geometry_of(problem, is_mirrored)};
  Geometry& geometry = arguments.geometry;
  geometry.partner = int(bytes == 2 && geometry.columns.stride * geometry.channels.value % 2 != 0);
  geometry.element_step = geometry.partner > 0 ? 4 : bytes;
  arguments.row_words = ceil_div(geometry.window_run() * bytes, 4);
  arguments.steps = 2 * ceil_div(geometry.window_rows() * arguments.row_words, 16);
  arguments.w_filter = int(problem.w.strides[is_mirrored ? kC : kN]);
  arguments.w_channel = int(problem.w.strides[is_mirrored ? kN : kC]);
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    const int stride = int(problem.w.strides[kD + axis]);
    arguments.w_taps[axis] = is_mirrored ? -stride : stride;
    if (is_mirrored) arguments.w_origin += int(problem.axes[axis].taps - 1) * stride;
  }
  return arguments;
}

void offer_data(const Request& request, DataArguments arguments, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const int bytes = element_bytes(problem.type());
  arguments.slices = Divisor(ceil_div(arguments.geometry.filters, arguments.block_filters));
  DataArguments best = arguments;
  double time = INFINITY;
  for_each_tile(arguments.geometry, problem.batch(), 1, [&] {
    arguments.store_bytes = store_bytes_of(arguments.geometry, bytes, request.alignment.output(problem.pass));
    arguments.staging_pitch = arguments.store_bytes > 0 ? kWgmmaRows * bytes + kVectorBytes : 0;
    arguments.groups =
        std::min((request.device.shared_bytes - arguments.group_start(0)) / arguments.group_bytes(), kDataGroups);
    if (arguments.groups < 1) return false;
    arguments.shares = std::clamp(request.device.multiprocessors / arguments.slices.value, 1, arguments.geometry.tiles);
    if (const double own = microseconds(request, arguments); own < time)
      std::tie(time, best) = std::pair(own, arguments);
    return true;
  });
  WorkspaceLayout layout;
  const DerivedFilter filter(request, size_t(best.slices.value) * best.filter_bytes(), layout);
  if (std::isinf(time)) return;
  plans.push_back({text(kWgmmaRows, "x", best.block_filters), time + (filter.is_prepared() ? 0 : kPackMicroseconds),
                   layout.bytes(), layout.bytes()});
  auto pack = [best, type = problem.type()](const Buffers& buffers, char* to, Context& context) {
    pack_filter(context, type, best, buffers.w, to);
  };
  auto run = [best, type = problem.type(), pass = problem.pass](const Buffers& buffers, char* packed,
                                                                Context& context) {
    DataArguments call = best;
    call.narrow = buffers.input(pass);
    call.filter = packed;
    call.wide = buffers.output(pass);
    call.epilogue = buffers.epilogue.as<float>();
    launch_data(context, type, call);
  };
  filter.attach(plans.back(), pack, run);
}

Refusal plan_data(const Request& request, std::vector<Plan>& plans) {
  DataArguments arguments = data_arguments(request.problem);
  const int filters = round_up(arguments.geometry.filters, kRoundFilters);
  const size_t earlier = plans.size();
  // A narrower slice is for a filter that leaves no room for enough patches.
  for (arguments.block_filters = kMostDataFilters; arguments.block_filters > 0;
       arguments.block_filters -= kRoundFilters) {
    if (4 * round_up(filters, arguments.block_filters) > 5 * filters) continue;
    offer_data(request, arguments, plans);
    if (plans.size() > earlier && 2 * arguments.filter_bytes() < request.device.shared_bytes) break;
  }
  return plans.size() > earlier ? nullptr : kNoRoom;
}

// The kernel's partial results have the narrow tensor's channels last.
Tensor partial_of(Tensor w, bool is_mirrored) {
  if (!is_mirrored) return w.packed(Layout::kChannelsLast);
  std::swap(w.dims[kN], w.dims[kC]);
  w = w.packed(Layout::kChannelsLast);
  std::swap(w.dims[kN], w.dims[kC]);
  std::swap(w.strides[kN], w.strides[kC]);
  return w;
}

void offer_filter(const Request& request, FilterArguments arguments, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const GradientTile tile = kGradientTiles[arguments.variant];
  const Geometry& geometry = arguments.geometry;
  const int bytes = element_bytes(problem.type()),
            groups = ceil_div(geometry.window_rows() * geometry.window_run(), tile.parts * kWgmmaRows);
  arguments.window_slices = Divisor(ceil_div(groups, tile.most_groups()));
  arguments.groups = ceil_div(groups, arguments.window_slices.value);
  arguments.filter_slices = Divisor(ceil_div(geometry.filters, tile.filters));
  arguments.stage_bytes = (arguments.has_planes ? tile.filters : round_up(tile.filters, 64)) * kLineBytes;
  const int slices = arguments.window_slices.value * arguments.filter_slices.value;
  FilterArguments best = arguments;
  double time = INFINITY;
  for_each_tile(arguments.geometry, problem.batch(), kVectorBytes / bytes, [&] {
    const int resident =
        std::min(tile.most_groups() / arguments.groups, room_for_blocks(request.device, arguments.shared_bytes()));
    if (resident == 0) return false;
    arguments.tile_stages = ceil_div(geometry.tile_rows * geometry.tile_columns.value * bytes, kLineBytes);
    const auto most =
        int(splits_that_fill(request, slices, int64_t(resident) * request.device.multiprocessors, geometry.tiles, 1));
    arguments.shares = ceil_div(geometry.tiles, ceil_div(geometry.tiles, most));
    const double own = microseconds(request, arguments, resident) +
                       partial_sums_microseconds(request.device, problem.w, arguments.shares);
    if (own < time) std::tie(time, best) = std::pair(own, arguments);
    return true;
  });
  if (std::isinf(time) || time > request.microseconds_to_beat) return;
  const SplitK split(problem.w, partial_of(problem.w, best.is_mirrored), best.shares, true);
  // Cells that overhang the wide tensor multiply the narrow one by zeros, so sums may need mending.
  auto run = [best, split, plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, plain.on(buffers)}, buffers.workspace,
              [&](const SumTarget& target) {
                FilterArguments call = best;
                call.narrow = best.is_mirrored ? buffers.y : buffers.x;
                call.wide = best.is_mirrored ? buffers.x : buffers.y;
                call.sums = static_cast<float*>(target.data);
                launch_filter(context, plain.type, call);
              });
  };
  plans.push_back(
      {text(tile.parts * kWgmmaRows, "x", tile.filters), time, split.bytes(), partial_sums_bytes(problem.w, 1), run});
}

Refusal plan_filter(const Request& request, bool is_mirrored, std::vector<Plan>& plans) {
  const int bytes = element_bytes(request.problem.type()),
            alignment = is_mirrored ? request.alignment.x : request.alignment.y;
  FilterArguments arguments{geometry_of(request.problem, is_mirrored)};
  Geometry& geometry = arguments.geometry;
  geometry.element_step = 4;
  geometry.partner = bytes == 2 ? geometry.columns.stride * geometry.channels.value : 0;
  arguments.is_mirrored = is_mirrored;
  arguments.has_planes = bytes == 4 || alignment < kVectorBytes || !has_runs_of_filters(geometry, kVectorBytes / bytes);
  arguments.copy_bytes =
      !arguments.has_planes || (alignment == kVectorBytes && has_runs_of_pixels(geometry, kVectorBytes / bytes))
          ? kVectorBytes
          : 4;
  if (arguments.has_planes && (alignment < 4 || !has_runs_of_pixels(geometry, 4 / bytes)))
    return "needs the wide tensor's rows in whole words, or its 16-bit channels last in whole vectors";
  const int window = geometry.window_rows() * geometry.window_run();
  const size_t earlier = plans.size();
  auto padded = [&](const GradientTile& tile) {
    return round_up(window, tile.parts * kWgmmaRows) * round_up(geometry.filters, tile.filters);
  };
  int least = INT32_MAX;
  for (const GradientTile& tile : kGradientTiles) least = std::min(least, padded(tile));
  for (arguments.variant = 0; arguments.variant < int(std::size(kGradientTiles)); ++arguments.variant)
    if (2 * padded(kGradientTiles[arguments.variant]) <= 3 * least) offer_filter(request, arguments, plans);
  return plans.size() > earlier ? nullptr : std::isinf(request.microseconds_to_beat) ? kNoRoom : kOutrun;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.type() == DataType::kFloat && problem.math != Math::kTf32) return "needs 16-bit data or TF32 math";
  const bool is_mirrored =
      problem.pass == Pass::kBackwardData ||
      (problem.pass == Pass::kBackwardFilter && problem.is_unit_stride() && problem.filters() < problem.channels());
  const int64_t channels = is_mirrored ? problem.filters() : problem.channels();
  if (problem.groups > 1 || channels > kMostChannels || channels * problem.taps() > kMostWindow ||
      std::max(problem.filters(), problem.channels()) > kMostFilters)
    return "needs one group, and windows of at most 16 channels and 1,024 elements";
  for (const Axis& axis : problem.axes)
    if (axis.dilation > 1 || axis.stride > (is_mirrored ? 1 : kMostStride))
      return "needs no dilation, and a stride of at most 16, or of 1 in backward-data";
  if (problem.bytes() / request.device.bytes_per_us + kPackMicroseconds > request.microseconds_to_beat) return kOutrun;
  return problem.pass == Pass::kBackwardFilter ? plan_filter(request, is_mirrored, plans) : plan_data(request, plans);
}

const Registration kSolver({"implicit_gemm.hopper_stem", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kHopper | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::wgmma_stem
