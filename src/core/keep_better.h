// The choice among several ways to run what is offered as one plan.
#pragma once
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/solver.h"

namespace convprim {

// Keeps the fastest within the limit, or else the smallest. The plan runs in any workspace that one of them runs in.
template <class Candidate>
void keep_better(std::optional<Candidate>& best, Candidate other, size_t limit) {
  if (std::isinf(other.microseconds)) return;
  auto rank = [limit](const Candidate& c) { return std::pair(c.workspace > limit ? c.workspace : 0, c.microseconds); };
  const size_t least = std::min(other.least_workspace, best ? best->least_workspace : kNoLimit);
  if (!best || rank(other) < rank(*best)) best = std::move(other);
  best->least_workspace = least;
}

// The one of `plans` that keep_better keeps, if any.
inline std::optional<Plan> best_of(std::vector<Plan> plans, size_t limit) {
  std::optional<Plan> best;
  for (Plan& plan : plans) keep_better(best, std::move(plan), limit);
  return best;
}

}  // namespace convprim
