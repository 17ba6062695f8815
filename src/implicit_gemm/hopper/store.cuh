// A warpgroup's sums to a 16-bit output of any strides, through the whole epilogue.
//
// A chunk of 64 rows by 64 columns at a time passes through shared memory, as 64 swizzled lines that run along the
// output's contiguous axis: stmatrix transposes if that is the rows. The residual comes in by the same way.
#pragma once
#include "gpu/ampere/mma.cuh"
#include "gpu/ampere/ramp.cuh"
#include "gpu/hopper/barriers.cuh"
#include "implicit_gemm/hopper/transfers.h"

namespace convprim::hopper {

DEVICE uint32_t pack_pair_as(DataType type, float low, float high) {
  return type == DataType::kHalf ? pack_pair<Half>(low, high) : pack_pair<Bfloat16>(low, high);
}

DEVICE float widen(DataType type, uint32_t bits) {
  return type == DataType::kHalf ? float(bit_cast<Half>(uint16_t(bits))) : float(bit_cast<Bfloat16>(uint16_t(bits)));
}

// Of each half of the words. NaN wins.
DEVICE uint32_t max_pair(DataType type, uint32_t a, uint32_t b) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p max.NaN.f16x2 %0, %0, %1; @!p max.NaN.bf16x2 %0, %0, %1; }"
      : "+r"(a)
      : "r"(b), "r"(int(type == DataType::kHalf)));
  return a;
}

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

// Of the two rows that this thread has of the 64 from first_row.
DEVICE void load_biases(float (&bias)[2], const Destination& destination, int first_row, int end_row) {
  const Epilogue<float>& epilogue = destination.epilogue;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(first_row + int(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4) + 8 * half, end_row - 1);
    bias[half] = destination.type == DataType::kHalf ? epilogue.bias_of<Half>(row) : epilogue.bias_of<Bfloat16>(row);
  }
}

// kFuses is false where there is never a bias or an activation.
template <bool kFuses>
class ChunkStore {
 public:
  // `columns` has each column's offset in the output, through whole chunks. Rows exist below end_row.
  DEVICE ChunkStore(const Destination& destination, uint8_t* staging, const int* columns, int end_row, int barrier)
      : destination_(destination), staging_(staging), columns_(columns), end_row_(end_row), barrier_(barrier) {}

  // Block m of d has the rows from first_row + 64 m.
  template <int kBlocks, int kCount>
  DEVICE void run(const float (&d)[kBlocks][kCount], int first_row) const {
    constexpr int kChunks = ceil_div(kCount, kValues);
    // Registers have no run-time index, so the choice of them is unrolled, and nothing else. The first chunk is taken
    // before the loop, which frees its registers.
    float values[kValues];
    take<0>(values, d, 0);
#pragma unroll 1
    for (int chunk = 0; chunk < kBlocks * kChunks; ++chunk) {
      const int row = first_row + chunk / kChunks * kBlock, column = chunk % kChunks * kBlock;
      if (row >= end_row_) break;
      if (!destination_.epilogue.only_scales()) finish(values, row, column);
      sync_threads(barrier_);  // the last chunk has left
#pragma unroll
      for (int j = 0; j < 4; ++j)
        store_fragment(shared_address(staging_) + fragment_offset(destination_.along_rows, j), destination_.along_rows,
                       destination_.type, values + 8 * j);
      sync_threads(barrier_);
      if (kFuses && destination_.pooled_vector > 0) {
        store_maxima(row, columns_ + kMaxColumns + column / kWindowPixels);
      } else {
        transfer<true>(row, column);
      }
      take<1>(values, d, chunk + 1);
    }
  }

  // Brings the residual's lines of some rows into L2, ahead of their use.
  DEVICE void prefetch_residual(int first_row, int rows, int columns) const {
    if (destination_.epilogue.residual == nullptr) return;
#pragma unroll 1
    for (int line = int(threadIdx.x % 128); line < rows * ceil_div(columns, kBlock); line += 128) {
      const int chunk = line / kBlock, within = line % kBlock;
      const int row = first_row + chunk % (rows / kBlock) * kBlock + (destination_.along_rows ? 0 : within);
      const int start = columns_[chunk / (rows / kBlock) * kBlock + (destination_.along_rows ? within : 0)];
      if (row >= end_row_ || start == kNoOffset) continue;
      const uint16_t* address =
          static_cast<const uint16_t*>(destination_.epilogue.residual) + start + row * destination_.row_stride;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    }
  }

 private:
  static constexpr int kValues = kBlock / 2;  // of a chunk, in one thread

  // Chunk number `wanted`, which is kChunk or later, times alpha.
  template <int kChunk, int kBlocks, int kCount>
  DEVICE void take(float (&values)[kValues], const float (&d)[kBlocks][kCount], int wanted) const {
    constexpr int kChunks = ceil_div(kCount, kValues);
    if constexpr (kChunk < kBlocks * kChunks) {
      if (wanted != kChunk) return take<kChunk + 1>(values, d, wanted);
#pragma unroll
      for (int j = 0; j < kValues; ++j) {
        // Volatile, or the products would be moved out of the loop, beside the sums.
        asm volatile("mul.f32 %0, %1, %2;"
                     : "=f"(values[j])
                     : "f"(d[kChunk / kChunks][(kChunk % kChunks * kValues + j) % kCount]),
                       "f"(destination_.epilogue.alpha));
      }
    }
  }

  // Between the staged chunk and the output (kStores) or the residual, kVector elements to a thread.
  template <bool kStores, bool kAlongRows, int kVector>
  DEVICE void transfer_as(int first_row, int first_column) const {
    using Word = std::conditional_t<kVector == 8, uint4, std::conditional_t<kVector == 4, uint2, uint16_t>>;
    constexpr int kLineThreads = kBlock / kVector, kPassLines = 128 / kLineThreads, kBatch = kVector == 8 ? 4 : 8;
    const int thread = int(threadIdx.x % 128), position = thread % kLineThreads * kVector;
    const int64_t stride = destination_.row_stride;
    auto* const tensor =
        static_cast<uint16_t*>(kStores ? destination_.data : const_cast<void*>(destination_.epilogue.residual));
    const int own_column = kAlongRows ? 0 : columns_[first_column + position];
    if (own_column == kNoOffset) return;
#pragma unroll 1
    for (int first = thread / kLineThreads; first < kBlock; first += kBatch * kPassLines) {
      uint16_t* const base = tensor + own_column + (first_row + (kAlongRows ? position : first)) * stride;
      Word words[kBatch];
      // All reads come before all writes, so that their latencies overlap.
#pragma unroll
      for (int step = 0; step < 2 * kBatch; ++step) {
        const int i = step % kBatch, line = first + i * kPassLines;
        const int start = kAlongRows ? columns_[first_column + line] : 0;
        const bool exists = start != kNoOffset && first_row + (kAlongRows ? position : line) < end_row_;
        auto* const far = reinterpret_cast<Word*>(base + (kAlongRows ? start : i * kPassLines * stride));
        auto* const near = reinterpret_cast<Word*>(staging_ + line * kRowBytes + (2 * position ^ line % 8 * 16));
        if (step < kBatch) {
          words[i] = kStores ? *near : exists ? *far : Word{};
        } else if (!kStores || exists) {
          *(kStores ? far : near) = words[i];
        }
      }
    }
  }

  template <bool kStores>
  DEVICE void transfer(int row, int column) const {
    if (kFuses && destination_.along_rows) {
      if (destination_.vector == 8) return transfer_as<kStores, true, 8>(row, column);
      return transfer_as<kStores, true, 1>(row, column);
    }
    if (destination_.vector == 8) return transfer_as<kStores, false, 8>(row, column);
    if (destination_.vector == 4) return transfer_as<kStores, false, 4>(row, column);
    transfer_as<kStores, false, 1>(row, column);
  }

  // The maximum of two staged cells of 16 bytes.
  DEVICE uint4 max_cells(int line, int octet, int other_line, int other_octet) const {
    auto cell = [&](int i, int j) { return *reinterpret_cast<uint4*>(staging_ + i * kRowBytes + (j ^ i % 8) * 16); };
    return max_vectors(cell(line, octet), cell(other_line, other_octet));
  }
  DEVICE uint4 max_vectors(uint4 a, uint4 b) const {
    const DataType type = destination_.type;
    return {max_pair(type, a.x, b.x), max_pair(type, a.y, b.y), max_pair(type, a.z, b.z), max_pair(type, a.w, b.w)};
  }

  // A chunk is 8 by 8 pixels, and `windows` has the offsets of its 4 by 4 windows.
  DEVICE void store_maxima(int first_row, const int* windows) const {
    const int thread = int(threadIdx.x % 128);
    auto* const output = static_cast<uint16_t*>(destination_.data);
    if (destination_.along_rows) {
      const int window = thread / 8, line = window / 4 * 16 + window % 4 * 2, octet = thread % 8;
      const uint4 maxima =
          max_vectors(max_cells(line, octet, line + 1, octet), max_cells(line + 8, octet, line + 9, octet));
      const int start = windows[window], row = first_row + 8 * octet;
      if (start != kNoOffset && row < end_row_) *reinterpret_cast<uint4*>(output + start + row) = maxima;
      return;
    }
    const int height = thread % 4;
    windows += 4 * height;
#pragma unroll 1
    for (int line = thread / 4; line < min(kBlock, end_row_ - first_row); line += 32) {
      const uint4 pairs = max_cells(line, 2 * height, line, 2 * height + 1);
      auto halve = [&](uint32_t a, uint32_t b) {
        return max_pair(destination_.type, __byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
      };
      const uint2 maxima{halve(pairs.x, pairs.y), halve(pairs.z, pairs.w)};
      uint16_t* const plane = output + (first_row + line) * destination_.pooled_row_stride;
      if (destination_.pooled_vector == 4) {
        if (windows[0] != kNoOffset) *reinterpret_cast<uint2*>(plane + windows[0]) = maxima;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (windows[i] != kNoOffset) plane[windows[i]] = uint16_t((i < 2 ? maxima.x : maxima.y) >> i % 2 * 16);
    }
  }

  DEVICE void finish(float (&values)[kValues], int first_row, int first_column) const {
    const Epilogue<float>& epilogue = destination_.epilogue;
    const DataType type = destination_.type;
    float bias[2] = {};
    if constexpr (kFuses) load_biases(bias, destination_, first_row, end_row_);
    if (epilogue.residual != nullptr) {
      sync_threads(barrier_);
      transfer<false>(first_row, first_column);
      sync_threads(barrier_);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] += bias[i / 2 % 2];
    if (epilogue.residual != nullptr) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t address = shared_address(staging_) + fragment_offset(destination_.along_rows, j);
        uint32_t words[4];
        if (destination_.along_rows) {
          load_matrices<true>(words, address);
        } else {
          load_matrices<false>(words, address);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) values[8 * j + i] += epilogue.beta * widen(type, words[i / 2] >> i % 2 * 16);
      }
    }
    if constexpr (kFuses) activate(values, epilogue.activation);
  }

  static DEVICE void activate(float (&values)[kValues], const Activation<float>& activation) {
    if (activation.mode == ActivationMode::kIdentity) return;
    if (activation.is_piecewise_linear()) {
      const Ramp ramp(activation);
#pragma unroll
      for (float& value : values) ramp.apply(value);
      return;
    }
    // The values rotate past two copies of the long functions.
#pragma unroll 1
    for (int turn = 0; turn < kValues / 2; ++turn) {
      const float first = activation.smooth(values[0]), second = activation.smooth(values[1]);
#pragma unroll
      for (int i = 0; i < kValues - 2; ++i) values[i] = values[i + 2];
      values[kValues - 2] = first, values[kValues - 1] = second;
    }
  }

  const Destination& destination_;
  uint8_t* staging_;
  const int* columns_;
  int end_row_, barrier_;
};

}  // namespace convprim::hopper
