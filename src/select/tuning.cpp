#include "select/tuning.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/problem_text.h"

namespace convprim {
namespace {

// Of the candidates that run and pass the test. Null if there is none.
template <class Test>
Candidate* fastest(std::vector<Candidate>& candidates, const Test& test) {
  auto rank = [](const Candidate& candidate) {
    return std::pair(candidate.plan.microseconds, candidate.plan.loads_library);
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

}  // namespace

std::string tuning_key(const Problem& problem) { return problem_arguments(problem) + problem_oddities(problem); }

void Tuning::add(const Findings& more) {
  if (findings_.use_count() > 1) findings_ = std::make_shared<Findings>(*findings_);
  for (const auto& [key, finding] : more) (*findings_)[key] = finding;
}

void Tuning::apply(const Query& query, std::vector<Candidate>& candidates) const {
  if (findings_->empty() || query.pooling || query.fusion || query.prepares_filter) return;
  const auto found = findings_->find(tuning_key(query.problem));
  if (found == findings_->end()) return;
  const Finding& finding = found->second;

  // The search says nothing about a kernel that needs more workspace than it had, so that one keeps its first place.
  Candidate* const untimed = fastest(candidates, [](const Candidate&) { return true; });
  if (untimed == nullptr || untimed->plan.workspace > finding.workspace_limit) return;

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
    if (candidate == nullptr || !fits) continue;
    double& own = measured.emplace(candidate, INFINITY).first->second;
    own = std::min(own, time + (query.has_epilogue ? candidate->plan.epilogue_microseconds : 0));
    best = std::min(best, own);
  }
  const auto bound = bounds.find(untimed->solver->algorithm);
  const bool may_be_fastest = measured.count(untimed) == 0 && bound != bounds.end() && bound->second < best;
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
  context.state<PlanCache>().clear();
}

}  // namespace convprim
