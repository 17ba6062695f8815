// implicit_gemm.merged: neighbouring groups count as one, which a wgmma solver multiplies by a block-diagonal filter.
// Neighbouring pixels may do so too. Those kernels are so fast that the products with zeros often hide behind the
// traffic.
#include <algorithm>
#include <numeric>
#include <utility>

#include "core/compose.h"
#include "core/fusion.h"
#include "core/keep_better.h"
#include "core/pixel_pairs.h"
#include "implicit_gemm/merged/diagonal.h"
#include "transform/transform.h"

namespace convprim::merged {
namespace {

constexpr int kWidth = 64;  // of wgmma's tiles, in channels and in filters

// The most groups that fit a tile together, and keep its rows aligned.
int64_t groups_to_merge(const Problem& problem) {
  const int64_t channels = problem.group_channels(), filters = problem.group_filters();
  int64_t count = kWidth / std::max(channels, filters);
  while (count > 1 && (problem.groups % count != 0 || (count * channels | count * filters) % kOctet != 0)) --count;
  return count;
}

const Solver& solver_for(const Problem& problem) {
  const bool reduces = problem.pass == Pass::kBackwardFilter;
  if (problem.type() == DataType::kFloat)
    return solver_named(reduces ? "implicit_gemm.float_filter" : "implicit_gemm.float_data");
  return solver_named(reduces ? "implicit_gemm.hopper_filter" : "implicit_gemm.hopper");
}

// Appends the best plan for a problem whose filter lies at the head of the workspace.
Refusal plan_wide(const Request& request, const Problem& wide, const StepCosts& costs, const char* variant,
                  std::vector<Plan>& plans) {
  Request inner = costs.inner(request, wide);
  inner.alignment.w = kVectorBytes;
  inner.prepares_filter = false;  // the wide filter is made on each run
  std::vector<Plan> offered;
  const Refusal refusal = solver_for(wide).plan(inner, offered);
  if (wide.pass == Pass::kBackwardFilter && wide.is_pointwise() && inner.fusion == nullptr)
    solver_named("implicit_gemm.hopper_cooperative").plan(inner, offered);
  std::optional<Plan> best = best_of(std::move(offered), inner.workspace_limit);
  if (!best) return refusal != nullptr ? refusal : kOutrun;
  best->variant = variant;
  plans.push_back(std::move(*best));
  return nullptr;
}

// In backward-filter of one narrow group, two neighbouring pixels count as one. A tap's gradient is then the sum of
// two blocks of the wide one: that of the first output of each pair, and that of the second.
Refusal plan_pairs(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.pass != Pass::kBackwardFilter || std::max(problem.channels(), problem.filters()) > kWidth / 2 ||
      (problem.channels() | problem.filters()) % kOctet != 0 || request.fusion != nullptr ||
      request.padding != PaddingMode::kZeros)
    return "takes one group only in ragged 1x1 layers, or in backward-filter with 8 to 32 channels and filters in "
           "eights";
  if (!can_pair_pixels(problem)) return "needs packed channels-last rows of an even length, and a window without gaps";
  Problem wide = in_pixel_pairs(problem);
  wide.w.type = DataType::kFloat;
  StepCosts costs;
  costs.workspace.add(wide.w.bytes());
  costs.add_pass(request.device, wide.w.bytes());
  costs.add_pass(request.device, problem.w.bytes());
  if (const Refusal refusal = plan_wide(request, wide, costs, "pairs", plans)) return refusal;

  Tensor block = problem.w;
  block.type = DataType::kFloat;
  for (int dim = 0; dim < kRank; ++dim)
    block.strides[dim] = block.dims[dim] == 1 ? 0 : dim == kW ? problem.channels() : wide.w.strides[dim];
  const int64_t first_at = problem.axes[2].pad % 2 * problem.channels();
  const int64_t second_at = first_at + problem.filters() * wide.w.strides[kN] + problem.channels();
  compose(plans, plans.size() - 1, costs,
          [=, dw = problem.w](const Buffers& given, Buffers& step, const RunPlan& multiply, Context& context) {
            auto* const sums = static_cast<float*>(step.w = given.workspace);
            step.epilogue = {};
            multiply(step, context);
            convert(context, block, sums + second_at, block, sums + first_at, 1, 1);
            convert(context, block, sums + first_at, dw, given.w, given.epilogue.alpha, given.epilogue.beta);
          });
  return nullptr;
}

// Runs `wide` on the diagonal that the request's filter fills, or takes the request's gradient from it. A repeated
// filter has its output's terms repeated too.
Refusal plan_diagonal(const Request& request, Problem wide, const char* variant, std::vector<Plan>& plans) {
  constexpr double kCopyMicroseconds = 1.71, kCopyShare = 7.68;  // the second, of the time that its bytes take
  const Problem& problem = request.problem;
  const bool reduces = problem.pass == Pass::kBackwardFilter;
  const int channels = int(problem.output().dims[kC]), copies = reduces ? 1 : int(wide.filters() / problem.filters());
  if (reduces) wide.w.type = DataType::kFloat;
  wide.w = wide.w.packed(Layout::kChannelsLast);
  StepCosts costs;
  costs.workspace.add(wide.w.bytes());
  const size_t terms_at = copies > 1 ? costs.workspace.add(2 * sizeof(float) * channels * copies) : 0;
  costs.microseconds = kCopyMicroseconds * (copies > 1 && request.epilogue.has_terms ? 2 : 1) +
                       kCopyShare * double((reduces ? problem.w : wide.w).bytes()) / request.device.bytes_per_us;
  if (const Refusal refusal = plan_wide(request, wide, costs, variant, plans)) return refusal;

  const Diagonal diagonal{problem.w, wide.w, Divisor(problem.group_filters()), Divisor(wide.merged_groups),
                          Divisor(problem.filters())};
  compose(plans, plans.size() - 1, costs,
          [=](const Buffers& given, Buffers& step, const RunPlan& multiply, Context& context) {
            step.w = given.workspace;
            if (reduces) step.epilogue = {};
            if (!reduces) widen(context, diagonal, given.w, step.w);
            if (copies > 1 && given.epilogue.depends_on_channel()) {
              step.epilogue = repeat_terms(context, given.epilogue, diagonal.wide.type, channels, copies,
                                           reinterpret_cast<float*>(given.workspace + terms_at));
            }
            multiply(step, context);
            if (reduces) narrow(context, diagonal, step.w, given.w, given.epilogue.as<float>());
          });
  return nullptr;
}

// TMA cannot load the pixels of a 1x1 layer whose channels do not fill vectors. But some neighbouring pixels do so
// together, and are like groups that share a filter.
Refusal plan_pixels(const Request& request, std::vector<Plan>& plans) {
  constexpr int64_t kMostWideElements = 1 << 22;
  constexpr double kSlowdown = 1.05, kMendingMicroseconds = 1.2;  // which the wide problem's model does not count
  const Problem& problem = request.problem;
  const int64_t count = kOctet / std::gcd<int64_t>(kOctet, std::gcd(problem.channels(), problem.filters()));
  const int64_t pixels = problem.batch() * problem.x.pixels();
  if (element_bytes(problem.type()) != 2 || !problem.x.is_packed(Layout::kChannelsLast) ||
      !problem.y.is_packed(Layout::kChannelsLast) || pixels % count != 0 ||
      problem.w.elements() * count * count > kMostWideElements)
    return "merges the pixels of a 1x1 layer only in packed channels-last 16-bit tensors, and for a small filter";
  if (request.fusion != nullptr || request.pooling != nullptr) return "fuses no further part where it merges pixels";
  Problem wide = problem;
  wide.merged_groups = count;
  wide.axes[0] = wide.axes[1] = {};
  wide.axes[2] = {pixels / count, pixels / count};
  for (Tensor* tensor : {&wide.x, &wide.y})
    *tensor = Tensor{tensor->type, {1, tensor->dims[kC] * count, 1, 1, pixels / count}}.packed(Layout::kChannelsLast);
  wide.w.dims[kN] *= count;
  wide.w.dims[kC] *= count;
  if (const Refusal refusal = plan_diagonal(request, wide, "pixels", plans)) return refusal;
  plans.back().microseconds = kSlowdown * plans.back().microseconds + kMendingMicroseconds;
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.groups == 1) {
    const bool is_ragged = (problem.channels() | problem.filters()) % kOctet != 0;
    return is_ragged && problem.is_pointwise() ? plan_pixels(request, plans) : plan_pairs(request, plans);
  }
  const int64_t count = groups_to_merge(problem);
  if (count < 2) return "needs groups that merge into multiples of 8 channels and filters, up to 64";

  const unsigned parts = (request.fusion != nullptr ? request.fusion->parts(problem.output()) : 0) |
                         (request.padding != PaddingMode::kZeros ? kPadding : 0U);
  if ((parts & ~solver_for(problem).fuses) != 0) return "fuses these parts only into the data passes of 16-bit data";

  Problem wide = problem;
  wide.groups /= count;
  wide.w.dims[kC] *= count;
  wide.merged_groups = count;
  const char* const variant = request.pooling != nullptr ? "pooled" : request.fusion != nullptr ? "fused" : "";
  if (const Refusal refusal = plan_diagonal(request, wide, variant, plans)) return refusal;
  // Against the wide problem's model, data passes start later and then run faster, by timings on an H100.
  constexpr double kGroupsMicroseconds = 2.5, kGroupsShare = 0.96;
  if (problem.pass != Pass::kBackwardFilter)
    plans.back().microseconds = kGroupsMicroseconds + kGroupsShare * plans.back().microseconds;
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.merged", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                                  kHopper | kNoDouble | kNoStrictMath | kShortOffsets,
                                  kPooling | kPadding | kDataParts | kImageBias | kOtherStrides});

}  // namespace
}  // namespace convprim::merged
