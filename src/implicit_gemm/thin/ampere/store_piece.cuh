// A warp's stores of its piece. The direct ones rely on orders of rows and columns that leave each thread with
// neighbouring outputs: ldmatrix takes rows in any order, and the filter is packed in any order.
#pragma once
#include "gpu/ampere/mma.cuh"
#include "implicit_gemm/thin/ampere/gather_arguments.h"
#include "implicit_gemm/thin/ampere/load_patch.cuh"

namespace convprim::thin {

using PieceSums = float[kWarpRows / 16][kMaxStripTiles][4];

// Which row of a piece is row `row` of its `matrix`th eight. For Store::kPixels a thread holds runs of four, in an
// order that differs between threads so that the eight rows of a matrix still lie in different banks.
DEVICE int piece_row(Store store, int matrix, int row) {
  return store == Store::kPixels ? matrix / 4 * 32 + 4 * row + ((matrix ^ row >> 1) & 3) : 8 * matrix + row;
}

// Which column of a strip the accumulators hold at `place`, if each thread holds runs of `run` columns.
DEVICE int strip_column(int run, int place) {
  const int tile = place / kTileColumns, word = place % kTileColumns / 2, run_tiles = run / 2;
  return (tile & -run_tiles) * kTileColumns + word * run + (tile & (run_tiles - 1)) * 2 + place % 2;
}

// The top bit of each field outlasts the subtraction if there is room.
constexpr uint32_t kRoomGuards = (1 << kPhaseBits | 1 << 2 * kPhaseBits | 1 << 3 * kPhaseBits) >> 1;
DEVICE bool exists(RowEntry row, ColumnEntry column) {
  return (~(row.slot_and_room - column.needs) & kRoomGuards) == 0;
}

template <class T>
struct PieceStore {
  const GatherArguments& arguments;
  const RowEntry* rows;
  const ColumnEntry* columns;
  T* output;
  int lane;

  DEVICE ColumnEntry column(int place) const {
    return bit_cast<ColumnEntry>(__ldg(reinterpret_cast<const uint2*>(columns + place)));
  }

  template <int kRun>
  DEVICE void channel_runs(const PieceSums& sums) const {
    constexpr int kRunTiles = kRun / 2;
    using Vector = Words<uint32_t, kRun * sizeof(T) / 4>;
#pragma unroll
    for (int tile = 0; tile < kMaxStripTiles; tile += kRunTiles) {
      if (tile >= arguments.strip_tiles) break;
      const ColumnEntry first = column(tile * kTileColumns + lane % 4 * 2);
#pragma unroll
      for (int matrix = 0; matrix < kWarpRows / 8; ++matrix) {
        const RowEntry row = rows[8 * matrix + lane / 4];
        Vector vector;
#pragma unroll
        for (int i = 0; i < kRunTiles; ++i) {
          const float* pair = &sums[matrix / 2][tile + i][matrix % 2 * 2];
          if constexpr (sizeof(T) == 2) {
            vector.at[i] = pack_pair<T>(pair[0], pair[1]);
          } else {
            vector.at[2 * i] = __float_as_uint(pair[0]), vector.at[2 * i + 1] = __float_as_uint(pair[1]);
          }
        }
        if (exists(row, first)) *reinterpret_cast<Vector*>(output + (row.offset + first.offset)) = vector;
      }
    }
  }

  DEVICE void pixel_runs(const PieceSums& sums) const {
    const int order = lane / 8;  // pixel p of a run is the thread's row p ^ order
    const RowEntry firsts[2] = {rows[lane & ~3], rows[32 + (lane & ~3)]};
#pragma unroll
    for (int place = 0; place < 2 * kMaxStripTiles; ++place) {
      const int tile = place / 2, odd = place % 2;
      if (tile >= arguments.strip_tiles) break;
      const ColumnEntry channel = column(tile * kTileColumns + lane % 4 * 2 + odd);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float(&low)[4] = sums[2 * half][tile], (&high)[4] = sums[2 * half + 1][tile];
        T* to = output + (firsts[half].offset + channel.offset);
        if constexpr (sizeof(T) == 2) {
          const uint32_t a = pack_pair<T>(low[odd], low[2 + odd]), b = pack_pair<T>(high[odd], high[2 + odd]);
          const uint2 run{__byte_perm(a, b, 0x3210 ^ order * 0x2222), __byte_perm(a, b, 0x7654 ^ order * 0x2222)};
          if (exists(firsts[half], channel)) *reinterpret_cast<uint2*>(to) = run;
        } else {
          float4 run{low[odd], low[2 + odd], high[odd], high[2 + odd]};
          if (order & 1) run = {run.y, run.x, run.w, run.z};
          if (order & 2) run = {run.z, run.w, run.x, run.y};
          if (exists(firsts[half], channel)) *reinterpret_cast<float4*>(to) = run;
        }
      }
    }
  }

  // `finish` turns a staged value and its offset into the output.
  template <int kUnroll, class Finish>
  DEVICE void write_stage(const float* stage, const RowEntry* half_rows, int row_pitch, int column_pitch,
                          Finish finish) const {
    const int bits = arguments.column_lane_bits, row_lanes = kWarpLanes >> bits;
    const int width = arguments.strip_tiles * kTileColumns;
    if (bits >= 3) {
      for (int place = lane & ((1 << bits) - 1); place < width; place += 1 << bits) {
        const ColumnEntry entry = column(place);
#pragma unroll kUnroll
        for (int row = lane >> bits; row < kWarpLanes; row += row_lanes) {
          const int offset = half_rows[row].offset + entry.offset;
          const float value = stage[row * row_pitch + place * column_pitch];
          if (exists(half_rows[row], entry)) output[offset] = finish(value, offset);
        }
      }
    } else {
      for (int row = lane >> bits; row < kWarpLanes; row += row_lanes) {
        const RowEntry entry = half_rows[row];
#pragma unroll kUnroll
        for (int place = lane & ((1 << bits) - 1); place < width; place += 1 << bits) {
          const ColumnEntry other = column(place);
          const int offset = entry.offset + other.offset;
          const float value = stage[row * row_pitch + place * column_pitch];
          if (exists(entry, other)) output[offset] = finish(value, offset);
        }
      }
    }
  }

  // `rest` is what is left of the epilogue, if anything: the residual and the activation.
  DEVICE void staged(const PieceSums& sums, float* stage, const Epilogue<float>* rest) const {
    const bool by_rows = arguments.column_lane_bits >= 3;
    const int row_pitch = by_rows ? kStagePitch : 1, column_pitch = by_rows ? 1 : kStagePitch;
    float* mine = stage + lane / 4 * row_pitch + lane % 4 * 2 * column_pitch;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < kMaxStripTiles; ++tile) {
        if (tile >= arguments.strip_tiles) break;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mine[i / 2 * 8 * row_pitch + (tile * kTileColumns + i % 2) * column_pitch] =
              half == 0 ? sums[i / 4][tile][i % 4] : sums[2 + i / 4][tile][i % 4];
        }
      }
      __syncwarp();
      if (rest == nullptr) {
        write_stage<4>(stage, rows + 32 * half, row_pitch, column_pitch, [](float value, int) { return T(value); });
      } else {
        write_stage<1>(stage, rows + 32 * half, row_pitch, column_pitch, [&](float value, int offset) {
          if (rest->residual != nullptr) value += rest->beta * float(static_cast<const T*>(rest->residual)[offset]);
          return T(rest->activation(value));
        });
      }
      __syncwarp();
    }
  }
};

}  // namespace convprim::thin
