// implicit_gemm.merged: neighbouring groups count as one, which a wgmma solver multiplies by a block-diagonal filter.
// Those kernels are so fast that the products with zeros often hide behind the traffic.
#include <algorithm>
#include <string_view>
#include <utility>

#include "core/compose.h"
#include "core/fusion.h"
#include "implicit_gemm/keep_better.h"
#include "implicit_gemm/merged/diagonal.h"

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
  const std::string_view name = problem.type() == DataType::kFloat
                                    ? (reduces ? "implicit_gemm.float_filter" : "implicit_gemm.float_data")
                                    : (reduces ? "implicit_gemm.hopper_filter" : "implicit_gemm.hopper");
  return *std::find_if(solvers().begin(), solvers().end(), [&](const Solver& solver) { return solver.name == name; });
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr double kCopyMicroseconds = 1.71, kCopyShare = 7.68;  // the second, of the time that its bytes take
  const Problem& problem = request.problem;
  const int64_t count = groups_to_merge(problem);
  if (count < 2) return "needs groups that merge into multiples of 8 channels and filters, up to 64";

  if (request.fusion != nullptr && (request.fusion->parts(problem.output()) & ~solver_for(problem).fuses) != 0)
    return "fuses these parts only for 16-bit data";

  const bool reduces = problem.pass == Pass::kBackwardFilter;
  Problem wide = problem;
  wide.groups /= count;
  wide.w.dims[kC] *= count;
  wide.merged_groups = count;
  if (reduces) wide.w.type = DataType::kFloat;
  wide.w = wide.w.packed(Layout::kChannelsLast);
  StepCosts copy;
  copy.workspace.add(wide.w.bytes());
  copy.microseconds =
      kCopyMicroseconds + kCopyShare * double((reduces ? problem.w : wide.w).bytes()) / request.device.bytes_per_us;
  Request inner = copy.inner(request, wide);
  inner.alignment.w = kVectorBytes;
  inner.prepares_filter = false;  // the wide filter is made on each run
  std::vector<Plan> offered;
  const Refusal refusal = solver_for(problem).plan(inner, offered);
  std::optional<Plan> best;
  for (Plan& plan : offered) keep_better(best, std::move(plan), inner.workspace_limit);
  if (!best) return refusal;

  const Diagonal diagonal{problem.w, wide.w, Divisor(problem.group_filters()), Divisor(count)};
  best->variant = request.pooling != nullptr ? "pooled" : request.fusion != nullptr ? "fused" : "";
  plans.push_back(std::move(*best));
  compose(plans, plans.size() - 1, copy,
          [diagonal, reduces](const Buffers& given, Buffers& step, const RunPlan& multiply, Context& context) {
            step.w = given.workspace;
            if (reduces) step.epilogue = {};
            if (!reduces) widen(context, diagonal, given.w, step.w);
            multiply(step, context);
            if (reduces) narrow(context, diagonal, step.w, given.w, given.epilogue.as<float>());
          });
  return nullptr;
}

const Registration kRegistration({"implicit_gemm.merged", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                                  kHopper | kNoDouble | kNoStrictMath | kShortOffsets,
                                  kPooling | kDataParts | kImageBias | kOtherStrides});

}  // namespace
}  // namespace convprim::merged
