// A warp's stores of its piece. The direct ones rely on orders of rows and columns that leave each thread with
// neighbouring outputs: ldmatrix takes rows in any order, and the filter is packed in any order.
#pragma once
#include <array>

#include "gpu/sm80/mma.cuh"
#include "gpu/sm80/ramp.cuh"
#include "implicit_gemm/thin/kernels.h"
#include "implicit_gemm/thin/load.cuh"
#include "transform/pack.cuh"

namespace convprim::thin {

using gpu::Pack;
using PieceSums = float[kWarpRows / 16][kMaxStripTiles][4];

// Which row of a piece is row `row` of its `matrix`th eight. For pixels and maxima a thread holds runs of four, in an
// order that differs between threads so that the eight rows of a matrix still lie in different banks.
DEVICE int piece_row(Store store, int matrix, int row) {
  if (store != Store::kPixels && store != Store::kMaxima) return 8 * matrix + row;
  return matrix / 4 * 32 + 4 * row + ((matrix ^ row >> (store == Store::kPixels ? 1 : 2)) & 3);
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

  // These two call visit(exists, offset, sum) for each run of neighbouring outputs that this thread holds, where sum(i)
  // is a reference to the run's ith sum.
  template <int kRun, class Visit>
  DEVICE void for_each_channel_run(PieceSums& sums, Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < kMaxStripTiles; tile += kRun / 2) {
      if (tile >= arguments.strip_tiles) break;
      const ColumnEntry first = column(tile * kTileColumns + lane % 4 * 2);
#pragma unroll
      for (int matrix = 0; matrix < kWarpRows / 8; ++matrix) {
        const RowEntry row = rows[8 * matrix + lane / 4];
        visit(exists(row, first), row.offset + first.offset,
              [&](int i) -> float& { return sums[matrix / 2][tile + i / 2][matrix % 2 * 2 + i % 2]; });
      }
    }
  }

  // No branch lies among the runs of kTogether tiles, so their loads can all be in flight.
  template <int kTogether, class Visit>
  DEVICE void for_each_pixel_run(PieceSums& sums, Visit visit) const {
    const RowEntry firsts[2] = {rows[lane & ~3], rows[32 + (lane & ~3)]};
#pragma unroll
    for (int place = 0; place < 2 * kMaxStripTiles; ++place) {
      const int tile = place / 2, odd = place % 2;
      if (tile % kTogether == 0 && tile >= arguments.strip_tiles) break;
      const ColumnEntry channel = column(tile * kTileColumns + lane % 4 * 2 + odd);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        visit(tile < arguments.strip_tiles && exists(firsts[half], channel), firsts[half].offset + channel.offset,
              [&](int i) -> float& { return sums[2 * half + i / 2][tile][i % 2 * 2 + odd]; });
    }
  }

  // Pixel p of a run is the thread's sum p ^ order, so this is its own inverse.
  DEVICE Pack<T, 4> reordered(Pack<T, 4> pack) const {
    const int order = lane / 8;
    if constexpr (sizeof(T) == 2) {
      const auto [a, b] = bit_cast<uint2>(pack);
      return bit_cast<Pack<T, 4>>(
          uint2{__byte_perm(a, b, 0x3210 ^ order * 0x2222), __byte_perm(a, b, 0x7654 ^ order * 0x2222)});
    } else {
      if (order & 1) pack = {pack[1], pack[0], pack[3], pack[2]};
      if (order & 2) pack = {pack[2], pack[3], pack[0], pack[1]};
      return pack;
    }
  }

  // Calls visit(exists, offset, sum, reorder, run) for the runs of a direct store. `reorder` takes a Pack from the
  // order of the sums to that of memory or back, and `run` is an empty one.
  template <int kTogether = 1, class Visit>
  DEVICE void for_each_run(PieceSums& sums, Visit visit) const {
    auto with = [&](auto reorder, auto run) {
      return [=](bool present, int offset, auto sum) { visit(present, offset, sum, reorder, run); };
    };
    auto same = [](auto pack) { return pack; };
    if (arguments.store == Store::kPixels) {
      for_each_pixel_run<kTogether>(sums, with([this](Pack<T, 4> pack) { return reordered(pack); }, Pack<T, 4>{}));
    } else if (sizeof(T) == 4 || arguments.store_run == 4) {
      for_each_channel_run<4>(sums, with(same, Pack<T, 4>{}));
    } else {
      for_each_channel_run<gpu::kPackLanes<T>>(sums, with(same, Pack<T>{}));
    }
  }

  // Into L2, while the sums are made.
  DEVICE void prefetch_residual(PieceSums& sums, const void* residual) const {
    for_each_run(sums, [&](bool present, int offset, auto...) {
      if (present) prefetch_to_l2(static_cast<const T*>(residual) + offset);
    });
  }

  template <class Visit>
  DEVICE void visit_residuals(PieceSums& sums, const void* residual, Visit visit) const {
    constexpr int kTogether = sizeof(T) == 2 ? 4 : 2;  // in 32 registers
    for_each_run<kTogether>(sums, [&](bool present, int offset, auto sum, auto reorder, auto run) {
      run = reorder(run.load_if(present, static_cast<const T*>(residual) + offset));
#pragma unroll
      for (int i = 0; i < int(std::size(run.lanes)); ++i) visit(sum(i), run[i]);
    });
  }

  DEVICE void direct(PieceSums& sums) const {
    for_each_run(sums, [&](bool present, int offset, auto sum, auto reorder, auto run) {
      float values[sizeof(run) / sizeof(T)];
#pragma unroll
      for (int i = 0; i < int(std::size(values)); ++i) values[i] = sum(i);
      run = reorder(run.rounded(values));
      if (present) run.store(output + offset);
    });
  }

  // The bias and the ramp keep the order of the sums, so only the maxima need them.
  DEVICE void maxima(const PieceSums& sums, const Epilogue<float>& epilogue, const float2* affines) const {
    const Ramp ramp(epilogue.activation);
    float values[2][2 * kMaxStripTiles];
#pragma unroll
    for (int place = 0; place < 2 * kMaxStripTiles; ++place) {
      const int tile = place / 2, odd = place % 2;
      const float2 affine = __ldg(affines + tile * kTileColumns + odd);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto corner = [&](int i) { return affine.x * sums[2 * half + i / 2][tile][i % 2 * 2 + odd]; };
        values[half][place] = larger(larger(corner(0), corner(1)), larger(corner(2), corner(3))) + affine.y;
        ramp.apply(values[half][place]);
      }
    }
    auto store_runs = [&](auto run) {
      constexpr int kRun = sizeof(run) / sizeof(T);
#pragma unroll
      for (int place = 0; place < 2 * kMaxStripTiles; place += kRun) {
        if (place / 2 >= arguments.strip_tiles) break;
        const ColumnEntry first = column(place / 2 * kTileColumns + lane % 4 * 2 + place % 2);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const RowEntry row = rows[32 * half + (lane & ~3)];
          float part[kRun];
#pragma unroll
          for (int i = 0; i < kRun; ++i) part[i] = values[half][place + i];
          if (exists(row, first)) run.rounded(part).store(output + row.offset + first.offset);
        }
      }
    };
    if (arguments.store_run == 1) return store_runs(Pack<T, 1>{});
    if (sizeof(T) == 4 || arguments.store_run == 4) return store_runs(Pack<T, 4>{});
    store_runs(Pack<T>{});
  }

  // Calls visit(exists, offset, value) for the staged values.
  template <int kUnroll, class Visit>
  DEVICE void for_each_staged(float* stage, const RowEntry* half_rows, int row_pitch, int column_pitch,
                              Visit visit) const {
    const int bits = arguments.column_lane_bits, row_lanes = kWarpLanes >> bits;
    const int width = arguments.strip_tiles * kTileColumns;
    auto at = [&](RowEntry entry, ColumnEntry other, int row, int place) {
      visit(exists(entry, other), entry.offset + other.offset, stage[row * row_pitch + place * column_pitch]);
    };
    if (bits >= 3) {
      for (int place = lane & ((1 << bits) - 1); place < width; place += 1 << bits) {
        const ColumnEntry entry = column(place);
#pragma unroll kUnroll
        for (int row = lane >> bits; row < kWarpLanes; row += row_lanes) at(half_rows[row], entry, row, place);
      }
    } else {
      for (int row = lane >> bits; row < kWarpLanes; row += row_lanes) {
        const RowEntry entry = half_rows[row];
#pragma unroll kUnroll
        for (int place = lane & ((1 << bits) - 1); place < width; place += 1 << bits)
          at(entry, column(place), row, place);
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
      const RowEntry* half_rows = rows + 32 * half;
      if (rest != nullptr && rest->residual != nullptr) {
        for_each_staged<4>(stage, half_rows, row_pitch, column_pitch, [&](bool present, int offset, float& value) {
          value += rest->beta * Pack<T, 1>::load_if(present, static_cast<const T*>(rest->residual) + offset)[0];
        });
      }
      if (rest != nullptr && rest->activation.mode != ActivationMode::kIdentity) {
        for_each_staged<1>(stage, half_rows, row_pitch, column_pitch,
                           [&](bool, int, float& value) { value = rest->activation(value); });
      }
      for_each_staged<4>(stage, half_rows, row_pitch, column_pitch, [&](bool present, int offset, float value) {
        if (present) output[offset] = T(value);
      });
      __syncwarp();
    }
  }
};

}  // namespace convprim::thin
