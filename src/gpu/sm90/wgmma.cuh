// A warpgroup's tensor-core product (wgmma): 64 rows of A by N columns of B, over 32 bytes of the reduction.
//
// Warp w holds rows 16 w to 16 w + 15. Its sums d[4 j] to d[4 j + 3], and an A in registers, lie as in mma.cuh for the
// columns 8 j to 8 j + 7. T is Half, Bfloat16, or float for TF32, whose last 13 bits are ignored.
// 8-bit operands are K-major: both Float8, or with integer sums an A of int8_t and a B of T, which may be uint8_t.
#pragma once
#include "core/data_type.h"

namespace convprim {

struct Float8;

// An operand in shared memory. It is K-major, a row being one index of M or N, unless the instruction says MN-major
// (16-bit types only), where a row is one index of the reduction.
//
// `start` may be any row, and `group_bytes`, the distance between groups of 8 rows, any number of rows: the swizzle
// works on absolute addresses. `leading_bytes` is the distance between blocks of 64 along M or N if MN-major, and
// between the two 16-byte halves of the reduction if unswizzled. Adding bytes / 16 to a descriptor moves its start.
template <int kSwizzleBytes = 128>
DEVICE uint64_t shared_operand(uint32_t start, uint32_t group_bytes = 8 * kSwizzleBytes, uint32_t leading_bytes = 0) {
  constexpr uint32_t kMode = kSwizzleBytes == 128 ? 1 : kSwizzleBytes == 64 ? 2 : kSwizzleBytes == 32 ? 3 : 0;
  const uint32_t low = (start & 0x3ffff) >> 4 | leading_bytes >> 4 << 16, high = group_bytes >> 4 | kMode << 30;
  return uint64_t(high) << 32 | low;
}

// The operand, `vectors` times 16 bytes further on. This takes half the instructions of a sum in 64 bits.
DEVICE uint64_t moved_operand(uint64_t operand, int vectors) {
  return operand >> 32 << 32 | uint32_t(uint32_t(operand) + vectors);
}

// Before the first of a batch of products, and after writing registers that it reads.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving reads of the sums above the wgmma_wait before it.
template <int kBlocks, int kCount>
DEVICE void pin_sums(float (&d)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) asm volatile("" : "+f"(d[i / kCount][i % kCount])::"memory");
}
template <int kBlocks, int kCount>
DEVICE void pin_sums(int (&d)[kBlocks][kCount]) {
#pragma unroll
  for (int i = 0; i < kBlocks * kCount; ++i) asm volatile("" : "+r"(d[i / kCount][i % kCount])::"memory");
}

// clang-format off
// SUMS_n applies F to the numbers of the sums from 1 to n / 2 - 1. They are operands %0 onward, and the inputs follow.
#define CONVPRIM_EIGHT(F, a, b, c, d, e, f, g, h) F(a) F(b) F(c) F(d) F(e) F(f) F(g) F(h)
#define CONVPRIM_SUMS_16(F) F(1) F(2) F(3) F(4) F(5) F(6) F(7)
#define CONVPRIM_SUMS_32(F) CONVPRIM_SUMS_16(F) CONVPRIM_EIGHT(F, 8, 9, 10, 11, 12, 13, 14, 15)
#define CONVPRIM_SUMS_48(F) CONVPRIM_SUMS_32(F) CONVPRIM_EIGHT(F, 16, 17, 18, 19, 20, 21, 22, 23)
#define CONVPRIM_SUMS_64(F) CONVPRIM_SUMS_48(F) CONVPRIM_EIGHT(F, 24, 25, 26, 27, 28, 29, 30, 31)
#define CONVPRIM_SUMS_80(F) CONVPRIM_SUMS_64(F) CONVPRIM_EIGHT(F, 32, 33, 34, 35, 36, 37, 38, 39)
#define CONVPRIM_SUMS_96(F) CONVPRIM_SUMS_80(F) CONVPRIM_EIGHT(F, 40, 41, 42, 43, 44, 45, 46, 47)
#define CONVPRIM_SUMS_112(F) CONVPRIM_SUMS_96(F) CONVPRIM_EIGHT(F, 48, 49, 50, 51, 52, 53, 54, 55)
#define CONVPRIM_SUMS_128(F) CONVPRIM_SUMS_112(F) CONVPRIM_EIGHT(F, 56, 57, 58, 59, 60, 61, 62, 63)
#define CONVPRIM_SUMS_144(F) CONVPRIM_SUMS_128(F) CONVPRIM_EIGHT(F, 64, 65, 66, 67, 68, 69, 70, 71)
#define CONVPRIM_SUMS_160(F) CONVPRIM_SUMS_144(F) CONVPRIM_EIGHT(F, 72, 73, 74, 75, 76, 77, 78, 79)
#define CONVPRIM_SUMS_176(F) CONVPRIM_SUMS_160(F) CONVPRIM_EIGHT(F, 80, 81, 82, 83, 84, 85, 86, 87)
#define CONVPRIM_SUMS_192(F) CONVPRIM_SUMS_176(F) CONVPRIM_EIGHT(F, 88, 89, 90, 91, 92, 93, 94, 95)
#define CONVPRIM_SUMS_208(F) CONVPRIM_SUMS_192(F) CONVPRIM_EIGHT(F, 96, 97, 98, 99, 100, 101, 102, 103)
#define CONVPRIM_SUMS_224(F) CONVPRIM_SUMS_208(F) CONVPRIM_EIGHT(F, 104, 105, 106, 107, 108, 109, 110, 111)
#define CONVPRIM_SUMS_240(F) CONVPRIM_SUMS_224(F) CONVPRIM_EIGHT(F, 112, 113, 114, 115, 116, 117, 118, 119)
#define CONVPRIM_SUMS_256(F) CONVPRIM_SUMS_240(F) CONVPRIM_EIGHT(F, 120, 121, 122, 123, 124, 125, 126, 127)
#define CONVPRIM_SUM_NAME(i) ", %" #i
#define CONVPRIM_SUM_f(i) , "+f"(d[i])
#define CONVPRIM_SUM_r(i) , "+r"(d[i])

// KIND is the sums' constraint.
#define CONVPRIM_WGMMA_ASM(N, KIND, TYPES, FLAG, OPERANDS, ...)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES  \
               " {%0" CONVPRIM_SUMS_##N(CONVPRIM_SUM_NAME) "}, " OPERANDS "; }"                             \
               : "+" #KIND(d[0]) CONVPRIM_SUMS_##N(CONVPRIM_SUM_##KIND) : "r"(int(accumulate)), __VA_ARGS__)
#define CONVPRIM_WGMMA_OF_TYPE(N, FLAG, OPERANDS, MAJORS, ...)                                              \
  if constexpr (std::is_same_v<T, Half>) {                                                                  \
    CONVPRIM_WGMMA_ASM(N, f, "k16.f32.f16.f16", FLAG, OPERANDS ", p, 1, 1, " MAJORS, __VA_ARGS__);          \
  } else if constexpr (std::is_same_v<T, Bfloat16>) {                                                       \
    CONVPRIM_WGMMA_ASM(N, f, "k16.f32.bf16.bf16", FLAG, OPERANDS ", p, 1, 1, " MAJORS, __VA_ARGS__);        \
  } else if constexpr (std::is_same_v<T, Float8>) {                                                         \
    CONVPRIM_WGMMA_ASM(N, f, "k32.f32.e4m3.e4m3", FLAG, OPERANDS ", p, 1, 1", __VA_ARGS__);                 \
  } else {                                                                                                  \
    static_assert(std::is_same_v<T, float>);                                                                \
    CONVPRIM_WGMMA_ASM(N, f, "k8.f32.tf32.tf32", FLAG, OPERANDS ", p, 1, 1", __VA_ARGS__);                  \
  }

// d = a * b + (accumulate ? d : 0), with A in shared memory or in registers. I0 to I6 number the inputs.
#define CONVPRIM_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                       \
  template <class T, bool kMnMajorA = false, bool kMnMajorB = false>                                        \
  DEVICE void wgmma(float (&d)[(N) / 2], uint64_t a, uint64_t b, bool accumulate) {                         \
    CONVPRIM_WGMMA_OF_TYPE(N, I0, "%" #I1 ", %" #I2, "%" #I3 ", %" #I4,                                     \
                           "l"(a), "l"(b), "n"(int(kMnMajorA)), "n"(int(kMnMajorB)))                        \
  }                                                                                                         \
  template <class T, bool kMnMajorA, bool kMnMajorB>                                                        \
  DEVICE void wgmma(int (&d)[(N) / 2], uint64_t a, uint64_t b, bool accumulate) {                           \
    static_assert(!kMnMajorA && !kMnMajorB);                                                                \
    if constexpr (std::is_signed_v<T>) {                                                                    \
      CONVPRIM_WGMMA_ASM(N, r, "k32.s32.s8.s8", I0, "%" #I1 ", %" #I2 ", p", "l"(a), "l"(b));               \
    } else {                                                                                                \
      CONVPRIM_WGMMA_ASM(N, r, "k32.s32.s8.u8", I0, "%" #I1 ", %" #I2 ", p", "l"(a), "l"(b));               \
    }                                                                                                       \
  }                                                                                                         \
  template <class T, bool kMnMajorB = false>                                                                \
  DEVICE void wgmma(float (&d)[(N) / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {             \
    CONVPRIM_WGMMA_OF_TYPE(N, I0, "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5, "%" #I6,               \
                           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kMnMajorB)))         \
  }

CONVPRIM_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
CONVPRIM_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
CONVPRIM_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
CONVPRIM_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
CONVPRIM_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
CONVPRIM_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
CONVPRIM_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
CONVPRIM_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
CONVPRIM_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
CONVPRIM_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
CONVPRIM_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
CONVPRIM_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
CONVPRIM_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
CONVPRIM_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
CONVPRIM_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
CONVPRIM_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace convprim
