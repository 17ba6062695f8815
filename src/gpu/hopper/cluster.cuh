// What the blocks of a cluster do together.
#pragma once
#include "gpu/shared_address.cuh"

namespace convprim {

// The two halves of a barrier among all the cluster's threads. It orders no ordinary writes.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes to the shared memory of the block of that rank, and counts the bytes on its mbarrier. Both addresses are given
// as in this block.
DEVICE void send_to_block(int rank, uint32_t address, uint32_t barrier, const float4& value) {
  asm volatile(
      "{ .reg .u32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(
          address),
      "r"(barrier), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

}  // namespace convprim
