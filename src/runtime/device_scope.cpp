#include "core/error.h"
#include "runtime/device.h"
#include "runtime/gpu.h"

namespace convprim {
namespace {

struct CudaContext {
  void* chosen = nullptr;
};

}  // namespace

DeviceScope::DeviceScope(Context& context) {
  if (context.device() == kDescribedDevice) {
    fail(CONVPRIM_STATUS_NO_DEVICE, "handle only describes an ", context.name(), ": run on one from convprimCreate");
  }
  if (!context.is_gpu()) return;
  previous_ = gpu::current_context();
  void*& chosen = context.state<CudaContext>().chosen;
  if (chosen == nullptr) {
    if (previous_ == nullptr || gpu::current() != context.device()) gpu::enter_primary_context(context.device());
    chosen = gpu::current_context();
  }
  has_switched_ = chosen != previous_;
  if (has_switched_) gpu::set_current_context(chosen);
}

DeviceScope::~DeviceScope() {
  if (has_switched_) gpu::set_current_context(previous_);
}

bool has_cuda_context(Context& context) { return context.state<CudaContext>().chosen != nullptr; }

}  // namespace convprim
