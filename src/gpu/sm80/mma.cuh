// A warp's tensor-core product (mma.sync) and the conversions around it, for sm_80 and later.
//
// One instruction multiplies A, of 16 rows, by B, of 8 columns, over 8 words: 16 16-bit values or 8 TF32 values.
// With row = lane / 4 and word = lane % 4, a lane holds
//   a[0..3]  words (row, word), (row + 8, word), (row, word + 4) and (row + 8, word + 4) of A
//   b0, b1   words `word` and word + 4 of B's column `row`
//   d[0..3]  sums (row, 2 word), (row, 2 word + 1), (row + 8, 2 word) and (row + 8, 2 word + 1)
#pragma once
#include "core/data_type.h"

namespace convprim {

// d += a * b. T is Half, Bfloat16, or float for TF32, whose last 13 bits are ignored. The sums are truncated.
// Those that are kInOrder keep their places among the loads.
template <class T, bool kInOrder = false>
DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define CONVPRIM_MMA_OPERANDS(SHAPE)                                                            \
  ("mma.sync.aligned." SHAPE " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                             \
   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define CONVPRIM_MMA(SHAPE)                                          \
  if constexpr (kInOrder) asm volatile CONVPRIM_MMA_OPERANDS(SHAPE); \
  if constexpr (!kInOrder) asm CONVPRIM_MMA_OPERANDS(SHAPE)
  if constexpr (std::is_same_v<T, Half>) {
    CONVPRIM_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    CONVPRIM_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    static_assert(std::is_same_v<T, float>);
    CONVPRIM_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#undef CONVPRIM_MMA
#undef CONVPRIM_MMA_OPERANDS
}

// Calls function(T{}) with a type that mma takes.
template <class Function>
void with_operand(DataType type, const Function& function) {
  type == DataType::kFloat ? function(float{}) : type == DataType::kHalf ? function(Half{}) : function(Bfloat16{});
}

// Loads 2 or 4 matrices of 8 rows by 16 bytes from shared memory. Lane 8 m + r gives the address of row r of matrix m,
// and to[m] gets word lane % 4 of row lane / 4. Transposed, the rows are the matrix's columns, of 16-bit values.
template <bool kTransposed = false, int kCount>
DEVICE void load_matrices(uint32_t (&to)[kCount], uint32_t address) {
  static_assert(kCount == 2 || kCount == 4);
#define CONVPRIM_LOAD_MATRICES(TRANS)                                                        \
  if constexpr (kCount == 2) {                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" TRANS ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(to[0]), "=r"(to[1])                                                  \
                 : "r"(address)                                                              \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
                 : "r"(address)                                                              \
                 : "memory");                                                                \
  }
  if constexpr (kTransposed) {
    CONVPRIM_LOAD_MATRICES(".trans")
  } else {
    CONVPRIM_LOAD_MATRICES("")
  }
#undef CONVPRIM_LOAD_MATRICES
}

// Rounds two floats to the 16-bit type T, the first into the low half.
template <class T>
DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(std::is_same_v<T, Bfloat16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// The tensor cores cut a float to TF32. Growing it by half a step of TF32, on average, makes that round without bias,
// in one instruction that keeps TF32 values, NaN and the largest floats as they are.
DEVICE float nudge_for_tf32(float x) { return __fmul_rz(x, 1 + 0x1.7p-12F); }
DEVICE float cut_to_tf32(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

// Saturates, so that the largest floats do not round up to infinity.
DEVICE uint32_t bfloat16_pair(float low, float high) {
  uint32_t word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

}  // namespace convprim
