// Part of convprim.hpp: the operations' options, and the descriptors that they become.
#pragma once
#include <initializer_list>
#include <optional>
#include <type_traits>

#include "tensor.hpp"

namespace convprim {
inline namespace v1 {

// One number for all spatial axes, or one for each.
class PerAxis {
 public:
  PerAxis(int64_t all) : numbers_{all} {}
  PerAxis(std::initializer_list<int64_t> each) : numbers_(each) {}
  PerAxis(Shape each) : numbers_(std::move(each)) {}

  Shape of(const Tensor& tensor, const char* name) const {
    if (tensor.rank() < 3) detail::refuse("a tensor of " + std::to_string(tensor.rank()) + " axes has no spatial axis");
    const size_t axes = tensor.shape().size() - 2;
    if (numbers_.size() != 1 && numbers_.size() != axes) {
      detail::refuse(std::string(name) + " has " + std::to_string(numbers_.size()) + " numbers, but there are " +
                     std::to_string(axes) + " spatial axes");
    }
    return numbers_.size() == axes ? numbers_ : Shape(axes, numbers_[0]);
  }

 private:
  Shape numbers_;
};

struct Conv {
  PerAxis stride = 1, pad = 0, dilation = 1;
  int64_t groups = 1;
  std::optional<PerAxis> pad_after = {};  // by default as `pad`
  convprimAlgorithm_t algorithm = CONVPRIM_ALGO_AUTO;
  convprimMath_t math = CONVPRIM_MATH_DEFAULT;
  convprimConvolutionMode_t mode = CONVPRIM_MODE_CROSS_CORRELATION;
};

struct Pool {
  PerAxis window = 2;
  std::optional<PerAxis> stride = {};  // by default as `window`
  PerAxis pad = 0, dilation = 1;
  std::optional<PerAxis> pad_after = {};  // by default as `pad`
  bool ceil_mode = false;
  bool counts_padding = true;  // in an average
};

namespace detail {

// Where a Pool is expected, {2, 4} looks like a 2x4 window, and would be a window of 2 with a stride of 4. Overloads
// that take this keep it from compiling. Write Pool{{2, 4}} for the one, and Pool{2, 4} for the other.
template <size_t kCount>
using BareNumbers = const int64_t (&)[kCount];
template <size_t kCount>
using IfSeveral = std::enable_if_t<(kCount > 1), int>;

struct OptionalPool : std::optional<Pool> {
  using optional::optional;
  using optional::operator=;
  OptionalPool() = default;
  OptionalPool(const std::optional<Pool>& pool) : optional(pool) {}
  template <size_t kCount, IfSeveral<kCount> = 0>
  OptionalPool(BareNumbers<kCount>) = delete;  // write Pool{{2, 4}} for a 2x4 window
};

}  // namespace detail

struct Activation {
  convprimActivationMode_t mode = CONVPRIM_ACTIVATION_IDENTITY;
  std::optional<double> parameter = {};  // by default 6 for clipped ReLU, 0.01 for leaky ReLU and 1 for ELU
};
constexpr Activation kRelu{CONVPRIM_ACTIVATION_RELU};

// Where an operation puts its result: tensor = alpha * result + beta * tensor. Without a tensor it makes a new one.
struct Into {
  Tensor tensor;
  double alpha = 1, beta = 0;

  Into() = default;
  Into(Tensor tensor, double alpha = 1, double beta = 0) : tensor(std::move(tensor)), alpha(alpha), beta(beta) {}
};

namespace detail {

// The handle for tensors that must share a device. Absent ones are left out.
inline Handle& handle_for(const Tensor& first, std::initializer_list<const Tensor*> others) {
  auto place = [](int device) { return device == kHost ? "the host" : "GPU " + std::to_string(device); };
  for (const Tensor* other : others)
    if (*other && other->device() != first.device())
      refuse("one tensor is on " + place(first.device()) + ", but another is on " + place(other->device()));
  return Handle::of(first.device());
}

// A new tensor takes its type, quantization, device and layout from `like`.
inline Tensor output(const Into& into, const Shape& shape, const Tensor& like) {
  if (!into.tensor && into.beta != 0) refuse("beta is not 0, but there is no tensor to add to");
  if (!into.tensor) {
    const Tensor made(shape, like.type(), like.device(), like.layout());
    return element_bytes(like.type()) == 1 ? made.with(like.quantization()) : made;
  }
  if (into.tensor.shape() != shape)
    refuse("the output is " + text(into.tensor.shape()) + ", but must be " + text(shape));
  return into.tensor;
}

// The input's scale would not suit a convolution's sums, so an 8-bit call gives floats unless it is told where to
// round.
inline Tensor output_of_sums(const Into& into, const Shape& shape, const Tensor& like) {
  if (into.tensor || into.beta != 0 || element_bytes(like.type()) > 1) return output(into, shape, like);
  return Tensor(shape, kFloat, like.device(), like.layout());
}

inline ConvolutionDescriptor describe(const Conv& options, const Tensor& x) {
  const Shape before = options.pad.of(x, "pad"), after = options.pad_after.value_or(options.pad).of(x, "pad_after");
  const Shape stride = options.stride.of(x, "stride"), dilation = options.dilation.of(x, "dilation");
  ConvolutionDescriptor conv;
  check(convprimSetConvolutionDescriptor(conv, x.rank() - 2, before.data(), after.data(), stride.data(),
                                         dilation.data(), options.groups));
  check(convprimSetConvolutionMath(conv, options.math));
  check(convprimSetConvolutionMode(conv, options.mode));
  return conv;
}

inline PoolingDescriptor describe(const Pool& options, convprimPoolingMode_t mode, const Tensor& x) {
  const Shape window = options.window.of(x, "window"), stride = options.stride.value_or(options.window).of(x, "stride");
  const Shape before = options.pad.of(x, "pad"), after = options.pad_after.value_or(options.pad).of(x, "pad_after");
  const Shape dilation = options.dilation.of(x, "dilation");
  PoolingDescriptor pool;
  check(convprimSetPoolingDescriptor(pool, mode, x.rank() - 2, window.data(), before.data(), after.data(),
                                     stride.data(), dilation.data(), options.ceil_mode ? 1 : 0));
  return pool;
}

inline ActivationDescriptor describe(const Activation& options) {
  ActivationDescriptor activation;
  const double usual = options.mode == CONVPRIM_ACTIVATION_CLIPPED_RELU ? 6
                       : options.mode == CONVPRIM_ACTIVATION_LEAKY_RELU ? 0.01
                       : options.mode == CONVPRIM_ACTIVATION_ELU        ? 1
                                                                        : 0;
  check(convprimSetActivationDescriptor(activation, options.mode, options.parameter.value_or(usual)));
  return activation;
}

// A bias has one axis here, and the rank of its data in the C API.
inline TensorDescriptor describe_bias(const Tensor& bias, const Tensor& data) {
  if (bias.rank() != 1) refuse("a bias has one axis, but this one has " + std::to_string(bias.rank()));
  Shape dims(padded(data.shape()).size(), 1), strides = dims;
  dims[1] = bias.shape()[0];
  strides[1] = bias.strides()[0];
  return Tensor::wrap(bias.data(), dims, bias.type(), bias.device(), strides).descriptor();
}

}  // namespace detail
}  // namespace v1
}  // namespace convprim
