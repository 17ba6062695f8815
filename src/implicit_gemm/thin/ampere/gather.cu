// Forward and backward-data from a patch in shared memory, on mma.sync.
//
// A block owns a tile of rows and a slab of strips of columns. It loads its patch; then each warp takes pieces of 64
// rows by one strip. ldmatrix gathers Dm's fragments from the patch. The filter's come through L1 from the workspace,
// so a filter may have any size. Sums go from registers to the output.
// Nothing is double-buffered: several blocks share a multiprocessor, and one's loads run under another's products.
#include "implicit_gemm/thin/ampere/formats.cuh"
#include "implicit_gemm/thin/ampere/pack.cuh"
#include "runtime/launch.h"

namespace convprim::thin {
namespace {

constexpr int kMaxThreads = 512;  // which leaves each 128 registers
constexpr int kPieceRows = 2 * kSquare, kRowTiles = kPieceRows / 16;

template <class Format>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ PackArguments pack, const __grid_constant__ GatherArguments gather,
                const __grid_constant__ GatherBuffers buffers) {
  pack_tables<Format, false>(pack, gather, buffers);
}

// Adds one chunk's products. The filter is fetched a step ahead, since it may have to come from L2.
template <class Format, int kTiles>
DEVICE void multiply_chunk(PieceSums& sums, const uint32_t (&rows)[kRowTiles], const uint2* fragments,
                           const int* unit_bytes, int steps) {
  uint2 next[kTiles];
  int next_bytes = 0;
  const auto fetch = [&] {
    next_bytes = *unit_bytes;
#pragma unroll
    for (int j = 0; j < kTiles; ++j) next[j] = __ldg(fragments + j * kWarpLanes);
    unit_bytes += kStepUnits, fragments += kTiles * kWarpLanes;
  };
  fetch();
#pragma unroll(Format::kSplit ? 1 : 2)
  for (int step = 0; step < steps; ++step) {
    typename Format::template Fragment<4> a[kRowTiles];
    typename Format::template Fragment<2> b[kTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) load_matrices(a[i].words, rows[i] + next_bytes);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) b[j].words[0] = next[j].x, b[j].words[1] = next[j].y, b[j].prepare(false);
    fetch();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      a[i].prepare(true);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) Format::multiply(sums[i % 2][i / 2][j], a[i], b[j]);
    }
  }
}

template <class Format>
__global__ void __launch_bounds__(kMaxThreads)
    gather_kernel(const __grid_constant__ GatherArguments gather, const __grid_constant__ GatherBuffers buffers) {
  char* shared = shared_memory();
  const auto* rows = reinterpret_cast<const Entry*>(shared);
  const int* slots = reinterpret_cast<const int*>(rows + gather.rows);
  char* patch = shared + gather.table_bytes;
  const int lane = int(threadIdx.x % kWarpLanes), warps = int(blockDim.x / kWarpLanes);
  const int warp = __shfl_sync(~0U, int(threadIdx.x / kWarpLanes), 0);  // tells the compiler that it is uniform
  int block = int(blockIdx.x), tile[kAxes];
  const int first_strip = gather.slabs.peel(block) * gather.slab_strips.value;
  const int first_bundle = gather.bundle_strips.quotient(first_strip);
  split_index(block, gather.tiles, tile);
#pragma unroll 1
  for (int byte = int(threadIdx.x) * kUnitBytes; byte < gather.table_bytes; byte += int(blockDim.x) * kUnitBytes)
    copy_async<kUnitBytes, true>(shared_address(shared + byte), buffers.tables.rows + byte);

  // Every warp has a first piece, so all of them meet the barriers.
#pragma unroll 1
  for (int piece = warp; piece < gather.pieces; piece += warps) {
    int row_tile = piece;
    const int strip = first_strip + gather.slab_strips.peel(row_tile);
    PieceSums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < gather.chunks.value; ++chunk) {
      if (piece == warp) {
        if (chunk > 0) __syncthreads();
        load_chunk<Format, 32>({int(threadIdx.x), int(blockDim.x)}, gather, buffers.input, tile, first_bundle, chunk, patch);
        wait_for_patches();
      }
      if (strip >= gather.strips) continue;
      const int first_unit = (gather.bundle_strips.quotient(strip) - first_bundle) * gather.chunk_units;
      const uint32_t planes = shared_address(patch) + first_unit * gather.patch.plane_bytes();
      uint32_t addresses[kRowTiles];
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) addresses[i] = kept(planes + slots[row_tile * kPieceRows + 16 * i + lane % 16]);
      const char* filter = buffers.tables.filter + (strip * gather.chunks.value + chunk) * gather.chunk_bytes;
      with_count<1, 2, 3, 4>(gather.strip_tiles, [&](auto tiles) {
        multiply_chunk<Format, tiles>(sums, addresses, reinterpret_cast<const uint2*>(filter) + lane,
                                      slots + gather.rows + lane / 16, gather.chunk_steps);
      });
    }
    if (gather.store == Store::kStaged && gather.pieces == warps) __syncthreads();  // the stage overlays the patch
    if (strip >= gather.strips) continue;
    store_piece<typename Format::Element>(
        sums, gather, buffers, tile, rows + row_tile * kPieceRows,
        reinterpret_cast<const Entry*>(buffers.tables.columns + strip * gather.column_bytes),
        reinterpret_cast<float*>(shared + gather.stage_start + warp * kStageBytes));
  }
}

}  // namespace

void launch_gather(Context& context, const GatherLaunch& plan, const GatherBuffers& buffers) {
  with_format(plan.type, plan.math, [&](auto format) {
    using Format = decltype(format);
    launch(context, pack_kernel<Format>, {unsigned(ceil_div(plan.pack_threads, kPackThreads)), kPackThreads}, plan.pack,
           plan.gather, buffers);
    launch(context, gather_kernel<Format>, {unsigned(plan.blocks), plan.threads, plan.shared_bytes}, plan.gather, buffers);
  });
}

}  // namespace convprim::thin
