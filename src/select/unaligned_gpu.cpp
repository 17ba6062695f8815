// The size query plans for aligned pointers. At others, a part that a kernel would have fused may have to be a step,
// whose copy the caller's workspace has no room for. The handle then lends the least workspace that will do.
#include "core/error.h"
#include "runtime/scratch.h"
#include "select/plan_cache.h"
#include "select/run.h"

namespace convprim {
namespace {

const Candidate* best_that_fits(Context& context, const Query& query) try {
  return &context.state<PlanCache>().best(query, context);
} catch (const Error& error) {
  if (error.status() != CONVPRIM_STATUS_WORKSPACE_TOO_SMALL) throw;
  return nullptr;
}

}  // namespace

void run_unaligned(Context& context, Query query, Alignment queried, Buffers buffers) {
  if (const Candidate* const best = best_that_fits(context, query))
    return run_candidate(context, query, *best, buffers);
  auto& cache = context.state<PlanCache>();
  Query aligned = query;
  aligned.alignment = queried;
  cache.best(aligned, context);  // throws if the workspace is too small at any pointers
  query.workspace_limit = rank_candidates(query, context).at(0).plan.least_workspace;
  const StreamScratch loan(context, query.workspace_limit);
  buffers.workspace = static_cast<char*>(loan.data());
  run_candidate(context, query, cache.best(query, context), buffers);
}

}  // namespace convprim
