#include "select/steps.h"

#include <algorithm>

#include "relu_pool/relu_pool.h"
#include "select/split.h"
#include "transform/transform.h"

namespace convprim {
namespace {

// A sum over no images is zero, so backward-filter still has beta to apply.
Plan plan_empty_batch(const Problem& problem) {
  Plan plan;
  plan.run = [problem](const Buffers& buffers, Context& context) {
    if (problem.pass == Pass::kBackwardFilter) scale(context, problem.w, buffers.w, buffers.epilogue.beta);
  };
  return plan;
}

// Convolves into the head of the workspace, and pools from there.
Refusal plan_then_pool(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  constexpr double kHostBytesPerMicrosecond = 5e3;
  const FusedPooling fused = *request.pooling;
  Problem inner = request.problem;
  inner.y = inner.y.packed(fused.pooled.nearest_layout());
  const size_t unpooled_bytes = round_up(inner.y.bytes(), kWorkspaceAlignment);
  const size_t limit = request.workspace_limit - std::min(request.workspace_limit, unpooled_bytes);
  const double bytes = double(inner.y.bytes() + fused.pooled.bytes());
  const double pooling_time = request.device.is_gpu() ? kLaunchMicroseconds + bytes / request.device.bytes_per_us
                                                      : bytes / kHostBytesPerMicrosecond;

  const size_t first = plans.size();
  const Refusal refusal =
      plan_any_size(solver, {inner, request.device, request.alignment, limit, nullptr, request.prepares_filter}, plans);
  for (size_t i = first; i < plans.size(); ++i) {
    Plan& plan = plans[i];
    plan.microseconds += pooling_time;
    plan.workspace += unpooled_bytes, plan.least_workspace += unpooled_bytes;
    plan.run = [fused, unpooled_bytes, residual = request.problem.y, unpooled = inner.y,
                convolve = std::move(plan.run)](const Buffers& buffers, Context& context) {
      Buffers step = buffers;
      step.y = buffers.workspace, step.workspace = buffers.workspace + unpooled_bytes;
      match_residual(context, residual, unpooled, step);
      convolve(step, context);
      pooling_forward(context, fused.pooling, {unpooled, step.y}, {fused.pooled, buffers.y}, nullptr);
    };
  }
  return refusal;
}

}  // namespace

Refusal plan_with_steps(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  if (request.problem.batch() == 0) {
    plans.push_back(plan_empty_batch(request.problem));
    return nullptr;
  }
  if (request.pooling == nullptr) return plan_any_size(solver, request, plans);
  if (solver.fuses_pooling) solver.plan(request, plans);
  return plan_then_pool(solver, request, plans);
}

void match_residual(Context& context, const Tensor& residual, const Tensor& output, Buffers& buffers) {
  if (buffers.epilogue.residual == nullptr || residual.same_strides(output)) return;
  convert(context, residual, buffers.epilogue.residual, output, buffers.y);
  buffers.epilogue.residual = buffers.y;
}

}  // namespace convprim
