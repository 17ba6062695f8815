// Stores into the shared memory of another block of the cluster.
#pragma once
#include "gpu/sm90/barriers.cuh"

namespace convprim {

// The bytes count on that block's barrier. Both addresses are those of the same things in this block.
DEVICE void send_to_block(int rank, uint32_t address, uint32_t barrier, const float4& value) {
  asm volatile(
      "{ .reg .u32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(
          address),
      "r"(barrier), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

}  // namespace convprim
