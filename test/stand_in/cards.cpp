// The described cards as GPUs that run nothing, in the place of the CUDA runtime, the driver, cuBLAS and cuFFT. Device
// i is kCards[i], and its memory is a range of addresses that no one may touch.
//
// A launch, a tensor map or a matrix product that breaks one of NVIDIA's stated rules, or that reaches outside the
// memory which was allocated for it, throws. So the host code of every GPU kernel can be tested without a GPU.
#include "runtime/cards.h"

#include <cublas_v2.h>
#include <cuda.h>
#include <cufft.h>

#include <algorithm>
#include <map>
#include <string_view>

#include "runtime/launch.h"
#include "runtime/shared_library.h"

namespace convprim {
namespace {

constexpr const char* kCards[] = {"h100", "h200", "a100", "rtx4090", "t4", "b200", "rtx5090"};
constexpr uintptr_t kFirstAddress = uintptr_t(1) << 56, kGapBytes = 4096;
constexpr size_t kMostBytes = size_t(1) << 42;

char contexts[std::size(kCards)];
int current_device = 0;
std::map<uintptr_t, size_t> allocations;

void require(bool holds, const char* rule) {
  if (!holds) fail(CONVPRIM_STATUS_INTERNAL_ERROR, "broken: ", rule);
}

bool is_allocated(const void* first, double bytes) {
  auto block = allocations.upper_bound(uintptr_t(first));
  if (block == allocations.begin()) return false;
  --block;
  return double(uintptr_t(first) - block->first) + bytes <= double(block->second);
}

void check_map(const CUtensorMap* map, CUtensorMapDataType type, unsigned rank, const void* base,
               const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* steps, unsigned row,
               CUtensorMapSwizzle swizzle) {
  const bool has_16_bits = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const unsigned element = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : has_16_bits ? 2 : 4;
  require(uintptr_t(map) % 64 == 0, "a tensor map lies at a multiple of 64 bytes");
  require(uintptr_t(base) % 16 == 0, "a mapped tensor lies at a multiple of 16 bytes");
  require(rank >= 1 && rank <= 5, "a tensor map has 1 to 5 axes");
  double bytes = double(dims[0]) * element;
  for (unsigned i = 0; i < rank; ++i) {
    require(dims[i] >= 1 && dims[i] <= cuuint64_t(1) << 32, "a mapped axis has 1 to 2^32 elements");
    require(steps[i] >= 1 && steps[i] <= 8, "a copy's steps are 1 to 8");
    if (i == 0) continue;
    require(strides[i - 1] % 16 == 0 && strides[i - 1] >> 40 == 0, "a stride is a multiple of 16 bytes, below 2^40");
    bytes += double(dims[i] - 1) * double(strides[i - 1]);
  }
  require(row * element % 16 == 0, "a box's row is a multiple of 16 bytes");
  require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row * element <= 16U << swizzle, "a box's row fits its swizzle");
  require(is_allocated(base, bytes), "a mapped tensor lies in one allocation");
}

CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* dims,
                      const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                      CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill /*fill*/) {
  check_map(map, type, rank, base, dims, strides, steps, box[0], swizzle);
  for (unsigned i = 0; i < rank; ++i) require(box[i] >= 1 && box[i] <= 256, "a box's side is 1 to 256");
  *map = {};
  return CUDA_SUCCESS;
}

CUresult encode_im2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* dims,
                       const cuuint64_t* strides, const int* lower, const int* upper, cuuint32_t channels,
                       cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave /*interleave*/,
                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                       CUtensorMapFloatOOBfill /*fill*/) {
  check_map(map, type, rank, base, dims, strides, steps, channels, swizzle);
  require(rank >= 3 && channels <= 256 && pixels <= 1024, "an im2col box has up to 256 channels of 1,024 pixels");
  const int limit = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
  for (unsigned i = 0; i + 2 < rank; ++i) {
    require(std::min(lower[i], upper[i]) >= -limit && std::max(lower[i], upper[i]) < limit, "a corner fits its bits");
    require(int64_t(dims[i + 1]) + upper[i] > lower[i], "the corners enclose a pixel");
  }
  *map = {};
  return CUDA_SUCCESS;
}

// Matrices are column-major.
cublasStatus_t multiply(cublasHandle_t /*handle*/, cublasOperation_t a_form, cublasOperation_t b_form, int64_t m,
                        int64_t n, int64_t k, const void* /*alpha*/, const void* a, cudaDataType a_type,
                        int64_t a_leading, long long a_stride, const void* b, cudaDataType b_type, int64_t b_leading,
                        long long b_stride, const void* /*beta*/, void* c, cudaDataType c_type, int64_t c_leading,
                        long long c_stride, int64_t batch, cublasComputeType_t /*compute*/,
                        cublasGemmAlgo_t /*algorithm*/) {
  auto check_matrix = [&](const void* data, cudaDataType type, bool is_plain, int64_t rows, int64_t columns,
                          int64_t leading, int64_t stride) {
    if (!is_plain) std::swap(rows, columns);
    const int element = type == CUDA_C_64F                         ? 16
                        : type == CUDA_R_64F || type == CUDA_C_32F ? 8
                        : type == CUDA_R_32F                       ? 4
                                                                   : 2;
    require(rows >= 1 && columns >= 1 && batch >= 1, "a matrix is not empty");
    require(leading >= rows, "a matrix's columns do not overlap");
    require(is_allocated(data, double((batch - 1) * stride + (columns - 1) * leading + rows) * element),
            "a batch of matrices lies in one allocation");
  };
  check_matrix(a, a_type, a_form == CUBLAS_OP_N, m, k, a_leading, a_stride);
  check_matrix(b, b_type, b_form == CUBLAS_OP_N, k, n, b_leading, b_stride);
  check_matrix(c, c_type, true, m, n, c_leading, c_stride);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Function>
struct Idle;
template <class Status, class... Arguments>
struct Idle<Status(Arguments...)> {
  static Status succeed(Arguments... /*arguments*/) { return {}; }
};
#define CONVPRIM_IDLE(name) \
  { #name, reinterpret_cast < void*>(Idle <decltype(name)>::succeed) }

}  // namespace

SharedLibrary::SharedLibrary(const std::string& file) : file_(file), handle_(nullptr) {}

void* SharedLibrary::symbol(const char* name) const {
  static const std::map<std::string_view, void*> kFunctions = {
      {"cublasGemmStridedBatchedEx_64", reinterpret_cast<void*>(multiply)},
      CONVPRIM_IDLE(cublasCreate_v2),
      CONVPRIM_IDLE(cublasDestroy_v2),
      CONVPRIM_IDLE(cublasSetStream_v2),
      CONVPRIM_IDLE(cublasSetWorkspace_v2),
      CONVPRIM_IDLE(cublasSetMathMode),
      CONVPRIM_IDLE(cublasGetStatusString),
      CONVPRIM_IDLE(cufftCreate),
      CONVPRIM_IDLE(cufftDestroy),
      CONVPRIM_IDLE(cufftSetAutoAllocation),
      CONVPRIM_IDLE(cufftMakePlanMany64),
      CONVPRIM_IDLE(cufftSetStream),
      CONVPRIM_IDLE(cufftSetWorkArea),
      CONVPRIM_IDLE(cufftExecC2C),
      CONVPRIM_IDLE(cufftExecZ2Z)};
  return kFunctions.count(name) > 0 ? kFunctions.at(name) : handle_;
}

int gpu::count() { return int(std::size(kCards)); }
gpu::Card gpu::describe(int device) { return card_named(kCards[device]); }
int gpu::current() { return current_device; }
void* gpu::current_context() { return &contexts[current_device]; }
void gpu::set_current_context(void* context) noexcept { current_device = int(static_cast<char*>(context) - contexts); }
void gpu::enter_primary_context(int device) { current_device = device; }

void* gpu::allocate(size_t bytes) {
  if (bytes > kMostBytes) check_cuda(cudaErrorMemoryAllocation, "allocating");
  const uintptr_t end =
      allocations.empty() ? kFirstAddress : allocations.rbegin()->first + allocations.rbegin()->second;
  const uintptr_t address = (end / kGapBytes + 2) * kGapBytes;
  allocations[address] = bytes;
  return reinterpret_cast<void*>(address);
}

void gpu::release(void* pointer) { allocations.erase(uintptr_t(pointer)); }
void gpu::copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/, void* /*stream*/) {}
void gpu::synchronize(void* /*stream*/) {}

}  // namespace convprim

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  using convprim::require;
  const convprim::gpu::Card card = convprim::gpu::describe(convprim::current_device);
  const dim3 blocks = config->gridDim;
  require(blocks.x >= 1 && blocks.y >= 1 && blocks.z >= 1, "a grid is not empty");
  require(blocks.x <= INT32_MAX && blocks.y <= 65535 && blocks.z <= 65535, "a grid fits its bits");
  require(config->blockDim.x >= 1 && config->blockDim.x <= 1024, "a block has 1 to 1,024 threads");
  require(config->dynamicSmemBytes <= size_t(card.shared_bytes), "a block's shared memory fits the card");
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    require(card.capability == 90, "only Hopper has clusters and kernels that overlap");
    if (config->attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    const unsigned cluster = config->attrs[i].val.clusterDim.x;
    require(cluster <= 8 && blocks.x % cluster == 0, "a grid has whole clusters of up to 8 blocks");
  }
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult*) {
#endif
  *function = std::string_view(name) == "cuTensorMapEncodeTiled" ? reinterpret_cast<void*>(convprim::encode_tiled)
                                                                 : reinterpret_cast<void*>(convprim::encode_im2col);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaFree(void* pointer) {
  convprim::gpu::release(pointer);
  return cudaSuccess;
}
cudaError_t cudaStreamGetId(cudaStream_t, unsigned long long*) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
