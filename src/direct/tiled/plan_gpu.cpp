// direct.tiled: depthwise layers of 16-bit channels-last data. It takes 3x3 filters at strides 1 and 2, and 5x5 and 7x7
// ones at a stride of 1.
#include <algorithm>

#include "core/error.h"
#include "core/solver.h"
#include "direct/tiled/kernels.h"
#include "gpu/residency.h"
#include "parts/model.h"

namespace convprim::tiled {
namespace {

Image image_of(const Tensor& tensor) {
  const int64_t* strides = tensor.strides;
  return {int(tensor.dims[kH]), int(tensor.dims[kW]), int(strides[kN]), int(strides[kH]), int(strides[kW])};
}

double estimate(const Request& request, const parts::Parts& parts, const Arguments& arguments, Stencil stencil,
                int resident) {
  // Instructions of a warp: for each copy, for each pack that it loads and widens, for each octet that it loads and
  // pairs, and for the rest of a tile.
  constexpr double kCopy = 14, kPack = 1 + kLanes, kPaired = 5, kTile = 70;
  const bool filters = request.problem.pass == Pass::kBackwardFilter;
  const int reach = stencil == Stencil::kUp ? 2 : taps_of(stencil), stride = stencil == Stencil::kDown ? 2 : 1;
  const double copies = double(arguments.walk.stage_bytes) / kVectorBytes / 32;
  const double store = kStrip * kLanes * (filters ? 3 : parts.store_instructions());
  parts::Work work{arguments.walk, resident, warps_of(stencil)};
  if (has_bands(stencil)) {
    const double octets = 4 * (reach + 1), products = kOctet * reach;
    work.instructions = work.warps * (kTile + octets * kPaired + products * (filters ? 1 : 3) + store);
    work.shared_cycles = work.warps * 4 * (octets + (filters ? 4 : 2 * reach + 2 * kStrip));
  } else {
    const double packs = ((kStrip - 1) * stride + reach) * reach;
    work.instructions = work.warps * (kTile + packs * kPack + kStrip * kLanes * reach * reach + store);
    work.shared_cycles = work.warps * packs * 2 * stride;
  }
  work.instructions += copies * (kCopy + (parts.transforms_input() ? kCopy + kOctet * parts.input_instructions() : 0));
  work.bytes = request.problem.bytes() + parts.bytes();
  return parts::microseconds(request, work);
}

Plan plan_filter(const Request& request, const parts::Parts& parts, Arguments arguments, Stencil stencil,
                 int resident) {
  const parts::FilterSums sums(request, Layout::kChannelsFirst, arguments.walk);
  Plan plan{text(parts.prefix(), "filter"), estimate(request, parts, arguments, stencil, resident)};
  sums.charge(plan, request.device);
  const PlainSum plain = has_bands(stencil) ? PlainSum(request.problem) : PlainSum();
  plan.run = [=, type = request.problem.type()](const Buffers& buffers, Context& context) {
    Arguments call = arguments;
    call.input_data = static_cast<const uint16_t*>(buffers.x);
    call.input = parts.input(buffers);
    call.dy = static_cast<const uint16_t*>(buffers.y);
    call.filters = sums.filters(buffers);
    call.biases = sums.biases(buffers);
    (has_bands(stencil) ? launch_band_filter : launch_filter)(context, type, stencil, call);
    sums.add(context, buffers, has_bands(stencil) ? plain.on(buffers) : PlainSum{});
  };
  return plan;
}

Plan plan_data(const Request& request, const parts::Parts& parts, Arguments arguments, Stencil stencil, int resident) {
  const Problem& problem = request.problem;
  const int64_t* strides = problem.w.strides;
  const bool reverses_filter = problem.pass == Pass::kBackwardData && stencil != Stencil::kUp;
  const int last_tap = taps_of(stencil) - 1;
  const int sign = reverses_filter ? -1 : 1;
  const int64_t first_tap = reverses_filter ? last_tap * (strides[kH] + strides[kW]) : 0;
  arguments.filter_strides[0] = int(strides[kN]);
  arguments.filter_strides[1] = sign * int(strides[kH]);
  arguments.filter_strides[2] = sign * int(strides[kW]);
  if (reverses_filter) {
    arguments.top_pad = last_tap - arguments.top_pad;
    arguments.left_pad = last_tap - arguments.left_pad;
  }
  const int64_t part_count = arguments.walk.shares() * warps_of(stencil);
  Plan plan{text(parts.prefix(), "data"), estimate(request, parts, arguments, stencil, resident)};
  parts.charge(plan, request.device, part_count);
  plan.run = [=, pass = problem.pass, type = problem.type()](const Buffers& buffers, Context& context) {
    Arguments call = arguments;
    call.input_data = static_cast<const uint16_t*>(buffers.input(pass));
    call.input = parts.input(buffers);
    call.filter = static_cast<const uint16_t*>(buffers.w) + first_tap;
    call.store = parts.store(buffers, part_count);
    // An input that still needs its norm comes from a kernel that found the statistics, from the start on.
    call.walk.reversed = parts.reverses(context, buffers, parts.transforms_input());
    launch_data(context, type, stencil, call);
    parts.combine(context, buffers, call.store, part_count);
  };
  return plan;
}

std::optional<Stencil> stencil_of(const Problem& problem) {
  const auto& [depth, rows, columns] = problem.axes;
  if (!depth.is_absent() || rows.taps != columns.taps || rows.dilation * columns.dilation != 1 ||
      rows.stride != columns.stride)
    return {};
  if (rows.taps == 3 && rows.stride == 2) return problem.pass == Pass::kBackwardData ? Stencil::kUp : Stencil::kDown;
  for (const Stencil stencil : {Stencil::kSame, Stencil::kFive, Stencil::kSeven})
    if (rows.taps == taps_of(stencil) && rows.stride == 1) return stencil;
  return {};
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  const std::optional<Stencil> found = stencil_of(problem);
  if (!found) return "needs a 3x3 filter with a stride of 1 or 2, or a 5x5 or 7x7 one, and no dilation";
  if (!parts::has_octets(problem.x, request.alignment.x) || !parts::has_octets(problem.y, request.alignment.y))
    return "needs aligned channels-last data in multiples of 8 channels";
  const bool backward = problem.pass == Pass::kBackwardData;
  const Stencil stencil = *found;
  const parts::Parts parts(request);
  if (const Refusal refusal = parts.refusal()) return refusal;
  if (stencil == Stencil::kDown && parts.differentiates())
    return "fuses no gradient into the forward pass at a stride of 2";
  const bool stages_dy = has_bands(stencil) && problem.pass == Pass::kBackwardFilter;
  // The plain sum, which mends results that are not finite, knows of neither.
  if (stages_dy && (parts.transforms_input() || request.padding != PaddingMode::kZeros))
    return "fuses no input transform or padding into the gradient of a 5x5 or 7x7 filter";

  const Tensor& tiled = backward ? problem.x : problem.y;
  Arguments arguments{};
  arguments.across = Divisor(ceil_div(tiled.dims[kW], kSide));
  arguments.down = Divisor(ceil_div(tiled.dims[kH], kSide));
  arguments.patched = image_of(problem.input());
  arguments.tiled = image_of(tiled);
  arguments.channels = int(problem.groups);
  arguments.top_pad = int(problem.axes[1].pad);
  arguments.left_pad = int(problem.axes[2].pad);
  arguments.padding = request.padding;
  auto fits = [&](int resident, int stages) {
    arguments.walk = {ceil_div(problem.groups, kChannels), parts.sets(),
                      problem.batch() * arguments.down.value * arguments.across.value,
                      int64_t(resident) * request.device.multiprocessors};
    arguments.walk.stages = stages;
    arguments.walk.stage_bytes = patch_of(stencil, stages_dy).bytes() + (stages_dy ? staged_dy().bytes() : 0);
    return arguments.shared_bytes(stencil, problem.pass) <= shared_share(request.device, resident);
  };
  for (int resident = stages_dy ? 1 : kResident; resident > 0; --resident)
    for (int stages = parts::kMostStages; stages >= parts::kLeastStages; --stages) {
      if (!fits(resident, stages)) continue;
      plans.push_back((problem.pass == Pass::kBackwardFilter ? plan_filter : plan_data)(request, parts, arguments,
                                                                                        stencil, resident));
      return nullptr;
    }
  return "needs more shared memory";
}

const Registration kSolver({"direct.tiled", Algorithm::kDirect, Processor::kGpu, plan,
                            kSm80 | kSixteenBitData | kNoStrictMath | kShortOffsets,
                            kInput | kPadding | kDataParts | kBiasGradient});

}  // namespace
}  // namespace convprim::tiled
