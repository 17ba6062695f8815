// implicit_gemm.bundled: 3x3 layers of 16-bit channels-last data, in groups of 4, 8, 16 or 32.
#include <cmath>

#include "core/error.h"
#include "core/solver.h"
#include "gpu/cost.h"
#include "gpu/residency.h"
#include "implicit_gemm/bundled/kernels.h"

namespace convprim::bundled {
namespace {

Refusal examine(const Request& request, const parts::Parts& parts) {
  constexpr int kMostDilation = 64;
  const Problem& problem = request.problem;
  const auto& [depth, rows, columns] = problem.axes;
  const int64_t group = problem.group_channels();
  if (problem.groups == 1) return "needs several groups";
  if (group != problem.group_filters() || group < 4 || kChannels % group != 0 || problem.channels() % kSlice != 0)
    return "needs 4, 8, 16 or 32 channels and as many filters in a group, and a multiple of 16 in all";
  if (!depth.is_absent() || rows.taps != kSide || columns.taps != kSide || rows.dilation != columns.dilation ||
      rows.dilation > kMostDilation)
    return "needs a 3x3 filter with the same dilation, up to 64, along both axes";
  const bool takes_stride = problem.pass != Pass::kBackwardData && rows.dilation == 1;
  if (rows.stride != columns.stride || rows.stride > (takes_stride ? 2 : 1))
    return "needs a stride of 1, or of 2 in forward and backward-filter without dilation";
  if (!parts::has_octets(problem.x, request.alignment.x) || !parts::has_octets(problem.y, request.alignment.y))
    return "needs aligned channels-last data";
  if (problem.pass != Pass::kBackwardFilter &&
      (!problem.w.is_packed(Layout::kChannelsLast) || request.alignment.w < kVectorBytes))
    return "needs an aligned and packed channels-last filter";
  return parts.sets() > 1 || parts.differentiates() ? "fuses no gradient, and no norm of single images"
                                                    : parts.refusal();
}

// All but the teams and the walk.
Arguments arguments_of(const Problem& problem) {
  Arguments arguments{};
  arguments.is_backward = problem.pass == Pass::kBackwardData;
  arguments.patched = problem.input();
  arguments.tiled = arguments.is_backward ? problem.x : problem.y;
  arguments.stride = int(problem.axes[2].stride);
  const int64_t dilation = problem.axes[2].dilation;
  arguments.dilation = Divisor(dilation);
  // Only the tiles that start inside the image count.
  auto tiles_of = [&](int64_t size, int pixels) {
    const int64_t span = pixels * dilation;
    return Divisor(size / span * dilation + std::min(size % span, dilation));
  };
  arguments.across = tiles_of(arguments.tiled.dims[kW], kColumns);
  arguments.down = tiles_of(arguments.tiled.dims[kH], tile_of(arguments.stride).rows);
  auto pad_of = [&](const Axis& axis) { return int(arguments.is_backward ? axis.reach() - 1 - axis.pad : axis.pad); };
  arguments.top_pad = pad_of(problem.axes[1]);
  arguments.left_pad = pad_of(problem.axes[2]);
  arguments.group = int(problem.group_channels());
  arguments.run_vectors = Divisor(kTaps * arguments.group / (problem.pass == Pass::kBackwardFilter ? 4 : 2));
  return arguments;
}

// The constants are fitted together to timings on an H100.
double estimate(const Request& request, const parts::Parts& parts, const Arguments& arguments, int resident) {
  // Cycles of a multiprocessor for a team: for a product, for a pixel that it copies, for an instruction of its store,
  // and once for each slice of the filter or of its gradient.
  constexpr double kProductCycles = 0.753, kCopyCycles = 2.51, kStoreCycles = 2.56, kFilterCycles = 12,
                   kSumsCycles = 331;
  constexpr double kBlockCycles = 12.7;  // for a block, by the channels of a group
  // Cycles of a block that is alone: for a tile of a data pass and of backward-filter, and for a product.
  constexpr double kTileLatency = 1970, kSumLatency = 501, kProductLatency = 1.71;
  constexpr double kDataShare = 1.06, kFilterShare = 1.0, kOverlap = 0.317, kFirstOverlap = 0.492;
  constexpr double kDataStart = 1.37, kFilterStart = 0.661;
  const parts::TileWalk& walk = arguments.walk;
  const bool reduces = request.problem.pass == Pass::kBackwardFilter;
  const int rows = tile_of(arguments.stride).rows;
  const double products = 2.0 * rows * kTaps * arguments.slices() * tensor_slowness(request.device);
  const double tile = kProductCycles * products + kCopyCycles * walk.stage_bytes / kPitch / arguments.teams +
                      (reduces ? 0 : kStoreCycles * 8 * rows * parts.store_instructions());
  const double blocks = waves_of(request.device, walk.blocks()), rounds = double(walk.tiles) / walk.splits.value;
  const double once = (reduces ? kSumsCycles : kFilterCycles) * arguments.slices();
  const double busy = blocks * (arguments.teams * (std::ceil(rounds) * tile + once) + kBlockCycles * arguments.group);
  const double alone = std::ceil(blocks / resident) * std::ceil(rounds) *
                       ((reduces ? kSumLatency : kTileLatency) + kProductLatency * products);
  const double bytes = (reduces ? kFilterShare : kDataShare) * (request.problem.bytes() + parts.bytes());
  const double overlap = kOverlap + kFirstOverlap / rounds;  // nothing hides the loads of a block's first tile
  return (reduces ? kFilterStart : kDataStart) + roofline(request.device, std::hypot(busy, alone), bytes, overlap);
}

void set_filter_run(Plan& plan, Request request, Arguments arguments) {
  // With fewer splits a warp's sums would be too long, since the tensor cores truncate as they add.
  request.workspace_limit = kNoLimit;
  const parts::FilterSums sums(request, Layout::kChannelsLast, arguments.walk);
  sums.charge(plan, request.device);
  plan.least_workspace = plan.workspace;
  plan.run = [=, plain = PlainSum(request.problem)](const Buffers& buffers, Context& context) {
    Arguments call = arguments;
    call.patched_data = static_cast<const uint16_t*>(buffers.x);
    call.dy = static_cast<const uint16_t*>(buffers.y);
    call.partials = sums.filters(buffers);
    launch_filter(context, call);
    sums.add(context, buffers, plain.on(buffers));
  };
}

void set_data_run(Plan& plan, const Request& request, const parts::Parts& parts, const Arguments& arguments) {
  const int64_t part_count = arguments.walk.shares() * arguments.teams;
  parts.charge(plan, request.device, part_count);
  plan.run = [=, problem = request.problem, plain = PlainSum(request.problem)](const Buffers& buffers,
                                                                               Context& context) {
    Arguments call = arguments;
    call.patched_data = static_cast<const uint16_t*>(buffers.input(problem.pass));
    call.filter = static_cast<const uint16_t*>(buffers.w);
    call.store = parts.store(buffers, part_count);
    call.plain = plain.on(buffers);
    call.lookahead = Lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue);
    call.walk.reversed = parts.reverses(context, buffers, false);
    launch_data(context, call);
    parts.combine(context, buffers, call.store, part_count);
  };
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const parts::Parts parts(request);
  if (const Refusal refusal = examine(request, parts)) return refusal;
  const bool reduces = request.problem.pass == Pass::kBackwardFilter;
  Arguments arguments = arguments_of(request.problem);
  const int64_t tiles = request.problem.batch() * arguments.down.value * arguments.across.value;
  const int team_bytes = patch_of(arguments.stride).bytes() + (reduces ? tile_of(arguments.stride).bytes() : 0);
  auto fits = [&](int resident, int stages) {
    arguments.walk = {ceil_div(request.problem.channels(), kChannels), 1, ceil_div(tiles, arguments.teams),
                      int64_t(resident) * request.device.multiprocessors};
    arguments.walk.stages = stages;
    arguments.walk.stage_bytes = arguments.teams * team_bytes;
    return arguments.shared_bytes(reduces) <= shared_share(request.device, resident);
  };
  const size_t offered = plans.size();
  for (arguments.teams = kMostTeams / 2; arguments.teams <= kMostTeams; arguments.teams *= 2) {
    // Each block of backward-filter writes a partial result, so a multiprocessor has only one.
    int resident = reduces ? 1 : data_teams(arguments.slices()) / arguments.teams;
    while (resident > 0 && !fits(resident, parts::kLeastStages)) --resident;
    if (resident == 0) continue;
    int stages = std::clamp(int(ceil_div(arguments.walk.tiles, arguments.walk.splits.value)) + 1, parts::kLeastStages,
                            parts::kMostStages);
    while (!fits(resident, stages)) --stages;
    Plan plan{text(parts.prefix(), arguments.teams), estimate(request, parts, arguments, resident)};
    reduces ? set_filter_run(plan, request, arguments) : set_data_run(plan, request, parts, arguments);
    plans.push_back(std::move(plan));
  }
  return plans.size() > offered ? nullptr : "needs more shared memory";
}

const Registration kSolver({"implicit_gemm.bundled", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kSm80 | kSixteenBitData | kNoStrictMath | kShortOffsets, kDataParts});

}  // namespace
}  // namespace convprim::bundled
