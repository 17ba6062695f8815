// direct.small_window: depthwise layers on the float units. 3x3 filters run straight from global memory, and those that
// are 5 or 7 wide from a patch.
#include <algorithm>

#include "direct/small_window/kernels.h"
#include "gpu/cost.h"
#include "runtime/front.h"

namespace convprim::small_window {
namespace {

bool has_packs(const Tensor& tensor, int alignment, int channels = kPackChannels) {
  return tensor.has_runs(kC, channels) && alignment >= channels * element_bytes(tensor.type);
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments) {
  // Cycles of a multiprocessor for a warp: to start, for each load, for each 16-bit element that it widens, and for
  // each product.
  constexpr double kWarpCycles = 40, kLoadCycles = 1.5, kWidenCycles = 2.5, kProductCycles = 0.5;
  constexpr double kMemoryShare = 1.08, kOverlap = 0.15, kStartMicroseconds = 2.5;
  const int lanes = arguments.lanes, loads = ((kStrip - 1) * arguments.stride + kSide) * kSide;
  const double widening = element_bytes(problem.type()) == 2 ? lanes * kWidenCycles : 0;
  const double warp = kWarpCycles + loads * (kLoadCycles + widening) + kStrip * kTaps * lanes * kProductCycles;
  const double blocks = waves_of(device, ceil_div(arguments.threads, kThreads));
  return kStartMicroseconds + roofline(device, blocks * kThreads / 32 * warp, kMemoryShare * problem.bytes(), kOverlap);
}

// Of the input, when backward-data is seen as a forward pass with the filter reversed.
int pad_of(const Problem& problem, const Axis& axis) {
  return int(problem.pass == Pass::kBackwardData ? axis.taps - 1 - axis.pad : axis.pad);
}

Refusal plan_strips(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  const bool backward = problem.pass == Pass::kBackwardData;
  if (rows.stride != columns.stride || rows.stride > (backward ? 1 : 2)) return "needs a stride of 1, or of 2 forward";

  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  const Alignment& alignment = request.alignment;
  const bool packs = has_packs(problem.x, alignment.x) && has_packs(problem.y, alignment.y) &&
                     alignment.w >= kPackChannels * element_bytes(problem.type());
  if (!packs && !(in.has_unit_stride(kW) && out.has_unit_stride(kW)))
    return "needs contiguous rows, or aligned channels in multiples of 4";
  const int lanes = packs ? kPackChannels : 1, stride = int(rows.stride);
  const int64_t strips = ceil_div(out.dims[kH], kStrip), threads = out.elements() / out.dims[kH] / lanes * strips;
  if (threads > INT32_MAX - kThreads) return "needs 32-bit offsets";
  const Arguments arguments{Image(in),
                            Image(out),
                            Divisor(problem.groups / lanes),
                            Divisor(out.dims[kW]),
                            Divisor(strips),
                            int(threads),
                            pad_of(problem, rows),
                            pad_of(problem, columns),
                            lanes,
                            stride,
                            backward};

  auto run = [arguments, problem](const Buffers& buffers, Context& context) {
    launch_data(context, problem, arguments, buffers);
  };
  plans.push_back({"", estimate(problem, request.device, arguments), 0, 0, run});
  return nullptr;
}

Refusal plan_patch(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostRows = 14, kMostHalfWarps = 16, kLeastThreads = 128, kMostPad = 1 << 10;
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  if (element_bytes(problem.type()) != 2 || rows.stride * columns.stride > 1 ||
      std::max(rows.pad, columns.pad) > kMostPad)
    return "needs 16-bit data and a stride of 1 for filters other than 3x3";
  if (!has_packs(problem.x, request.alignment.x, kOctet) || !has_packs(problem.y, request.alignment.y, kOctet) ||
      request.alignment.w < kVectorBytes)
    return "needs aligned channels in multiples of 8 for filters other than 3x3";
  const bool backward = problem.pass == Pass::kBackwardData;
  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  PatchArguments arguments{Image(in),
                           Image(out),
                           int(problem.groups),
                           pad_of(problem, rows),
                           pad_of(problem, columns),
                           int(rows.taps),
                           int(columns.taps),
                           backward};
  arguments.channel_tiles = Divisor(ceil_div(problem.groups, kPatchChannels));

  // Tiles shrink until every multiprocessor has one, or each of their half warps has a single strip.
  int64_t blocks = 0;
  for (const auto& [strips, most_rows] : {std::pair{2, kMostRows}, {1, kMostRows}, {1, kMostRows / 2}}) {
    arguments.strips = out.dims[kW] > kStrip ? strips : 1;
    arguments.across = Divisor(ceil_div(out.dims[kW], arguments.strips * kStrip));
    arguments.down = Divisor(ceil_div(out.dims[kH], most_rows));
    blocks = out.dims[kN] * arguments.down.value * arguments.across.value * arguments.channel_tiles.value;
    if (blocks >= request.device.multiprocessors) break;
  }
  arguments.rows = Divisor(ceil_div(out.dims[kH], arguments.down.value));
  arguments.pitch = Divisor((arguments.strips * kStrip + columns.taps - 1) | 1);
  const int rounds = ceil_div(arguments.items(), kMostHalfWarps), warps = ceil_div(arguments.items(), 2 * rounds);
  const int threads = std::max(32 * warps, kLeastThreads);

  // Instructions of a warp: for each strip, and for each of its rows of taps. Four warps issue at a time.
  constexpr double kStripInstructions = 260, kIssueShare = 0.58, kStartMicroseconds = 4, kMemoryShare = 1.4;
  const double row_instructions = 3 * (kStrip + double(columns.taps) - 1) + (2 * kStrip + 1) * double(columns.taps);
  const double met_rows = double(rows.taps) * (1 - std::min(0.5, double(rows.taps) / 4 / double(in.dims[kH])));
  const double strip = kStripInstructions + met_rows * row_instructions;
  const double issued = waves_of(request.device, blocks) * rounds * warps * strip / 4;
  const double microseconds =
      kStartMicroseconds + roofline(request.device, issued / kIssueShare, kMemoryShare * problem.bytes());
  plans.push_back({"patch", microseconds, 0, 0, [=](const Buffers& buffers, Context& context) {
                     launch_patch(context, problem, arguments, int(blocks), threads, buffers);
                   }});
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kWidest = 7;
  const Problem& problem = request.problem;
  const auto& [depth, rows, columns] = problem.axes;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (depth.input != 1 || !depth.is_pointwise() || rows.dilation != 1 || columns.dilation != 1 ||
      !problem.w.is_packed(Layout::kChannelsFirst))
    return "needs a packed filter of two axes, with no dilation";
  if (rows.taps == kSide && columns.taps == kSide) return plan_strips(request, plans);
  if (rows.taps > 1 && rows.taps <= kWidest && (columns.taps == 5 || columns.taps == kWidest))
    return plan_patch(request, plans);
  return "needs a filter that is 3x3, or 5 or 7 wide and from 2 to 7 high";
}

const Registration kRegistration({"direct.small_window", Algorithm::kDirect, Processor::kGpu, plan,
                                  kDataPass | kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace

Call::Call(Context& context, const Problem& problem, const Buffers& buffers)
    : lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue) {
  const Epilogue<double>& epilogue = buffers.epilogue;
  is_plain = epilogue.only_scales() && epilogue.alpha == 1;
  has_packed_terms = (uintptr_t(epilogue.scale) | uintptr_t(epilogue.bias)) % kVectorBytes == 0 &&
                     (epilogue.bias == nullptr || epilogue.bias_stride == 1);
  reversed =
      Front::reverses(context, problem.pass == Pass::kForward ? buffers.x : buffers.y, buffers.output(problem.pass));
}

}  // namespace convprim::small_window
