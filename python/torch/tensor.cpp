#include "tensor.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <numeric>

#include "interpreter.h"

namespace convprim::pytorch {

using shim::require;

namespace {

constexpr int kOtherDevice = -3;

// PyTorch's number for each Type.
const std::array<int32_t, size_t(Type::kOther)>& type_numbers() {
  static const std::array numbers = {
      shim::aoti_torch_dtype_float32(),       shim::aoti_torch_dtype_float64(), shim::aoti_torch_dtype_float16(),
      shim::aoti_torch_dtype_bfloat16(),      shim::aoti_torch_dtype_int8(),    shim::aoti_torch_dtype_uint8(),
      shim::aoti_torch_dtype_float8_e4m3fn(), shim::aoti_torch_dtype_int32(),   shim::aoti_torch_dtype_int64()};
  return numbers;
}

// The axis that is `place`-th fastest in memory.
int axis_at(int place, int rank, bool channels_last) {
  if (!channels_last || rank < 3) return rank - 1 - place;
  return place == 0 ? 1 : place == rank - 1 ? 0 : rank - place;
}

// A captured graph may outlive its thread, so handles are never destroyed: an ending thread leaves them to the next.
class ThreadHandles {
 public:
  ~ThreadHandles() {
    const std::lock_guard lock(idle().mutex);
    idle().handles.insert(handles_.begin(), handles_.end());
  }

  convprimHandle_t of(int device) {
    if (const auto own = handles_.find(device); own != handles_.end()) return own->second;
    convprimHandle_t handle = nullptr;
    // Never waiting for the lock keeps this safe in a child that was forked while another thread held it.
    if (const std::unique_lock lock(idle().mutex, std::try_to_lock); lock) {
      if (const auto left = idle().handles.extract(device)) handle = left.mapped();
    }
    if (handle == nullptr) check(convprimCreate(&handle, device));
    return handles_[device] = handle;
  }

 private:
  struct Idle {
    std::mutex mutex;
    std::multimap<int, convprimHandle_t> handles;
  };
  static Idle& idle() {
    static Idle* const idle = new Idle;  // threads may end after static objects do
    return *idle;
  }

  std::map<int, convprimHandle_t> handles_;
};

}  // namespace

void refuse(const std::string& reason) { throw Error(CONVPRIM_STATUS_NOT_SUPPORTED, reason); }

Ints packed_strides(const Ints& sizes, bool channels_last) {
  const int rank = int(sizes.size());
  Ints strides(rank);
  int64_t stride = 1;
  for (int place = 0; place < rank; ++place) {
    const int axis = axis_at(place, rank, channels_last);
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return strides;
}

Tensor::Tensor(shim::Tensor* owned) : handle_(owned) {
  bool is_defined = false;
  require(shim::aoti_torch_is_defined(owned, &is_defined));
  if (!is_defined) {
    handle_.reset();
    return;
  }
  int64_t rank = 0, *sizes = nullptr, *strides = nullptr;
  int32_t type = 0, device_type = 0;
  require(shim::aoti_torch_get_dim(owned, &rank) | shim::aoti_torch_get_sizes(owned, &sizes) |
          shim::aoti_torch_get_strides(owned, &strides) | shim::aoti_torch_get_dtype(owned, &type) |
          shim::aoti_torch_get_device_type(owned, &device_type));
  sizes_.assign(sizes, sizes + rank);
  strides_.assign(strides, strides + rank);
  type_ = Type(std::find(type_numbers().begin(), type_numbers().end(), type) - type_numbers().begin());
  if (device_type == shim::aoti_torch_device_type_cuda()) {
    require(shim::aoti_torch_get_device_index(owned, &device_));
  } else if (device_type != shim::aoti_torch_device_type_cpu()) {
    device_ = kOtherDevice;
  }
}

Tensor::Tensor(const Tensor& other)
    : sizes_(other.sizes_), strides_(other.strides_), type_(other.type_), device_(other.device_) {
  shim::Tensor* copy = nullptr;
  if (other) require(shim::aoti_torch_new_tensor_handle(other.handle_.get(), &copy));
  handle_.reset(copy);
}

Tensor Tensor::empty_strided(const Ints& sizes, const Ints& strides, Type type, int device) {
  if (type == Type::kOther || device == kOtherDevice) refuse("the type or the device is none of the library's");
  const int32_t device_type =
      device == kHost ? shim::aoti_torch_device_type_cpu() : shim::aoti_torch_device_type_cuda();
  shim::Tensor* handle = nullptr;
  if (shim::aoti_torch_empty_strided(int64_t(sizes.size()), sizes.data(), strides.data(), type_numbers()[size_t(type)],
                                     device_type, device, &handle) != 0) {
    throw OutOfMemory(device == kHost ? "CPU out of memory." : "CUDA out of memory.");
  }
  Tensor tensor;
  tensor.handle_.reset(handle);
  tensor.sizes_ = sizes;
  tensor.strides_ = strides;
  tensor.type_ = type;
  tensor.device_ = device;
  return tensor;
}

int64_t Tensor::elements() const {
  return std::accumulate(sizes_.begin(), sizes_.end(), int64_t(1), std::multiplies<>());
}

convprimDataType_t Tensor::data_type() const {
  if (type_ > Type::kBfloat16) refuse("a tensor is not float32, float64, float16 or bfloat16");
  return convprimDataType_t(type_);
}

const void* Tensor::data() const {
  const void* data = nullptr;
  if (handle_) require(shim::torch_get_const_data_ptr(handle_.get(), &data));
  return data;
}

void* Tensor::mutable_data() const {
  void* data = nullptr;
  if (handle_) require(shim::torch_get_mutable_data_ptr(handle_.get(), &data));
  return data;
}

bool Tensor::is_packed(bool channels_last) const {
  int64_t stride = 1;
  for (int place = 0; place < rank(); ++place) {
    const int axis = axis_at(place, rank(), channels_last);
    if (sizes_[axis] != 1 && strides_[axis] != stride) return elements() == 0;
    stride *= sizes_[axis];
  }
  return true;
}

// The strides must grow in the order of that layout. Where they fit both layouts, channels first wins.
bool Tensor::suggests_channels_last() const {
  if ((rank() != 4 && rank() != 5) || strides_[1] == 0) return false;
  int64_t least = strides_[1];
  for (int place = 0; place < rank(); ++place) {
    const int axis = axis_at(place, rank(), true);
    if (sizes_[axis] == 0 || strides_[axis] < least || (axis == 0 && least == strides_[1])) return false;
    least = strides_[axis] * sizes_[axis];
  }
  return true;
}

Tensor Tensor::packed(bool channels_last, Type type) const {
  // A file that is mapped into memory, as checkpoints are, may hold a tensor at any address.
  const size_t alignment = type_ == Type::kDouble ? 8 : type_ == Type::kFloat ? 4 : type_ <= Type::kBfloat16 ? 2 : 1;
  const bool is_aligned = reinterpret_cast<uintptr_t>(data()) % alignment == 0;
  if (!handle_ || (type == type_ && is_packed(channels_last) && is_aligned)) return *this;
  Tensor copy = empty(sizes_, type, device_, channels_last);
  if (is_aligned && rank() >= 3 && rank() <= CONVPRIM_MAX_RANK && std::max(type, type_) <= Type::kBfloat16) {
    check(
        convprimTransformTensor(handle_for(*this), 1, descriptor(), data(), 0, copy.descriptor(), copy.mutable_data()));
  } else {
    require(shim::aoti_torch_copy_(copy.handle_.get(), handle_.get(), 0));
  }
  return copy;
}

TensorDescriptor Tensor::descriptor(const Ints& sizes, const Ints& strides) const {
  TensorDescriptor descriptor;
  check(convprimSetTensorDescriptor(descriptor, data_type(), int(sizes.size()), sizes.data(), strides.data()));
  return descriptor;
}

TensorDescriptor Tensor::channel_descriptor(int rank) const {
  if (this->rank() != 1 || rank < 3) refuse("a value for each channel must be a vector");
  Ints sizes(rank, 1), strides(rank, 1);
  sizes[1] = sizes_[0];
  strides[1] = strides_[0];
  return descriptor(sizes, strides);
}

shim::Tensor* Tensor::release() {
  shim::Tensor* handle = handle_.release();
  if (handle == nullptr) require(shim::aoti_torch_new_uninitialized_tensor(&handle));
  return handle;
}

convprimHandle_t handle_for(const Tensor& tensor) {
  thread_local ThreadHandles handles;
  if (tensor.device() == kOtherDevice) refuse("a tensor is neither on the host nor on a CUDA device");
  const convprimHandle_t handle = handles.of(tensor.device());  // NOLINT(misc-misplaced-const)
  if (tensor.on_gpu()) {
    void* stream = nullptr;
    require(shim::aoti_torch_get_current_cuda_stream(tensor.device(), &stream));
    check(convprimSetStream(handle, stream));
  } else {
    uint32_t threads = 0;
    require(shim::torch_get_num_threads(&threads));
    check(convprimSetHostThreads(handle, int(threads)));
    // PyTorch's idle threads spin, and would keep the library's own from the cores.
    auto on_own_threads = [](void* /*pool*/, int64_t count, void (*run)(int64_t, int64_t, void*), void* work) {
      require(shim::torch_parallel_for(0, count, 1, run, work));
    };
    check(convprimSetHostThreadPool(on_own_threads, nullptr));
  }
  return handle;
}

convprimMath_t math_for(const Tensor& tensor) {
  if (!tensor.on_gpu() || tensor.type() != Type::kFloat) return CONVPRIM_MATH_DEFAULT;
  const CudnnSettings cudnn = cudnn_settings();
  return cudnn.enabled && cudnn.allows_tf32 ? CONVPRIM_MATH_TF32 : CONVPRIM_MATH_DEFAULT;
}

Workspace::Workspace(const Tensor& like, size_t bytes) {
  if (bytes == 0) return;
  try {
    memory_ = Tensor::empty({int64_t(bytes)}, Type::kByte, like.device());
  } catch (const OutOfMemory&) {
    memory_ = Tensor();
  }
}

}  // namespace convprim::pytorch
