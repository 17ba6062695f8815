#include "runtime/device.h"

#include <omp.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "core/error.h"
#include "runtime/gpu.h"

namespace convprim {
namespace {

constexpr int kOldestCapability = 75;
constexpr double kCopyEfficiency = 0.9;  // of the memory's pin rate
constexpr size_t kHostAlignment = 256;   // as on the GPU

DeviceFacts facts_of(const gpu::Card& card) {
  // Operations per cycle of a multiprocessor. Data-centre cards have a minor number of 0, but for the consumer 12.0.
  const bool data_centre = card.capability % 10 == 0 && card.capability < 120, ampere = card.capability < 90;
  const double float_operations = card.capability <= 80 ? 128 : 256;
  const double double_operations = data_centre ? float_operations / 2 : 4;
  const double tensor_operations = !data_centre ? 512 : ampere ? 2048 : 4096;

  DeviceFacts facts;
  facts.name = card.name;
  facts.capability = card.capability;
  facts.multiprocessors = card.multiprocessors;
  facts.shared_bytes = card.shared_bytes;
  facts.l2_bytes = card.l2_bytes;
  facts.cycles_per_us = card.clock_khz * 1e-3;
  facts.bytes_per_us = kCopyEfficiency * 2 * card.memory_clock_khz * 1e-3 * card.memory_bus_bits / 8;
  const double cycles = facts.cycles_per_us * card.multiprocessors;
  facts.float_rate = cycles * float_operations;
  facts.double_rate = cycles * double_operations;
  facts.tensor_rate = cycles * tensor_operations;
  return facts;
}

// Asking the driver for clock rates takes a millisecond or more, and handles must be cheap.
gpu::Card known_card(int device) {
  static std::mutex mutex;
  static std::map<int, gpu::Card> cards;
  const std::lock_guard lock(mutex);
  if (cards.count(device) == 0) cards.emplace(device, gpu::describe(device));
  return cards[device];
}

}  // namespace

int Context::threads() const { return requested_threads > 0 ? requested_threads : omp_get_max_threads(); }

std::unique_ptr<Context> open_device(int device) {
  const int gpus = device == CONVPRIM_DEVICE_HOST ? 0 : gpu::count();
  if (device == CONVPRIM_DEVICE_AUTO) device = gpus > 0 ? gpu::current() : kHostDevice;
  if (device == kHostDevice) return std::make_unique<Context>(kHostDevice, DeviceFacts{});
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
  return std::make_unique<Context>(device, facts_of(card));
}

std::unique_ptr<Context> describe_card(std::string_view card) {
  const std::pair<std::string_view, gpu::Card> cards[] = {
      {"h100", {"NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, 50 << 20, 1980000, 2619000, 5120}},
      {"a100", {"NVIDIA A100-SXM4-80GB", 80, 108, 163 << 10, 40 << 20, 1410000, 1593000, 5120}},
      {"rtx4090", {"NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, 72 << 20, 2520000, 10501000, 384}}};
  for (const auto& [name, description] : cards)
    if (name == card) return std::make_unique<Context>(kDescribedDevice, facts_of(description));
  fail(CONVPRIM_STATUS_BAD_PARAM, "card is \"", card, "\", but the known cards are h100, a100 and rtx4090");
}

DeviceScope::DeviceScope(const Context& context) {
  if (context.device() == kDescribedDevice) {
    fail(CONVPRIM_STATUS_NO_DEVICE, "handle only describes an ", context.facts.name,
         ": run on one from convprimCreate");
  }
  if (!context.is_gpu()) return;
  const int current = gpu::current();
  gpu::make_current(context.device());  // even if it is current: a new thread has no CUDA context until then
  if (current != context.device()) previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ != kHostDevice) gpu::restore_current(previous_);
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
