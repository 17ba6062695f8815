// The tiles of the mma.sync kernel, and its launchers.
#pragma once
#include <algorithm>
#include <array>

#include "gpu/partial_sums.h"
#include "implicit_gemm/mma_sync/arguments.h"

namespace convprim::mma_sync {

constexpr int kMostCluster = 8;

struct Tile {
  int rows, columns, warp_rows, warp_columns;
  int warp_splits;  // warps that share a step's depth
  int step_bytes, stages;
  int resident;  // blocks on a multiprocessor

  constexpr bool is_for_clusters() const { return warp_splits > 1; }
  // Turing has no cp.async. Its operands pass through registers, and a ring would gain it nothing.
  constexpr bool is_for_turing() const { return stages == 1; }
  constexpr int threads() const { return 32 * (rows / warp_rows) * (columns / warp_columns) * warp_splits; }
  // Split floats take two products and keep two sets of sums, which leaves no registers for the widest warps.
  constexpr bool serves(int products) const { return products == 1 || warp_columns < 64; }
  constexpr bool has_steady_loop(int products) const { return products == 1 && warp_rows == 64; }
  // The tallest tiles copy their operands only in whole vectors.
  constexpr bool needs_vectors() const { return rows > 128; }
  // Depths are decoded a batch ahead. Small tiles have room for long batches, which spare them barriers at the start.
  constexpr int batch(int element_bytes) const { return is_for_clusters() ? threads() : step_bytes / element_bytes; }
  // The sums take the place of the operands in the end.
  constexpr int staged_bytes() const {
    return warp_splits * (is_for_turing() ? rows : rows + 8) * (columns + 8) * int(sizeof(float));
  }
  constexpr int ring_bytes() const { return std::max(stages * (rows + columns) * step_bytes, staged_bytes()); }
  constexpr int table_bytes(int element_bytes) const {
    const int depths = 2 * batch(element_bytes);
    return (rows + depths) * int(sizeof(DataTerm)) + (columns + depths) * int(sizeof(uint32_t));
  }
  // A loop that needs the tables only before it starts and after it ends has them in the ring's last stage. That lets
  // the card give L1 the next larger share of a multiprocessor's memory.
  constexpr int tables_at(int element_bytes, Loop loop) const {
    const int in_ring = ring_bytes() - table_bytes(element_bytes);
    return (loop == Loop::kBothAlong || loop == Loop::kDataAlong) && in_ring >= staged_bytes() ? in_ring : ring_bytes();
  }
  constexpr int shared_bytes(int element_bytes, Loop loop = Loop::kGeneral) const {
    return tables_at(element_bytes, loop) + table_bytes(element_bytes);
  }
};

// The large tiles have four warps, and blocks share a multiprocessor so that one multiplies while another copies or
// stores. The small ones have eight, and leave room for a block of the next kernel to start in. Three blocks of the
// last fit the 64 KB of a Turing multiprocessor.
constexpr Tile kTiles[] = {
    {128, 128, 64, 64, 1, 128, 3, 2}, {128, 64, 64, 32, 1, 128, 4, 2}, {64, 64, 32, 32, 1, 128, 3, 4},
    {64, 64, 32, 32, 2, 256, 3, 2},   {32, 64, 32, 32, 4, 256, 4, 2},  {32, 32, 32, 32, 8, 256, 4, 2},
    {256, 128, 64, 64, 1, 128, 3, 1}, {256, 64, 64, 64, 1, 64, 4, 2},  {64, 64, 32, 32, 1, 128, 1, 3}};
constexpr int kTileCount = int(std::size(kTiles)), kTuringTile = kTileCount - 1;

struct Launch {
  Problem problem;
  int tile;
  Division division;
  int launches;  // each takes kPhasesPerLaunch phases
};

void launch_alone(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target);
void launch_on_turing(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target);
void launch_in_clusters(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target);

}  // namespace convprim::mma_sync
