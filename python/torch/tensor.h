// PyTorch's tensors as the C API needs them, with the handle, the workspace and the math of a call.
#pragma once
#include <convprim.h>

#include <convprim/handle.hpp>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "shim.h"

namespace convprim::pytorch {

using Ints = std::vector<int64_t>;

// All but the last two have the values of convprimDataType_t.
enum class Type { kFloat, kDouble, kHalf, kBfloat16, kInt8, kByte, kFloat8, kInt32, kInt64, kOther };

// PyTorch's allocator refused. Python sees torch.OutOfMemoryError.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws the Error of a request that we do not serve.
[[noreturn]] void refuse(const std::string& reason);

// The strides of a tensor without gaps, as torch.empty gives them.
Ints packed_strides(const Ints& sizes, bool channels_last);

// A reference to one of PyTorch's tensors. Copies share its elements.
class Tensor {
 public:
  Tensor() = default;                    // undefined: false in a condition, and None in Python
  explicit Tensor(shim::Tensor* owned);  // takes the handle over
  Tensor(const Tensor& other);
  Tensor(Tensor&& other) = default;
  Tensor& operator=(const Tensor& other) { return *this = Tensor(other); }
  Tensor& operator=(Tensor&& other) = default;

  // `device` is kHost or a CUDA ordinal. These throw OutOfMemory.
  static Tensor empty_strided(const Ints& sizes, const Ints& strides, Type type, int device);
  static Tensor empty(const Ints& sizes, Type type, int device, bool channels_last = false) {
    return empty_strided(sizes, packed_strides(sizes, channels_last), type, device);
  }
  // With this tensor's type and device.
  Tensor new_empty(const Ints& sizes, bool channels_last = false) const {
    return empty(sizes, type_, device_, channels_last);
  }

  explicit operator bool() const { return handle_ != nullptr; }
  int rank() const { return int(sizes_.size()); }
  const Ints& sizes() const { return sizes_; }
  const Ints& strides() const { return strides_; }
  int64_t size(int axis) const { return sizes_[axis]; }
  int64_t elements() const;
  Type type() const { return type_; }
  convprimDataType_t data_type() const;  // refuses the types that are not real
  int device() const { return device_; }
  bool on_gpu() const { return device_ >= 0; }
  const void* data() const;  // null for an undefined tensor
  void* mutable_data() const;

  // As PyTorch's is_contiguous: the strides of axes of size 1 do not count.
  bool is_packed(bool channels_last) const;
  // As PyTorch's suggest_memory_format, which decides the layout of most results. It needs four or five axes.
  bool suggests_channels_last() const;
  // This tensor if it is packed so, is aligned to its elements and has that type, and else a copy.
  Tensor packed(bool channels_last) const { return packed(channels_last, type_); }
  Tensor packed(bool channels_last, Type type) const;

  TensorDescriptor descriptor() const { return descriptor(sizes_, strides_); }
  // Describes the same elements in another shape.
  TensorDescriptor descriptor(const Ints& sizes, const Ints& strides) const;
  // Describes a vector as a bias of that rank: 1 x C x 1 x ...
  TensorDescriptor channel_descriptor(int rank) const;

  // Gives the handle away, for an operator's stack.
  shim::Tensor* release();

 private:
  struct Delete {
    void operator()(shim::Tensor* handle) const { shim::aoti_torch_delete_tensor_object(handle); }
  };
  std::unique_ptr<shim::Tensor, Delete> handle_;
  Ints sizes_, strides_;
  Type type_ = Type::kOther;
  int device_ = kHost;
};

// This thread's handle for the tensor's device, on PyTorch's current stream or with its number of threads.
convprimHandle_t handle_for(const Tensor& tensor);

// TF32 for floats on a GPU where PyTorch's convolutions may use it, and else the default.
convprimMath_t math_for(const Tensor& tensor);

// Memory from PyTorch's allocator on the tensor's device. It is empty if there is not enough, and a convolution then
// takes a kernel that needs none.
class Workspace {
 public:
  Workspace(const Tensor& like, size_t bytes);
  void* data() const { return memory_.mutable_data(); }
  size_t bytes() const { return memory_ ? memory_.size(0) : 0; }

 private:
  Tensor memory_;
};

}  // namespace convprim::pytorch
