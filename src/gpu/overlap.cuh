// For kernels launched with Grid::overlaps, which on Hopper may start before the one ahead of them has ended.
#pragma once
#include "core/data_type.h"
#include "runtime/launch.h"

namespace convprim {

// The value, in a register of its own, for a whole warp. The assembler would otherwise work it out where it is used:
// after a wait that could have hidden the work, or anew in each turn of a loop.
template <class T>
DEVICE T settled(T value) {
  return __shfl_sync(~0U, value, int(threadIdx.x));
}
// The same, for a value that all lanes share.
DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(~0U, value, 0); }

// The next kernel may start once every block has allowed it, and still waits for this one's end before it touches
// memory.
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that has no set-up worth overlapping: it still saves the gap between two launches. Its pointers must not
// be __restrict__, which would let the compiler load through them before the wait.
DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  allow_next_kernel();
}

}  // namespace convprim
