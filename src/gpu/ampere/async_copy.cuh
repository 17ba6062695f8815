// Copies from global to shared memory that a thread starts and later waits for (cp.async), for sm_80 and later.
#pragma once
#include "gpu/shared_address.cuh"

namespace convprim {

// Copies kBytes (4, 8 or 16), to which both addresses are aligned. If not `valid`, it reads nothing and writes zeros.
// Only copies of 16 bytes can go round L1, as suits data that this multiprocessor does not read again.
template <int kBytes, bool kKeepInL1 = (kBytes < 16)>
DEVICE void copy_async(uint32_t to, const void* from, bool valid = true) {
  const int read = valid ? kBytes : 0;
  if constexpr (kKeepInL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(read)
                 : "memory");
  }
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups. Other threads see the data after a barrier.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace convprim
