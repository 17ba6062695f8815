// Producers and consumers: a ring of slots in shared memory, and turns at the tensor cores.
#pragma once
#include "gpu/sm90/barriers.cuh"

// For the lambda that holds a tile's work: the compiler would call one so long, and spill registers around the call.
#define CONVPRIM_INLINE __attribute__((always_inline))

namespace convprim {

// These stay in the order in which they are written.
DEVICE uint4 load_shared_vector(uint32_t address) {
  uint4 vector;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "r"(address)
               : "memory");
  return vector;
}

DEVICE void store_shared_vector(uint32_t address, const uint4& vector) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(vector.x), "r"(vector.y), "r"(vector.z),
               "r"(vector.w)
               : "memory");
}

// One thread's cursor into a ring. Each slot has a "full" and an "empty" mbarrier.
//
// The two blocks of a pair may share a ring's data. Each keeps its own copy, and a slot is empty when the consumers of
// both have released it.
struct Ring {
  static constexpr int kSlotBytes = 16;  // of its two barriers

  uint32_t barriers;
  int slots;
  bool is_shared = false;
  int slot = 0, phase = 0;

  DEVICE uint32_t full(int i) const { return barriers + kSlotBytes * i; }
  DEVICE uint32_t empty(int i) const { return full(i) + 8; }
  DEVICE uint32_t end() const { return full(slots); }

  // By the whole block.
  DEVICE void init(int consumer_warps, int producers = 1) const {
    share_among_warps(slots, [&](int i) {
      barrier_init(full(i), producers);
      barrier_init(empty(i), is_shared ? 2 * consumer_warps : consumer_warps);
    });
  }
  DEVICE void wait_empty() const { barrier_wait(empty(slot), phase ^ 1); }
  // For one producer thread: waits for the slot, and returns the barrier that its bulk copies must signal.
  DEVICE uint32_t acquire(int bytes) const {
    wait_empty();
    barrier_expect_bytes(full(slot), bytes);
    return full(slot);
  }
  // The blocks take turns at loading what they share.
  DEVICE Receivers turn_in_pair() const { return (slot ^ blockIdx.x) % 2 == 0 ? Receivers::kBoth : Receivers::kNone; }
  DEVICE Receivers receivers() const { return is_shared ? turn_in_pair() : Receivers::kOwn; }
  // For the producer, at its end: a block must outlive the other one's arrivals at its barriers.
  DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; is_shared && i < slots; ++i, next()) wait_empty();
  }
  DEVICE void wait_full() const { barrier_wait(full(slot), phase); }
  // One arrival for a consumer warp, which follows the reads of all its lanes. Any lane could make it, but racecheck
  // credits a word's read to the last, and does not follow the order through __syncwarp.
  DEVICE void release(int i) const {
    __syncwarp();
    if (threadIdx.x % 32 == 31) barrier_arrive(empty(i));
    if (is_shared && threadIdx.x % 32 == 31) barrier_arrive_in_cluster(in_other_block(empty(i)));
  }
  DEVICE void next() {
    if (++slot == slots) {
      slot = 0;
      phase ^= 1;
    }
  }
  DEVICE void skip(int count) {
    // A division would take longer than the few laps of a short reduction, and a long one has time to spare.
#pragma unroll 1
    for (slot += count; slot >= slots; slot -= slots) phase ^= 1;
  }
};

// Two consumer warpgroups take whole tiles in turn, so that one's epilogue hides behind the other's main loop.
// The turn is also needed for correctness: a wait on a parity cannot tell one lap of a ring from the next but one.
struct Turns {
  uint32_t barriers;
  int phase = 0;

  DEVICE uint32_t end() const { return barriers + 16; }
  // By one thread.
  DEVICE void init() const {
    barrier_init(barriers, 4);
    barrier_init(barriers + 8, 4);
  }
  DEVICE void take(int group) {
    barrier_wait(barriers + 8 * group, phase ^ int(group == 0));
    phase ^= 1;
  }
  DEVICE void pass(int group) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(barriers + 8 * (group ^ 1));
  }
};

}  // namespace convprim
