#include "core/error.h"
#include "gpu/sm90/tensor_map.h"
#include "runtime/launch.h"

namespace convprim {
namespace {

static_assert(alignof(CUtensorMap) >= 64, "the driver and the TMA unit need a tensor map on a boundary of 64 bytes");

// Asked of the runtime, so that the library does not link against the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
             "asking for a driver function");
#else
  check_cuda(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "asking for a driver function");
#endif
  if (function == nullptr) fail(CONVPRIM_STATUS_NO_DEVICE, "the NVIDIA driver lacks ", name, ": update it");
  return reinterpret_cast<Function*>(function);
}

// A view in the driver's terms.
struct Encoding {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint64_t dims[5] = {}, strides[4] = {};

  explicit Encoding(const TensorView& view) {
    constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
                                              CU_TENSOR_MAP_DATA_TYPE_FLOAT16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16};
    type = view.rounds_to_tf32             ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
           : element_bytes(view.type) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                           : kTypes[int(view.type)];
    swizzle = view.swizzle_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CUtensorMapSwizzle(view.swizzle_bytes / 32);
    for (int i = 0; i < view.rank; ++i) dims[i] = view.dims[i];
    // An axis of size 1 has no stride to speak of, and gets the least that the driver accepts.
    for (int i = 1; i < view.rank; ++i) strides[i - 1] = dims[i] > 1 ? view.strides[i] * element_bytes(view.type) : 16;
  }
};

// The driver does not write to the result itself, because GCC leaves the temporary that takes a result unaligned.
template <class Encode, class... Arguments>
CUtensorMap encoded(Encode* encode, const TensorView& view, const void* base, Arguments... box) {
  const Encoding encoding(view);
  CUtensorMap aligned[1];
  const CUresult result =
      encode(aligned, encoding.type, view.rank, const_cast<void*>(base), encoding.dims, encoding.strides, box...,
             CU_TENSOR_MAP_INTERLEAVE_NONE, encoding.swizzle,
             view.fetches_two_lines ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    fail(CONVPRIM_STATUS_INTERNAL_ERROR, "the driver refused a tensor map: error ", int(result));
  return aligned[0];
}

}  // namespace

CUtensorMap tiled_map(const TensorView& view, const void* base, const int (&box)[5], const int (&steps)[5]) {
  static auto* const encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint32_t sizes[5], strides[5];
  for (int i = 0; i < 5; ++i) {
    sizes[i] = box[i];
    strides[i] = steps[i];
  }
  return encoded(encode, view, base, sizes, strides);
}

CUtensorMap im2col_map(const TensorView& view, const void* base, const Traversal& traversal, int channels, int pixels) {
  static auto* const encode = driver_function<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  for (int i = 0; i < view.rank - 2; ++i) steps[i + 1] = traversal.steps[i];
  // The corners too are innermost first, although cuda.h lists them as D, H, W.
  return encoded(encode, view, base, traversal.lower, traversal.upper, channels, pixels, steps);
}

}  // namespace convprim
