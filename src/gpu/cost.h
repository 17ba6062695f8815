// The terms that the GPU's cost models share. Each model counts its own cycles and bytes, and has its own constants.
#pragma once
#include <algorithm>

#include "core/arithmetic.h"
#include "core/device_facts.h"

namespace convprim {

// How many blocks the busiest multiprocessor runs.
inline double waves_of(const DeviceFacts& device, int64_t blocks) {
  return double(ceil_div(blocks, device.multiprocessors));
}

// How many multiprocessors clusters of up to eight blocks can use. A cluster lies within a group of them, and large
// ones leave some of each group idle.
inline int usable_multiprocessors(const DeviceFacts& device, int cluster) {
  constexpr int kPercent[] = {0, 100, 100, 88, 92, 92, 78, 92, 86};
  return std::max(device.multiprocessors * kPercent[cluster] / 100, 1);
}

// The cycles in which one multiprocessor's tensor cores do so many 16-bit operations.
inline double tensor_cycles(const DeviceFacts& device, double operations) {
  return operations * device.multiprocessors * device.cycles_per_us / device.tensor_rate;
}

// How many times as long a product takes as on an H100, in cycles.
inline double tensor_slowness(const DeviceFacts& device) {
  constexpr double kH100Operations = 4096;
  return tensor_cycles(device, kH100Operations);
}

// The cycles in which so many bytes pass between the whole card and its memory.
inline double memory_cycles(const DeviceFacts& device, double bytes) {
  return bytes / device.bytes_per_us * device.cycles_per_us;
}

// The microseconds of a kernel whose busiest multiprocessor works for so many cycles, while the card moves so many
// bytes. `overlap` is the share that the shorter of the two still costs.
inline double roofline(const DeviceFacts& device, double cycles, double bytes, double overlap = 0) {
  return overlapped(cycles / device.cycles_per_us, bytes / device.bytes_per_us, overlap);
}

}  // namespace convprim
