#include "implicit_gemm/host_8bit/products.h"

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace convprim::host_8bit {
namespace {

using Sums = int32_t[kRows][kMostColumns];

void multiply_plainly(const uint32_t* rows, const uint32_t* panel, int64_t words, int /*columns*/, Sums& sums) {
  for (int row = 0; row < kRows; ++row) {
    int32_t own[kLanes] = {};
    for (int64_t word = 0; word < words; ++word) {
      const uint32_t x = rows[row * words + word];
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint32_t w = panel[word * kLanes + lane];
        own[lane] += int16_t(x) * int16_t(w) + int16_t(x >> 16) * int16_t(w >> 16);
      }
    }
    std::copy_n(own, kLanes, sums[row]);
  }
}

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): no portable operation has these products
[[gnu::target("avx2")]] void multiply_pairs(const uint32_t* rows, const uint32_t* panel, int64_t words, int /*columns*/,
                                            Sums& sums) {
  __m256i own[kRows][2] = {};
  const auto* filters = reinterpret_cast<const __m256i*>(panel);
  for (int64_t word = 0; word < words; ++word, filters += 2) {
    const __m256i w[2] = {_mm256_loadu_si256(filters), _mm256_loadu_si256(filters + 1)};
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const __m256i x = _mm256_set1_epi32(int(rows[row * words + word]));
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        // As one statement, so that the compiler does not hold many products at once, for which it has no registers.
        __m256i product;
        asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+x"(own[row][i]), "=&x"(product) : "x"(x), "x"(w[i]));
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < 2 * kRows; ++i)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(sums[i / 2]) + i % 2, own[i / 2][i % 2]);
}

template <int kVectors>
[[gnu::target("avx512f,avx512vnni")]] void multiply_vectors(const uint32_t* rows, const uint32_t* panel, int64_t words,
                                                            Sums& sums) {
  __m512i own[kRows][kVectors] = {};
  for (int64_t word = 0; word < words; ++word, panel += int64_t(kVectors) * kLanes) {
    __m512i w[kVectors];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kVectors; ++i) w[i] = _mm512_loadu_si512(panel + i * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const __m512i x = _mm512_set1_epi32(int(rows[row * words + word]));
      // GCC copies the sums around the intrinsic.
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) asm("vpdpbusd %2, %1, %0" : "+v"(own[row][i]) : "v"(x), "v"(w[i]));
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t(kRows) * kVectors; ++i)
    _mm512_storeu_si512(sums[i / kVectors] + i % kVectors * kLanes, own[i / kVectors][i % kVectors]);
}
// NOLINTEND(portability-simd-intrinsics)

void multiply_bytes(const uint32_t* rows, const uint32_t* panel, int64_t words, int columns, Sums& sums) {
  constexpr decltype(&multiply_vectors<1>) kByWidth[] = {multiply_vectors<1>, multiply_vectors<2>, multiply_vectors<3>,
                                                         multiply_vectors<4>};
  kByWidth[columns / kLanes - 1](rows, panel, words, sums);
}
#endif

}  // namespace

const std::vector<Products>& available_products() {
  static const std::vector<Products> all = [] {
    using cpu::InstructionSet;
    std::vector<Products> list;
#ifdef __x86_64__
    if (cpu::best_instruction_set() == InstructionSet::kAvx512 && __builtin_cpu_supports("avx512vnni"))
      list.push_back({"vnni", InstructionSet::kAvx512, 4, kMostColumns, 250e3, multiply_bytes});
    if (cpu::best_instruction_set() >= InstructionSet::kAvx2)
      list.push_back({"avx2", InstructionSet::kAvx2, 2, kLanes, 70e3, multiply_pairs});
#endif
    list.push_back({"baseline", InstructionSet::kBaseline, 2, kLanes, 6e3, multiply_plainly});
    return list;
  }();
  return all;
}

}  // namespace convprim::host_8bit
