// Part of convprim.hpp: a tensor, as a view of shared memory on one device.
#pragma once
#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "handle.hpp"

namespace convprim {
inline namespace v1 {

using Shape = std::vector<int64_t>;

constexpr convprimDataType_t kFloat = CONVPRIM_DATA_FLOAT, kDouble = CONVPRIM_DATA_DOUBLE, kHalf = CONVPRIM_DATA_HALF,
                             kBfloat16 = CONVPRIM_DATA_BFLOAT16, kInt8 = CONVPRIM_DATA_INT8,
                             kUint8 = CONVPRIM_DATA_UINT8, kFloat8 = CONVPRIM_DATA_FP8_E4M3,
                             kInt32 = CONVPRIM_DATA_INT32;
constexpr convprimLayout_t kChannelsFirst = CONVPRIM_LAYOUT_NCHW, kChannelsLast = CONVPRIM_LAYOUT_NHWC;

// An element q of an 8-bit tensor stands for scale * (q - zero_point).
struct Quantization {
  double scale = 1;
  int zero_point = 0;
};

namespace detail {

constexpr int element_bytes(convprimDataType_t type) {
  return type == kDouble ? 8 : type == kFloat || type == kInt32 ? 4 : type == kHalf || type == kBfloat16 ? 2 : 1;
}

[[noreturn]] inline void refuse(const std::string& message) { throw Error(CONVPRIM_STATUS_BAD_PARAM, message); }

inline std::string text(const Shape& shape) {
  std::string joined;
  for (const int64_t size : shape) joined += (joined.empty() ? "" : "x") + std::to_string(size);
  return joined;
}

// The C API's tensors have three axes or more.
inline Shape padded(Shape numbers) {
  if (numbers.empty()) refuse("a tensor has no axes: it was never given a shape");
  numbers.resize(std::max<size_t>(numbers.size(), 3), 1);
  return numbers;
}

inline Shape packed_strides(const Shape& shape, convprimLayout_t layout) {
  const Shape dims = padded(shape);
  const TensorDescriptor descriptor;
  check(convprimSetPackedTensorDescriptor(descriptor, layout, kFloat, int(dims.size()), dims.data()));
  Shape strides(dims.size());
  check(convprimGetTensorDescriptor(descriptor, nullptr, nullptr, nullptr, strides.data()));
  strides.resize(shape.size());
  return strides;
}

template <class T>
constexpr convprimDataType_t type_of() {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double>, "values on the host are floats or doubles");
  return std::is_same_v<T, float> ? kFloat : kDouble;
}

}  // namespace detail

// Up to five axes: N, C, then the spatial ones. A copy of a Tensor shares its elements, as a pointer's copy does.
class Tensor {
 public:
  Tensor() = default;  // no tensor: false in a condition

  // Packed, with its elements unset.
  explicit Tensor(Shape shape, convprimDataType_t type = kFloat, int device = kHost,
                  convprimLayout_t layout = kChannelsFirst)
      : shape_(std::move(shape)), strides_(detail::packed_strides(shape_, layout)), type_(type) {
    Handle& handle = Handle::of(device);
    device_ = handle.device();
    storage_ = handle.allocate(bytes());
  }

  static Tensor full(Shape shape, double value, convprimDataType_t type = kFloat, int device = kHost,
                     convprimLayout_t layout = kChannelsFirst) {
    Tensor tensor(std::move(shape), type, device, layout);
    tensor.fill(value);
    return tensor;
  }

  // A host tensor with a copy of floats or doubles, given with the last axis fastest.
  template <class T = float>
  static Tensor from(const Shape& shape, const std::vector<T>& values) {
    const Tensor view = wrap(const_cast<T*>(values.data()), shape, detail::type_of<T>());
    if (view.size() != int64_t(values.size())) {
      detail::refuse("shape is " + detail::text(shape) + ", but there are " + std::to_string(values.size()) +
                     " values");
    }
    return view.cpu();
  }

  // A view of the caller's memory, which must outlive it. Strides count elements; without them the last axis is
  // fastest.
  static Tensor wrap(void* data, Shape shape, convprimDataType_t type = kFloat, int device = kHost,
                     Shape strides = {}) {
    if (!strides.empty() && strides.size() != shape.size())
      detail::refuse("shape is " + detail::text(shape) + ", but strides are " + detail::text(strides));
    Tensor tensor;
    tensor.strides_ = strides.empty() ? detail::packed_strides(shape, kChannelsFirst) : std::move(strides);
    tensor.shape_ = std::move(shape);
    tensor.type_ = type;
    tensor.device_ = Handle::of(device).device();
    tensor.storage_ = std::shared_ptr<void>(std::shared_ptr<void>(), data);
    tensor.descriptor();  // throws if the numbers are out of range
    return tensor;
  }

  explicit operator bool() const { return !shape_.empty(); }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int rank() const { return int(shape_.size()); }
  int64_t size() const {
    return std::accumulate(shape_.begin(), shape_.end(), int64_t(*this ? 1 : 0), std::multiplies<>());
  }
  convprimDataType_t type() const { return type_; }
  const Quantization& quantization() const { return quantization_; }
  int device() const { return device_; }  // kHost, or a CUDA ordinal
  // The layout that the strides are nearer to.
  convprimLayout_t layout() const { return rank() > 2 && strides_[1] < strides_[2] ? kChannelsLast : kChannelsFirst; }
  int64_t offset() const { return offset_; }  // in elements, from the start of the storage
  // The first element.
  void* data() const { return static_cast<char*>(storage_.get()) + offset_ * detail::element_bytes(type_); }
  // For calls of the C API.
  TensorDescriptor descriptor() const {
    const Shape dims = detail::padded(shape_), strides = detail::padded(strides_);
    TensorDescriptor descriptor;
    check(convprimSetTensorDescriptor(descriptor, type_, int(dims.size()), dims.data(), strides.data()));
    if (detail::element_bytes(type_) == 1)
      check(convprimSetTensorQuantization(descriptor, quantization_.scale, quantization_.zero_point));
    return descriptor;
  }

  // ---- Views, which share the elements ----

  // The same 8-bit elements, which now stand for other values.
  Tensor with(const Quantization& quantization) const {
    Tensor view = *this;
    view.quantization_ = quantization;
    check(convprimSetTensorQuantization(descriptor(), quantization.scale, quantization.zero_point));
    return view;
  }

  // Every step-th index from `begin` up to, and without, `end`.
  Tensor slice(int axis, int64_t begin, int64_t end, int64_t step = 1) const {
    if (axis < 0 || axis >= rank() || begin < 0 || begin > end || end > shape_[axis] || step < 1) {
      detail::refuse("axis " + std::to_string(axis) + " of " + detail::text(shape_) + " has no slice from " +
                     std::to_string(begin) + " to " + std::to_string(end) + " in steps of " + std::to_string(step));
    }
    Tensor view = *this;
    view.shape_[axis] = begin == end ? 0 : (end - begin - 1) / step + 1;
    if (view.shape_[axis] > 1) view.strides_[axis] *= step;
    if (view.size() > 0) view.offset_ += begin * strides_[axis];
    return view;
  }

  // Axis i of the view is axis order[i] of this tensor.
  Tensor permute(const Shape& order) const {
    Shape axes(shape_.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (!std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end()))
      detail::refuse("order is " + detail::text(order) + ", but must name each of " + std::to_string(rank()) + " axes");
    Tensor view = *this;
    for (int i = 0; i < rank(); ++i) {
      view.shape_[i] = shape_[order[i]];
      view.strides_[i] = strides_[order[i]];
    }
    return view;
  }

  // The tensor must be packed with its last axis fastest.
  Tensor reshape(const Shape& shape) const {
    Tensor view = *this;
    view.shape_ = shape;
    view.strides_ = detail::packed_strides(shape, kChannelsFirst);
    if (view.size() != size() || !is_packed(kChannelsFirst)) {
      detail::refuse(detail::text(shape_) + " at strides " + detail::text(strides_) + " cannot be viewed as " +
                     detail::text(shape));
    }
    return view;
  }

  // ---- Copies, which are packed and never share ----

  Tensor cpu() const { return on(kHost); }
  Tensor gpu(int ordinal = 0) const { return on(ordinal); }
  Tensor on(int device) const { return copied(type_, device, layout()); }
  Tensor to(convprimDataType_t type) const { return copied(type, device_, layout()); }
  // Rounds to an 8-bit type.
  Tensor to(convprimDataType_t type, const Quantization& quantization) const {
    Tensor copy = Tensor(shape_, type, device_, layout()).with(quantization);
    copy.assign(*this);
    return copy;
  }
  Tensor to(convprimLayout_t layout) const { return copied(type_, device_, layout); }

  // The elements as floats or doubles, with the last axis fastest.
  template <class T = float>
  std::vector<T> values() const {
    std::vector<T> values(size());
    wrap(values.data(), shape_, detail::type_of<T>()).assign(*this);
    return values;
  }

  // ---- Changes to the elements, which every view of them sees ----

  // this = alpha * source + beta * this. The source has this shape, and any strides, type and device.
  void assign(const Tensor& source, double alpha = 1, double beta = 0) const {
    if (source.device_ == device_) return transform(source, alpha, beta);
    const bool is_plain = source.shape_ == shape_ && source.type_ == type_ && alpha == 1 && beta == 0 &&
                          source.quantization_.scale == quantization_.scale &&
                          source.quantization_.zero_point == quantization_.zero_point;
    const Tensor there = source.is_packed(layout()) ? source : source.to(layout());
    if (is_plain && is_packed(layout())) return transfer(there);
    Tensor here(source.shape_, source.type_, device_, layout());
    here.quantization_ = source.quantization_;
    here.transfer(there);
    transform(here, alpha, beta);
  }

  void fill(double value) const {
    const Tensor one = wrap(&value, {1}, kDouble).on(device_);
    assign(wrap(one.data(), shape_, kDouble, device_, Shape(shape_.size(), 0)));
  }

 private:
  size_t bytes() const {
    size_t bytes = 0;
    check(convprimGetTensorSizeInBytes(descriptor(), &bytes));
    return bytes;
  }

  bool is_packed(convprimLayout_t layout) const {
    const Shape packed = detail::packed_strides(shape_, layout);
    for (int axis = 0; axis < rank(); ++axis)
      if (shape_[axis] > 1 && strides_[axis] != packed[axis]) return false;
    return true;
  }

  Tensor copied(convprimDataType_t type, int device, convprimLayout_t layout) const {
    Tensor copy(shape_, type, device, layout);
    if (type == type_) copy.quantization_ = quantization_;
    copy.assign(*this);
    return copy;
  }

  void transform(const Tensor& source, double alpha, double beta) const {
    check(convprimTransformTensor(Handle::of(device_), alpha, source.descriptor(), source.data(), beta, descriptor(),
                                  data()));
  }

  // From another device, between tensors that are packed alike.
  void transfer(const Tensor& source) const {
    if (device_ != kHost && source.device_ != kHost) Handle::of(source.device_).synchronize();
    check(convprimMemcpy(Handle::of(device_ != kHost ? device_ : source.device_), data(), source.data(), bytes()));
  }

  Shape shape_, strides_;
  convprimDataType_t type_ = kFloat;
  Quantization quantization_;
  int device_ = kHost;
  int64_t offset_ = 0;
  std::shared_ptr<void> storage_;
};

}  // namespace v1
}  // namespace convprim
