#include "select/run.h"

#include <utility>

#include "quantized/quantized.h"
#include "runtime/device.h"
#include "runtime/shared_library.h"
#include "select/log.h"
#include "select/plan_cache.h"

namespace convprim {
namespace {

int alignment_of(std::initializer_list<const void*> pointers) {
  uintptr_t bits = kVectorBytes;
  for (const void* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return int(bits & -bits);
}

}  // namespace

Alignment alignment_of(Pass pass, const Buffers& buffers) {
  Alignment alignment{alignment_of({buffers.x}), alignment_of({buffers.w}), alignment_of({buffers.y})};
  const FusionData data = buffers.fusion != nullptr ? *buffers.fusion : FusionData();
  alignment.output(pass) =
      alignment_of({buffers.output(pass), buffers.epilogue.residual, data.preactivation, data.saved, data.norm_input});
  return alignment;
}

void run_convolution(Context& context, Query query, Buffers buffers) {
  const DeviceScope scope(context);
  [[maybe_unused]] const Alignment queried = std::exchange(query.alignment, alignment_of(query.problem.pass, buffers));
  auto& cache = context.state<PlanCache>();
  for (;;) {
    try {
#ifdef CONVPRIM_WITH_CUDA
      if (context.is_gpu() && query.kernel.empty() && query.alignment.is_below(queried))
        return run_unaligned(context, query, queried, buffers);
#endif
      return run_candidate(context, query, cache.best(query, context), buffers);
    } catch (const MissingLibrary& missing) {
      cache.clear();  // the facts now say that it is missing, so no new plan uses it
      const std::vector<Candidate> others = rank_candidates(query, context);
      if (others.empty() || others[0].status != CONVPRIM_STATUS_SUCCESS) throw;
      log_remark(text("another kernel runs, since ", missing.what()));
    }
  }
}

void run_candidate(Context& context, const Query& query, const Candidate& candidate, Buffers buffers) {
  log_call(query, candidate, context.is_gpu());
  if (candidate.plan.workspace > 0) buffers.workspace = aligned_workspace(buffers.workspace);
  quantized::clear_largest(context, buffers.requantization.largest);
  candidate.plan.run(buffers, context);
}

char* aligned_workspace(void* workspace) {
  return static_cast<char*>(workspace) + -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
}

}  // namespace convprim
