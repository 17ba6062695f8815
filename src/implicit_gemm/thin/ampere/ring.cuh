// A thread's place in a ring. Each stage has two barriers: its crew arrives at `full`, and each multiplying warp at
// `empty`. Every multiplying warp releases every stage, in order, so no barrier gets two phases ahead of a waiter.
#pragma once
#include "gpu/ampere/async_copy.cuh"
#include "implicit_gemm/thin/ring.h"

namespace convprim::thin {

class RingCursor {
 public:
  DEVICE RingCursor(const Ring& ring, uint32_t shared) : ring_(ring), shared_(shared) {}

  // By one thread, before the block's first barrier.
  DEVICE void initialize(int loading_arrivals, int multiplying_warps) const {
    for (int stage = 0; stage < ring_.stages; ++stage) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_ + 16 * stage), "r"(loading_arrivals) : "memory");
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_ + 16 * stage + 8), "r"(multiplying_warps)
                   : "memory");
    }
  }

  DEVICE int offset() const { return ring_.start + stage_ * ring_.stage_bytes; }
  DEVICE uint32_t full() const { return shared_ + 16 * stage_; }
  DEVICE void advance(int count = 1) {
    stage_ += count;
    if (stage_ >= ring_.stages) stage_ -= ring_.stages, parity_ ^= 1;
  }

  DEVICE void wait_until_empty() const { wait(full() + 8, parity_ ^ 1); }
  DEVICE void wait_until_full() const { wait(full(), parity_); }

  // By each thread of the crew. The stage is full once the copies that they have started have landed too.
  DEVICE void fill() const {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(full()) : "memory");
    arrive(full());
  }
  // By a whole warp.
  DEVICE void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(full() + 8);
  }

 private:
  static DEVICE void arrive(uint32_t barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
  }

  static DEVICE bool has_passed(uint32_t barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define CONVPRIM_POLL "try_wait"
#else
#define CONVPRIM_POLL "test_wait"
#endif
    uint32_t passed = 0;
    asm volatile("{ .reg .pred p; mbarrier." CONVPRIM_POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(barrier), "r"(parity)
                 : "memory");
#undef CONVPRIM_POLL
    return passed != 0;
  }

  static DEVICE void wait(uint32_t barrier, int parity) {
    for ([[maybe_unused]] int polls = 0; !has_passed(barrier, parity); ++polls) {
#if __CUDA_ARCH__ < 900
      __nanosleep(32);  // a poll that does not suspend the warp takes issue slots from those that it waits for
#endif
#ifdef CONVPRIM_BOUNDED_WAITS
      if (polls > 1000000) __trap();
#endif
    }
  }

  const Ring& ring_;
  uint32_t shared_;
  int stage_ = 0, parity_ = 0;
};

}  // namespace convprim::thin
