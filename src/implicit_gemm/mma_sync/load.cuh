// One step of one operand in shared memory: how it lies, how it gets there, and how a warp reads it.
//
// It lies as its tensor does, in lines along the depth or in lines along the rows (for the filter, the columns), so
// that the copy is in the widest pieces that the tensor allows. ldmatrix, or plain loads for floats, undo the
// difference.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/mma_sync/arguments.h"
#include "transform/pack.cuh"

namespace convprim::mma_sync {

// The filter has no padding, so its terms are bare offsets. This one marks a column or a depth past the end.
constexpr uint32_t kNoOffset = 1U << 31;

DEVICE bool locate(Bounds bounds, DataTerm a, DataTerm b, uint32_t& offset) {
  offset = a.offset + b.offset;
  return bounds.contain(a.position + b.position);
}
DEVICE bool locate(Bounds, uint32_t a, uint32_t b, uint32_t& offset) {
  offset = a + b;
  return a != kNoOffset && b != kNoOffset;
}

// These are predicated, since a branch would take the arithmetic of a term out from among the products.
DEVICE void store_term_if(bool stores, DataTerm* to, DataTerm term) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v2.b32 [%1], {%2, %3}; }" ::"r"(int(stores)),
               "r"(shared_address(to)), "r"(term.offset), "r"(term.position)
               : "memory");
}
DEVICE void store_term_if(bool stores, uint32_t* to, uint32_t term) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.b32 [%1], %2; }" ::"r"(int(stores)),
               "r"(shared_address(to)), "r"(term)
               : "memory");
}

// A block's share of the depth.
struct Depths {
  const IndexMap& map;
  int first, count;

  struct Terms {
    DataTerm data;
    uint32_t filter;
  };

  // It takes any index, even one past the end.
  DEVICE Terms operator[](int index) const {
    uint32_t offset;
    const DataTerm term = map.decode(first + index, offset);
    return {{term.offset, index < count ? term.position : kDepthGuard}, index < count ? offset : kNoOffset};
  }
};

// A thread's addresses in shared memory, for the first stage and the first step of the depth's table.
struct Cursor {
  uint32_t index_terms, depth_terms, to;  // of its copies
  uint32_t fragment;
};

template <class Config, int kIndices, bool kAlongDepth>
struct Loader {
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
  template <int kBytes>
  struct Copy {
    static constexpr int kPerLine = kPitch / kBytes, kTogether = Config::kThreads / kPerLine,
                         kPasses = kLines / kTogether;
    static constexpr int kBatch = kPasses < 16 ? kPasses : 16;
    using Pack = gpu::Pack<T, kBytes / kSize>;

    template <class Term>
    static DEVICE void start(Cursor& cursor, uint32_t tile, const Term* indices, const Term* depths) {
      const uint32_t place = threadIdx.x % kPerLine, line = threadIdx.x / kPerLine, element = place * (kBytes / kSize);
      cursor.index_terms = shared_address(indices + (kAlongDepth ? line : element));
      cursor.depth_terms = shared_address(depths + (kAlongDepth ? element : line));
      cursor.to = tile + offset(line, place * kBytes);
    }

    template <class Term>
    static DEVICE void step(const Cursor& cursor, int stage, int slot, const T* source, Bounds bounds) {
      constexpr int kTermStride = kTogether * sizeof(Term);
      const uint32_t depth_terms = cursor.depth_terms + slot * sizeof(Term);
      const auto own = *in_shared<const Term>(kAlongDepth ? depth_terms : cursor.index_terms);
      uint32_t across = kAlongDepth ? cursor.index_terms : depth_terms, to = cursor.to + stage;
#pragma unroll 1
      for (int pass = 0; pass < kPasses;
           pass += kBatch, across += kBatch * kTermStride, to += kBatch * kTogether * kPitch) {
        Term others[kBatch];
        [[maybe_unused]] uint16_t values[kBatch];  // cp.async has no size for one 16-bit element
        [[maybe_unused]] Pack packs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) others[i] = *in_shared<const Term>(across + i * kTermStride);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          uint32_t at;
          const bool exists = locate(bounds, own, others[i], at);
          if constexpr (kBytes == 2) {
            values[i] = exists ? source[int(at)].bits : 0;
          } else if constexpr (Config::kIsAsynchronous) {
            copy_async<kBytes>(moved(to, i * kTogether, 0), source + int(at), exists);
          } else {
            packs[i] = Pack::load_if(exists, source + int(at));
          }
        }
        if constexpr (kBytes == 2) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(moved(to, i * kTogether, 0)), "h"(values[i]) : "memory");
        } else if constexpr (!Config::kIsAsynchronous) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) packs[i].store(in_shared<T>(moved(to, i * kTogether, 0)));
        }
      }
    }
  };

  template <class Function>
  static DEVICE void with_copy(int bytes, Function function) {
    if (Config::kNeedsVectors || bytes == 16) return function(Copy<16>{});
    if constexpr (!Config::kNeedsVectors) {
      if (kSize == 2 && bytes == 8) return function(Copy<8>{});
      if (kSize == 2 && bytes == 4) return function(Copy<4>{});
      function(Copy<kSize>{});
    }
  }

  // A fragment is four matrices: two halves of 16 indices by two halves of a slice. B has the slice's halves innermost.
  template <bool kIsB>
  struct Reader {
    static constexpr int kHalfSlice = 16 / kSize;
    static constexpr bool kByWords = kSize == 4 && !kAlongDepth;
    uint32_t address;

    static DEVICE constexpr int index_of(int matrix) { return 8 * (kIsB ? matrix / 2 : matrix % 2); }
    static DEVICE constexpr int depth_of(int matrix) { return kHalfSlice * (kIsB ? matrix % 2 : matrix / 2); }

    static DEVICE uint32_t start(uint32_t tile, int first_index, int first_slice) {
      const int lane = int(threadIdx.x % 32), matrix = kByWords ? 0 : lane / 8;
      const int index = first_index + index_of(matrix), depth = first_slice * 2 * kHalfSlice + depth_of(matrix);
      return tile + (kAlongDepth ? offset(index + lane % 8, depth * kSize)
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

// The data (kIsB false) or the filter, whichever way it lies.
template <class Config, bool kIsB>
struct AnyLoader {
  using Term = std::conditional_t<kIsB, uint32_t, DataTerm>;
  template <bool kAlongDepth>
  using Lying = Loader<Config, kIsB ? Config::kColumns : Config::kRows, kAlongDepth>;
  Access access;
  Cursor cursor;

  DEVICE AnyLoader(Access access, uint32_t tile, const Term* indices, const Term* depths) : access(access) {
    auto start = [&](auto lying) {
      lying.with_copy(access.bytes, [&](auto copy) { copy.start(cursor, tile, indices, depths); });
      cursor.fragment = decltype(lying)::template Reader<kIsB>::start(
          tile, kIsB ? Config::warp_column() : Config::warp_row(), Config::warp_split() * Config::kSlices);
    };
    access.inner == 1 ? start(Lying<true>{}) : start(Lying<false>{});
  }

  // `stage` is in bytes from the first, and `slot` is where the step starts in the depth's table.
  DEVICE void copy(int stage, int slot, const void* source, Bounds bounds) const {
    auto step = [&](auto copy) {
      copy.template step<Term>(cursor, stage, slot, static_cast<const typename Config::T*>(source), bounds);
    };
    access.inner == 1 ? Lying<true>::with_copy(access.bytes, step) : Lying<false>::with_copy(access.bytes, step);
  }

  template <class Function>
  DEVICE void with_reader(int stage, Function function) const {
    if (access.inner == 1) return function(typename Lying<true>::template Reader<kIsB>{cursor.fragment + stage});
    function(typename Lying<false>::template Reader<kIsB>{cursor.fragment + stage});
  }
};

}  // namespace convprim::mma_sync
