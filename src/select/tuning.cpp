#include "select/tuning.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <mutex>

#include "core/error.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/problem_text.h"
#include "select/tuning_file.h"

namespace convprim {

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

  std::map<Algorithm, double> measured;
  double fastest = INFINITY;
  for (const Winner& winner : finding.winners) {
    const auto candidate = std::find_if(candidates.begin(), candidates.end(), [&](const Candidate& other) {
      return other.refusal == nullptr && other.kernel() == winner.kernel;
    });
    if (candidate == candidates.end()) {
      const bool sees_all = query.algorithm == Algorithm::kAuto && query.kernel.empty();
      if (sees_all && query.workspace_limit >= winner.workspace)
        log_remark(text("the tuned kernel ", winner.kernel, " is ignored: it is no candidate for ", found->first));
      continue;
    }
    // In less workspace than it was timed in, a kernel takes another time.
    if (candidate->status != CONVPRIM_STATUS_SUCCESS || query.workspace_limit < winner.workspace) continue;
    candidate->measured = true;
    candidate->plan.microseconds = winner.microseconds * finding.threads;  // host plans count one thread's time
    measured[candidate->solver->algorithm] = candidate->plan.microseconds;
    fastest = std::min(fastest, candidate->plan.microseconds);
  }
  if (measured.empty()) return;
  for (Candidate& candidate : candidates) {
    if (candidate.measured || candidate.plan.least_workspace > finding.workspace_limit) continue;
    const auto rival = measured.find(candidate.solver->algorithm);
    candidate.plan.microseconds =
        std::max(candidate.plan.microseconds, rival != measured.end() ? rival->second : fastest);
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

void adopt_environment_tuning(Context& context) {
  const char* const path = secure_getenv("CONVPRIM_TUNING");
  if (path == nullptr || *path == '\0') return;
  static std::mutex mutex;
  static std::map<std::pair<std::string, std::string>, Tuning> read;
  const std::lock_guard lock(mutex);
  const std::pair key(std::string(path), context.facts.name);
  if (read.count(key) == 0) {
    Tuning tuning;
    try {
      // The file may be one that `convprim tune` has yet to write.
      if (tuning_file_exists(path)) {
        tuning.add(read_tuning_file(path, context.facts.name));
      } else {
        log_remark(text("CONVPRIM_TUNING names ", path, ", which does not exist"));
      }
    } catch (const Error& error) {
      fail(error.status(), "CONVPRIM_TUNING: ", error.what());
    }
    read.emplace(key, tuning);
  }
  context.state<Tuning>().share(read.at(key));
  context.state<PlanCache>().clear();
}

}  // namespace convprim
