#include "select/race.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "runtime/device.h"
#include "runtime/shared_library.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/run.h"
#include "select/search.h"
#include "select/stopwatch.h"

namespace convprim {
namespace {

void log_time(const Runner& runner, double microseconds) {
  char times[96];
  std::snprintf(times, sizeof times, " took %.1f us, and was estimated at %.1f", microseconds, runner.estimate);
  log_remark(runner.kernel + times);
}

}  // namespace

bool can_race([[maybe_unused]] const Context& context) {
#ifdef CONVPRIM_WITH_CUDA
  return context.is_gpu() && !is_capturing(context);
#else
  return false;
#endif
}

Fastest race(Context& context, const std::vector<Runner>& runners) {
  constexpr size_t kMostRunners = 24;
  constexpr double kHopeless = 1.7, kNear = 1.015;
  Fastest fastest{0, INFINITY};
  double best_score = INFINITY;
  for (size_t i = 0; i < std::min(runners.size(), kMostRunners); ++i) {
    if (i > 0 && runners[i].estimate > kHopeless * std::max(runners[0].estimate, fastest.microseconds)) break;
    try {
      const double time = measure(context, runners[i].run);
      if (is_logging()) log_time(runners[i], time);
      const double score = time * (i > 0 ? kNear : 1) * (runners[i].outgrows_tensors ? kWorthwhileGain : 1);
      if (score >= best_score) continue;
      best_score = score;
      fastest = {i, time};
    } catch (const MissingLibrary& error) {
      log_remark(text(runners[i].kernel, " is not timed: ", error.what()));
    }
  }
  return fastest;
}

void race_convolution(Context& context, Query query, Buffers buffers) {
  const DeviceScope scope(context);
  if (!can_race(context) || alignment_of(query.problem.pass, buffers).is_below(query.alignment)) return;
  const size_t limit = std::exchange(query.workspace_limit, kNoLimit);
  std::vector<Candidate> candidates = rank_candidates(query, context);
  auto is_out = [&](const Candidate& candidate) {
    return candidate.status != CONVPRIM_STATUS_SUCCESS || candidate.plan.workspace > limit;
  };
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_out), candidates.end());
  buffers.workspace = aligned_workspace(buffers.workspace);
  std::vector<Runner> runners;
  runners.reserve(candidates.size());
  for (const Candidate& candidate : candidates)
    runners.push_back({candidate.kernel(), candidate.plan.microseconds, [&] { candidate.plan.run(buffers, context); },
                       candidate.outgrows_tensors});
  const Fastest fastest = race(context, runners);
  if (std::isinf(fastest.microseconds)) return;
  Candidate& winner = candidates[fastest.index];
  winner.plan.microseconds = fastest.microseconds;
  winner.measured = true;
  context.state<PlanCache>().replace(query, std::move(winner));
}

}  // namespace convprim
