// How a warpgroup's sums meet a 16-bit tensor of any strides: the output, or the residual.
//
// A chunk of 64 rows by 64 columns passes through shared memory, as 64 swizzled lines that run along the tensor's
// contiguous axis: stmatrix and ldmatrix transpose if that is the rows. Each warp moves 16 lines to or from the tensor.
// Untransposed, those are its own rows, and the warps need not wait for each other.
#pragma once
#include "gpu/ampere/async_copy.cuh"
#include "gpu/ampere/mma.cuh"
#include "gpu/hopper/barriers.cuh"
#include "implicit_gemm/hopper/transfers.h"

namespace convprim::hopper {

DEVICE uint32_t pack_pair_as(DataType type, float low, float high) {
  return type == DataType::kHalf ? pack_pair<Half>(low, high) : pack_pair<Bfloat16>(low, high);
}

// The first of the two rows that this thread has of 64. The other is 8 further.
DEVICE int own_row() { return int(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4); }

// Where this lane points stmatrix or ldmatrix for the 16 columns from 16 j of a chunk.
DEVICE uint32_t fragment_offset(bool transposed, int j) {
  const int lane = int(threadIdx.x % 32), warp = int(threadIdx.x / 32 % 4);
  const int line = transposed ? 16 * j + lane / 16 * 8 + lane % 8 : 16 * warp + lane % 16;
  const int octet = transposed ? 2 * warp + lane / 8 % 2 : 2 * j + lane / 16;
  return line * kRowBytes + (octet ^ lane % 8) * 16;
}

// Rounds and stores the eight sums that a thread has of 16 columns.
DEVICE void store_fragment(uint32_t address, bool transposed, DataType type, const float* sums) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = pack_pair_as(type, sums[2 * i], sums[2 * i + 1]);
#define CONVPRIM_STORE_MATRICES(TRANS)                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                  \
               : "memory")
  if (transposed) {
    CONVPRIM_STORE_MATRICES(".trans");
  } else {
    CONVPRIM_STORE_MATRICES("");
  }
#undef CONVPRIM_STORE_MATRICES
}

enum class Move { kStore, kLoadResidual, kPrefetchResidual };

// kFuses is false where there is never a bias or an activation, and lines never run along the rows.
template <bool kFuses>
struct Staging {
  const Destination& destination;
  uint8_t* memory;
  int bytes;               // room for one chunk or two
  const int* columns;      // each column's offset in the tensor, through whole chunks
  int first_row, end_row;  // rows exist below the end
  int barrier;

  DEVICE bool transposes() const { return kFuses && destination.along_rows; }

  // Between the use of a chunk as fragments and as lines.
  DEVICE void meet() const {
    if (transposes()) return sync_threads(barrier);
    __syncwarp();
  }

  // The chunk from (row, column) of the tile, staged at `offset`. A load is complete when this thread's copies are.
  template <Move kMove>
  DEVICE void move(int row, int column, int offset = 0) const {
    const int vector = kMove == Move::kPrefetchResidual ? 8 : destination.vector;
    if (transposes()) {
      if (vector == 8) return move_as<kMove, true, 8>(row, column, offset);
      return move_as<kMove, true, 1>(row, column, offset);
    }
    if (vector == 8) return move_as<kMove, false, 8>(row, column, offset);
    if (vector == 4) return move_as<kMove, false, 4>(row, column, offset);
    move_as<kMove, false, 1>(row, column, offset);
  }

  // Rounds the sums and writes them to the output. Block m of d has the rows from 64 m.
  template <int kBlocks, int kCount>
  DEVICE void store(const float (&d)[kBlocks][kCount]) const {
#pragma unroll
    for (int m = 0; m < kBlocks; ++m)
#pragma unroll
      for (int column = 0; column < 2 * kCount; column += kBlock) {
        if (first_row + m * kBlock >= end_row) return;
        meet();
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if (column + 16 * j < 2 * kCount)
            store_fragment(shared_address(memory) + fragment_offset(transposes(), j), transposes(), destination.type,
                           &d[m][column / 2 + 8 * j]);
        meet();
        move<Move::kStore>(m * kBlock, column);
      }
  }

 private:
  template <Move kMove, bool kAlongRows, int kVector>
  DEVICE void move_as(int row, int column, int offset) const {
    using Word = std::conditional_t<kVector == 8, uint4, std::conditional_t<kVector == 4, uint2, uint16_t>>;
    constexpr bool kStores = kMove == Move::kStore;
    constexpr int kLineLanes = kVector == 1 ? 32 : kBlock / kVector, kPassLines = 32 / kLineLanes;
    constexpr int kBatch = kVector == 8 ? 4 : 8, kBatches = kVector == 1 ? 4 : 1;
    const int lane = int(threadIdx.x % 32);
    const int64_t stride = destination.row_stride;
    auto* const tensor =
        static_cast<uint16_t*>(kStores ? destination.data : const_cast<void*>(destination.epilogue.residual));
    row += first_row;
#pragma unroll 1
    for (int batch = 0; batch < kBatches; ++batch) {
      const int position = lane % kLineLanes * kVector + batch % 2 * 32;
      const int first = int(threadIdx.x / 32 % 4) * 16 + lane / kLineLanes + batch / 2 * kBatch;
      const int own_column = kAlongRows ? 0 : columns[column + position];
      if (own_column == kNoOffset) continue;
      uint16_t* const base = tensor + own_column + (row + (kAlongRows ? position : first)) * stride;
      Word words[kBatch];
      // All reads come before all writes, so that their latencies overlap.
#pragma unroll
      for (int step = 0; step < 2 * kBatch; ++step) {
        const int i = step % kBatch, line = first + i * kPassLines;
        const int start = kAlongRows ? columns[column + line] : 0;
        const bool exists = start != kNoOffset && row + (kAlongRows ? position : line) < end_row;
        auto* const far = reinterpret_cast<Word*>(base + (kAlongRows ? start : i * kPassLines * stride));
        auto* const near = reinterpret_cast<Word*>(memory + offset + line * kRowBytes + (2 * position ^ line % 8 * 16));
        if constexpr (kMove == Move::kPrefetchResidual) {
          if (step < kBatch && exists) asm volatile("prefetch.global.L2 [%0];" ::"l"(far));
        } else if constexpr (!kStores && kVector > 1) {
          if (step < kBatch) copy_async<sizeof(Word)>(shared_address(near), far, exists);
        } else if (step < kBatch) {
          words[i] = kStores ? *near : exists ? *far : Word{};
        } else if (!kStores || exists) {
          *(kStores ? far : near) = words[i];
        }
      }
    }
  }
};

}  // namespace convprim::hopper
