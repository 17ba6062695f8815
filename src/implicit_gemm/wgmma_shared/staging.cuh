// How a warpgroup's sums meet a 16-bit tensor of any strides: the output, or the residual.
//
// A chunk of 64 rows by 64 columns passes through shared memory, as 64 swizzled lines that run along the tensor's
// contiguous axis: stmatrix and ldmatrix transpose if that is the rows. Each warp moves 16 lines to or from the tensor.
//
// The planes of a data pass are stored another way, as whole rows of the tile. L2 fetches a sector from memory when a
// part of it is written, unless the rest follows at once, and planes seldom start on a sector.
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

template <int kVector>
using LineWord = std::conditional_t<kVector == 8, uint4, std::conditional_t<kVector == 4, uint2, uint16_t>>;

// Of a column `within` the piece from `start`, where each 64 columns of the stored rows lie as swizzled lines.
DEVICE int piece_offset(int row, int start, int within) {
  return (start / kBlock * kStoredRows + row) * kRowBytes + (2 * (start % kBlock + within) ^ row * 16);
}

// A lane's column of the output. Its stores are predicated, since a warp has nothing to hide a branch behind.
class OutputColumn {
 public:
  OutputColumn() = default;
  DEVICE OutputColumn(const Destination& destination, int offset, int end_row)
      : start_(static_cast<uint16_t*>(destination.data) + offset), end_row_(offset == kNoOffset ? 0 : end_row) {}

  // To `offset` elements from the column's start, if the row exists. Offsets wrap round only where it does not.
  template <class Word>
  DEVICE void store(int row, uint32_t offset, const Word& word) const {
#define CONVPRIM_STORE_IF(FORM, ...)                                                                                 \
  asm volatile("{ .reg .pred p; .reg .b64 to; setp.lt.s32 p, %0, %1; mad.wide.s32 to, %2, 2, %3; @p st.global." FORM \
               "; }" ::"r"(row),                                                                                     \
               "r"(end_row_), "r"(offset), "l"(start_), __VA_ARGS__)
    if constexpr (sizeof(Word) == 2) CONVPRIM_STORE_IF("b16 [to], %4", "h"(word));
    if constexpr (sizeof(Word) == 4) CONVPRIM_STORE_IF("b32 [to], %4", "r"(word));
    if constexpr (sizeof(Word) == 8) CONVPRIM_STORE_IF("v2.b32 [to], {%4, %5}", "r"(word.x), "r"(word.y));
    if constexpr (sizeof(Word) == 16)
      CONVPRIM_STORE_IF("v4.b32 [to], {%4, %5, %6, %7}", "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
#undef CONVPRIM_STORE_IF
  }

 private:
  uint16_t* start_ = nullptr;
  int end_row_ = 0;
};

// How a warp writes kStoredRows rows from shared memory. A piece is what one instruction takes of a row.
template <int kVector, int kColumns>
class RowPieces {
 public:
  DEVICE RowPieces(const Destination& destination, const int* columns, int end_row) : stride_(destination.row_stride) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) columns_[i] = {destination, columns[i * kPiece + within_], end_row};
  }

  DEVICE void store(const uint8_t* lines, int first_row, const Gaps& gaps) const {
    using Word = LineWord<kVector>;
    constexpr int kPasses = kVector == 1 ? 2 : kStoredRows / kPassRows;  // whose reads overlap
#pragma unroll 1
    for (int batch = 0; batch < kStoredRows; batch += kPasses * kPassRows) {
      const int line = batch + own_line_;
      Word words[kPasses * kCount];
      auto for_each_word = [&](auto body) {
#pragma unroll
        for (int i = 0; i < kPasses * kCount; ++i) body(words[i], line + i / kCount * kPassRows, i % kCount);
      };
      for_each_word([&](Word& word, int row, int piece) {
        word = *reinterpret_cast<const Word*>(lines + piece_offset(row, piece * kPiece, within_));
      });
      if constexpr (kVector == 1) {
#pragma unroll 1
        for (int plane = 0; plane < gaps.planes; ++plane)
          for_each_word([&](Word word, int row, int piece) {
            const uint32_t offset = (first_row + row) * stride_ + plane * gaps.plane_stride;
            columns_[piece].store(first_row + row, offset, uint32_t(plane == 0 ? word : 0));
            columns_[piece].store(gaps.row_stride > 0 ? first_row + row : INT32_MAX, offset + gaps.row_stride, 0U);
          });
        if (gaps.planes > 0) continue;
      }
      for_each_word([&](const Word& word, int row, int piece) {
        columns_[piece].store(first_row + row, (first_row + row) * stride_, word);
      });
    }
  }

 private:
  static constexpr int kRowLanes = kVector == 1 ? 32 : kBlock / kVector, kPassRows = 32 / kRowLanes;
  static constexpr int kPiece = kRowLanes * kVector, kCount = ceil_div(kColumns, kPiece);
  int within_ = int(threadIdx.x % kRowLanes) * kVector, own_line_ = int(threadIdx.x % 32) / kRowLanes;
  uint32_t stride_;
  OutputColumn columns_[kCount];
};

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

  // The first of the kStoredRows rows that this warp has in one half of a block of the sums.
  DEVICE int stored_row(int half) const {
    return first_row + half / 2 * kBlock + int(threadIdx.x / 32 % 4) * 16 + half % 2 * kStoredRows;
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
  DEVICE void store(const uint32_t (&words)[kBlocks][kWords], const Gaps& gaps = {}) const {
    with_lines([&](auto transposed, auto vector) {
      if constexpr (kFuses && !transposed.value) {
        store_rows<vector.value>(words, gaps);
      } else {
        store_chunks<transposed.value, vector.value>(words);
      }
    });
  }

  // Between the use of a chunk as fragments and as lines. Untransposed, a warp's lines are its own rows.
  DEVICE void meet(bool transposed) const {
    if (transposed) return sync_threads(barrier);
    __syncwarp();
  }

  template <bool kTransposed, int kVector, int kBlocks, int kWords>
  DEVICE void store_chunks(const uint32_t (&words)[kBlocks][kWords]) const {
#pragma unroll
    for (int column = 0; column < 4 * kWords; column += kBlock)
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        meet(kTransposed);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if (column + 16 * j < 4 * kWords)
            store_matrices<kTransposed>(shared_address(memory) + fragment_offset(kTransposed, j),
                                        &words[m][column / 4 + 4 * j]);
        meet(kTransposed);
        move<Move::kStore, kTransposed, kVector>(m * kBlock, column);
      }
  }

  // Each warp stores its own rows, through its own part of the memory.
  template <int kVector, int kBlocks, int kWords>
  DEVICE void store_rows(const uint32_t (&words)[kBlocks][kWords], const Gaps& gaps) const {
    constexpr int kColumns = 4 * kWords;
    const int lane = int(threadIdx.x % 32);
    uint8_t* const lines = memory + threadIdx.x / 32 % 4 * (kStoredRows * 2 * round_up(kColumns, kBlock));
    const RowPieces<kVector, kColumns> pieces(destination, columns, end_row);
#pragma unroll
    for (int half = 0; half < 2 * kBlocks; ++half) {
      __syncwarp();
#pragma unroll
      for (int column = 0; column < kColumns; column += 32) {
        uint32_t four[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) four[i] = words[half / 2][(column / 4 + 2 * i + half % 2) % kWords];
        store_matrices(shared_address(lines) + piece_offset(lane % 8, column, lane / 8 * 8), four);
      }
      __syncwarp();
      pieces.store(lines, stored_row(half), gaps);
    }
  }

  // The chunk from (row, column) of the tile, staged at `offset`. A load is complete when this thread's copies are.
  template <Move kMove, bool kTransposed, int kVector>
  DEVICE void move(int row, int column, int offset = 0) const {
    using Word = LineWord<kVector>;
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
