// direct.sequence: depthwise layers with a short filter over channels-first sequences, as in Mamba.
#include <algorithm>

#include "direct/sequence/kernels.h"
#include "gpu/cost.h"
#include "gpu/split_k.h"

namespace convprim::sequence {
namespace {

Rows rows_of(const Tensor& tensor) { return {int(tensor.dims[kW]), int(tensor.strides[kN]), int(tensor.strides[kC])}; }

double estimate(const Request& request, const Arguments& arguments, int lanes) {
  // Cycles of a multiprocessor for a warp: to start and to take the row's edges, and for each vector and product.
  constexpr double kWarpCycles = 90, kVectorCycles = 30, kProductCycles = 0.35;
  // A warp waits for each of its turns, and so many warps wait together.
  constexpr double kTurnLatency = 900, kResidentWarps = 40;
  constexpr double kMemoryShare = 1.1, kOverlap = 0.1, kStartMicroseconds = 2;
  const int vectors = ceil_div(ceil_div(arguments.vectored.length, lanes), 32 * arguments.pieces.value);
  const int taps = arguments.taps <= kFewTaps ? kFewTaps : kMostTaps;
  const double warps = waves_of(request.device, arguments.warps);
  const double busy = warps * (kWarpCycles + vectors * (kVectorCycles + kProductCycles * lanes * taps));
  const double waiting = std::ceil(warps / kResidentWarps) * (ceil_div(vectors, 2) + 2) * kTurnLatency;
  return kStartMicroseconds +
         roofline(request.device, std::max(busy, waiting), kMemoryShare * request.problem.bytes(), kOverlap);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int kMostEdge = 32;
  const Problem& problem = request.problem;
  const Axis& axis = problem.axes[2];
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (!problem.has_one_axis() || axis.taps > kMostTaps || axis.stride * axis.dilation > 1 ||
      axis.output - axis.input > kMostEdge)
    return "needs one axis with up to 8 taps, no stride or dilation, and little padding";
  if (problem.x.strides[kW] != 1 || problem.y.strides[kW] != 1 ||
      std::min(request.alignment.x, request.alignment.y) < kVectorBytes)
    return "needs aligned tensors with contiguous rows";

  const bool backward = problem.pass == Pass::kBackwardData;
  const int lanes = kVectorBytes / element_bytes(problem.type());
  const int64_t tap_stride = problem.w.strides[kW];
  Arguments arguments{rows_of(problem.input()),
                      rows_of(backward ? problem.x : problem.y),
                      int(axis.taps),
                      int(backward ? axis.taps - 1 - axis.pad : axis.pad),
                      int(problem.w.strides[kN]),
                      int(backward ? -tap_stride : tap_stride)};
  arguments.pieces = Divisor(ceil_div(std::max(arguments.vectored.length / lanes, 1), kPieceVectors));
  arguments.channels = Divisor(problem.groups);
  arguments.warps = int(problem.batch() * problem.groups * arguments.pieces.value);

  Plan& plan = plans.emplace_back(Plan{"", estimate(request, arguments, lanes)});
  if (problem.pass != Pass::kBackwardFilter) {
    const int64_t first_tap = backward ? (axis.taps - 1) * tap_stride * element_bytes(problem.type()) : 0;
    plan.run = [=, pass = problem.pass, type = problem.type()](const Buffers& buffers, Context& context) {
      launch_data(context, type, arguments, buffers.input(pass), static_cast<const char*>(buffers.w) + first_tap,
                  buffers.output(pass), buffers.epilogue.as<float>());
    };
    return nullptr;
  }
  const SplitK split(problem.w, problem.w.packed(Layout::kChannelsFirst), problem.batch() * arguments.pieces.value,
                     true);
  split.charge(plan, request.device);
  plan.least_workspace = plan.workspace;
  plan.run = [=, type = problem.type()](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, {}}, buffers.workspace, [&](const SumTarget& target) {
      launch_filter(context, type, arguments, buffers.x, buffers.y, static_cast<float*>(target.data));
    });
  };
  return nullptr;
}

const Registration kRegistration({"direct.sequence", Algorithm::kDirect, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::sequence
