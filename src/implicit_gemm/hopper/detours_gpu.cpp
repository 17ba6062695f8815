// implicit_gemm.hopper: the plain plans, and two that multiply into the workspace because the output is slow to store.
#include <algorithm>
#include <optional>

#include "implicit_gemm/hopper/data_solver.h"
#include "implicit_gemm/hopper/operand.h"
#include "implicit_gemm/hopper/spread.h"
#include "transform/short_planes.h"
#include "transform/transform.h"

namespace convprim::hopper {
namespace {

const Plan& fastest(const std::vector<Plan>& plans, size_t first = 0) {
  return *std::min_element(plans.begin() + ptrdiff_t(first), plans.end(),
                           [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
}

// The best plan for `inner`, whose output lies at the head of the workspace. Its time and workspace include the second
// step's.
std::optional<Plan> into_workspace(const Request& request, const Problem& inner, double second_step) {
  const bool backward = inner.pass == Pass::kBackwardData;
  Request product{inner, request.device, request.alignment};
  (backward ? product.alignment.x : product.alignment.y) = kVectorBytes;
  product.microseconds_to_beat = request.microseconds_to_beat - second_step;
  std::vector<Plan> plans;
  if (plan_product(product, plans) != nullptr) return {};
  Plan plan = fastest(plans);
  const size_t head = round_up(inner.output().bytes(), kWorkspaceAlignment);
  plan.microseconds += second_step, plan.workspace += head, plan.least_workspace += head;
  plan.run = [backward, head, multiply = std::move(plan.run)](Buffers buffers, Context& context) {
    (backward ? buffers.x : buffers.y) = buffers.workspace;
    buffers.workspace += head;
    multiply(buffers, context);
  };
  return plan;
}

// Backward-data of one tap at a stride: a dense product, and then the zeros between its results.
std::optional<Plan> plan_spread(const Request& request, const Plan& phased) {
  constexpr double kSpreadShare = 1.15;  // of the time that its bytes take
  const Problem &problem = request.problem, inner = without_stride(problem);
  const double bytes = double(inner.x.bytes() + problem.x.bytes());
  auto plan = into_workspace(request, inner, kLaunchMicroseconds + kSpreadShare * bytes / request.device.bytes_per_us);
  if (!plan) return {};
  plan->variant = "spread";
  plan->workspace = plan->least_workspace = std::max(plan->workspace, phased.workspace);
  plan->run = [problem, multiply = std::move(plan->run), by_phases = phased.run](const Buffers& buffers,
                                                                                 Context& context) {
    // The workspace would round the sums before beta * dx is added.
    if (!buffers.epilogue.only_scales()) return by_phases(buffers, context);
    multiply(buffers, context);
    spread(context, problem, buffers.workspace, buffers.x);
  };
  return plan;
}

// Short planes that the kernel would store in small pieces: a channels-last product, and then a transposition.
std::optional<Plan> plan_turned(const Request& request) {
  constexpr double kTurnShare = 1;  // of the time that its bytes take
  const Problem& problem = request.problem;
  const bool backward = problem.pass == Pass::kBackwardData;
  const Tensor &output = problem.output(), turned = output.packed(Layout::kChannelsLast);
  const bool phased = backward && problem.axes[2].stride > 1;
  if (!has_short_planes(output) || (backward ? request.alignment.x : request.alignment.y) < kVectorBytes ||
      (output.pixels() % kChannelAlignment == 0 && !phased))
    return {};
  Problem inner = problem;
  (backward ? inner.x : inner.y) = turned;
  auto plan = into_workspace(
      request, inner, kLaunchMicroseconds + kTurnShare * 2 * double(output.bytes()) / request.device.bytes_per_us);
  if (!plan) return {};
  plan->variant = "turned";
  plan->run = [output, turned, pass = problem.pass, multiply = std::move(plan->run)](Buffers buffers,
                                                                                     Context& context) {
    if (buffers.epilogue.residual != nullptr) {
      convert(context, output, buffers.epilogue.residual, turned, buffers.workspace);
      buffers.epilogue.residual = buffers.workspace;
    }
    multiply(buffers, context);
    convert(context, turned, buffers.workspace, output, buffers.output(pass));
  };
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (request.problem.pass == Pass::kBackwardFilter) return "does not do backward-filter";
  if (const Refusal refusal = check_request(request)) return refusal;
  const size_t first = plans.size();
  const Refusal refusal = plan_product(request, plans);
  if (request.pooling != nullptr || request.fusion != nullptr) return refusal;
  if (refusal == nullptr && can_spread(request.problem, request.alignment.x)) {
    if (auto spread = plan_spread(request, fastest(plans, first))) plans.push_back(std::move(*spread));
  } else if (auto turned = plan_turned(request)) {
    plans.push_back(std::move(*turned));
    return nullptr;
  }
  return refusal;
}

const Registration kSolver({"implicit_gemm.hopper", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kPooling | kStatistics | kPreactivation | kGradient | kLateResidual});

}  // namespace
}  // namespace convprim::hopper
