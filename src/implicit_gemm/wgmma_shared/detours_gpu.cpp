// implicit_gemm.hopper: the plain plans, and two that multiply into the workspace because the output is slow to store.
#include <algorithm>
#include <optional>

#include "core/compose.h"
#include "core/keep_better.h"
#include "implicit_gemm/wgmma_shared/data_plan.h"
#include "implicit_gemm/wgmma_shared/spread.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"
#include "transform/short_planes.h"
#include "transform/transform.h"

namespace convprim::wgmma_shared {
namespace {

const Plan& fastest(const std::vector<Plan>& plans, size_t first = 0) {
  return *std::min_element(plans.begin() + ptrdiff_t(first), plans.end(),
                           [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
}

// The best plan for `inner`, whose output lies at the head of the workspace, with steps around it that take so long.
template <class Steps>
std::optional<Plan> into_workspace(const Request& request, const Problem& inner, double microseconds, Steps steps) {
  StepCosts costs{{}, microseconds};
  costs.workspace.add(inner.output().bytes());
  Request product = costs.inner(request, inner);
  product.alignment.output(inner.pass) = kVectorBytes;
  std::vector<Plan> plans;
  if (plan_product(product, plans) != nullptr) return {};
  std::optional<Plan> best = best_of(std::move(plans), product.workspace_limit);
  if (!best) return {};
  plans = {std::move(*best)};
  compose(plans, 0, costs, std::move(steps));
  return std::move(plans[0]);
}

// Backward-data of one tap at a stride: a dense product, and then the zeros between its results.
std::optional<Plan> plan_spread(const Request& request, const Plan& phased) {
  constexpr double kSpreadShare = 1.15;  // of the time that its bytes take
  const Problem &problem = request.problem, inner = without_stride(problem);
  const double bytes = double(inner.x.bytes() + problem.x.bytes());
  auto steps = [problem, by_phases = phased.run](const Buffers& given, Buffers& step, const RunPlan& multiply,
                                                 Context& context) {
    // The workspace would round the sums before the rest of the epilogue.
    if (!given.epilogue.only_scales()) return by_phases(given, context);
    step.x = given.workspace;
    multiply(step, context);
    spread(context, problem, step.x, given.x);
  };
  auto plan = into_workspace(request, inner, kLaunchMicroseconds + kSpreadShare * bytes / request.device.bytes_per_us,
                             std::move(steps));
  if (!plan) return {};
  plan->variant = "spread";
  plan->workspace = plan->least_workspace = std::max(plan->workspace, phased.workspace);
  return plan;
}

// Short planes that the kernel would store in small pieces: a channels-last product, and then a transposition.
std::optional<Plan> plan_transposed(const Request& request) {
  constexpr double kTurnShare = 0.9;  // of the time that its bytes take
  const Problem& problem = request.problem;
  const bool backward = problem.pass == Pass::kBackwardData;
  const Tensor &output = problem.output(), transposed = output.packed(Layout::kChannelsLast);
  const bool phased = backward && problem.axes[2].stride > 1;
  if (!has_short_planes(output) || (backward ? request.alignment.x : request.alignment.y) < kVectorBytes ||
      (output.pixels() % kOctet == 0 && !phased))
    return {};
  Problem inner = problem;
  inner.output() = transposed;
  auto steps = [output, transposed, pass = problem.pass](const Buffers& given, Buffers& step, const RunPlan& multiply,
                                                         Context& context) {
    step.output(pass) = given.workspace;
    if (given.epilogue.residual != nullptr) {
      convert(context, output, given.epilogue.residual, transposed, given.workspace);
      step.epilogue.residual = given.workspace;
    }
    multiply(step, context);
    convert(context, transposed, given.workspace, output, given.output(pass));
  };
  const double turn = kLaunchMicroseconds + kTurnShare * 2 * double(output.bytes()) / request.device.bytes_per_us;
  auto plan = into_workspace(request, inner, request.epilogue.has_residual ? 2 * turn : turn, steps);
  if (plan) plan->variant = "turned";
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  if (const Refusal refusal = check_request(request)) return refusal;
  const size_t first = plans.size();
  const Refusal refusal = plan_product(request, plans);
  if (request.pooling != nullptr || request.fusion != nullptr || request.input != nullptr) return refusal;
  if (refusal == nullptr && can_spread(request.problem, request.alignment.x)) {
    if (auto spread = plan_spread(request, fastest(plans, first))) plans.push_back(std::move(*spread));
  } else if (auto transposed = plan_transposed(request)) {
    plans.push_back(std::move(*transposed));
    return nullptr;
  }
  return refusal;
}

const Registration kSolver({"implicit_gemm.hopper", Algorithm::kImplicitGemm, Processor::kGpu, plan, kDataPass | kNeeds,
                            kPooling | kInput | kPadding | kDataParts | kImageBias | kOtherStrides});

}  // namespace
}  // namespace convprim::wgmma_shared
