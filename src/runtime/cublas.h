// Batched matrix products on cuBLAS.
#pragma once
#include "core/problem.h"
#include "runtime/context.h"

namespace convprim {

// The slice of the caller's workspace that cuBLAS works in.
constexpr size_t kCublasWorkspaceBytes = size_t(4) << 20;

enum class Transpose { kNo, kYes, kConjugate };

// Column-major, as in BLAS. Counts are in elements, a complex number being one.
struct GemmOperand {
  void* data = nullptr;
  int64_t leading = 0, batch_stride = 0;
  Transpose transpose = Transpose::kNo;
};

// c = alpha * a * b + beta * c, summed in float (double for double), with a m x k and b k x n after transposition.
struct Gemm {
  int64_t m = 0, n = 0, k = 0, batch = 1;
  GemmOperand a, b, c;
  DataType input_type = DataType::kFloat, output_type = DataType::kFloat;
  bool complex = false;
  Math math = Math::kDefault;
  double alpha = 1, beta = 0;
};

// Throws MissingLibrary. A run calls it before writing any output.
void load_cublas(Context& context);

// `workspace` is aligned to 256 bytes and has kCublasWorkspaceBytes.
void multiply(Context& context, const Gemm& gemm, void* workspace);

}  // namespace convprim
