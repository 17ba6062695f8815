#include "select/widened.h"

#include "core/compose.h"
#include "quantized/quantized.h"

namespace convprim {

Refusal plan_widened(const Solver& solver, const Request& request, std::vector<Plan>& plans, PlanKernel plan_inner) {
  constexpr double kLargestExactFloat = 0x1p24;
  constexpr size_t kPassCost = 3;  // these passes take single elements
  if (solver.algorithm == Algorithm::kFft) return "does not take 8-bit data, whose sums must be exact";
  const Problem& given = request.problem;
  Problem problem = given;
  problem.math = request.device.is_gpu() && quantized::largest_sum(given) <= quantized::kLargestExactOnTensorCores
                     ? Math::kTf32
                     : Math::kStrict;
  problem.input_zero = problem.filter_zero = 0;
  StepCosts costs;
  auto widen = [&](Tensor& tensor, Layout layout) {
    tensor = tensor.packed(layout);
    tensor.type = quantized::largest_sum(given) > kLargestExactFloat ? DataType::kDouble : DataType::kFloat;
    costs.add_pass(request.device, kPassCost * tensor.bytes());
    return costs.workspace.add(tensor.bytes());
  };
  const Layout layout = given.input().nearest_layout();
  const size_t input_at = widen(problem.input(), layout), filter_at = widen(problem.w, layout);
  const size_t sums_at = widen(problem.output(), given.output().nearest_layout());
  Request inner = costs.inner(request, problem);
  inner.alignment = {};
  inner.prepares_filter = false;
  inner.epilogue = {};

  const size_t first = plans.size();
  const Refusal refusal = plan_inner(solver, inner, plans);
  for (size_t i = first; i < plans.size(); ++i)
    plans[i].variant = plans[i].variant.empty() ? "widened" : "widened_" + plans[i].variant;
  compose(plans, first, costs, [=](const Buffers& buffers, Buffers& step, const RunPlan& run, Context& context) {
    step.input(given.pass) = buffers.workspace + input_at;
    step.w = buffers.workspace + filter_at;
    step.output(given.pass) = buffers.workspace + sums_at;
    step.epilogue = {};
    quantized::convert(context, {given.input(), buffers.input(given.pass), {1, given.input_zero}},
                       {problem.input(), step.input(given.pass)});
    quantized::convert(context, {given.w, buffers.w, {1, given.filter_zero}}, {problem.w, step.w});
    run(step, context);
    quantized::finish(context, {problem.output(), step.output(given.pass)}, given.output(),
                      quantized::Target(given, buffers));
  });
  return refusal;
}

}  // namespace convprim
