// Plans for backward-filter, which reads the wide tensor.
#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "gpu/residency.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_stem/tiles.h"

namespace convprim::wgmma_stem {
namespace {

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

}  // namespace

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

}  // namespace convprim::wgmma_stem
