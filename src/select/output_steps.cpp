// The steps after a convolution, in their order: a pointwise pass, pooling, a norm's reduction, and the sum of dy.
#include <utility>

#include "core/compose.h"
#include "norm/norm.h"
#include "relu_pool/relu_pool.h"
#include "resample/resample.h"
#include "select/steps.h"
#include "transform/transform.h"

namespace convprim {
namespace {

Input operand(const std::optional<Tensor>& tensor, const void* data) { return tensor ? Input{*tensor, data} : Input{}; }

// A reduction's second kernel, and the time in which the first fills and drains the card.
constexpr double kCombineMicroseconds = 6;

void sum_dy(Context& context, const Tensor& dy, const Tensor& dbias, const Buffers& buffers) {
  bias_backward(context, dy, buffers.y, dbias, buffers.fusion->bias_gradient, buffers.epilogue.alpha,
                buffers.epilogue.beta);
}

class OutputSteps {
 public:
  OutputSteps(const Request& request, const Fusion& fusion)
      : fusion_(fusion),
        pass_(request.problem.pass),
        residual_(fusion.residual.value_or(request.problem.output())),
        unpooled_(request.problem.output()),
        dy_(request.problem.y) {
    if (request.pooling != nullptr) {
      pooling_ = *request.pooling;
      unpooled_ = unpooled_.packed(pooling_->pooled.nearest_layout());
      costs.workspace.add(unpooled_.bytes());
      costs.add_pass(request.device, unpooled_.bytes() + output().bytes());
    }
    const size_t bytes = unpooled_.bytes();
    if (has_pointwise_pass())
      costs.add_pass(request.device, bytes * (2 + int(differentiates()) + int(defers_residual())));
    if (fusion.residual && !defers_residual() && !residual_.same_strides(sums()))
      costs.add_pass(request.device, 2 * bytes);
    if (fusion.norm) {
      norm_at_ = costs.workspace.add(norm_bytes(request, fusion));
      const bool masks = fusion.norm_input && fusion.norm->activation.mode != ActivationMode::kIdentity;
      costs.add_pass(request.device, output().bytes() * (1 + int(fusion.norm_input.has_value()) +
                                                         int(fusion.saved.has_value()) + int(masks)));
      costs.microseconds += request.device.is_gpu() ? kCombineMicroseconds : 0;
    }
    if (fusion.bias_gradient) costs.add_pass(request.device, dy_.bytes());
  }

  static size_t norm_bytes(const Request& request, const Fusion& fusion) {
    return fusion.norm ? norm_workspace(request.device, *fusion.norm,
                                        request.pooling != nullptr ? request.pooling->pooled : request.problem.output())
                       : 0;
  }

  // What the steps leave to the convolution's own epilogue.
  EpilogueKind remainder(EpilogueKind kind) const {
    if (defers_residual()) kind.has_residual = false;
    return defers_activation() ? EpilogueKind{kind.has_terms, kind.has_residual} : kind;
  }

  // What the convolution writes.
  const Tensor& sums() const { return fusion_.preactivation ? *fusion_.preactivation : unpooled_; }

  void operator()(const Buffers& given, Buffers& inner, const RunPlan& run, Context& context) const {
    const FusionData data = given.fusion != nullptr ? *given.fusion : FusionData();
    void* const unpooled = pooling_ ? given.workspace : given.output(pass_);
    inner.output(pass_) = fusion_.preactivation ? data.preactivation : unpooled;
    const Pointwise rest = take_from_epilogue(inner.epilogue, data, inner.output(pass_), unpooled);
    if (inner.epilogue.residual != nullptr && !residual_.same_strides(sums())) {
      convert(context, residual_, inner.epilogue.residual, sums(), inner.output(pass_));
      inner.epilogue.residual = inner.output(pass_);
    }
    run(inner, context);
    if (has_pointwise_pass()) pointwise(context, rest);
    const Output out{output(), given.output(pass_)};
    if (pooling_) pooling_forward(context, pooling_->pooling, {unpooled_, unpooled}, out, nullptr);
    if (fusion_.norm) reduce(context, data, out, given.workspace + norm_at_);
    if (fusion_.bias_gradient) sum_dy(context, dy_, *fusion_.bias_gradient, given);
  }

  StepCosts costs;

 private:
  const Tensor& output() const { return pooling_ ? pooling_->pooled : unpooled_; }
  bool differentiates() const { return fusion_.saved && !fusion_.norm_input; }
  bool defers_bias() const { return fusion_.scales_each_image() || fusion_.biases_each_image(); }
  bool defers_residual() const { return fusion_.residual && (fusion_.scales_each_image() || fusion_.residual_is_late); }
  bool defers_activation() const { return defers_bias() || fusion_.preactivation || differentiates(); }
  bool has_pointwise_pass() const { return defers_activation() || defers_residual(); }

  // Moves from the epilogue to a pass of their own the first part that a kernel cannot apply, and all that must follow
  // it.
  Pointwise take_from_epilogue(Epilogue<double>& epilogue, const FusionData& data, void* sums_data,
                               void* unpooled) const {
    Pointwise rest{{sums(), sums_data}, {unpooled_, unpooled}};
    if (fusion_.scales_each_image()) rest.scale = {*fusion_.scale, std::exchange(epilogue.scale, nullptr)};
    if (defers_bias()) {
      rest.shift = operand(fusion_.bias, std::exchange(epilogue.bias, nullptr));
      if (fusion_.preactivation) rest.preactivation = {sums(), sums_data};
    }
    if (defers_residual()) {
      rest.residual = {residual_, std::exchange(epilogue.residual, nullptr)};
      rest.beta = std::exchange(epilogue.beta, 0);
      rest.residual_is_late = fusion_.residual_is_late;
    }
    if (defers_activation()) {
      rest.activation = fusion_.activation;
      epilogue.activation = {};
    }
    if (differentiates()) rest.saved = {*fusion_.saved, data.saved};
    return rest;
  }

  void reduce(Context& context, const FusionData& data, const Output& out, char* workspace) const {
    const Norm& norm = *fusion_.norm;
    if (!fusion_.norm_input)
      return norm_statistics(context, norm, {out.tensor, out.data}, workspace, data.mean, data.variance);
    norm_backward_sums(context, norm, data.norm, {out.tensor, out.data}, {*fusion_.norm_input, data.norm_input},
                       operand(fusion_.saved, data.saved), workspace,
                       norm.activation.mode != ActivationMode::kIdentity ? out : Output{}, data.sums);
  }

  Fusion fusion_;
  Pass pass_;
  Tensor residual_, unpooled_, dy_;
  std::optional<FusedPooling> pooling_;
  size_t norm_at_ = 0;
};

// A sum over no images is zero, so backward-filter still has beta to apply.
Plan plan_empty_batch(const Problem& problem, const std::optional<Tensor>& dbias) {
  Plan plan;
  plan.run = [problem, dbias](const Buffers& buffers, Context& context) {
    if (problem.pass == Pass::kBackwardFilter) scale(context, problem.w, buffers.w, buffers.epilogue.beta);
    if (dbias) sum_dy(context, problem.y, *dbias, buffers);
  };
  return plan;
}

// The plans whose kernel does all that follows the convolution.
Refusal plan_in_kernel(const Solver& solver, const Request& request, const Fusion& fusion, std::vector<Plan>& plans) {
  Request inner = request;
  if (fusion.parts(request.problem.output()) == 0) inner.fusion = nullptr;
  const size_t first = plans.size();
  const Refusal refusal = plan_input_steps(solver, inner, fusion, plans);
  // At pointers that this kernel does not take, the steps must run in the same workspace.
  const size_t spare = round_up(OutputSteps::norm_bytes(request, fusion), kWorkspaceAlignment);
  for (size_t i = first; i < plans.size(); ++i) {
    plans[i].workspace += spare;
    plans[i].least_workspace += spare;
  }
  return refusal;
}

}  // namespace

Refusal plan_with_steps(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  static const Fusion kNone;
  const Fusion& fusion = request.fusion != nullptr ? *request.fusion : kNone;
  if (request.problem.batch() == 0) {
    plans.push_back(plan_empty_batch(request.problem, fusion.bias_gradient));
    return nullptr;
  }
  const unsigned parts = fusion.parts(request.problem.output()) | (request.pooling != nullptr ? kPooling : 0U);
  if (!fusion.scales_each_image() && (parts & ~solver.fuses) == 0) {
    const Refusal refusal = plan_in_kernel(solver, request, fusion, plans);
    if (parts == 0) return refusal;
  }

  const OutputSteps steps(request, fusion);
  const StepCosts& costs = steps.costs;
  Problem problem = request.problem;
  problem.output() = steps.sums();
  Request inner = costs.inner(request, problem);
  inner.pooling = nullptr;
  inner.fusion = nullptr;
  inner.epilogue = steps.remainder(request.epilogue);
  const size_t first = plans.size();
  const Refusal refusal = plan_input_steps(solver, inner, fusion, plans);
  compose(plans, first, costs, steps);
  return refusal;
}

}  // namespace convprim
