// direct.pooled, for both devices.
#include "direct/pooled.h"

#include "core/solver.h"
#include "cpu/parallel.h"

namespace convprim::direct {
namespace {

void run_pooled_on_host(const Pooled& pooled, const Buffers& buffers, Context& context) {
  with_type(pooled.problem.type(), [&](auto zero) {
    using T = decltype(zero);
    const auto epilogue = buffers.epilogue.as<Accumulator<T>>();
    cpu::parallel_for(context, pooled.fused.pooled.elements(), [&](int64_t index) {
      pooled.compute(index, static_cast<const T*>(buffers.x), static_cast<const T*>(buffers.w),
                     static_cast<T*>(buffers.y), epilogue);
    });
  });
}

template <auto kRun>
Refusal plan(const Request& request, std::vector<Plan>& plans) {
  // Every multiply-add waits for two loads, and on a GPU few of those are coalesced.
  constexpr double kHostTermsPerMicrosecond = 500, kTermsPerCycleAndMultiprocessor = 0.5, kCyclesPerTerm = 100;
  if (request.pooling == nullptr) return "is only for a fused call with pooling";
  const Pooled pooled(request.problem, *request.pooling);
  const DeviceFacts& device = request.device;
  auto terms_each = double(request.problem.taps()) * double(request.problem.group_channels() + 8);
  for (const Axis& axis : pooled.fused.pooling.axes) terms_each *= double(axis.taps);
  const double terms = terms_each * double(pooled.fused.pooled.elements());

  Plan& plan = plans.emplace_back();
  plan.microseconds = terms / kHostTermsPerMicrosecond;
  if (device.is_gpu()) {
    const double cycles =
        terms_each * kCyclesPerTerm + terms / (kTermsPerCycleAndMultiprocessor * device.multiprocessors);
    plan.microseconds = kLaunchMicroseconds + cycles / device.cycles_per_us;
  }
  plan.run = [pooled](const Buffers& buffers, Context& context) { kRun(pooled, buffers, context); };
  return nullptr;
}

const Registration kOnHost({"direct.pooled", Algorithm::kDirect, Processor::kHost, plan<run_pooled_on_host>, kNothing,
                            kPooling});
#ifdef CONVPRIM_WITH_CUDA
const Registration kOnGpu({"direct.pooled", Algorithm::kDirect, Processor::kGpu, plan<run_pooled_on_gpu>, kNothing,
                           kPooling});
#endif

}  // namespace
}  // namespace convprim::direct
