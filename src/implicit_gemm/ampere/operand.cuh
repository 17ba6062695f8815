// One step of one operand in shared memory: how it lies, how it gets there, and how a warp reads it.
//
// It lies as its tensor does, in lines along the depth or in lines along the rows (for the filter, the columns), so
// that the copy is in the widest pieces that the tensor allows. ldmatrix, or plain loads for floats, undo the
// difference.
#pragma once
#include "gpu/ampere/async_copy.cuh"
#include "gpu/ampere/mma.cuh"
#include "implicit_gemm/ampere/arguments.h"

namespace convprim::ampere {

// The filter has no padding, so its terms are bare offsets. This one marks a depth past the end.
constexpr uint32_t kNoOffset = 1U << 31;

DEVICE bool locate(Bounds bounds, DataTerm index, DataTerm depth, int& offset) {
  offset = int(index.offset + depth.offset);
  return bounds.contain(index.position + depth.position);
}
DEVICE bool locate(Bounds, uint32_t index, uint32_t depth, int& offset) {
  offset = int(index + depth);
  return depth != kNoOffset;
}

template <class Config, int kIndices, bool kAlongDepth>
struct Operand {
  using T = typename Config::T;
  static constexpr int kSize = sizeof(T);
  static constexpr int kLines = kAlongDepth ? kIndices : Config::kStep;
  static constexpr int kPitch = (kAlongDepth ? Config::kStep : kIndices) * kSize;

  // The swizzle spreads what a warp reads at once over all banks: 16 bytes of 8 lines, or 32 bytes of 4 lines of
  // floats.
  static DEVICE constexpr uint32_t swizzle(int line) {
    return kSize == 4 && !kAlongDepth ? line % 4 * 32 : kPitch == 64 ? line / 2 % 4 * 16 : line % 8 * 16;
  }
  static DEVICE uint32_t offset(uint32_t line, uint32_t byte) {
    return line * kPitch + (byte ^ swizzle(int(line % 8)));
  }
  // Moves an address by constants that share no bit with its own line and byte. The sum is then an immediate.
  static DEVICE uint32_t moved(uint32_t address, int lines, int bytes) {
    return (address ^ (bytes % 128 ^ swizzle(lines))) + lines * kPitch + bytes / 128 * 128;
  }

  // A thread keeps one place along the lines, and so one of its two terms.
  template <int kBytes, class Term>
  static DEVICE void copy_in_pieces(uint32_t tile, const T* source, const Term* indices, const Term* depths,
                                    Bounds bounds) {
    constexpr int kPerLine = kPitch / kBytes, kTogether = Config::kThreads / kPerLine, kPasses = kLines / kTogether;
    constexpr int kBatch = kPasses < 16 ? kPasses : 16;
    const uint32_t place = threadIdx.x % kPerLine, line = threadIdx.x / kPerLine;
    const Term own = (kAlongDepth ? depths : indices)[place * (kBytes / kSize)];
    const Term* across = (kAlongDepth ? indices : depths) + line;
    uint32_t to = tile + offset(line, place * kBytes);
#pragma unroll 1
    for (int pass = 0; pass < kPasses;
         pass += kBatch, across += kBatch * kTogether, to += kBatch * kTogether * kPitch) {
      Term others[kBatch];
      [[maybe_unused]] uint16_t values[kBatch];  // cp.async has no size for one 16-bit element
#pragma unroll
      for (int i = 0; i < kBatch; ++i) others[i] = across[i * kTogether];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        int at;
        const bool exists = kAlongDepth ? locate(bounds, others[i], own, at) : locate(bounds, own, others[i], at);
        if constexpr (kBytes == 2) {
          values[i] = exists ? source[at].bits : 0;
        } else {
          copy_async<kBytes>(moved(to, i * kTogether, 0), source + at, exists);
        }
      }
      if constexpr (kBytes == 2) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          asm volatile("st.shared.b16 [%0], %1;" ::"r"(moved(to, i * kTogether, 0)), "h"(values[i]) : "memory");
      }
    }
  }

  template <class... Rest>
  static DEVICE void copy(int bytes, const Rest&... rest) {
    if (bytes == 16) return copy_in_pieces<16>(rest...);
    if (kSize == 2 && bytes == 8) return copy_in_pieces<8>(rest...);
    if (kSize == 2 && bytes == 4) return copy_in_pieces<4>(rest...);
    copy_in_pieces<kSize>(rest...);
  }

  // A fragment is four matrices: two halves of 16 indices by two halves of a slice. B has the slice's halves innermost.
  template <bool kIsB>
  struct Reader {
    static constexpr int kHalfSlice = 16 / kSize;
    static constexpr bool kByWords = kSize == 4 && !kAlongDepth;
    uint32_t address;

    static DEVICE constexpr int index_of(int matrix) { return 8 * (kIsB ? matrix / 2 : matrix % 2); }
    static DEVICE constexpr int depth_of(int matrix) { return kHalfSlice * (kIsB ? matrix % 2 : matrix / 2); }

    DEVICE Reader(uint32_t tile, int first_index, int first_slice) {
      const int lane = int(threadIdx.x % 32), matrix = kByWords ? 0 : lane / 8;
      const int index = first_index + index_of(matrix), depth = first_slice * 2 * kHalfSlice + depth_of(matrix);
      address = tile + (kAlongDepth ? offset(index + lane % 8, depth * kSize)
                        : kByWords  ? offset(depth + lane % 4, (index + lane / 4) * kSize)
                                    : offset(depth + lane % 8, index * kSize));
    }
    DEVICE uint32_t at(int index, int depth) const {
      return kAlongDepth ? moved(address, index, depth * kSize) : moved(address, depth, index * kSize);
    }
    template <int kCount>
    DEVICE void read(uint32_t (&fragments)[kCount][4], int slice) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (kByWords) {
#pragma unroll
          for (int matrix = 0; matrix < 4; ++matrix) {
            const uint32_t from = at(16 * i + index_of(matrix), slice * 2 * kHalfSlice + depth_of(matrix));
            asm volatile("ld.shared.b32 %0, [%1];" : "=r"(fragments[i][matrix]) : "r"(from) : "memory");
          }
        } else {
          load_matrices<!kAlongDepth>(fragments[i], at(16 * i, slice * 2 * kHalfSlice));
        }
      }
    }
  };
};

}  // namespace convprim::ampere
