// What the operators of the torch.compile backend share. python/convprim/torch/compile/_operators.py describes them.
// They take any strides, and `channels_last` gives the layout of their results.
#pragma once
#include <array>

#include "operator.h"

namespace convprim::pytorch::fused {

using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Norm = Owner<convprimNormDescriptor_t, convprimCreateNormDescriptor, convprimDestroyNormDescriptor>;

inline const void* data_of(const Optional& tensor) { return tensor ? tensor->data() : nullptr; }

// The library reads a norm's parameters and statistics as plain arrays. The result is undefined if there is none.
inline Tensor array_of(const Optional& tensor) { return tensor ? tensor->packed(false) : Tensor(); }

// The descriptor of a tensor that may be left out, which then converts to null.
class MaybeDescriptor {
 public:
  MaybeDescriptor() = default;
  explicit MaybeDescriptor(TensorDescriptor descriptor) : descriptor_(std::move(descriptor)) {}
  explicit MaybeDescriptor(const Optional& tensor) {
    if (tensor) descriptor_ = tensor->descriptor();
  }
  operator convprimTensorDescriptor_t() const {
    return descriptor_ ? convprimTensorDescriptor_t(*descriptor_) : nullptr;
  }

 private:
  std::optional<TensorDescriptor> descriptor_;
};

// Two operators from a function whose first argument is the tensor for its main result, or an undefined one:
// `allocating` leaves that argument out, and `into` gives no results.
template <auto kFunction>
struct Forms;
template <class... Arguments, Tensors (*kFunction)(const Tensor&, Arguments...)>
struct Forms<kFunction> {
  static Tensors allocating(Arguments... arguments) { return kFunction({}, arguments...); }
  static void into(const Tensor& out, Arguments... arguments) { kFunction(out, arguments...); }

  static std::array<Operator, 2> define_both(const std::string& name, const std::string& arguments) {
    return {define<allocating>((name + "(" + arguments + ") -> Tensor[]").c_str()),
            define<into>((name + "_into(Tensor(a!) out, " + arguments + ") -> ()").c_str())};
  }
};

inline ActivationDescriptor describe_activation(int64_t mode, double parameter) {
  ActivationDescriptor activation;
  check(convprimSetActivationDescriptor(activation, convprimActivationMode_t(mode), parameter));
  return activation;
}

inline Type statistics_type(const Tensor& data) { return data.type() == Type::kDouble ? Type::kDouble : Type::kFloat; }

// A norm's parameters have the type of the one that is there, and else the statistics' type.
inline Type parameter_type(const Tensor& data, const Optional& weight, const Optional& bias) {
  if (weight && bias && weight->type() != bias->type()) refuse("a norm's weight and bias must have one type");
  if (weight) return weight->type();
  return bias ? bias->type() : statistics_type(data);
}

inline Norm describe_norm(int64_t mode, int64_t groups, double epsilon, Type parameters, int64_t activation,
                          double parameter) {
  Norm norm;
  check(convprimSetNormDescriptor(norm, convprimNormMode_t(mode), groups, epsilon, convprimDataType_t(parameters),
                                  describe_activation(activation, parameter)));
  return norm;
}

// Room for the means of x, or for its variances.
inline Tensor new_statistics(const Tensor& x, int64_t mode, int64_t groups) {
  int64_t count = x.size(1);
  if (mode == CONVPRIM_NORM_GROUP) count = x.size(0) * groups;
  if (mode == CONVPRIM_NORM_LAYER) count = x.elements() / x.size(1);
  return Tensor::empty({count}, statistics_type(x), x.device());
}

// `pooling` is the mode and the ceil mode, and then the window, padding, stride and dilation of each spatial axis.
inline PoolingDescriptor describe_pooling(const Ints& pooling, int spatial_rank) {
  if (int(pooling.size()) != 2 + 4 * spatial_rank) refuse("the pooling does not fit the tensor's rank");
  const auto list = [&](int index) { return &pooling[2 + index * spatial_rank]; };
  PoolingDescriptor descriptor;
  check(convprimSetPoolingDescriptor(descriptor, convprimPoolingMode_t(pooling[0]), spatial_rank, list(0), list(1),
                                     list(1), list(2), list(3), int(pooling[1])));
  return descriptor;
}

}  // namespace convprim::pytorch::fused
