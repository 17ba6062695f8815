// The functions of PyTorch's stable C ABI that we call. They are declared here and bound at import, so the package
// builds without PyTorch and serves every version from 2.10 on.
#pragma once
#include <cstddef>
#include <cstdint>

namespace convprim::pytorch::shim {

using Status = int32_t;  // 0 is success
using Value = uint64_t;  // an entry of an operator's stack, which owns what it points to
using Kernel = void (*)(Value* stack, uint64_t arguments, uint64_t results);
struct Tensor;
struct List;
struct Library;

// The version whose encoding of values we read and write.
constexpr uint64_t kVersion = uint64_t(2) << 56 | uint64_t(10) << 48;

// clang-format off
#define CONVPRIM_TORCH_FUNCTIONS(F) \
  F(aoti_torch_device_type_cpu, int32_t()) \
  F(aoti_torch_device_type_cuda, int32_t()) \
  F(aoti_torch_dtype_float32, int32_t()) \
  F(aoti_torch_dtype_float64, int32_t()) \
  F(aoti_torch_dtype_float16, int32_t()) \
  F(aoti_torch_dtype_bfloat16, int32_t()) \
  F(aoti_torch_dtype_uint8, int32_t()) \
  F(aoti_torch_dtype_int8, int32_t()) \
  F(aoti_torch_dtype_float8_e4m3fn, int32_t()) \
  F(aoti_torch_dtype_int32, int32_t()) \
  F(aoti_torch_dtype_int64, int32_t()) \
  F(aoti_torch_is_defined, Status(Tensor*, bool*)) \
  F(aoti_torch_get_dim, Status(Tensor*, int64_t*)) \
  F(aoti_torch_get_sizes, Status(Tensor*, int64_t**)) \
  F(aoti_torch_get_strides, Status(Tensor*, int64_t**)) \
  F(aoti_torch_get_dtype, Status(Tensor*, int32_t*)) \
  F(aoti_torch_get_device_type, Status(Tensor*, int32_t*)) \
  F(aoti_torch_get_device_index, Status(Tensor*, int32_t*)) \
  F(torch_get_const_data_ptr, Status(Tensor*, const void**)) \
  F(torch_get_mutable_data_ptr, Status(Tensor*, void**)) \
  F(aoti_torch_empty_strided, Status(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, Tensor**)) \
  F(aoti_torch_new_uninitialized_tensor, Status(Tensor**)) \
  F(aoti_torch_new_tensor_handle, Status(Tensor*, Tensor**)) \
  F(aoti_torch_delete_tensor_object, Status(Tensor*)) \
  F(aoti_torch_copy_, Status(Tensor*, Tensor*, int32_t)) \
  F(torch_new_list_reserve_size, Status(size_t, List**)) \
  F(torch_list_size, Status(List*, size_t*)) \
  F(torch_list_get_item, Status(List*, size_t, Value*)) \
  F(torch_list_push_back, Status(List*, Value)) \
  F(torch_delete_list, Status(List*)) \
  F(aoti_torch_library_init_fragment, Status(const char*, const char*, uint32_t, Library**)) \
  F(aoti_torch_library_init_impl, Status(const char*, const char*, const char*, uint32_t, Library**)) \
  F(aoti_torch_library_def, Status(Library*, const char*)) \
  F(torch_library_impl, Status(Library*, const char*, Kernel, uint64_t)) \
  F(aoti_torch_delete_library_object, Status(Library*)) \
  F(torch_call_dispatcher, Status(const char*, const char*, Value*, uint64_t)) \
  F(torch_parallel_for, Status(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*)) \
  F(torch_get_num_threads, Status(uint32_t*))
// clang-format on

template <class Function>
using Pointer = Function*;

#define CONVPRIM_DECLARE(name, ...) inline Pointer<__VA_ARGS__> name = nullptr;
CONVPRIM_TORCH_FUNCTIONS(CONVPRIM_DECLARE)
#undef CONVPRIM_DECLARE

// Null in a PyTorch that was built without CUDA.
inline Pointer<Status(int32_t, void**)> aoti_torch_get_current_cuda_stream = nullptr;

// Finds the functions in a loaded library or in those that it needs.
void bind(const char* library);

// Throws unless the call succeeded. PyTorch has then written the cause to stderr.
void require(Status status);

}  // namespace convprim::pytorch::shim
