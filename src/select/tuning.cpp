#include "select/tuning.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/error.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/problem_text.h"
#include "select/race.h"

namespace convprim {
namespace {

// Of the candidates that run and pass the test. Null if there is none.
template <class Test>
Candidate* fastest(std::vector<Candidate>& candidates, const Test& test) {
  auto rank = [](const Candidate& candidate) {
    return std::tuple(candidate.plan.microseconds, candidate.plan.loads_library, candidate.outgrows_tensors);
  };
  Candidate* best = nullptr;
  for (Candidate& candidate : candidates)
    if (candidate.status == CONVPRIM_STATUS_SUCCESS && test(candidate) &&
        (best == nullptr || rank(candidate) < rank(*best)))
      best = &candidate;
  return best;
}

const Solver* solver_of(const std::string& kernel) {
  const std::string name = kernel.substr(0, kernel.find('/'));
  for (const Solver& solver : solvers())
    if (name == solver.name) return &solver;
  return nullptr;
}

// The winner's kernel. A solver's variants follow from its model, so a later version may offer others: then its best
// one takes the winner's place.
Candidate* heir_of(const Winner& winner, const Query& query, std::vector<Candidate>& candidates,
                   const std::string& problem) {
  Candidate* heir = fastest(candidates, [&](const Candidate& other) { return other.kernel() == winner.kernel; });
  if (heir != nullptr || !query.kernel.empty() || query.workspace_limit < winner.workspace) return heir;
  const Solver* const solver = solver_of(winner.kernel);
  heir = fastest(candidates, [&](const Candidate& other) { return other.solver == solver; });
  if (query.algorithm == Algorithm::kAuto) {
    log_remark(text("the tuned kernel ", winner.kernel,
                    heir != nullptr ? " gives way to " + heir->kernel() : " is ignored", ": it is no candidate for ",
                    problem));
  }
  return heir;
}

// The search times the convolution alone. For a call that fuses more, or has a prepared filter, the model says how much
// that changes each kernel's time.
class PlainCall {
 public:
  PlainCall(const Query& query, const Problem& problem, const DeviceFacts& device)
      : is_same_(query.epilogue.is_empty() && !query.pooling && !query.fusion && !query.prepares_filter) {
    if (is_same_) return;
    const Query plain{problem, std::nullopt, query.alignment, query.algorithm, query.workspace_limit};
    for (Candidate& candidate : rank_by_estimate(plain, device))
      if (candidate.status == CONVPRIM_STATUS_SUCCESS) plans_.emplace(candidate.kernel(), candidate.plan);
  }

  bool has(const Candidate& candidate) const { return is_same_ || plans_.count(candidate.kernel()) > 0; }
  const Plan& of(const Candidate& candidate) const { return is_same_ ? candidate.plan : plans_.at(candidate.kernel()); }

  // More work adds its estimate to the plain call's time, and less work saves its share.
  double carry_over(double time, const Candidate& candidate) const {
    const double before = of(candidate).microseconds, after = candidate.plan.microseconds;
    return after >= before ? time + (after - before) : time * after / before;
  }

 private:
  bool is_same_;
  std::map<std::string, Plan> plans_;  // by kernel
};

}  // namespace

std::string tuning_key(const Problem& problem) { return problem_arguments(problem) + problem_oddities(problem); }

void Tuning::add(const Findings& more) {
  if (findings_.use_count() > 1) findings_ = std::make_shared<Findings>(*findings_);
  for (const auto& [key, finding] : more) (*findings_)[key] = finding;
}

void Tuning::apply(const Query& query, const DeviceFacts& device, std::vector<Candidate>& candidates) const {
  if (findings_->empty()) return;
  const Problem problem = query.fusion ? query.fusion->resampled(query.problem) : query.problem;
  const auto found = findings_->find(tuning_key(problem));
  if (found == findings_->end()) return;
  const Finding& finding = found->second;
  const PlainCall plain(query, problem, device);

  // The search says nothing about a kernel that needs more workspace than it had, so that one keeps its first place.
  Candidate* const untimed = fastest(candidates, [](const Candidate&) { return true; });
  if (untimed == nullptr || !plain.has(*untimed) || plain.of(*untimed).workspace > finding.workspace_limit) return;

  // No kernel that the search passed over is faster than its algorithm's winner, but that is all that is known of it.
  std::map<Algorithm, double> bounds;
  std::map<Candidate*, double> measured;
  double best = INFINITY;
  for (const Winner& winner : finding.winners) {
    const Solver* const solver = solver_of(winner.kernel);
    const double time = winner.microseconds * finding.threads;  // host plans count one thread's time
    Candidate* const candidate = heir_of(winner, query, candidates, found->first);
    const bool fits = query.workspace_limit >= winner.workspace;  // in less, a kernel takes another time
    if (solver != nullptr && (candidate != nullptr || !fits)) {
      double& bound = bounds.emplace(solver->algorithm, time).first->second;
      bound = std::min(bound, time);
    }
    if (candidate == nullptr || !fits || !plain.has(*candidate)) continue;
    double& own = measured.emplace(candidate, INFINITY).first->second;
    own = std::min(own, plain.carry_over(time, *candidate));
    best = std::min(best, own);
  }
  const auto bound = bounds.find(untimed->solver->algorithm);
  const bool may_be_fastest =
      measured.count(untimed) == 0 && bound != bounds.end() && plain.carry_over(bound->second, *untimed) < best;
  if (measured.empty() || may_be_fastest) return;

  for (Candidate& candidate : candidates) {
    const auto own = measured.find(&candidate);
    const auto rival = bounds.find(candidate.solver->algorithm);
    candidate.measured = own != measured.end();
    double& time = candidate.plan.microseconds;
    time = candidate.measured ? own->second : std::max({time, best, rival != bounds.end() ? rival->second : 0});
  }
}

void learn(Context& context, const Findings& findings) {
  context.state<Tuning>().add(findings);
  context.state<PlanCache>().clear();
}

void forget_tuning(Context& context) {
  context.state<Tuning>() = {};
  context.state<RacedChains>() = {};
  context.state<PlanCache>().clear();
}

}  // namespace convprim
