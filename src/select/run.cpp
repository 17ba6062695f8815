#include "select/run.h"

#include "runtime/device.h"
#include "runtime/shared_library.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/steps.h"

namespace convprim {
namespace {

int alignment_of(const void* pointer, const void* other = nullptr) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | reinterpret_cast<uintptr_t>(other) | kVectorBytes;
  return int(bits & -bits);
}

}  // namespace

void run_convolution(Context& context, Query query, const Tensor& residual, Buffers buffers) {
  const DeviceScope scope(context);
  const bool forward = query.problem.pass == Pass::kForward;
  query.alignment = {alignment_of(buffers.x), alignment_of(buffers.w),
                     alignment_of(buffers.y, forward ? buffers.epilogue.residual : nullptr)};
  auto& cache = context.state<PlanCache>();
  for (;;) {
    try {
      return run_candidate(context, query, cache.best(query, context), residual, buffers);
    } catch (const MissingLibrary& missing) {
      cache.clear();  // the facts now say that it is missing, so no new plan uses it
      const std::vector<Candidate> others = rank_candidates(query, context);
      if (others.empty() || others[0].status != CONVPRIM_STATUS_SUCCESS) throw;
      log_remark(text("another kernel runs, since ", missing.what()));
    }
  }
}

void run_candidate(Context& context, const Query& query, const Candidate& candidate, const Tensor& residual,
                   Buffers buffers) {
  log_call(query, candidate, context.is_gpu());
  if (candidate.plan.workspace > 0) buffers.workspace = aligned_workspace(buffers.workspace);
  if (query.problem.pass == Pass::kForward) match_residual(context, residual, query.problem.y, buffers);
  candidate.plan.run(buffers, context);
}

char* aligned_workspace(void* workspace) {
  return static_cast<char*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
}

}  // namespace convprim
