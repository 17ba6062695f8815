// Finding, describing and selecting a device, and its memory.
#pragma once
#include <memory>
#include <string_view>

#include "runtime/context.h"

namespace convprim {

// `device` is an ordinal, CONVPRIM_DEVICE_HOST or CONVPRIM_DEVICE_AUTO.
std::unique_ptr<Context> open_device(int device);
std::unique_ptr<Context> describe_card(std::string_view name);

// Makes the handle's CUDA context current until the scope ends, and then the caller's again. Refuses a described card,
// on which nothing runs.
//
// A handle's first scope chooses its CUDA context: the current one if that is on the handle's GPU, else that GPU's
// primary one. The choice stays, because kernels, cuBLAS and cuFFT are set up for one context.
class DeviceScope {
 public:
  explicit DeviceScope(Context& context);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void* previous_ = nullptr;
  bool has_switched_ = false;
};

// Whether the handle has been in a DeviceScope on a GPU, and so may hold memory there.
bool has_cuda_context(Context& context);

void* allocate(const Context& context, size_t bytes);
void release(const Context& context, void* pointer);
void copy(const Context& context, void* to, const void* from, size_t bytes);
void synchronize(const Context& context);

}  // namespace convprim
