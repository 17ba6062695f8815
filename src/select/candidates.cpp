#include "select/candidates.h"

#include <algorithm>
#include <tuple>

#include "core/error.h"
#include "select/prepared.h"
#include "select/steps.h"
#include "select/tuning.h"

namespace convprim {
namespace {

// Whatever the address, this much of a workspace is set aside for aligning it, so the address decides nothing.
size_t usable_bytes(size_t bytes) { return std::min(kNoLimit, bytes - std::min(bytes, kWorkspaceAlignment)); }
size_t callers_bytes(size_t usable) { return usable == 0 ? 0 : usable + kWorkspaceAlignment; }

bool is_asked(const Solver& solver, const Query& query, const DeviceFacts& device) {
  return (solver.processor == Processor::kGpu) == device.is_gpu() &&
         ((solver.needs & kEightBitData) == 0 || query.problem.is_quantized()) &&
         (query.algorithm == Algorithm::kAuto || query.algorithm == solver.algorithm) &&
         (query.kernel.empty() || query.kernel.substr(0, query.kernel.find('/')) == solver.name);
}

// Winograd rounds more than the other kernels, and odd data slows it. So it must be this much faster than they are.
double required_gain(const Candidate& candidate) {
  constexpr double kWinogradGain = 1.1;
  return candidate.solver->name == std::string_view("fft.hopper_winograd") ? kWinogradGain : 1;
}

// A plan that falls short of its required gain gets an estimate just above that of the best other one.
void demote_small_gains(std::vector<Candidate>& candidates) {
  double best = INFINITY;
  for (const Candidate& candidate : candidates) {
    if (candidate.status == CONVPRIM_STATUS_SUCCESS && required_gain(candidate) == 1)
      best = std::min(best, candidate.plan.microseconds);
  }
  for (Candidate& candidate : candidates) {
    double& microseconds = candidate.plan.microseconds;
    if (microseconds <= best && required_gain(candidate) * microseconds > best)
      microseconds = std::nextafter(best, INFINITY);
  }
}

// A plan that gains less than kWorthwhileGain by a library or a large workspace gets the estimate of the one that does
// without, and loses the tie.
class NearTies {
 public:
  // No slower plan can come first.
  double time_to_beat() const { return frugal_; }

  void add(const Candidate& running) {
    if (running.plan.loads_library) return;
    const double microseconds = required_gain(running) * running.plan.microseconds;
    own_ = std::min(own_, microseconds);
    if (!running.outgrows_tensors) frugal_ = std::min(frugal_, microseconds);
  }

  void level(Candidate& candidate) const {
    double& microseconds = candidate.plan.microseconds;
    auto level_with = [&](double other) {
      if (microseconds < other && kWorthwhileGain * microseconds > other) microseconds = other;
    };
    if (candidate.plan.loads_library) level_with(own_);
    if (candidate.plan.loads_library || candidate.outgrows_tensors) level_with(frugal_);
  }

 private:
  double own_ = INFINITY, frugal_ = INFINITY;  // the least time with no library, and with a small workspace as well
};

enum class Wanted { kAll, kBest };

std::vector<Candidate> gather(const Query& query, const DeviceFacts& device, Wanted wanted) {
  Request request{query.problem,
                  device,
                  query.alignment,
                  usable_bytes(query.workspace_limit),
                  query.pooling ? &*query.pooling : nullptr,
                  query.prepares_filter,
                  INFINITY,
                  query.fusion ? &*query.fusion : nullptr,
                  query.epilogue};
  const bool one_variant = query.kernel.find('/') != std::string_view::npos;
  std::vector<Candidate> candidates;
  std::vector<Plan> plans;
  candidates.reserve(4 * solvers().size());
  plans.reserve(2 * solvers().size());
  NearTies ties;
  for (const Solver& solver : solvers()) {
    if (!is_asked(solver, query, device)) continue;
    if (wanted == Wanted::kBest) request.microseconds_to_beat = ties.time_to_beat();
    plans.clear();
    const Refusal refusal = (query.prepares_filter ? plan_prepared : plan_with_steps)(solver, request, plans);
    if (plans.empty() && std::isinf(request.microseconds_to_beat)) {
      candidates.push_back(
          {&solver, CONVPRIM_STATUS_NOT_SUPPORTED, refusal ? refusal : "has no kernel that fits", Plan{{}, INFINITY}});
      continue;
    }
    for (Plan& plan : plans) {
      const bool fits = plan.workspace <= request.workspace_limit;
      if (fits && wanted == Wanted::kBest && plan.microseconds > ties.time_to_beat()) continue;
      const bool outgrows_tensors = double(plan.workspace) > query.problem.bytes();
      plan.workspace = callers_bytes(plan.workspace);
      plan.least_workspace = callers_bytes(plan.least_workspace);
      candidates.push_back({&solver, fits ? CONVPRIM_STATUS_SUCCESS : CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, nullptr,
                            std::move(plan), outgrows_tensors});
      if (one_variant && candidates.back().kernel() != query.kernel) {
        candidates.pop_back();
      } else if (fits) {
        ties.add(candidates.back());
      }
    }
  }
  for (Candidate& candidate : candidates) ties.level(candidate);
  demote_small_gains(candidates);
  return candidates;
}

bool ranks_before(const Candidate& a, const Candidate& b) {
  auto key = [](const Candidate& candidate) {
    const bool runs = candidate.status == CONVPRIM_STATUS_SUCCESS;
    return std::tuple(candidate.refusal != nullptr, runs ? 0 : candidate.plan.least_workspace, !runs,
                      candidate.plan.microseconds, !candidate.measured, candidate.plan.loads_library,
                      candidate.outgrows_tensors);
  };
  return key(a) < key(b);
}

}  // namespace

std::string Candidate::kernel() const { return text(solver->name, plan.variant.empty() ? "" : "/", plan.variant); }

std::string Candidate::reason() const {
  if (status == CONVPRIM_STATUS_SUCCESS) return {};
  if (refusal != nullptr) return text(solver->name, " ", refusal);
  return text(kernel(), " needs a workspace of at least ", plan.least_workspace, " bytes");
}

std::vector<Candidate> rank_candidates(const Query& query, Context& context) {
  std::vector<Candidate> candidates = gather(query, context.facts, Wanted::kAll);
  context.state<Tuning>().apply(query, context.facts, candidates);
  std::stable_sort(candidates.begin(), candidates.end(), ranks_before);
  return candidates;
}

std::vector<Candidate> rank_by_estimate(const Query& query, const DeviceFacts& device) {
  std::vector<Candidate> candidates = gather(query, device, Wanted::kAll);
  std::stable_sort(candidates.begin(), candidates.end(), ranks_before);
  return candidates;
}

Candidate best_candidate(const Query& query, Context& context) {
  const DeviceFacts& device = context.facts;
  const Tuning& tuning = context.state<Tuning>();
  std::vector<Candidate> candidates = gather(query, device, tuning.findings().empty() ? Wanted::kBest : Wanted::kAll);
  tuning.apply(query, device, candidates);
  if (candidates.empty()) {
    if (query.kernel.empty()) fail(CONVPRIM_STATUS_NOT_SUPPORTED, "this build has no such kernel for ", context.name());
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, "conv names the kernel \"", query.kernel,
         "\", which is no candidate for this problem and algorithm: see convprimListConvolutionKernels");
  }
  Candidate& best = *std::min_element(candidates.begin(), candidates.end(), ranks_before);
  if (best.status == CONVPRIM_STATUS_SUCCESS) return std::move(best);
  if (best.refusal == nullptr)
    fail(best.status, "workspace has ", query.workspace_limit, " bytes, but ", best.reason());
  std::string reasons;
  for (const Candidate& candidate : candidates) reasons += text(reasons.empty() ? "" : "; ", candidate.reason());
  fail(best.status, reasons);
}

}  // namespace convprim
