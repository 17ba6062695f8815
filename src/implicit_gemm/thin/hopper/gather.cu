// Forward and backward-data from a ring of patches, on wgmma.
//
// A block owns a slab of strips, whose filter it has in shared memory, and walks over tiles of rows. Its first warps
// load patches into the ring. The other warpgroups take pieces in turn, from one tile into the next, so that one's
// stores run under another's products. ldmatrix gathers Dm's fragments from the patch into registers, which lets a
// warp have any rows in any order. Sums go from registers to the output.
#define CONVPRIM_BOUNDED_WAITS
#include "gpu/hopper/tma.cuh"
#include "gpu/hopper/wgmma.cuh"
#include "implicit_gemm/thin/ampere/formats.cuh"
#include "implicit_gemm/thin/ampere/pack.cuh"
#include "implicit_gemm/thin/ampere/ring.cuh"
#include "runtime/launch.h"

namespace convprim::thin {
namespace {

constexpr int kTablesBarrier = kBarrierBytes - 8;
constexpr int kSplitSteps = 16;  // that tensor cores, which truncate, may sum before the float units take over

// The main kernel loads its input while this one runs, so it may start only once all earlier kernels have ended.
template <class Format>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ PackArguments pack, const __grid_constant__ GatherArguments gather,
                const __grid_constant__ GatherBuffers buffers) {
  wait_for_previous_kernel();
  allow_next_kernel();
  pack_tables<Format, true>(pack, gather, buffers);
}

// A warp's reads of one chunk.
struct Operands {
  uint32_t rows[4];  // the addresses of the lane's row of each 16
  uint32_t units;    // of the lane's next entry in the table of units
  uint64_t filter;
};

// One step's fragments are read while the products of the step before run. A split float sums in the second square.
template <class Format, int kTiles>
DEVICE void multiply_steps(PieceSums& sums, Operands& operands, int steps) {
  using T = typename Format::Element;
  using Sums = float[4 * kTiles];
  constexpr int kRowTiles = Format::kSplit || kTiles > kSquareTiles ? 2 : 4;
  constexpr int kStepDistance = kTiles * kFragmentBytes / 16;
  using Fragments = typename Format::template Fragment<4>[kRowTiles];
  int unit = read_shared<int>(operands.units);
  const auto step = [&](Fragments& a, bool accumulate) {
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) load_matrices(a[i].words, operands.rows[i] + unit);
    unit = read_shared<int>(operands.units += kStepUnits * sizeof(int));
#pragma unroll
    for (auto& fragment : a) fragment.prepare(true);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      Sums& to = *reinterpret_cast<Sums*>(sums[i % 2][Format::kSplit ? 1 : i / 2]);
      if constexpr (Format::kSplit) wgmma<Bfloat16>(to, a[i].corrections, operands.filter + kStepDistance, accumulate);
      wgmma<T>(to, a[i].words, operands.filter, true);
    }
    wgmma_commit();
    operands.filter += kStepDistance * (Format::kSplit ? 2 : 1);
    wgmma_wait<1>();
  };
  Fragments even, odd;
  step(even, false);
#pragma unroll 1
  for (; steps > 2; steps -= 2) step(odd, true), step(even, true);
  if (steps == 2) step(odd, true);
  wgmma_wait<0>();
  pin_sums(reinterpret_cast<float(&)[2][kSquare]>(sums));
}

template <class Format>
DEVICE void multiply_chunk(PieceSums& sums, Operands operands, int steps, int tiles) {
  if constexpr (Format::kSplit) {
#pragma unroll 1
    for (; steps > 0; steps -= kSplitSteps) {
      with_count<2, 3, 4>(tiles, [&](auto count) { multiply_steps<Format, count>(sums, operands, min(steps, kSplitSteps)); });
#pragma unroll
      for (int i = 0; i < kSquare; ++i) sums[i / 16][0][i / 4 % 4][i % 4] += sums[i / 16][1][i / 4 % 4][i % 4];
    }
  } else {
    with_count<2, 3, 4, 6, 8>(tiles, [&](auto count) { multiply_steps<Format, count>(sums, operands, steps); });
  }
}

struct Block {
  int part, first_strip, strips, first_bundle;
  uint32_t shared;
};

template <class Format>
DEVICE void load_patches(const GatherArguments& gather, const GatherBuffers& buffers, const Block& block, int warp) {
  const Ring& ring = gather.ring;
  const int threads = ring.crew_warps() * kWarpLanes, first = warp / ring.crew_warps();
  const Crew crew{int(threadIdx.x) - first * threads, threads};
  RingCursor cursor(ring, block.shared);
  cursor.advance(first);
#pragma unroll 1
  for (int turn = first;; turn += ring.crews, cursor.advance(ring.crews)) {
    int round = turn, tile[kAxes];
    const int chunk = gather.chunks.peel(round), index = block.part + round * gather.parts;
    if (index >= gather.tile_count) break;
    split_index(index, gather.tiles, tile);
    cursor.wait_until_empty();
    if (gather.streams && crew.thread == 0) {
      wait_for_previous_kernel();
      barrier_expect_bytes(cursor.full(), block.strips * gather.chunk_bytes);
#pragma unroll 1
      for (int strip = 0; strip < block.strips; ++strip) {
        bulk_load(block.shared + cursor.offset() + gather.filter_start + strip * gather.chunk_bytes,
                  buffers.tables.filter + ((block.first_strip + strip) * gather.chunks.value + chunk) * gather.chunk_bytes,
                  gather.chunk_bytes, cursor.full());
      }
    }
    load_chunk<Format, kLoaderRegisters>(crew, gather, buffers.input, tile, block.first_bundle, chunk,
                                         shared_memory() + cursor.offset());
    cursor.fill();
  }
  commit_copies();
  wait_for_copies<0>();
}

DEVICE void load_tables(const GatherArguments& gather, const GatherTables& tables, const Block& block) {
  const uint32_t barrier = block.shared + kTablesBarrier;
  const int strip_bytes = gather.streams ? 0 : gather.chunks.value * gather.chunk_bytes;
  wait_for_previous_kernel();
  barrier_expect_bytes(barrier, gather.table_bytes + block.strips * (gather.column_bytes + strip_bytes));
  bulk_load(block.shared + kBarrierBytes, tables.rows, gather.table_bytes, barrier);
  bulk_load(block.shared + gather.column_start, tables.columns + block.first_strip * gather.column_bytes,
            block.strips * gather.column_bytes, barrier);
  if (gather.streams) return;
  bulk_load(block.shared + gather.filter_start, tables.filter + block.first_strip * strip_bytes,
            block.strips * strip_bytes, barrier);
}

// `warp` counts among those that multiply. A warpgroup with no piece of a tile still releases its stages.
template <class Format>
DEVICE void multiply_pieces(const GatherArguments& gather, const GatherBuffers& buffers, const Block& block, int warp) {
  const int groups = (kRingWarps - gather.ring.loader_warps) / kGroupWarps, lane = int(threadIdx.x % kWarpLanes);
  const uint32_t slots = block.shared + kBarrierBytes + gather.rows * sizeof(Entry);
  RingCursor cursor(gather.ring, block.shared);
  barrier_wait(block.shared + kTablesBarrier, 0);
  int piece = warp / kGroupWarps;
#pragma unroll 1
  for (int index = block.part; index < gather.tile_count;) {
    int row_tile = piece;
    const int strip = gather.slab_strips.peel(row_tile);
    const int first_row = (row_tile * kGroupWarps + warp % kGroupWarps) * gather.warp_rows;
    const int first_unit = (gather.bundle_strips.quotient(block.first_strip + strip) - block.first_bundle) * gather.chunk_units;
    const bool exists = piece < gather.pieces && strip < block.strips, is_last = piece + groups >= gather.pieces;
    PieceSums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < gather.chunks.value; ++chunk) {
      cursor.wait_until_full();
      if (exists) {
        const uint32_t stage = block.shared + cursor.offset();
        const uint32_t filter = gather.streams ? stage + strip * gather.chunk_bytes
                                               : block.shared + (strip * gather.chunks.value + chunk) * gather.chunk_bytes;
        Operands operands{{},
                          uint32_t(slots + (gather.rows + lane / 16) * sizeof(int)),
                          shared_operand<0>(filter + gather.filter_start, kFragmentBytes, kFragmentBytes / 2)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = first_row + (16 * i & (gather.warp_rows - 1)) + lane % 16;
          operands.rows[i] = stage + first_unit * gather.patch.plane_bytes() + read_shared<int>(slots + row * sizeof(int));
        }
        multiply_chunk<Format>(sums, operands, gather.chunk_steps, gather.strip_tiles);
      }
      if (is_last) cursor.release(), cursor.advance();
    }
    if (exists) {
      char* shared = shared_memory();
      int tile[kAxes];
      split_index(index, gather.tiles, tile);
      store_piece<typename Format::Element>(
          sums, gather, buffers, tile, reinterpret_cast<const Entry*>(shared + kBarrierBytes) + first_row,
          reinterpret_cast<const Entry*>(shared + gather.column_start + strip * gather.column_bytes),
          reinterpret_cast<float*>(shared + gather.stage_start + warp * kStageBytes));
    }
    if (piece < gather.pieces) piece += groups;
    if (is_last) piece -= gather.pieces, index += gather.parts;
  }
}

template <class Format>
__global__ void __launch_bounds__(kRingWarps* kWarpLanes)
    gather_kernel(const __grid_constant__ GatherArguments gather, const __grid_constant__ GatherBuffers buffers) {
  const Ring& ring = gather.ring;
  const int warp = warp_index();
  Block block{int(blockIdx.x)};
  block.first_strip = gather.slabs.peel(block.part) * gather.slab_strips.value;
  block.strips = min(gather.slab_strips.value, gather.strips - block.first_strip);
  block.first_bundle = gather.bundle_strips.quotient(block.first_strip);
  block.shared = shared_address(shared_memory());
  if (threadIdx.x == 0) {
    RingCursor(ring, block.shared).initialize(ring.crew_warps() * kWarpLanes + int(gather.streams), kRingWarps - ring.loader_warps);
    barrier_init(block.shared + kTablesBarrier, 1);
    barrier_init_fence();
  }
  __syncthreads();
  allow_next_kernel();
  if (warp < ring.loader_warps) {
    load_patches<Format>(gather, buffers, block, warp);
  } else {
    if (warp == ring.loader_warps && elect_one()) load_tables(gather, buffers.tables, block);
    __syncwarp();
    multiply_pieces<Format>(gather, buffers, block, warp - ring.loader_warps);
  }
}

}  // namespace

void launch_ring_gather(Context& context, const GatherLaunch& plan, const GatherBuffers& buffers) {
  with_format(plan.type, plan.math, [&](auto format) {
    using Format = decltype(format);
    launch(context, pack_kernel<Format>, {unsigned(ceil_div(plan.pack_threads, kPackThreads)), kPackThreads, 0, 1, true},
           plan.pack, plan.gather, buffers);
    launch(context, gather_kernel<Format>, {unsigned(plan.blocks), plan.threads, plan.shared_bytes, 1, true}, plan.gather, buffers);
  });
}

}  // namespace convprim::thin
