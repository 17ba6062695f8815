#include "device.h"

#include <climits>

namespace bench {

char* Device::Arena::reserve(const Handle& handle, size_t bytes) {
  constexpr size_t kGranule = size_t(256) << 20;  // so that a whole run allocates a few times
  if (bytes > capacity) {
    memory.reset();
    capacity = filled = 0;
    const size_t rounded = std::max(bytes, (bytes + kGranule - 1) / kGranule * kGranule);
    void* pointer = nullptr;
    check(convprimMalloc(handle.get(), &pointer, rounded));
    memory.reset(pointer, [handle](void* data) { convprimFree(handle.get(), data); });
    capacity = rounded;
  }
  return static_cast<char*>(memory.get());
}

const char* Device::random_data(convprimDataType_t type, size_t bytes) {
  Arena& arena = random_.at(type);
  char* data = arena.reserve(handle_, bytes);
  if (bytes > arena.filled) {
    fill(type, data, int64_t(arena.filled / element_bytes(type)), int64_t(bytes / element_bytes(type)));
    arena.filled = bytes;
  }
  return data;
}

Handle open_handle(const std::string& device, const std::string& others) {
  const std::string name = lower(trim(device));
  int64_t ordinal = CONVPRIM_DEVICE_AUTO;
  if (name == "host" || name == "cpu") {
    ordinal = CONVPRIM_DEVICE_HOST;
  } else if (name == "gpu" || name == "cuda") {
    ordinal = 0;
  } else if (name != "auto") {
    const std::string digits = name.rfind("cuda:", 0) == 0 ? name.substr(name.find(':') + 1) : name;
    if (digits.empty() || digits.find_first_not_of("0123456789") != std::string::npos)
      throw std::runtime_error(quote(device) + " is not auto, host" + others + " or a GPU's number");
    ordinal = std::min<int64_t>(parse_integer(digits), INT_MAX);
  }
  convprimHandle_t handle = nullptr;
  check(convprimCreate(&handle, int(ordinal)));
  return {handle, convprimDestroy};
}

std::unique_ptr<Device> open_device(const std::string& device) {
  Handle handle = open_handle(device);
#ifdef CONVPRIM_WITH_CUDA
  int ordinal = 0;
  check(convprimGetDevice(handle.get(), &ordinal));
  if (ordinal != CONVPRIM_DEVICE_HOST) return make_gpu_device(std::move(handle), ordinal);
#endif
  return make_host_device(std::move(handle));
}

}  // namespace bench
