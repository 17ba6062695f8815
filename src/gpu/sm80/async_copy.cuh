// Copies from global to shared memory that a thread starts and later waits for (cp.async), for sm_80 and later.
#pragma once
#include "gpu/shared_address.cuh"

namespace convprim {

// Copies kBytes (4, 8 or 16), to which both addresses are aligned. If not `valid`, it reads nothing and writes zeros.
// Only copies of 16 bytes can go round L1, as suits data that this multiprocessor does not read again.
// L2 fetches the whole line, since memory is slower in parts of one, and a neighbouring block wants the rest.
template <int kBytes, bool kKeepInL1 = (kBytes < 16)>
DEVICE void copy_async(uint32_t to, const void* from, bool valid = true) {
#define CONVPRIM_COPY(LEVEL)                                                   \
  asm volatile("{ .reg .pred zeros; setp.eq.u32 zeros, %3, 0; cp.async." LEVEL \
               ".shared.global.L2::128B [%0], [%1], %2, zeros; }" ::"r"(to),   \
               "l"(from), "n"(kBytes), "r"(int(valid))                         \
               : "memory")
  if constexpr (kKeepInL1) {
    CONVPRIM_COPY("ca");
  } else {
    CONVPRIM_COPY("cg");
  }
#undef CONVPRIM_COPY
}

// Makes a group of the copies that this thread has started since the last one.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups. Other threads see the data after a barrier.
template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace convprim
