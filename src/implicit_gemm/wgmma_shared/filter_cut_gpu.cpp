// implicit_gemm.hopper_filter: the plain plans, and one that cuts dw in two.
//
// Where the tiles of a large dw overflow a wave, no one number of splits suits them all. So the filters that fill whole
// waves run first, unsplit, and the rest as a problem of their own, which is split to fill the card.
#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "core/keep_better.h"
#include "implicit_gemm/wgmma_shared/filter_tiling.h"

namespace convprim::wgmma_shared {
namespace {

// The best plan for `count` filters from `first` on, which runs on the whole problem's buffers.
std::optional<Plan> plan_piece(const Request& request, int64_t first, int64_t count) {
  Problem problem = request.problem;
  const int64_t dy_offset = first * problem.y.strides[kC] * element_bytes(problem.y.type);
  const int64_t dw_offset = first * problem.w.strides[kN] * element_bytes(problem.w.type);
  problem.y.dims[kC] = problem.w.dims[kN] = count;
  std::vector<Plan> plans;
  plan_gradient(request.inner(problem), plans);
  std::optional<Plan> best = best_of(std::move(plans), request.workspace_limit);
  if (!best) return {};
  best->run = [dy_offset, dw_offset, run = std::move(best->run)](Buffers buffers, Context& context) {
    buffers.y = static_cast<char*>(buffers.y) + dy_offset;
    buffers.w = static_cast<char*>(buffers.w) + dw_offset;
    const void*& residual = buffers.epilogue.residual;
    if (residual != nullptr) residual = static_cast<const char*>(residual) + dw_offset;
    run(buffers, context);
  };
  return best;
}

// How many filters the first piece may have. Small tiles leave too little of a wave empty to pay for a second launch.
std::set<int64_t> cuts_of(const Problem& problem, const DeviceFacts& device) {
  constexpr int kLeastUnits = 3;
  std::set<int64_t> cuts;
  for (const FilterTile& tile : kFilterTiles) {
    if (tile.square || tile.units < kLeastUnits) continue;
    const int64_t across = ceil_div(ceil_div(problem.channels(), kBlock) * problem.taps(), tile.units);
    const int64_t waves = across * ceil_div(problem.filters(), tile.filters()) / device.multiprocessors;
    const int64_t first = waves * device.multiprocessors / across * tile.filters();
    if (first > 0 && first + kOctet <= problem.filters()) cuts.insert(first);
  }
  return cuts;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (const Refusal refusal = check_request(request)) return refusal;
  if (const Refusal refusal = plan_gradient(request, plans)) return refusal;
  if (problem.groups > 1 || request.fusion != nullptr) return nullptr;
  constexpr double kCutShare = 1.04;  // the second piece reads x again
  std::optional<Plan> best;
  for (const int64_t cut : cuts_of(problem, request.device)) {
    const std::optional<Plan> first = plan_piece(request, 0, cut),
                              rest = plan_piece(request, cut, problem.filters() - cut);
    if (!first || !rest) continue;
    Plan both{"cut", kCutShare * (first->microseconds + rest->microseconds) + kLaunchMicroseconds,
              std::max(first->workspace, rest->workspace), std::max(first->least_workspace, rest->least_workspace)};
    both.run = [runs = std::array{first->run, rest->run}](const Buffers& buffers, Context& context) {
      for (const auto& run : runs) run(buffers, context);
    };
    keep_better(best, std::move(both), request.workspace_limit);
  }
  if (best) plans.push_back(std::move(*best));
  return nullptr;
}

const Registration kSolver({"implicit_gemm.hopper_filter", Algorithm::kImplicitGemm, Processor::kGpu, plan,
                            kFilterPass | kNeeds, kBiasGradient});

}  // namespace
}  // namespace convprim::wgmma_shared
