// Finding, describing and selecting a device, and its memory.
#pragma once
#include <string_view>

#include "runtime/context.h"

namespace convprim {

// `device` is an ordinal, CONVPRIM_DEVICE_HOST or CONVPRIM_DEVICE_AUTO.
std::unique_ptr<Context> open_device(int device);
std::unique_ptr<Context> describe_card(std::string_view card);

// Makes the context's GPU current until the scope ends. Refuses a described card, on which nothing runs.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = kHostDevice;  // the GPU to go back to, if any
};

void* allocate(const Context& context, size_t bytes);
void release(const Context& context, void* pointer);
void copy(const Context& context, void* to, const void* from, size_t bytes);
void synchronize(const Context& context);

}  // namespace convprim
