// The implicit GEMM on mma.sync and cp.async, for any layout and all three passes, with no workspace.
//
// A block owns a tile of one group's and one phase's product (gpu/product.h), over one split of the depth. A warp owns
// a part of the tile, and in small tiles a part of each step's depth. Shared memory holds a ring of steps of both
// operands, and tables of what each row, column and depth adds to an element's address, so that a copy costs a few
// additions. A Team is the hooks through which a block works with others.
#pragma once
#include "gpu/overlap.cuh"
#include "gpu/spread.h"
#include "implicit_gemm/mma_sync/formats.cuh"
#include "implicit_gemm/mma_sync/kernels.h"
#include "implicit_gemm/mma_sync/load.cuh"
#include "implicit_gemm/mma_sync/steady_loop.cuh"
#include "implicit_gemm/mma_sync/store.cuh"
#include "runtime/launch.h"

namespace convprim::mma_sync {

template <class Arithmetic, int kTile>
struct Config {
  using Format = Arithmetic;
  using T = typename Format::Element;
  static constexpr int kRows = kTiles[kTile].rows, kColumns = kTiles[kTile].columns;
  static constexpr int kWarpRows = kTiles[kTile].warp_rows, kWarpColumns = kTiles[kTile].warp_columns;
  static constexpr int kWarpSplits = kTiles[kTile].warp_splits, kStepBytes = kTiles[kTile].step_bytes;
  static constexpr int kStages = kTiles[kTile].stages, kResident = kTiles[kTile].resident;
  static constexpr int kWarpsDown = kRows / kWarpRows, kWarpsAcross = kColumns / kWarpColumns;
  static constexpr int kThreads = kTiles[kTile].threads();
  static constexpr int kStep = kStepBytes / sizeof(T);
  static constexpr int kSlices = kStepBytes / 32 / kWarpSplits;  // of a warp in a step
  static constexpr int kStageBytes = (kRows + kColumns) * kStepBytes;
  static constexpr int kStagedBytes = kTiles[kTile].staged_bytes();
  static constexpr bool kIsAsynchronous = !kTiles[kTile].is_for_turing();
  static constexpr int kBatch = kTiles[kTile].batch(sizeof(T));
  // Tensor cores truncate as they add, so split floats move their sums to the float units every 16 slices.
  static constexpr int kFoldSteps = 16 / kSlices;
  static constexpr bool kHasSteadyLoop = kTiles[kTile].has_steady_loop(Format::kProducts);
  static constexpr bool kNeedsVectors = kTiles[kTile].needs_vectors();
  static constexpr int kRingBytes = kTiles[kTile].ring_bytes();  // which in the end hold the sums
  using Sums = float[kWarpRows / 16][kWarpColumns / 8][4];

  struct Tables {
    union {
      DataTerm data_rows[kRows];
      int output_rows[kRows];
    };
    alignas(kVectorBytes) DataTerm data_depths[2 * kBatch];  // these tables become each column's scale and bias
    uint32_t filter_columns[kColumns], filter_depths[2 * kBatch];
  };
  static_assert(offsetof(Tables, data_depths) + kColumns * sizeof(float2) <= sizeof(Tables));
  static_assert(sizeof(Tables) == kTiles[kTile].table_bytes(sizeof(T)));

  static DEVICE int warp_row() { return int(threadIdx.x / 32 % kWarpsDown) * kWarpRows; }
  static DEVICE int warp_column() { return int(threadIdx.x / 32 / kWarpsDown % kWarpsAcross) * kWarpColumns; }
  static DEVICE int warp_split() { return kWarpSplits == 1 ? 0 : int(threadIdx.x / 32 / kWarpsDown / kWarpsAcross); }
};

template <class C, class DataReader, class FilterReader>
DEVICE void multiply_step(const DataReader& data, const FilterReader& filter, typename C::Sums& sums) {
#pragma unroll
  for (int slice = 0; slice < C::kSlices; ++slice) {
    Fragments<C::kWarpRows / 16> a;
    Fragments<C::kWarpColumns / 16> b;
    data.read(a, slice);
    filter.read(b, slice);
    C::Format::multiply(sums, a, b);
  }
}

// Calls function(a, b) on each pair of like elements.
template <int kRows, int kColumns, class Function>
DEVICE void for_each_pair(float (&a)[kRows][kColumns][4], float (&b)[kRows][kColumns][4], Function function) {
#pragma unroll
  for (int i = 0; i < kRows * kColumns * 4; ++i)
    function(a[i / 4 / kColumns][i / 4 % kColumns][i % 4], b[i / 4 / kColumns][i / 4 % kColumns][i % 4]);
}

template <class C, class Team>
__global__ void __launch_bounds__(C::kThreads, C::kResident) mma_kernel(const __grid_constant__ Arguments arguments) {
  using T = typename C::T;
  extern __shared__ __align__(128) char memory[];
  auto& tables =
      *reinterpret_cast<typename C::Tables*>(memory + (C::kHasSteadyLoop ? arguments.tables_at : C::kRingBytes));
  const int thread = int(threadIdx.x);

  int group = int(blockIdx.x);
  const int rank = arguments.cluster.peel(group), first_column = arguments.column_tiles.peel(group) * C::kColumns;
  const PhaseMap& phase = arguments.phases[arguments.phase_count.peel(group)];
  const int first_row = arguments.row_tiles.peel(group) * C::kRows, split = arguments.splits.peel(group);
  const int rows = phase.rows.size - first_row, columns = arguments.columns - first_column;
  const int first_depth = (split * arguments.cluster.value + rank) * phase.split_depth;
  const int depth = min(phase.depth.size - first_depth, phase.split_depth);
  if (rows <= 0) return;
  const Team team(arguments, rank, C::kRows * C::kColumns, shared_address(&tables + 1));

  constexpr int kOwnRows = ceil_div(C::kRows, C::kThreads);
  uint32_t output_rows[kOwnRows] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = i * C::kThreads + thread;
    if (row >= C::kRows) break;
    const DataTerm term = phase.rows.decode(first_row + row, output_rows[i]);
    tables.data_rows[row] = {term.offset + group * arguments.group_strides.data,
                             row < rows ? term.position : kLastGuards - kRowGuard};
  }
  if (const int column = C::kThreads - 1 - thread; column < C::kColumns) {
    const int offset =
        (first_column + column) * arguments.column_strides.filter + group * arguments.group_strides.filter;
    tables.filter_columns[column] = column < columns ? offset : kNoOffset;
  }
  const Depths depths{phase.depth, first_depth, depth};
  // Threads beyond the batch repeat the work, which spares the steady loop a branch.
  auto decode_batch = [&](int done) {
    if (!C::kHasSteadyLoop && thread >= C::kBatch) return;
    const int index = done + int(threadIdx.x % C::kBatch), slot = index & (2 * C::kBatch - 1);
    const Depths::Terms terms = depths[index];
    store_term_if(thread < C::kBatch, tables.data_depths + slot, terms.data);
    store_term_if(thread < C::kBatch, tables.filter_depths + slot, terms.filter);
  };
  decode_batch(0);
  const uint32_t ring = shared_address(memory);
  const AnyLoader<C, false> data(phase.access.data, ring, tables.data_rows, tables.data_depths);
  const AnyLoader<C, true> filter(phase.access.filter, ring + C::kRows * C::kStepBytes, tables.filter_columns,
                                  tables.filter_depths);
  const Bounds bounds = phase.bounds;
  __syncthreads();
  if (thread >= C::kThreads - 32) prefetch(arguments.lookahead);
  follow_previous_kernel();

  typename C::Sums sums = {};
  [[maybe_unused]] typename C::Sums totals = {};
  // Where there are registers for them, the terms load beside the first step, which must be waited for in any case.
  constexpr bool kLoadsTermsEarly = C::kIsAsynchronous && C::kWarpRows * C::kWarpColumns <= 32 * 32;
  float2 own_terms{};
  auto load_terms = [&] {
    if (thread >= C::kColumns || !arguments.epilogue.depends_on_channel()) return;
    const int channel = group * arguments.columns + first_column + min(thread, columns - 1);
    own_terms = {arguments.epilogue.scale_of<T>(channel), arguments.epilogue.bias_of<T>(channel)};
  };
  int stage = 0;
  // A turn starts the copies of one step, and multiplies the oldest one in the ring.
  const int steps = ceil_div(max(depth, 0), C::kStep);
  const bool is_steady = C::kHasSteadyLoop && arguments.loop != Loop::kGeneral;
#pragma unroll 1
  for (int turn = 0; turn < (is_steady ? 0 : steps) + C::kStages - 1; ++turn) {
    const int done = turn * C::kStep, slot = done % (2 * C::kBatch);
    const bool multiplies = turn >= C::kStages - 1, starts_batch = done % C::kBatch == 0;
    if constexpr (C::kIsAsynchronous) wait_for_copies<C::kStages - 2>();
    if (multiplies || (starts_batch && turn > 0)) __syncthreads();
    if (turn < steps) {
      filter.copy(stage, slot, arguments.tensors.filter, bounds);
      data.copy(stage, slot, arguments.tensors.data, bounds);
    }
    if constexpr (C::kIsAsynchronous) commit_copies();
    if (starts_batch && (is_steady || done + C::kBatch < depth)) decode_batch(done + C::kBatch);
    stage = stage == (C::kStages - 1) * C::kStageBytes ? 0 : stage + C::kStageBytes;
    if (kLoadsTermsEarly && turn == C::kStages - 2) load_terms();
    if (!multiplies) continue;
    if constexpr (!C::kIsAsynchronous) __syncthreads();  // the oldest step is the one just copied
    data.with_reader(stage, [&](auto a) { filter.with_reader(stage, [&](auto b) { multiply_step<C>(a, b, sums); }); });
    if (C::Format::kProducts == 2 && (turn - C::kStages + 2) % C::kFoldSteps == 0) {
      // What the addition loses stays in the sum, so the error does not grow with the number of folds.
      for_each_pair(sums, totals, [](float& sum, float& total) {
        const float before = total;
        total += sum;
        sum -= total - before;
      });
    }
  }
  if constexpr (C::kHasSteadyLoop) {
    auto multiply = [&](auto data_along_depth, auto filter_along_depth) {
      multiply_steadily<C>(sums, SteadyCopies<C, false, data_along_depth.value>(data.cursor, arguments.tensors.data),
                           SteadyCopies<C, true, filter_along_depth.value>(filter.cursor, arguments.tensors.filter),
                           depths, bounds, decode_batch);
    };
    if (arguments.loop == Loop::kBothAlong) {
      multiply(std::true_type(), std::true_type());
    } else if (arguments.loop == Loop::kDataAlong) {
      multiply(std::true_type(), std::false_type());
    } else if (is_steady) {
      multiply(std::false_type(), std::false_type());
    }
  }
  if (C::Format::kProducts == 2)
    for_each_pair(sums, totals, [](float& sum, float total) { sum = (sum + total) * kSplitLoss; });

  if (!kLoadsTermsEarly) load_terms();
  __syncthreads();
  team.after_multiplying();
  auto* const terms = reinterpret_cast<float2*>(tables.data_depths);
  if (thread < C::kColumns) terms[thread] = own_terms;

#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    if (i * C::kThreads + thread < C::kRows) tables.output_rows[i * C::kThreads + thread] = int(output_rows[i]);
  const OutputTile tile{tables.output_rows,
                        terms,
                        group * arguments.group_strides.output + split * arguments.split_stride +
                            first_column * arguments.column_strides.output,
                        group * arguments.columns + first_column,
                        rows,
                        columns,
                        phase.access.output};
  if constexpr (RoundedTile<C>::kExists) {
    if (RoundedTile<C>::serves(arguments, tile.access)) return RoundedTile<C>::store(arguments, tile, memory, sums);
  }
  auto* staged = reinterpret_cast<float*>(memory);
  Addends addends =
      phase.access.output.inner == 1 ? stage_sums<C, true>(staged, sums) : stage_sums<C, false>(staged, sums);
  __syncthreads();
  int first = 0, end = C::kRows * C::kColumns;
  team.template exchange<C>(addends, first, end);
  // A large tile has few warps to hide the latency of its residuals. A cluster's small ones want short code.
  constexpr int kRuns = Team::kIsCluster ? 2 : 8, kFloatRuns = Team::kIsCluster || sizeof(T) == 2 ? 2 : 4;
  if (sizeof(T) == 2 && !arguments.writes_floats)
    return store_elements<T, C::kThreads, kRuns>(arguments, tile, addends, first, end);
  store_elements<float, C::kThreads, kFloatRuns, C::Format::kProducts == 2>(arguments, tile, addends, first, end);
}

// The Team of a block that has no other.
struct Alone {
  static constexpr bool kIsCluster = false;
  static constexpr int kSharedBytes = 0;

  DEVICE Alone(const Arguments&, int /*rank*/, int /*elements*/, uint32_t /*own_memory*/) {}
  DEVICE void after_multiplying() const {}
  template <class Config>
  DEVICE void exchange(Addends&, int& /*first*/, int& /*end*/) const {}
};

// Calls function(Format{}) with the problem's arithmetic.
template <class Function>
void with_format(const Problem& problem, Function&& function) {
  if (problem.type() == DataType::kHalf) return function(Narrow<Half>{});
  if (problem.type() == DataType::kBfloat16) return function(Narrow<Bfloat16>{});
  problem.math == Math::kTf32 ? function(Tf32{}) : function(SplitFloat{});
}

template <class Team, class Format, int kTile>
void launch_tile(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  if constexpr (kTiles[kTile].is_for_clusters() == Team::kIsCluster && kTiles[kTile].serves(Format::kProducts)) {
    using C = Config<Format, kTile>;
    constexpr Tile kSizes = kTiles[kTile];
    const int bytes = kSizes.shared_bytes(sizeof(typename C::T), how.division.loop) + Team::kSharedBytes;
    PerTensor<void*> tensors = by_role(how.problem.pass, buffers.x, buffers.w, buffers.y);
    tensors.output = target.data;
    for (int i = 0; i < how.launches; ++i) {
      unsigned blocks = 0;
      Arguments arguments =
          make_arguments(how.problem, how.division, tensors, target.epilogue, i * kPhasesPerLaunch, blocks);
      arguments.plain = target.plain;
      arguments.tables_at = kSizes.tables_at(sizeof(typename C::T), how.division.loop);
      const Grid grid = overlapping(blocks, C::kThreads, bytes, how.division.cluster);
      launch(context, mma_kernel<C, Team>, Team::kIsCluster ? grid : spread(context.facts, grid), arguments);
    }
  }
}

template <class Team>
void launch_product(Context& context, const Launch& how, const Buffers& buffers, const SumTarget& target) {
  with_format(how.problem, [&](auto format) {
    with_index<kTuringTile>(how.tile, [&](auto tile) {
      launch_tile<Team, std::decay_t<decltype(format)>, decltype(tile)::value>(context, how, buffers, target);
    });
  });
}

}  // namespace convprim::mma_sync
