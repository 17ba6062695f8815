// The C API: what the cost model knows of a device.
#include <cstdio>

#include "api/descriptors.h"

using namespace convprim;

convprimStatus_t convprimGetDeviceProperties(convprimHandle_t handle, convprimDeviceProperties_t* properties) {
  return guarded([&] {
    constexpr double kMicrosecondsPerSecond = 1e6;
    const Context& context = context_of(handle);
    const DeviceFacts& facts = context.facts;
    non_null(properties, "properties") = {{},
                                          facts.capability,
                                          facts.multiprocessors,
                                          size_t(facts.shared_bytes),
                                          size_t(facts.l2_bytes),
                                          facts.bytes_per_us * kMicrosecondsPerSecond,
                                          facts.float_rate * kMicrosecondsPerSecond,
                                          facts.double_rate * kMicrosecondsPerSecond,
                                          facts.tensor_rate * kMicrosecondsPerSecond};
    std::snprintf(properties->name, sizeof properties->name, "%s", context.name());
  });
}
