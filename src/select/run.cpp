#include "select/run.h"

#include "runtime/device.h"
#include "runtime/shared_library.h"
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
  if (query.workspace_limit >= kWorkspaceAlignment) {
    buffers.workspace += -reinterpret_cast<uintptr_t>(buffers.workspace) % kWorkspaceAlignment;
  }

  auto& cache = context.state<PlanCache>();
  for (;;) {
    const Candidate& candidate = cache.best(query, context.facts);
    Buffers step = buffers;
    if (forward) match_residual(context, residual, query.problem.y, step);
    try {
      return candidate.plan.run(step, context);
    } catch (const MissingLibrary&) {
      cache.clear();  // the facts now say that it is missing, so no new plan uses it
      if (query.algorithm != Algorithm::kAuto) throw;
    }
  }
}

}  // namespace convprim
