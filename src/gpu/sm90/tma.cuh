// The tensor memory accelerator (TMA). A map is a __grid_constant__ kernel parameter, and coordinates are innermost
// first.
#pragma once
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/tensor_map.h"

namespace convprim {

DEVICE void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// A run of bytes. Both addresses and the size are multiples of 16.
DEVICE void bulk_load(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Operands %3 to %7 are the coordinates, of which an instruction names as many as the map has axes.
#define CONVPRIM_COORDINATES_2 "{%3, %4}"
#define CONVPRIM_COORDINATES_3 "{%3, %4, %5}"
#define CONVPRIM_COORDINATES_4 "{%3, %4, %5, %6}"
#define CONVPRIM_COORDINATES_5 "{%3, %4, %5, %6, %7}"
#define CONVPRIM_TMA(RANK, FORM, OPERANDS)                                                                          \
  if constexpr (kRank == (RANK))                                                                                    \
  asm volatile("cp.async.bulk.tensor." #RANK "d." FORM OPERANDS ";" ::"r"(shared), "l"(&map), "r"(barrier),         \
               "r"(at[0]), "r"(at[1]), "r"(at[2 % kRank]), "r"(at[3 % kRank]), "r"(at[4 % kRank]), "h"(offsets[0]), \
               "h"(offsets[1]), "h"(offsets[2]), "h"(ranks_of(receivers))                                           \
               : "memory")
#define CONVPRIM_TMA_LOAD_AS(RANK, MODE, CAST, LAST)                                     \
  CONVPRIM_TMA(RANK, "shared::cluster.global" MODE ".mbarrier::complete_tx::bytes" CAST, \
               " [%0], [%1, " CONVPRIM_COORDINATES_##RANK "], [%2]" LAST)
#define CONVPRIM_TMA_LOAD(RANK, MODE, OFFSETS)                          \
  if (is_own(receivers)) CONVPRIM_TMA_LOAD_AS(RANK, MODE, "", OFFSETS); \
  if (is_multicast(receivers)) CONVPRIM_TMA_LOAD_AS(RANK, MODE, ".multicast::cluster", OFFSETS ", %11")
#define CONVPRIM_TMA_STORE(RANK, MODE) \
  CONVPRIM_TMA(RANK, "global.shared::cta" MODE ".bulk_group", " [%1, " CONVPRIM_COORDINATES_##RANK "], [%0]")

// As in tma_load(slot, map, barrier, {c, w, h, n}).
template <int kRank, class To = Receivers>
DEVICE void tma_load(uint32_t shared, const CUtensorMap& map, uint32_t barrier, const int (&at)[kRank],
                     To receivers = Receivers::kOwn) {
  const uint16_t offsets[3] = {};
  CONVPRIM_TMA_LOAD(2, "", "");
  CONVPRIM_TMA_LOAD(3, "", "");
  CONVPRIM_TMA_LOAD(4, "", "");
  CONVPRIM_TMA_LOAD(5, "", "");
}

// The same for data that is not read again, and may leave L2 first.
DEVICE void tma_load_once(uint32_t shared, const CUtensorMap& map, uint32_t barrier, const int (&at)[5]) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], policy; }" ::"r"(shared),
      "l"(&map), "r"(barrier), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}

// Brings a box into L2.
DEVICE void tma_prefetch(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

DEVICE void tma_prefetch_im2col(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.5d.L2.global.im2col [%0, {%1, %2, %3, %4, %5}], {%6, %6, %6};" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(uint16_t(0))
      : "memory");
}

// `at` is the channel and the first position of the traversal. The tap's offsets, along W, H and D, move the reads.
template <int kRank, class To>
DEVICE void tma_load_im2col(uint32_t shared, const CUtensorMap& map, uint32_t barrier, const int (&at)[kRank],
                            To receivers, int w, int h = 0, int d = 0) {
  const uint16_t offsets[3] = {uint16_t(w), uint16_t(h), uint16_t(d)};
  CONVPRIM_TMA_LOAD(3, ".im2col", ", {%8}");
  CONVPRIM_TMA_LOAD(4, ".im2col", ", {%8, %9}");
  CONVPRIM_TMA_LOAD(5, ".im2col", ", {%8, %9, %10}");
}

template <int kRank>
DEVICE void tma_store(uint32_t shared, const CUtensorMap& map, const int (&at)[kRank]) {
  const uint32_t barrier = 0;
  const Receivers receivers = Receivers::kOwn;
  const uint16_t offsets[3] = {};
  CONVPRIM_TMA_STORE(2, "");
  CONVPRIM_TMA_STORE(3, "");
  CONVPRIM_TMA_STORE(4, "");
  CONVPRIM_TMA_STORE(5, "");
}

// The counterpart of tma_load_im2col with no offsets.
template <int kRank>
DEVICE void tma_store_im2col(uint32_t shared, const CUtensorMap& map, const int (&at)[kRank]) {
  const uint32_t barrier = 0;
  const Receivers receivers = Receivers::kOwn;
  const uint16_t offsets[3] = {};
  CONVPRIM_TMA_STORE(5, ".im2col_no_offs");
}

#undef CONVPRIM_TMA_STORE
#undef CONVPRIM_TMA_LOAD
#undef CONVPRIM_TMA_LOAD_AS
#undef CONVPRIM_TMA

// Makes a group of this thread's stores since the last one.
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest kPending groups have finished reading shared memory.
template <int kPending = 0>
DEVICE void wait_for_stores_to_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace convprim
