// How a warpgroup's sums meet a 16-bit tensor of any strides: the output, or the residual.
//
// A chunk of 64 rows by 64 columns passes through shared memory, as 64 swizzled lines that run along the tensor's
// contiguous axis: stmatrix and ldmatrix transpose if that is the rows. Each warp moves 16 lines to or from the tensor.
// Untransposed, those are its own rows, and the warps need not wait for each other.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/store_matrices.cuh"
#include "implicit_gemm/wgmma_shared/transfers.h"

namespace convprim::wgmma_shared {

// Word i holds the sums 2 i and 2 i + 1, scaled and rounded.
template <int kBlocks, int kCount>
DEVICE void round_sums(uint32_t (&words)[kBlocks][kCount / 2], const float (&d)[kBlocks][kCount], DataType type,
                       float alpha = 1) {
  auto round_to = [&](auto zero) {
#pragma unroll
    for (int m = 0; m < kBlocks; ++m)
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i)
        words[m][i] = pack_pair<decltype(zero)>(alpha * d[m][2 * i], alpha * d[m][2 * i + 1]);
  };
  type == DataType::kHalf ? round_to(Half{}) : round_to(Bfloat16{});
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

// Stores the four words that a thread has of 16 columns.
DEVICE void store_fragment(uint32_t address, bool transposed, const uint32_t* words) {
  transposed ? store_matrices<true>(address, words) : store_matrices(address, words);
}

enum class Move { kStore, kLoadResidual, kPrefetchResidual };

// What a kernel knows of its output when it is compiled.
enum class Lines {
  kOfFilter,  // they run along the columns, and there is no scale, bias or activation

  kAny,
};

template <Lines kLines>
struct Staging {
  static constexpr bool kFuses = kLines != Lines::kOfFilter;

  const Destination& destination;
  uint8_t* memory;
  int bytes;               // room for whole chunks
  const int* columns;      // each column's offset in the tensor, through whole chunks
  int first_row, end_row;  // rows exist below the end
  int barrier;

  DEVICE bool transposes() const { return kFuses && destination.along_rows; }

  // Between the use of a chunk as fragments and as lines.
  DEVICE void meet(bool transposed) const {
    if (transposed) return sync_threads(barrier);
    __syncwarp();
  }

  // Calls body(transposed, vector) with constants.
  template <class Body>
  DEVICE void with_lines(Body body) const {
    const int vector = destination.vector;
    if (transposes()) {
      if (vector == 8) return body(std::true_type(), std::integral_constant<int, 8>());
      return body(std::true_type(), std::integral_constant<int, 1>());
    }
    if (vector == 8) return body(std::false_type(), std::integral_constant<int, 8>());
    if (vector == 4) return body(std::false_type(), std::integral_constant<int, 4>());
    body(std::false_type(), std::integral_constant<int, 1>());
  }

  // Block m of the words has the rows from 64 m. Each kind of line has its own copy of the loops: a tile runs through
  // this code once, and would wait for the instruction cache at every branch.
  template <int kBlocks, int kWords>
  DEVICE void store(const uint32_t (&words)[kBlocks][kWords]) const {
    with_lines([&](auto transposed, auto vector) {
#pragma unroll
      for (int column = 0; column < 4 * kWords; column += kBlock)
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) {
          meet(transposed);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            if (column + 16 * j < 4 * kWords)
              store_fragment(shared_address(memory) + fragment_offset(transposed, j), transposed,
                             &words[m][column / 4 + 4 * j]);
          meet(transposed);
          move<Move::kStore, transposed.value, vector.value>(m * kBlock, column);
        }
    });
  }

  // The chunk from (row, column) of the tile, staged at `offset`. A load is complete when this thread's copies are.
  template <Move kMove, bool kTransposed, int kVector>
  DEVICE void move(int row, int column, int offset = 0) const {
    using Word = std::conditional_t<kVector == 8, uint4, std::conditional_t<kVector == 4, uint2, uint16_t>>;
    constexpr bool kStores = kMove == Move::kStore;
    constexpr int kLineLanes = kVector == 1 ? 32 : kBlock / kVector, kPassLines = 32 / kLineLanes;
    // Single elements go in halves of lines. Loads have few registers, and take half of the lines too.
    constexpr int kBatches = kVector > 1 ? 1 : kStores ? 2 : 4;
    constexpr int kOwnLines = (kBatches == 4 ? 8 : 16) / kPassLines;
    const int lane = int(threadIdx.x % 32);
    const uint32_t stride = destination.row_stride;  // offsets wrap round only where nothing exists
    auto* const tensor =
        static_cast<uint16_t*>(kStores ? destination.data : const_cast<void*>(destination.epilogue.residual));
#pragma unroll 1
    for (int batch = 0; batch < kBatches; ++batch) {
      const int position = lane % kLineLanes * kVector + batch % 2 * 32;
      const int first = int(threadIdx.x / 32 % 4) * 16 + lane / kLineLanes + batch / 2 * kOwnLines;
      const int own_column = kTransposed ? 0 : columns[column + position];
      const int own_row = first_row + row + (kTransposed ? position : first);
      const int rows = own_column == kNoOffset ? 0 : end_row - own_row;
      const uint32_t base = own_column + own_row * stride;
      uint8_t* const lines = memory + offset + first * kRowBytes;
      const int swizzled = 2 * position ^ first % kPassLines * 16;
      Word words[kOwnLines];
      // All reads come before all writes, so that their latencies overlap.
#pragma unroll
      for (int step = 0; step < 2 * kOwnLines; ++step) {
        const int i = step % kOwnLines, line = i * kPassLines;
        const int start = kTransposed ? columns[column + first + line] : 0;
        const bool exists = start != kNoOffset && (kTransposed ? 0 : line) < rows;
        auto* const far = reinterpret_cast<Word*>(tensor + int(base + (kTransposed ? start : line * stride)));
        auto* const near = reinterpret_cast<Word*>(lines + line * kRowBytes + (swizzled ^ line % 8 * 16));
        if constexpr (kMove == Move::kPrefetchResidual) {
          if (step < kOwnLines && exists) prefetch_to_l2(far);
        } else if constexpr (!kStores && kVector > 1) {
          if (step < kOwnLines) copy_async<sizeof(Word)>(shared_address(near), far, exists);
        } else if (step < kOwnLines) {
          words[i] = kStores ? *near : exists ? *far : Word{};
        } else if (!kStores || exists) {
          *(kStores ? far : near) = words[i];
        }
      }
    }
  }
};

using AnyStaging = Staging<Lines::kAny>;

}  // namespace convprim::wgmma_shared
