// Forward and backward-data from a patch in shared memory, on mma.sync.
//
// A block owns a tile of rows and a slab of strips of columns. It fills a table of its rows and loads its patch; then
// each warp takes pieces of 64 rows by one strip. ldmatrix gathers Dm's fragments from the patch. The filter's come
// through L1 from the workspace, where a first kernel has put them in order. Sums go from registers to the output.
// Nothing is double-buffered: several blocks share a multiprocessor, and one's loads run under another's products.
#include "gpu/overlap.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "implicit_gemm/thin/formats.cuh"
#include "implicit_gemm/thin/store.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::thin {
namespace {

constexpr int kPackThreads = 256;
constexpr int kMaxThreads = 512;  // which leaves each 128 registers

// The output channel and the phases of a strip's column. The channel is -1 if the column is only filling.
DEVICE int decode_column(const PackArguments& pack, const GatherArguments& gather, int strip, int place, int& bundle,
                         int (&phase)[kAxes]) {
  bundle = strip;
  const int within = strip_column(max(gather.store_run, 2), place);
  const int column = pack.bundle_strips.peel(bundle) * gather.strip_tiles * kTileColumns + within;
  int rest = column, channel = 0;
  if (!pack.phases_first) channel = pack.bundle_outputs.peel(rest);
  channel += split_index(rest, pack.phases, phase);
  return column < pack.bundle_columns ? bundle * pack.bundle_outputs.value + channel : -1;
}

// A thread writes one word of the filter's fragments, and one entry of each table.
template <class Format, class T = typename Format::Element>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ PackArguments pack, const __grid_constant__ GatherArguments gather,
                const T* filter, const GatherTables tables, const Epilogue<float> epilogue) {
  follow_previous_kernel();
  constexpr int kWordElements = 4 / sizeof(T);
  const int index = int(blockIdx.x * kPackThreads + threadIdx.x);
  int bundle = 0, phase[kAxes];
  if (index < pack.words) {
    const int lane = index / 2 % kWarpLanes;
    int strip = index / 2 / kWarpLanes;
    const int tile = pack.strip_tiles.peel(strip);
    int jump = pack.chunk_steps.peel(strip) * kStepUnits + index % 2;
    const int unit = pack.chunk_units.peel(jump) + pack.chunks.peel(strip) * gather.chunk_units;
    const int channel = decode_column(pack, gather, strip, tile * kTileColumns + lane / 4, bundle, phase);
    const FilterIndex::Side column = pack.filter.output_side(max(channel, 0));
    Words<T, kWordElements> word;
#pragma unroll
    for (int i = 0; i < kWordElements; ++i) {
      const auto row = pack.filter.window_side(bundle, jump, (unit * 4 + lane % 4) * kWordElements + i, phase);
      word.at[i] = channel >= 0 && row.group == column.group ? filter[row.offset + column.offset] : T(0.0F);
    }
    reinterpret_cast<uint32_t*>(tables.fragments)[index] = Format::stage(bit_cast<uint32_t>(word));
  }
  if (index < (gather.chunk_steps + 1) * kStepUnits) {
    int jump = index;  // past the last jump this wraps round, to data that meets zeros
    const int unit = pack.chunk_units.peel(jump);
    tables.unit_bytes[index] = unit * gather.patch.plane_bytes() + gather.patch.jump_slot(jump) * kUnitBytes;
  }
  if (index < pack.strips * kStripColumns) {
    const int channel = decode_column(pack, gather, index / kStripColumns, index % kStripColumns, bundle, phase);
    ColumnEntry entry{channel * pack.output.channel, 0};
    for (int axis = kDepth; axis < kAxes; ++axis) {
      entry.offset += phase[axis] * pack.output.pixel[axis];
      entry.needs = entry.needs << kPhaseBits | (phase[axis] + 1);
    }
    tables.columns[index] = channel >= 0 ? entry : ColumnEntry{0, kMaxPhases + 1};
    tables.affines[index] =
        channel >= 0 ? float2{epilogue.scale_of<T>(channel), epilogue.bias_of<T>(channel)} : float2{};
  }
}

// Rows that fill up the last piece read the patch's first slot, and have no room. For Store::kMaxima the tile's sizes
// count windows, and four entries in a row are the corners of one.
DEVICE void fill_row_table(const GatherArguments& gather, const int (&tile)[kAxes], RowEntry* table) {
  const bool pools = gather.store == Store::kMaxima;
#pragma unroll 1
  for (int index = int(threadIdx.x); index < gather.rows; index += int(blockDim.x)) {
    int row[kAxes], offset = 0;
    bool inside = split_index(pools ? index / 4 : index, gather.tile_size, row) == 0;
    uint32_t room = 0;
#pragma unroll
    for (int axis = kImage; axis < kAxes; ++axis) {
      const int first = (tile[axis] * gather.tile_size[axis].value + row[axis]) * gather.phases[axis];
      offset += first * gather.output_strides[axis];
      inside &= first < gather.outputs[axis];
      if (axis != kImage) room = room << kPhaseBits | min(gather.outputs[axis] - first, gather.phases[axis]);
    }
    if (pools) {
      row[kHeight] = 2 * row[kHeight] + index / 2 % 2;
      row[kWidth] = 2 * row[kWidth] + index % 2;
    }
    table[index] = {offset, gather.patch.row_slot(row) << kRoomBits | kRoomGuards | (inside ? room : 0)};
  }
}

// Adds one chunk's products. The filter is fetched a step ahead, since it may have to come from L2. Each count
// of tiles has its own loop, which has no branches.
template <class Format, int kTiles = 1>
DEVICE void multiply_chunk(PieceSums& sums, const uint32_t (&rows)[kWarpRows / 16], const uint2* fragments,
                           const int* unit_bytes, int steps, int tiles) {
  if constexpr (kTiles < kMaxStripTiles) {
    if (tiles > kTiles) return multiply_chunk<Format, kTiles + 1>(sums, rows, fragments, unit_bytes, steps, tiles);
  }
  uint2 next[kTiles];
  int next_bytes = 0;
  const auto fetch = [&] {
    next_bytes = __ldg(unit_bytes);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) next[j] = __ldg(fragments + j * kWarpLanes);
    unit_bytes += kStepUnits;
    fragments += kTiles * kWarpLanes;
  };
  fetch();
  // Two steps at a time need no moves of what was fetched, but wide strips of split floats lack the registers.
  constexpr int kUnroll = kTiles == 1 || !Format::kIsSplit ? 2 : 1;
#pragma unroll kUnroll
  for (int step = 0; step < steps; ++step) {
    typename Format::template Fragment<4> a[kWarpRows / 16];
    typename Format::template Fragment<2> b[kTiles];
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) load_matrices(a[i].words, rows[i] + next_bytes);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      b[j].words[0] = next[j].x;
      b[j].words[1] = next[j].y;
      b[j].prepare(false);
    }
    fetch();
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
      a[i].prepare(true);
#pragma unroll
      for (int j = 0; j < kTiles; ++j) Format::multiply(sums[i][j], a[i], b[j]);
    }
  }
}

// A row meets zeros in the filter for other groups, other phases and the filling of the reduction. An input spoils the
// whole row. Where the kernel pools, `plain` locates the pooled element, and four rows in turn are its corners.
template <class Format, class T>
DEVICE void mend_piece(PieceSums& sums, const PieceStore<T>& store, const PlainSum& plain) {
  constexpr int kBlockSums = 4 * kMaxStripTiles;  // of 16 rows
  const GatherArguments& gather = store.arguments;
  mend_sums<T>(
      plain, sums, [](int i) { return Format::kIsSplit || i % kBlockSums == 0 || i % kBlockSums == 2; },
      [&](int i, int64_t(&at)[kRank]) {
        const int tile = i % kBlockSums / 4,
                  row = piece_row(gather.store, i / kBlockSums * 2 + i / 2 % 2, store.lane / 4);
        if (tile >= gather.strip_tiles) return false;
        const ColumnEntry column = store.column(tile * kTileColumns + store.lane % 4 * 2 + i % 2);
        if (!exists(store.rows[row], column) || !plain.locate(store.rows[row].offset + column.offset, at)) return false;
        if (gather.store == Store::kMaxima) {
          at[kH] = 2 * at[kH] + row / 2 % 2;
          at[kW] = 2 * at[kW] + row % 2;
        }
        return true;
      });
}

// A thread's part of a piece as a fragment.
template <class T>
struct Piece {
  PieceSums& sums;
  const PieceStore<T>& store;
  const float2* affines;
  bool leaves_rest;  // the residual and the activation, to a staged store

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
    if (epilogue.alpha == 1 && !epilogue.depends_on_channel()) return;
#pragma unroll
    for (int j = 0; j < kMaxStripTiles; ++j) {
      const float4 two = __ldg(reinterpret_cast<const float4*>(affines + j * kTileColumns));
#pragma unroll
      for (int i = 0; i < kWarpRows / 4; ++i)
        visit(sums[i / 4][j][i % 4], i % 2 == 0 ? two.x : two.z, i % 2 == 0 ? two.y : two.w);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    if (!leaves_rest) store.visit_residuals(sums, epilogue.residual, visit);
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    return leaves_rest || (sizeof(T) == 2 && activate_if_common(activation, sums));
  }
};

// A staged store takes over a residual, and an activation that is too long to unroll.
template <class T>
DEVICE void finish_piece(PieceSums& sums, const PieceStore<T>& store, float* stage, const Epilogue<float>& epilogue,
                         const float2* affines) {
  if (store.arguments.store == Store::kMaxima) return store.maxima(sums, epilogue, affines);
  const bool staged = store.arguments.store == Store::kStaged;
  const bool leaves_rest = staged && (epilogue.residual != nullptr || !epilogue.activation.is_inline(sizeof(T)));
  apply_epilogue(epilogue, Piece<T>{sums, store, affines, leaves_rest});
  if (staged) return store.staged(sums, stage, leaves_rest ? &epilogue : nullptr);
  store.direct(sums);
}

template <class Format, class T = typename Format::Element>
__global__ void __launch_bounds__(kMaxThreads)
    gather_kernel(const __grid_constant__ GatherArguments gather, const T* input, const GatherTables tables, T* output,
                  const __grid_constant__ Epilogue<float> epilogue, const __grid_constant__ PlainSum plain) {
  follow_previous_kernel();
  char* shared = shared_memory();
  auto* table = reinterpret_cast<RowEntry*>(shared);
  auto* patch = reinterpret_cast<Unit*>(shared + gather.patch_start);
  const int lane = int(threadIdx.x % kWarpLanes), warps = int(blockDim.x / kWarpLanes);
  const int warp = __shfl_sync(~0U, int(threadIdx.x / kWarpLanes), 0);  // tells the compiler that it is uniform
  int block = int(blockIdx.x), tile[kAxes];
  const int first_strip = gather.slabs.peel(block) * gather.slab_strips.value;
  const int first_bundle = gather.bundle_strips.quotient(first_strip);
  split_index(block, gather.tiles, tile);

  // Every warp has a first piece, so all of them meet the barriers.
#pragma unroll 1
  for (int piece = warp; piece < gather.pieces; piece += warps) {
    int row_tile = piece;
    const int strip = first_strip + gather.slab_strips.peel(row_tile);
    const RowEntry* rows = table + row_tile * kWarpRows;
    const PieceStore<T> store{gather, rows, tables.columns + strip * kStripColumns, output, lane};
    PieceSums sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < gather.chunks; ++chunk) {
      if (piece == warp) {
        if (chunk > 0) __syncthreads();
        const int slab_first = first_bundle * gather.bundle_inputs,
                  skipped = chunk * gather.chunk_units * kUnitBytes / int(sizeof(T));
        const int channels = min(min(gather.slab_inputs, gather.inputs - slab_first) - skipped,
                                 gather.patch_units * kUnitBytes / int(sizeof(T)));
        const T* from = input + (slab_first + skipped) * gather.patch.strides.channel;
        PatchLoader<Format, 32>(gather.patch, tile, from, channels, gather.patch_units, patch).start();
        if (chunk == 0) fill_row_table(gather, tile, table);
        wait_for_patches();
      }
      if (strip >= gather.strips) continue;
      if (chunk == 0 && epilogue.residual != nullptr && gather.store != Store::kStaged)
        store.prefetch_residual(sums, epilogue.residual);
      const int first_unit = (gather.bundle_strips.quotient(strip) - first_bundle) * gather.chunk_units;
      uint32_t addresses[kWarpRows / 16];
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        const uint32_t slot = rows[piece_row(gather.store, 2 * i + lane / 8 % 2, lane % 8)].slot_and_room >> kRoomBits;
        addresses[i] = shared_address(patch + first_unit * gather.patch.plane_slots + slot);
      }
      const int first_fragment = (strip * gather.chunks + chunk) * gather.chunk_steps * gather.strip_tiles;
      multiply_chunk<Format>(sums, addresses, tables.fragments + first_fragment * kWarpLanes + lane,
                             tables.unit_bytes + lane / 16, gather.chunk_steps, gather.strip_tiles);
    }
    if (gather.store == Store::kStaged && gather.pieces == warps) __syncthreads();  // the stage overlays the patch
    if (strip >= gather.strips) continue;

    mend_piece<Format>(sums, store, plain);
    finish_piece(sums, store, reinterpret_cast<float*>(shared + gather.stage_start + warp * kStageBytes), epilogue,
                 tables.affines + strip * kStripColumns + lane % 4 * 2);
  }
}

}  // namespace

void launch_gather(Context& context, const Problem& problem, const Grid& grid, const PackArguments& pack,
                   const GatherArguments& gather, const GatherTables& tables, const Buffers& buffers,
                   const PlainSum& plain) {
  const Epilogue<float> epilogue = buffers.epilogue.as<float>();
  const bool forward = problem.pass == Pass::kForward;
  with_format(problem.type(), problem.math, [&](auto format) {
    using Format = decltype(format);
    using T = typename Format::Element;
    launch(context, pack_kernel<Format>, overlapping(unsigned(ceil_div(pack.words, kPackThreads)), kPackThreads), pack,
           gather, static_cast<const T*>(buffers.w), tables, epilogue);
    launch(context, gather_kernel<Format>, grid, gather, static_cast<const T*>(forward ? buffers.x : buffers.y), tables,
           static_cast<T*>(forward ? buffers.y : buffers.x), epilogue, plain);
  });
}

}  // namespace convprim::thin
