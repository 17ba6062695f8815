#include "runtime/device.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "core/error.h"
#include "runtime/cards.h"

namespace convprim {
namespace {

constexpr int kOldestCapability = 75;
constexpr size_t kHostAlignment = 256;  // as on the GPU

// Asking the driver for clock rates takes a millisecond or more, and handles must be cheap.
gpu::Card known_card(int device) {
  static std::mutex mutex;
  static std::map<int, gpu::Card> cards;
  const std::lock_guard lock(mutex);
  if (cards.count(device) == 0) cards.emplace(device, gpu::describe(device));
  return cards[device];
}

// CONVPRIM_CARD names a described card whose kernels this one is to run: it keeps to that card's instructions and
// shared memory, and has its own speeds.
std::unique_ptr<Context> open_card(int device, const gpu::Card& card) {
  DeviceFacts facts = facts_of(card);
  const char* const name = secure_getenv("CONVPRIM_CARD");
  if (name == nullptr || *name == 0) return std::make_unique<Context>(device, facts, card.name.c_str());
  const gpu::Card other = card_named(name);
  // No kernel needs more than Ada's instructions, but for those that are Hopper's alone.
  constexpr int kAda = 89;
  if (other.capability == 90 ? !facts.is_hopper() : std::min(other.capability, kAda) > facts.capability)
    fail(CONVPRIM_STATUS_NO_DEVICE, "CONVPRIM_CARD is ", name, ", whose instructions ", card.name, " lacks");
  facts.capability = other.capability;
  facts.shared_bytes = std::min(facts.shared_bytes, other.shared_bytes);
  return std::make_unique<Context>(device, facts, text(card.name, " as ", name).c_str());
}

}  // namespace

int Context::threads() const { return requested_threads > 0 ? requested_threads : omp_get_max_threads(); }

std::unique_ptr<Context> open_device(int device) {
  const int gpus = device == CONVPRIM_DEVICE_HOST ? 0 : gpu::count();
  if (device == CONVPRIM_DEVICE_AUTO) device = gpus > 0 ? gpu::current() : kHostDevice;
  if (device == kHostDevice) return std::make_unique<Context>(kHostDevice, DeviceFacts{}, "host");
  if (device >= gpus) {
    fail(
        CONVPRIM_STATUS_NO_DEVICE, "device is ", device, ", but ", gpus,
        " GPUs were found: check the NVIDIA driver and that convprim was built with CUDA, or use CONVPRIM_DEVICE_HOST");
  }
  const gpu::Card card = known_card(device);
  if (card.capability < kOldestCapability) {
    fail(CONVPRIM_STATUS_NO_DEVICE, card.name, " has compute capability ", card.capability / 10, ".",
         card.capability % 10, ", but convprim needs 7.5 or later: use CONVPRIM_DEVICE_HOST");
  }
  return open_card(device, card);
}

std::unique_ptr<Context> describe_card(std::string_view name) {
  const gpu::Card card = card_named(name);
  return std::make_unique<Context>(kDescribedDevice, facts_of(card), card.name.c_str());
}

void* allocate(const Context& context, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context.is_gpu()) return gpu::allocate(bytes);
  void* pointer = nullptr;
  if (posix_memalign(&pointer, kHostAlignment, bytes) != 0) {
    fail(CONVPRIM_STATUS_ALLOC_FAILED, "out of memory while allocating ", bytes, " bytes on the host");
  }
  return pointer;
}

void release(const Context& context, void* pointer) {
  if (context.is_gpu()) return gpu::release(pointer);
  std::free(pointer);
}

void copy(const Context& context, void* to, const void* from, size_t bytes) {
  if (context.is_gpu()) return gpu::copy(to, from, bytes, context.stream);
  std::memmove(to, from, bytes);
}

void synchronize(const Context& context) {
  if (context.is_gpu()) gpu::synchronize(context.stream);
}

}  // namespace convprim
