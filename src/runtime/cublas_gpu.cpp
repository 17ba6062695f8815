#include <cublas_v2.h>

#include "runtime/cublas.h"
#include "runtime/shared_library.h"

namespace convprim {
namespace {

struct Api {
  SharedLibrary library{text("libcublas.so.", CUBLAS_VER_MAJOR)};
  decltype(cublasCreate_v2)* create = library.function<decltype(cublasCreate_v2)>("cublasCreate_v2");
  decltype(cublasDestroy_v2)* destroy = library.function<decltype(cublasDestroy_v2)>("cublasDestroy_v2");
  decltype(cublasSetStream_v2)* set_stream = library.function<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
  decltype(cublasSetWorkspace_v2)* set_workspace =
      library.function<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2");
  decltype(cublasSetMathMode)* set_math = library.function<decltype(cublasSetMathMode)>("cublasSetMathMode");
  decltype(cublasGetStatusString)* describe =
      library.function<decltype(cublasGetStatusString)>("cublasGetStatusString");
  decltype(cublasGemmStridedBatchedEx_64)* gemm =
      library.function<decltype(cublasGemmStridedBatchedEx_64)>("cublasGemmStridedBatchedEx_64");
};

class Cublas {
 public:
  Cublas() {
    check(api.create(&handle));
    // Otherwise a split reduction may round its partial sums to a 16-bit output's type.
    api.set_math(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  }
  ~Cublas() { api.destroy(handle); }
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;

  void check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? CONVPRIM_STATUS_ALLOC_FAILED : CONVPRIM_STATUS_EXECUTION_FAILED,
         "cuBLAS failed: ", api.describe(status));
  }

  const Api api;
  cublasHandle_t handle = nullptr;
};

cudaDataType cuda_type(DataType type, bool complex) {
  constexpr cudaDataType kTypes[2][4] = {{CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF},
                                         {CUDA_C_32F, CUDA_C_64F, CUDA_C_16F, CUDA_C_16BF}};
  return kTypes[complex ? 1 : 0][int(type)];
}

cublasComputeType_t compute_type(const Gemm& gemm) {
  const bool strict = gemm.math == Math::kStrict;
  if (gemm.input_type == DataType::kDouble) return strict ? CUBLAS_COMPUTE_64F_PEDANTIC : CUBLAS_COMPUTE_64F;
  if (gemm.input_type == DataType::kFloat && gemm.math == Math::kTf32) return CUBLAS_COMPUTE_32F_FAST_TF32;
  return strict ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F;
}

cublasOperation_t operation(const GemmOperand& operand) {
  constexpr cublasOperation_t kOperations[] = {CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C};
  return kOperations[int(operand.transpose)];
}

}  // namespace

void load_cublas(Context& context) {
  try {
    context.state<Cublas>();
  } catch (const MissingLibrary&) {
    context.facts.has_cublas = false;
    throw;
  }
}

void multiply(Context& context, const Gemm& gemm, void* workspace) {
  const Cublas& cublas = context.state<Cublas>();
  // Setting the stream resets the workspace, hence the order.
  cublas.check(cublas.api.set_stream(cublas.handle, static_cast<cudaStream_t>(context.stream)));
  cublas.check(cublas.api.set_workspace(cublas.handle, workspace, kCublasWorkspaceBytes));

  // Each scalar is followed by a zero, so that it also reads as a complex number.
  const double doubles[2][2] = {{gemm.alpha, 0}, {gemm.beta, 0}};
  const float floats[2][2] = {{float(gemm.alpha), 0}, {float(gemm.beta), 0}};
  auto scalar = [&](int i) {
    return gemm.input_type == DataType::kDouble ? static_cast<const void*>(doubles[i]) : floats[i];
  };
  const cudaDataType input = cuda_type(gemm.input_type, gemm.complex);
  cublas.check(cublas.api.gemm(cublas.handle, operation(gemm.a), operation(gemm.b), gemm.m, gemm.n, gemm.k, scalar(0),
                               gemm.a.data, input, gemm.a.leading, gemm.a.batch_stride, gemm.b.data, input,
                               gemm.b.leading, gemm.b.batch_stride, scalar(1), gemm.c.data,
                               cuda_type(gemm.output_type, gemm.complex), gemm.c.leading, gemm.c.batch_stride,
                               gemm.batch, compute_type(gemm), CUBLAS_GEMM_DEFAULT));
}

}  // namespace convprim
