// The C API: versions, the log, handles and memory.
#include <cstring>

#include "api/descriptors.h"
#include "api/tuning_file.h"
#include "cpu/team.h"
#include "runtime/device.h"
#include "select/log.h"

using namespace convprim;

namespace {

convprimHandle_t new_handle(std::unique_ptr<Context> context) {
  adopt_environment_tuning(*context);
  return new convprimHandle{std::move(context)};
}

}  // namespace

int convprimGetVersion() { return CONVPRIM_VERSION; }

const char* convprimGetErrorString(convprimStatus_t status) {
  static constexpr const char* kNames[] = {"CONVPRIM_STATUS_SUCCESS",          "CONVPRIM_STATUS_BAD_PARAM",
                                           "CONVPRIM_STATUS_NOT_SUPPORTED",    "CONVPRIM_STATUS_WORKSPACE_TOO_SMALL",
                                           "CONVPRIM_STATUS_ALLOC_FAILED",     "CONVPRIM_STATUS_NO_DEVICE",
                                           "CONVPRIM_STATUS_EXECUTION_FAILED", "CONVPRIM_STATUS_INTERNAL_ERROR"};
  return unsigned(status) < std::size(kNames) ? kNames[status] : "an unknown status";
}

convprimStatus_t convprimSetLogCallback(convprimLogCallback_t callback, void* user) {
  return guarded([&] { set_log_callback(callback, user); });
}

convprimStatus_t convprimLogRemark(const char* remark) {
  return guarded([&] {
    require(std::strchr(&non_null(remark, "remark"), '\n') == nullptr, "remark has more than one line");
    if (is_logging()) log_remark(remark);
  });
}

convprimStatus_t convprimCreate(convprimHandle_t* handle, int device) {
  return guarded([&] {
    non_null(handle, "handle");
    require(device >= CONVPRIM_DEVICE_AUTO, "device is ", device,
            ", but must be a CUDA ordinal, CONVPRIM_DEVICE_HOST or CONVPRIM_DEVICE_AUTO");
    *handle = new_handle(open_device(device));
  });
}

convprimStatus_t convprimCreateForCard(convprimHandle_t* handle, const char* card) {
  return guarded([&] {
    non_null(handle, "handle");
    non_null(card, "card");
    *handle = new_handle(describe_card(card));
  });
}

convprimStatus_t convprimDestroy(convprimHandle_t handle) {
  return guarded([&] {
    const std::unique_ptr<convprimHandle> owner(handle);
    if (handle == nullptr || !has_cuda_context(*handle->context)) return;
    const DeviceScope scope(*handle->context);  // cuBLAS and cuFFT free their memory on the current GPU
    handle->context.reset();
  });
}

convprimStatus_t convprimGetDevice(convprimHandle_t handle, int* device) {
  return guarded([&] {
    const Context& context = context_of(handle);
    if (context.device() == kDescribedDevice) fail(CONVPRIM_STATUS_NO_DEVICE, "handle only describes a card");
    non_null(device, "device") = context.device();
  });
}

convprimStatus_t convprimSetStream(convprimHandle_t handle, void* cudaStream) {
  return guarded([&] { context_of(handle).stream = cudaStream; });
}

convprimStatus_t convprimGetStream(convprimHandle_t handle, void** cudaStream) {
  return guarded([&] { non_null(cudaStream, "cudaStream") = context_of(handle).stream; });
}

convprimStatus_t convprimSetHostThreads(convprimHandle_t handle, int threads) {
  return guarded([&] {
    constexpr int kMaxThreads = 1024;
    require(threads >= 0 && threads <= kMaxThreads, "threads is ", threads, ", but must be from 0 to ", kMaxThreads);
    context_of(handle).requested_threads = threads;
  });
}

convprimStatus_t convprimSetHostThreadPool(convprimParallelFor_t parallelFor, void* pool) {
  return guarded([&] { cpu::borrow_threads(parallelFor, pool); });
}

convprimStatus_t convprimGetHostThreads(convprimHandle_t handle, int* threads) {
  return guarded([&] { non_null(threads, "threads") = context_of(handle).threads(); });
}

convprimStatus_t convprimMalloc(convprimHandle_t handle, void** pointer, size_t bytes) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    non_null(pointer, "pointer");
    *pointer = allocate(context_of(handle), bytes);
  });
}

convprimStatus_t convprimFree(convprimHandle_t handle, void* pointer) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    release(context_of(handle), pointer);
  });
}

convprimStatus_t convprimMemcpy(convprimHandle_t handle, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    if (bytes == 0) return;
    require(to != nullptr && from != nullptr, to == nullptr ? "to" : "from", " is null, but bytes is ", bytes);
    if (context_of(handle).is_gpu()) {
      const auto first = reinterpret_cast<uintptr_t>(to), second = reinterpret_cast<uintptr_t>(from);
      if (first == second) return synchronize(context_of(handle));
      require(std::max(first, second) - std::min(first, second) >= bytes,
              "to and from overlap, which a GPU cannot copy");
    }
    copy(context_of(handle), to, from, bytes);
  });
}

convprimStatus_t convprimSynchronize(convprimHandle_t handle) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    synchronize(context_of(handle));
  });
}
