// Hopper's ways to synchronise: mbarriers, named barriers and proxies.
#pragma once
#include "gpu/overlap.cuh"
#include "gpu/shared_address.cuh"

namespace convprim {

// The shuffle tells the compiler that the value is uniform, so that what is derived from it (wgmma descriptors above
// all) stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0U, int(threadIdx.x / 32), 0); }

// True in one lane of a converged warp.
DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// That instruction takes one barrier at a time, whatever the lanes give it, and a warp's 32 would take a microsecond.
// So the whole block calls this, and one lane of some warp calls init(i) for each i below the count.
template <class Init>
DEVICE void share_among_warps(int count, Init init) {
  const int warps = int(blockDim.x / 32);
#pragma unroll 1
  for (int i = warps - 1 - warp_index(); i < count; i += warps)
    if (elect_one()) init(i);
}
// Between initialising barriers and the block's first synchronisation.
DEVICE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Where the cluster's block of that rank has what this one has at `address`.
DEVICE uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// A pair is a cluster of two blocks.
DEVICE uint32_t in_other_block(uint32_t address) { return in_block(int(~blockIdx.x % 2), address); }
// The barrier's address comes from one of those two.
DEVICE void barrier_arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// For all the threads of a cluster. It orders no access to memory.
DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Where a load lands, and signals its barrier: in this block, or in both of a pair (multicast). The second block of
// such a pair issues nothing.
enum class Receivers { kOwn, kBoth, kNone };
// Or in the blocks of a larger cluster whose ranks have their bits set. With no bit, it lands in this block.
struct Multicast {
  uint16_t ranks;
};
DEVICE bool is_own(Receivers receivers) { return receivers == Receivers::kOwn; }
DEVICE bool is_own(Multicast receivers) { return receivers.ranks == 0; }
DEVICE bool is_multicast(Receivers receivers) { return receivers == Receivers::kBoth; }
DEVICE bool is_multicast(Multicast receivers) { return receivers.ranks != 0; }
DEVICE uint16_t ranks_of(Receivers /*receivers*/) { return 3; }
DEVICE uint16_t ranks_of(Multicast receivers) { return receivers.ranks; }

// Arrives, and makes the phase wait for this many bytes of bulk copies too.
DEVICE void barrier_expect_bytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Makes the phase wait for this thread's earlier cp.async copies too.
DEVICE void barrier_expect_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// Arrives once this thread's earlier cp.async copies have landed.
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// A debug build bounds the wait, so that a protocol bug is a launch error and not a hung GPU.
DEVICE void barrier_wait(uint32_t barrier, int parity) {
#ifdef CONVPRIM_BOUNDED_WAITS
#define CONVPRIM_WAIT_AGAIN "add.u32 spins, spins, 1; setp.lt.u32 p, spins, 1000000; @p bra AGAIN; trap;"
#else
#define CONVPRIM_WAIT_AGAIN "bra AGAIN;"
#endif
  asm volatile(
      "{ .reg .pred p; .reg .u32 spins; mov.u32 spins, 0;"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;" CONVPRIM_WAIT_AGAIN
      "DONE: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#undef CONVPRIM_WAIT_AGAIN
}

// A named barrier, from 1 to 15, among kThreads threads.
template <int kThreads = 128>
DEVICE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}
DEVICE void sync_threads(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup gives registers up, or takes them.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace convprim
