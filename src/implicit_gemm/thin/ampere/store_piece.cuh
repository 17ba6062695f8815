// A warp's epilogue and stores. The direct stores rely on orders of rows and columns that leave each thread with
// neighbouring outputs: ldmatrix takes rows in any order, and the filter is packed in any order.
#pragma once
#include "gpu/ampere/mma.cuh"
#include "implicit_gemm/thin/ampere/load_patch.cuh"
#include "implicit_gemm/thin/gather_arguments.h"

namespace convprim::thin {

// [16 rows][square][tile]. Squares that lie side by side are then contiguous, as one wgmma needs them.
using PieceSums = float[2][2][kSquareTiles][4];

// Which row of a square is row `row` of its `matrix`th eight. For Store::kPixels a thread holds runs of four, in an
// order that differs between threads so that the eight rows of a matrix still lie in different banks.
DEVICE int square_row(Store store, int matrix, int row) {
  return store == Store::kPixels ? 4 * row + (matrix ^ row >> 1) : 8 * matrix + row;
}

// Which column of a strip the accumulators hold at `place`, if each thread holds runs of `run` columns.
DEVICE int strip_column(int run, int place) {
  const int tile = place / kTileColumns, word = place % kTileColumns / 2, run_tiles = run / 2;
  return (tile & -run_tiles) * kTileColumns + word * run + (tile & (run_tiles - 1)) * 2 + place % 2;
}

// A thread's share of a square: [eight rows][tile and column of the pair].
using SquareSums = float[4][2 * kSquareTiles];

template <class T>
struct SquareStore {
  const GatherArguments& gather;
  const Entry *rows, *columns;
  Entry bounds;
  int tiles, lane;

  // A row's offset in the output, and the room that it leaves for columns.
  DEVICE Entry row(int index) const { return {bounds.offset + rows[index].offset, bounds.place - rows[index].place}; }
  DEVICE Entry column(int own) const { return columns[own / 2 * kTileColumns + lane % 4 * 2 + own % 2]; }
  DEVICE bool exists(Entry row, Entry column) const {
    return (~(row.place - column.place) & gather.box.guards) == 0;
  }

  template <int kRun, class Visit>
  DEVICE void for_channel_runs(Visit visit) const {
#pragma unroll
    for (int own = 0; own < 2 * kSquareTiles; own += kRun) {
      if (own >= 2 * tiles) break;
      const Entry first = column(own);
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix) {
        const Entry pixel = row(8 * matrix + lane / 4);
        visit(matrix, own, pixel.offset + first.offset, exists(pixel, first));
      }
    }
  }

  template <int kRun>
  DEVICE void channel_runs(const SquareSums& sums, T* output) const {
    for_channel_runs<kRun>([&](int matrix, int own, int offset, bool valid) {
      Words<uint32_t, kRun * sizeof(T) / 4> vector;
#pragma unroll
      for (int i = 0; i < kRun * sizeof(T) / 4; ++i) {
        if constexpr (sizeof(T) == 2) {
          vector.at[i] = pack_pair<T>(sums[matrix][own + 2 * i], sums[matrix][own + 2 * i + 1]);
        } else {
          vector.at[i] = __float_as_uint(sums[matrix][own + i]);
        }
      }
      if (valid) *reinterpret_cast<decltype(vector)*>(output + offset) = vector;
    });
  }

  DEVICE void pixel_runs(const SquareSums& sums, T* output) const {
    const int order = lane / 8;  // pixel p of a run is the thread's row p ^ order
    const Entry first = row(lane & ~3);
#pragma unroll
    for (int own = 0; own < 2 * kSquareTiles; ++own) {
      if (own % 2 == 0 && own >= 2 * tiles) break;
      const Entry channel = column(own);
      T* to = output + (first.offset + channel.offset);
      if constexpr (sizeof(T) == 2) {
        const uint32_t a = pack_pair<T>(sums[0][own], sums[1][own]), b = pack_pair<T>(sums[2][own], sums[3][own]);
        const uint2 run{__byte_perm(a, b, 0x3210 ^ order * 0x2222), __byte_perm(a, b, 0x7654 ^ order * 0x2222)};
        if (exists(first, channel)) *reinterpret_cast<uint2*>(to) = run;
      } else {
        float4 run{sums[0][own], sums[1][own], sums[2][own], sums[3][own]};
        if (order & 1) run = {run.y, run.x, run.w, run.z};
        if (order & 2) run = {run.z, run.w, run.x, run.y};
        if (exists(first, channel)) *reinterpret_cast<float4*>(to) = run;
      }
    }
  }

  DEVICE void staged(const SquareSums& sums, float* stage, T* output) const {
    const int bits = gather.column_lane_bits, row_lanes = kWarpLanes >> bits, width = tiles * kTileColumns;
    const int first_row = lane >> bits, first_place = lane & ((1 << bits) - 1);
    const bool by_rows = bits >= 3;
    const int row_pitch = by_rows ? kStagePitch : 1, column_pitch = by_rows ? 1 : kStagePitch;
    float* mine = stage + lane / 4 * row_pitch + lane % 4 * 2 * column_pitch;
#pragma unroll
    for (int own = 0; own < 2 * kSquareTiles; ++own) {
      if (own % 2 == 0 && own >= 2 * tiles) break;
#pragma unroll
      for (int matrix = 0; matrix < 4; ++matrix)
        mine[8 * matrix * row_pitch + (own / 2 * kTileColumns + own % 2) * column_pitch] = sums[matrix][own];
    }
    __syncwarp();
    // The outer loop is the one along which the lanes are.
    const int outer_end = by_rows ? width : kSquare, outer_step = by_rows ? 1 << bits : row_lanes;
    const int inner_end = by_rows ? kSquare : width, inner_step = by_rows ? row_lanes : 1 << bits;
    const Entry *outers = by_rows ? columns : rows, *inners = by_rows ? rows : columns;
#pragma unroll 1
    for (int outer = by_rows ? first_place : first_row; outer < outer_end; outer += outer_step) {
      const Entry room{bounds.offset + outers[outer].offset, bounds.place - outers[outer].place};
#pragma unroll 1
      for (int inner = by_rows ? first_row : first_place; inner < inner_end; inner += 8 * inner_step) {
        Entry others[8];
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int index = inner + i * inner_step;
          others[i] = index < inner_end ? inners[index] : Entry{0, OutputBox::kFilling};
          values[i] = index < inner_end ? stage[index * kStagePitch + outer] : 0;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i)
          if (exists(room, others[i])) output[room.offset + others[i].offset] = T(values[i]);
      }
    }
    __syncwarp();
  }

  DEVICE void add_residual(SquareSums& sums, const T* residual, float beta) const {
    if (gather.store == Store::kChannels) {
      Words<T, 4> runs[4][2] = {};
      for_channel_runs<4>([&](int matrix, int own, int offset, bool valid) {
        if (valid) runs[matrix][own / 4] = *reinterpret_cast<const Words<T, 4>*>(residual + offset);
      });
#pragma unroll
      for (int i = 0; i < kSquare; ++i) sums[i / 8][i % 8] += beta * float(runs[i / 8][i % 8 / 4].at[i % 4]);
      return;
    }
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      const Entry pixel = row(square_row(gather.store, matrix, lane / 4));
#pragma unroll
      for (int own = 0; own < 2 * kSquareTiles; ++own) {
        const bool valid = own < 2 * tiles && exists(pixel, column(own));
        sums[matrix][own] += beta * float(valid ? residual[pixel.offset + column(own).offset] : T(0.0F));
      }
    }
  }

  DEVICE void apply(SquareSums& sums, const Epilogue<float>& epilogue, const float* biases) const {
#pragma unroll
    for (int own = 0; own < 2 * kSquareTiles; ++own) {
      const float bias = biases[own / 2 * kTileColumns + lane % 4 * 2 + own % 2];
#pragma unroll
      for (auto& matrix : sums) matrix[own] = epilogue.alpha * matrix[own] + bias;
    }
    if (epilogue.residual != nullptr) add_residual(sums, static_cast<const T*>(epilogue.residual), epilogue.beta);
    const Activation<float>& activation = epilogue.activation;
    if (activation.mode == ActivationMode::kRelu) {
#pragma unroll
      for (int i = 0; i < kSquare; ++i) sums[i / 8][i % 8] = sums[i / 8][i % 8] < 0 ? 0 : sums[i / 8][i % 8];
    } else if (activation.mode != ActivationMode::kIdentity) {
      // The registers rotate, so that the functions' code is needed only once for each of a thread's rows.
#pragma unroll 1
      for (int own = 0; own < 2 * kSquareTiles; ++own) {
#pragma unroll
        for (auto& matrix : sums) {
          const float value = activation(matrix[0]);
#pragma unroll
          for (int i = 1; i < 2 * kSquareTiles; ++i) matrix[i - 1] = matrix[i];
          matrix[2 * kSquareTiles - 1] = value;
        }
      }
    }
  }
};

// `rows` and `columns` are the piece's first entries, and `stage` is the warp's own.
template <class T>
DEVICE void store_piece(PieceSums& piece, const GatherArguments& gather, const GatherBuffers& buffers,
                        const int (&tile)[kAxes], const Entry* rows, const Entry* columns, float* stage) {
  const bool tall = gather.warp_rows > kSquare;
  SquareStore<T> store{gather, rows, columns, gather.box.bounds(tile), gather.strip_tiles, int(threadIdx.x % kWarpLanes)};
  const auto* biases = reinterpret_cast<const float*>(columns + gather.strip_places);
  T* output = static_cast<T*>(buffers.output);
  SquareSums sums;
  const auto take = [&](int square) {
#pragma unroll
    for (int i = 0; i < kSquare; ++i) sums[i / 8][i % 8] = piece[i / 16][square][i % 8 / 2][i / 8 % 2 * 2 + i % 2];
  };
  take(0);
#pragma unroll 1
  for (int square = 0;; ++square) {
    store.tiles = min(gather.strip_tiles - (tall ? 0 : square * kSquareTiles), kSquareTiles);
    if (buffers.epilogue.alpha != 1 || !buffers.epilogue.only_scales()) store.apply(sums, buffers.epilogue, biases);
    if (gather.store == Store::kStaged) {
      store.staged(sums, stage, output);
    } else if (gather.store == Store::kPixels) {
      store.pixel_runs(sums, output);
    } else if (sizeof(T) == 4 || gather.store_run == 4) {
      store.template channel_runs<4>(sums, output);
    } else {
      store.template channel_runs<kUnitBytes / sizeof(T)>(sums, output);
    }
    if (square == 1 || (!tall && gather.strip_tiles <= kSquareTiles)) return;
    take(1);
    if (tall) {
      store.rows += kSquare;
    } else {
      store.columns += kSquare, biases += kSquare;
    }
  }
}

}  // namespace convprim::thin
