// direct.tiny: layers of one pixel and one group, which are small matrix products.
#include "core/error.h"
#include "core/solver.h"
#include "direct/tiny/kernel.h"
#include "gpu/cost.h"

namespace convprim::direct::tiny {
namespace {

// The rows are the output's first axis. x, w and y are matrices, each of which shares an axis with both others.
Arguments arguments_of(const Problem& problem) {
  auto along = [](const Tensor& tensor, int dim) {
    return Operand{nullptr, int(tensor.strides[dim]), int(tensor.strides[kN + kC - dim])};
  };
  const Tensor &x = problem.x, &w = problem.w, &y = problem.y, &output = problem.output();
  const bool is_forward = problem.pass == Pass::kForward, is_filter = problem.pass == Pass::kBackwardFilter;
  return {is_forward ? along(x, kN) : along(y, is_filter ? kC : kN),
          is_filter ? along(x, kC) : along(w, is_forward ? kN : kC),
          nullptr,
          int(output.strides[kN]),
          int(output.strides[kC]),
          int(output.dims[kN]),
          int(is_forward  ? problem.channels()
              : is_filter ? problem.batch()
                          : problem.filters()),
          Divisor(output.dims[kC])};
}

// The constants are fitted together to timings on an H100.
double estimate(const Arguments& arguments, const Request& request) {
  constexpr double kStartMicroseconds = 0.752, kRoundMicroseconds = 0.389, kLoadCycles = 2.57, kLineCycles = 0.365,
                   kWarpCycles = 79.7;
  constexpr int kLineBytes = 128;
  const int lanes = 1 << arguments.lane_bits, size = element_bytes(request.problem.type());
  auto lines = [&](int count, int stride) {
    return std::min<double>(count, 1 + (count - 1.0) * std::abs(stride) * size / kLineBytes);
  };
  const double a_lines = lines(lanes, arguments.a.depth_stride);
  const double b_lines = lines(lanes, arguments.b.depth_stride) * lines(32 / lanes, arguments.b.stride);
  const double loads = ceil_div(arguments.depth, lanes);
  const double warp =
      kWarpCycles + loads * ((kThreadRows + 1) * kLoadCycles + (kThreadRows * a_lines + b_lines) * kLineCycles);
  return kStartMicroseconds + kRoundMicroseconds * std::ceil(loads / kLoadsInFlight) +
         waves_of(request.device, ceil_div(arguments.threads(), kThreads)) * kThreads / 32 * warp /
             request.device.cycles_per_us;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr double kMostOperations = 1 << 25;
  constexpr int kMostDepth = 4096;  // which keeps a lane's sum short, and so accurate
  const Problem& problem = request.problem;
  if (!problem.is_pointwise() || problem.x.pixels() > 1 || problem.groups > 1)
    return "needs one pixel, one tap and one group";
  Arguments arguments = arguments_of(problem);
  if (problem.operations() > kMostOperations || arguments.depth > kMostDepth) return "is for small products";
  for (; arguments.lane_bits <= 5 && 1 << arguments.lane_bits <= arguments.depth; ++arguments.lane_bits) {
    if (arguments.lane_bits < 5 && arguments.depth >> arguments.lane_bits > 4 * kLoadsInFlight) continue;
    Plan& plan =
        plans.emplace_back(Plan{text(kThreadRows, "x", 1 << arguments.lane_bits), estimate(arguments, request)});
    plan.run = [arguments, problem](const Buffers& buffers, Context& context) {
      const bool is_filter = problem.pass == Pass::kBackwardFilter;
      Arguments call = arguments;
      call.a.data = problem.pass == Pass::kForward ? buffers.x : buffers.y;
      call.b.data = is_filter ? buffers.x : buffers.w;
      call.output = buffers.output(problem.pass);
      call.epilogue = buffers.epilogue.as<float>();
      if (!is_filter) call.lookahead = Lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue);
      launch_kernel(context, problem.type(), problem.output().type, call);
    };
  }
  return nullptr;
}

const Registration kSolver({"direct.tiny", Algorithm::kDirect, Processor::kGpu, plan, kNoDouble | kShortOffsets});

}  // namespace
}  // namespace convprim::direct::tiny
