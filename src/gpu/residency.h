// How blocks share a multiprocessor's shared memory.
#pragma once
#include "core/device_facts.h"

namespace convprim {

constexpr int kBlockReserve = 1024;  // bytes that the driver takes for each block

// The blocks of this size that there is room for.
inline int room_for_blocks(const DeviceFacts& device, int shared_bytes) {
  return (device.shared_bytes + kBlockReserve) / (shared_bytes + kBlockReserve);
}

// The most shared memory with which `blocks` blocks fit on a multiprocessor.
inline int shared_share(const DeviceFacts& device, int blocks) {
  return (device.shared_bytes + kBlockReserve) / blocks - kBlockReserve;
}

}  // namespace convprim
