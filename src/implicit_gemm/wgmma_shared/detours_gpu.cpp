// implicit_gemm.hopper: the plain plans, and two detours for outputs that are slow to store.
#include <algorithm>
#include <optional>

#include "core/compose.h"
#include "core/keep_better.h"
#include "core/subsample.h"
#include "implicit_gemm/wgmma_shared/data_plan.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"
#include "transform/short_planes.h"
#include "transform/transform.h"

namespace convprim::wgmma_shared {
namespace {

const Plan& fastest(const std::vector<Plan>& plans, size_t first = 0) {
  return *std::min_element(plans.begin() + ptrdiff_t(first), plans.end(),
                           [](const Plan& a, const Plan& b) { return a.microseconds < b.microseconds; });
}

bool can_spread(const Problem& problem, int alignment) {
  auto is_tiled = [](const Axis& a) { return a.taps == 1 && a.pad == 0 && a.output * a.stride == a.input; };
  return problem.pass == Pass::kBackwardData && std::all_of(problem.axes, problem.axes + kSpatialRank, is_tiled) &&
         problem.axes[1].stride <= 2 && problem.axes[2].stride == 2 && problem.x.is_packed(Layout::kChannelsFirst) &&
         alignment >= 2 * element_bytes(problem.x.type);
}

// Backward-data of one tap at a stride. Its phases one by one would write every sector of dx several times, so the one
// that has the tap also stores the others' zeros.
std::optional<Plan> plan_spread(const Request& request, const Plan& phased) {
  const Problem& problem = request.problem;
  const Gaps gaps{int(problem.axes[0].stride), int(problem.x.strides[kD]),
                  problem.axes[1].stride > 1 ? int(problem.x.strides[kH]) : 0};
  Problem inner = problem;
  subsample(inner.x, inner.axes);
  std::vector<Plan> plans;
  if (plan_product(request.inner(inner), plans, gaps) != nullptr) return {};
  std::optional<Plan> plan = best_of(std::move(plans), request.workspace_limit);
  if (!plan) return {};
  plan->variant = "spread";
  plan->workspace = plan->least_workspace = std::max(plan->workspace, phased.workspace);
  // Any more of an epilogue would change the zeros too.
  plan->run = [with_gaps = std::move(plan->run), by_phases = phased.run](const Buffers& buffers, Context& context) {
    (buffers.epilogue.only_scales() ? with_gaps : by_phases)(buffers, context);
  };
  return plan;
}

// Short planes that the kernel would store in small pieces: a channels-last product, and then a transposition.
std::optional<Plan> plan_transposed(const Request& request) {
  constexpr double kTurnMicroseconds = 3.44, kTurnShare = 0.851;  // the second, of the time that its bytes take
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
  const double turn = kTurnMicroseconds + kTurnShare * 2 * double(output.bytes()) / request.device.bytes_per_us;
  StepCosts costs{{}, request.epilogue.has_residual ? 2 * turn : turn};
  costs.workspace.add(transposed.bytes());
  std::vector<Plan> plans;
  const Request product = costs.inner(request, inner);
  if (plan_product(product, plans) != nullptr) return {};
  std::optional<Plan> best = best_of(std::move(plans), product.workspace_limit);
  if (!best) return {};
  plans = {std::move(*best)};
  compose(plans, 0, costs, std::move(steps));
  plans[0].variant = "turned";
  return std::move(plans[0]);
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
