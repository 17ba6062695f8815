// The steps before a convolution: its input's scale, shift and activation, upsampling, and padding other than zeros.
// Backward-data has the adjoint of the last two after it instead.
#include <utility>

#include "core/compose.h"
#include "core/error.h"
#include "core/subsample.h"
#include "resample/resample.h"
#include "select/calibration.h"
#include "select/pieces.h"
#include "select/steps.h"
#include "select/widened.h"
#include "transform/transform.h"

namespace convprim {
namespace {

void prefix_variants(std::vector<Plan>& plans, size_t first, const char* word) {
  for (size_t i = first; i < plans.size(); ++i)
    plans[i].variant = text(word, plans[i].variant.empty() ? "" : "_", plans[i].variant);
}

// A solver's correction is for its own model, and so comes before the time of any step is added.
Refusal plan_kernel(const Solver& solver, Request request, std::vector<Plan>& plans) {
  const bool is_quantized = request.problem.is_quantized();
  if (is_quantized && (solver.needs & kEightBitData) == 0) return plan_widened(solver, request, plans, plan_kernel);
  const Correction corrected = correction_for(solver);
  const Pass pass = request.problem.pass;
  // Every kernel reads a residual at the speed of memory at best, so the models leave its bytes out.
  const bool reads_residual = request.epilogue.has_residual && request.device.is_gpu();
  const double residual = reads_residual ? double(request.problem.output().bytes()) / request.device.bytes_per_us : 0;
  request.microseconds_to_beat = corrected.undo(pass, request.microseconds_to_beat - residual);
  const size_t first = plans.size();
  const bool is_whole = is_quantized || request.pooling != nullptr || request.fusion != nullptr ||
                        request.input != nullptr || request.padding != PaddingMode::kZeros;
  const Refusal refusal = is_whole ? solver.plan(request, plans) : plan_any_size(solver, request, plans);
  for (size_t i = first; i < plans.size(); ++i)
    plans[i].microseconds = corrected(pass, plans[i].microseconds) + residual;
  return refusal;
}

// Writes x' to the workspace. In backward-data, transforms dy there, and sums the copies in the gradient of x'.
template <class PlanInner>
Refusal plan_copies(const Request& request, const Fusion& fusion, bool resamples, std::vector<Plan>& plans,
                    const PlanInner& plan_inner) {
  const Problem& given = request.problem;
  const bool backward = given.pass == Pass::kBackwardData;
  const bool transforms = fusion.transforms_input() && request.input == nullptr;
  const bool copies = transforms || (resamples && !backward), sums = resamples && backward;
  if (!copies && !sums && !fusion.converts_scale()) return plan_inner(request);
  if (sums && request.fusion != nullptr) return "cannot fuse these parts after resampling";

  Problem problem = resamples ? fusion.resampled(given) : given;
  StepCosts costs;
  if (copies && !backward && !resamples) subsample(problem.x, problem.axes);
  Pointwise copy{{backward ? given.y : resamples ? given.x : problem.x}};
  if (copies) {
    Tensor& input = backward ? problem.y : problem.x;
    input = copy.out.tensor = input.packed(input.nearest_layout());
    if (resamples && !backward) copy.resampling = fusion.resampling;
    copy.scale.tensor = fusion.input_scale.value_or(Tensor());
    copy.shift.tensor = fusion.input_shift.value_or(Tensor());
    copy.activation = fusion.input_activation;
    costs.workspace.add(input.bytes());
    // Only vectors of channels move at the speed of memory.
    const double cost =
        input.has_unit_stride(kC) && input.dims[kC] * element_bytes(input.type) % kVectorBytes == 0 ? 1.1 : 1.7;
    costs.add_pass(request.device, size_t(cost * double(copy.in.tensor.bytes() + input.bytes())));
  }
  const CopySum sum{{problem.x}, given.x, nullptr, fusion.resampling};
  const size_t large_at = costs.workspace.add(sums ? problem.x.bytes() : 0);
  if (sums) costs.add_pass(request.device, problem.x.bytes() + given.x.bytes());
  const std::optional<Tensor> scale = fusion.converts_scale() ? fusion.scale : std::nullopt;
  Tensor packed_scale = scale.value_or(Tensor()).packed(Layout::kChannelsLast);
  packed_scale.type = sum_type(given.type());
  const size_t scale_at = costs.workspace.add(scale ? packed_scale.bytes() : 0);
  if (scale) costs.add_pass(request.device, 0);

  Request inner = costs.inner(request, problem);
  if (copies) (backward ? inner.alignment.y : inner.alignment.x) = kVectorBytes;
  if (sums) {
    inner.alignment.x = kVectorBytes;
    inner.epilogue = {};
  }
  const size_t first = plans.size();
  const Refusal refusal = plan_inner(inner);
  compose(plans, first, costs, [=](const Buffers& buffers, Buffers& step, const RunPlan& run, Context& context) {
    if (scale) {
      convert(context, *scale, buffers.epilogue.scale, packed_scale, buffers.workspace + scale_at);
      step.epilogue.scale = buffers.workspace + scale_at;
    }
    if (copies) {
      Pointwise pass = copy;
      pass.in.data = std::exchange(backward ? step.y : step.x, pass.out.data = buffers.workspace);
      pass.scale.data = buffers.fusion->input_scale;
      pass.shift.data = buffers.fusion->input_shift;
      pointwise(context, pass);
    }
    if (!sums) return run(step, context);
    CopySum pass = sum;
    pass.large.data = step.x = buffers.workspace + large_at;
    pass.data = buffers.x;
    pass.epilogue = std::exchange(step.epilogue, {});
    run(step, context);
    sum_copies(context, pass);
  });
  return refusal;
}

// Upsampling and then a convolution of unit stride, as the transposed convolution of the small image by summed taps.
// The passes trade places: x is that problem's y. The filter is left for the caller to fill in.
std::optional<Problem> transposed_on_small_image(const Problem& given, const Resampling& resampling) {
  constexpr int64_t kMostTaps = 1024;  // beyond which summing them costs more than it saves
  if (given.math == Math::kStrict || !given.is_unit_stride()) return {};
  Problem problem = given;
  problem.pass = given.pass == Pass::kForward        ? Pass::kBackwardData
                 : given.pass == Pass::kBackwardData ? Pass::kForward
                                                     : given.pass;
  std::swap(problem.x, problem.y);
  problem.w = {given.w.type, {given.channels(), given.group_filters()}};
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = given.axes[i];
    const AxisMap& map = resampling.axes[i];
    const int64_t overhang = axis.reach() - 1, pad_after = axis.output + overhang - axis.input - axis.pad;
    if (map.pad_before + map.pad_after > 0 || axis.pad > overhang || pad_after > overhang) return {};
    if (map.factor > kMostTaps || (map.factor > 1 && axis.dilation > 1)) return {};
    const int64_t small = given.x.dims[kD + i], taps = axis.taps + map.factor - 1;
    problem.axes[i] = {axis.output, small, taps, small > 1 ? map.factor : 1, axis.dilation, overhang - axis.pad};
    problem.w.dims[kD + i] = taps;
    if (problem.w.pixels() > kMostTaps) return {};
  }
  if (double(given.w.dims[kN]) * double(given.w.dims[kC]) * double(problem.w.pixels()) > INT32_MAX) return {};
  return problem;
}

Refusal plan_summed_taps(const Solver& solver, const Request& request, Problem problem, std::vector<Plan>& plans) {
  const Problem& given = request.problem;
  const bool adjoint = given.pass == Pass::kBackwardFilter;
  problem.x = given.y;
  problem.y = given.x;
  if (adjoint && element_bytes(problem.w.type) == 2) problem.w.type = DataType::kFloat;
  const Tensor& merged = problem.w = problem.w.packed(Layout::kChannelsLast);

  StepCosts costs;
  costs.workspace.add(merged.bytes());
  costs.add_pass(request.device, given.w.bytes() + merged.bytes());
  Request inner = costs.inner(request, problem);
  inner.alignment = {request.alignment.y, kVectorBytes, request.alignment.x};
  inner.prepares_filter = false;
  const size_t first = plans.size();
  const Refusal refusal = plan_kernel(solver, inner, plans);
  prefix_variants(plans, first, "phases");
  compose(plans, first, costs,
          [sum = TapSum{given.w, merged, nullptr, nullptr, given.groups, adjoint}](
              const Buffers& buffers, Buffers& step, const RunPlan& run, Context& context) {
            TapSum pass = sum;
            pass.filter_data = buffers.w;
            pass.merged_data = step.w = buffers.workspace;
            std::swap(step.x, step.y);
            if (pass.is_adjoint) {
              pass.epilogue = std::exchange(step.epilogue, {});
              run(step, context);
            }
            sum_taps(context, pass);
            if (!pass.is_adjoint) run(step, context);
          });
  return refusal;
}

void plan_input_in_kernel(const Solver& solver, Request request, const Fusion& fusion, std::vector<Plan>& plans) {
  if (!fusion.transforms_input() || (solver.fuses & kInput) == 0) return;
  request.input = &fusion;
  plan_copies(request, fusion, false, plans, [&](const Request& inner) { return plan_kernel(solver, inner, plans); });
}

// The padding becomes the problem's own again. A transformed input is a copy in any case, which may as well be padded.
void plan_padding_in_kernel(const Solver& solver, const Request& request, const Fusion& fusion,
                            std::vector<Plan>& plans) {
  Problem problem = request.problem;
  Request padded = request.inner(problem);
  for (int i = 0; i < kSpatialRank; ++i) {
    const AxisMap& map = fusion.resampling.axes[i];
    problem.axes[i].input = problem.x.dims[kD + i];
    problem.axes[i].pad = map.pad_before;
    if (!map.is_identity()) padded.padding = map.mode;
  }
  const size_t first = plans.size();
  if (fusion.transforms_input()) {
    plan_input_in_kernel(solver, padded, fusion, plans);
  } else {
    plan_copies(padded, fusion, false, plans, [&](const Request& inner) { return plan_kernel(solver, inner, plans); });
  }
  prefix_variants(plans, first, "padded");
}

}  // namespace

Refusal plan_input_steps(const Solver& solver, const Request& request, const Fusion& fusion, std::vector<Plan>& plans) {
  const bool resamples = !fusion.resampling.is_identity();
  auto plan_inner = [&](const Request& inner) { return plan_kernel(solver, inner, plans); };
  if (!resamples) plan_input_in_kernel(solver, request, fusion, plans);
  if (resamples && !fusion.resampling.upsamples() && request.problem.pass != Pass::kBackwardData &&
      (solver.fuses & kPadding) != 0)
    plan_padding_in_kernel(solver, request, fusion, plans);
  // There dy would take the place of x.
  const bool sums_dy = request.fusion != nullptr && fusion.bias_gradient;
  if (resamples && request.pooling == nullptr && !sums_dy) {
    if (const std::optional<Problem> transposed = transposed_on_small_image(request.problem, fusion.resampling)) {
      plan_copies(request, fusion, false, plans,
                  [&](const Request& inner) { return plan_summed_taps(solver, inner, *transposed, plans); });
    }
  }
  return plan_copies(request, fusion, resamples, plans, plan_inner);
}

}  // namespace convprim
