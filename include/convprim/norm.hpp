// Part of convprim.hpp: norms, which docs/norms.md describes.
#pragma once
#include "options.hpp"

namespace convprim {
inline namespace v1 {

// activation(weight * (x - mean) / sqrt(variance + epsilon) + bias + residual)
struct Norm {
  convprimNormMode_t mode = CONVPRIM_NORM_BATCH;
  Tensor weight = {}, bias = {};  // absent for ones, and for zeros
  Activation activation = {};
  int64_t groups = 1;
  double epsilon = 1e-5;
};

// Packed, with a value for each set of the norm's mode: float, or double for double data.
struct Statistics {
  Tensor mean = {}, variance = {};
};

// Where a backward pass writes what it finds beside dx. It leaves out those that are absent.
struct NormGradients {
  Tensor weight = {}, bias = {}, input_sum = {};
};

// What a backward pass needs, and gives, for a norm with a residual. Each may be absent.
struct NormResidual {
  Tensor saved = {};     // y for a ReLU of any kind, and the residual for another activation
  Tensor gradient = {};  // is written: dy through the activation's derivative
};

struct RunningUpdate {
  Statistics batch, running;
  int64_t count = 0;  // the values that each of the batch's means is over
  double momentum = 0.1;
};

// A batch norm for inference, as the scale and the bias of the fused convolution before it.
struct BatchNormFold {
  Norm norm;
  Statistics running;
  Tensor scale, shift;  // are written
  Tensor convolution_bias = {};
};

namespace detail {

inline convprimDataType_t sum_type(convprimDataType_t data) { return data == kDouble ? kDouble : kFloat; }

// The C API takes these as bare pointers, so all that it cannot see is checked here. Null if the tensor is absent.
inline void* packed_array(const Tensor& array, const char* name, int64_t size, convprimDataType_t type, int device) {
  if (!array) return nullptr;
  auto require = [&](bool holds, const std::string& fault) {
    if (!holds) refuse(name + fault);
  };
  require(array.size() == size, " has " + std::to_string(array.size()) + " values, but needs " + std::to_string(size));
  require(array.type() == type, " does not have the type that goes with the other tensors");
  require(array.device() == device, " is not on the device of the other tensors");
  int64_t stride = 1;
  for (int axis = array.rank(); axis-- > 0; stride *= array.shape()[axis])
    require(size == 0 || array.shape()[axis] == 1 || array.strides()[axis] == stride, " is not packed");
  return array.data();
}

// A tensor's descriptor, or null if it is absent.
class OptionalDescriptor {
 public:
  explicit OptionalDescriptor(const Tensor& tensor) {
    if (tensor) descriptor_ = tensor.descriptor();
  }
  operator convprimTensorDescriptor_t() const {
    return descriptor_ ? convprimTensorDescriptor_t(*descriptor_) : nullptr;
  }

 private:
  std::optional<TensorDescriptor> descriptor_;
};

// A norm with the tensor that it is over, for the C API.
class NormOver {
 public:
  NormOver(const Norm& norm, const Tensor& x, const NormGradients& gradients = {})
      : norm_(norm), x_(x), channels_(padded(x.shape())[1]), type_(x.type()) {
    for (const Tensor* array : {&gradients.input_sum, &gradients.bias, &gradients.weight, &norm.bias, &norm.weight})
      if (*array) type_ = array->type();
    check(
        convprimSetNormDescriptor(descriptor_, norm.mode, norm.groups, norm.epsilon, type_, describe(norm.activation)));
    check(convprimGetNormWorkspaceSize(Handle::of(x.device()), descriptor_, x.descriptor(), &bytes_));
    gradients_ = {per_channel(gradients.weight, "the weight's gradient"),
                  per_channel(gradients.bias, "the bias's gradient"), per_channel(gradients.input_sum, "input_sum")};
  }

  operator convprimNormDescriptor_t() const { return descriptor_; }
  size_t bytes() const { return bytes_; }
  void* workspace() const { return Handle::of(x_.device()).workspace(bytes_); }
  const convprimNormGradients_t* gradients() const { return &gradients_; }

  Shape statistics_shape() const {
    Shape shape = x_.shape();
    if (norm_.mode == CONVPRIM_NORM_BATCH) return {channels_};
    if (norm_.mode == CONVPRIM_NORM_GROUP) return {shape[0], norm_.groups};
    if (norm_.mode == CONVPRIM_NORM_INSTANCE) return {shape[0], channels_};
    if (shape.size() > 1) shape.erase(shape.begin() + 1);
    return shape;
  }
  Shape sums_shape() const {
    return norm_.mode == CONVPRIM_NORM_BATCH ? Shape{2, channels_} : Shape{2, x_.shape()[0], channels_};
  }
  Tensor given_or_new(const Tensor& given, const Shape& shape) const {
    return given ? given : Tensor(shape, sum_type(x_.type()), x_.device());
  }

  void* statistic(const Tensor& array, const char* name) const { return of_sum_type(array, name, statistics_shape()); }
  void* sums(const Tensor& array) const { return of_sum_type(array, "sums", sums_shape()); }
  convprimNormParameters_t parameters(const Statistics& statistics) const {
    return {per_channel(norm_.weight, "weight"), per_channel(norm_.bias, "bias"), statistic(statistics.mean, "mean"),
            statistic(statistics.variance, "variance")};
  }

 private:
  void* per_channel(const Tensor& array, const char* name) const {
    return packed_array(array, name, channels_, type_, x_.device());
  }
  void* of_sum_type(const Tensor& array, const char* name, const Shape& shape) const {
    const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies<>());
    return packed_array(array, name, size, sum_type(x_.type()), x_.device());
  }

  const Norm& norm_;
  const Tensor& x_;
  int64_t channels_;
  convprimDataType_t type_;  // of the parameters
  NormDescriptor descriptor_;
  size_t bytes_ = 0;
  convprimNormGradients_t gradients_{};
};

}  // namespace detail

// Normalises x by its own statistics, which it also writes if `statistics` has tensors.
inline Tensor normalize(const Tensor& x, const Norm& norm, const Statistics& statistics = {},
                        const Tensor& residual = {}, const Tensor& into = {}) {
  const detail::NormOver over(norm, x);
  const convprimNormParameters_t arrays = over.parameters(statistics);
  Tensor y = detail::output(into, x.shape(), x);
  check(convprimNormForward(detail::handle_for(x, {&residual, &y}), over, x.descriptor(), x.data(), arrays.weight,
                            arrays.bias, detail::OptionalDescriptor(residual), residual.data(), over.workspace(),
                            over.bytes(), statistics.mean.data(), statistics.variance.data(), y.descriptor(),
                            y.data()));
  return y;
}

inline Statistics norm_statistics(const Tensor& x, const Norm& norm, const Statistics& into = {}) {
  const detail::NormOver over(norm, x);
  Statistics found{over.given_or_new(into.mean, over.statistics_shape()),
                   over.given_or_new(into.variance, over.statistics_shape())};
  check(convprimNormStatistics(Handle::of(x.device()), over, x.descriptor(), x.data(), over.workspace(), over.bytes(),
                               over.statistic(found.mean, "mean"), over.statistic(found.variance, "variance")));
  return found;
}

inline Tensor norm_apply(const Tensor& x, const Norm& norm, const Statistics& statistics, const Tensor& residual = {},
                         const Tensor& into = {}) {
  const detail::NormOver over(norm, x);
  const convprimNormParameters_t arrays = over.parameters(statistics);
  Tensor y = detail::output(into, x.shape(), x);
  check(convprimNormApply(detail::handle_for(x, {&residual, &y}), over, &arrays, x.descriptor(), x.data(),
                          detail::OptionalDescriptor(residual), residual.data(), y.descriptor(), y.data()));
  return y;
}

// x's gradient plus `skip`.
inline Tensor norm_backward(const Tensor& dy, const Tensor& x, const Norm& norm, const Statistics& statistics,
                            const NormGradients& gradients = {}, const NormResidual& residual = {},
                            const Tensor& skip = {}, const Tensor& into = {}) {
  const detail::NormOver over(norm, x, gradients);
  const convprimNormParameters_t arrays = over.parameters(statistics);
  const auto& [saved, dz] = residual;
  Tensor dx = detail::output(into, x.shape(), x);
  check(convprimNormBackward(detail::handle_for(x, {&dy, &saved, &dz, &skip, &dx}), over, &arrays, dy.descriptor(),
                             dy.data(), x.descriptor(), x.data(), detail::OptionalDescriptor(saved), saved.data(),
                             detail::OptionalDescriptor(skip), skip.data(), over.workspace(), over.bytes(),
                             detail::OptionalDescriptor(dz), dz.data(), dx.descriptor(), dx.data(), over.gradients()));
  return dx;
}

// Its two halves, as convprimNormBackwardSums and convprimNormBackwardApply.
inline Tensor norm_backward_sums(const Tensor& dy, const Tensor& x, const Norm& norm, const Statistics& statistics,
                                 const NormResidual& residual = {}, const Tensor& into = {}) {
  const detail::NormOver over(norm, x);
  const convprimNormParameters_t arrays = over.parameters(statistics);
  const auto& [saved, dz] = residual;
  Tensor sums = over.given_or_new(into, over.sums_shape());
  check(convprimNormBackwardSums(detail::handle_for(x, {&dy, &saved, &dz}), over, &arrays, dy.descriptor(), dy.data(),
                                 x.descriptor(), x.data(), detail::OptionalDescriptor(saved), saved.data(),
                                 over.workspace(), over.bytes(), detail::OptionalDescriptor(dz), dz.data(),
                                 over.sums(sums)));
  return sums;
}

inline Tensor norm_backward_apply(const Tensor& dy, const Tensor& x, const Norm& norm, const Statistics& statistics,
                                  const Tensor& sums, const NormGradients& gradients = {}, const Tensor& skip = {},
                                  double count = 0, const Tensor& into = {}) {
  const detail::NormOver over(norm, x, gradients);
  const convprimNormParameters_t arrays = over.parameters(statistics);
  Tensor dx = detail::output(into, x.shape(), x);
  check(convprimNormBackwardApply(detail::handle_for(x, {&dy, &skip, &dx}), over, &arrays, over.sums(sums), count,
                                  dy.descriptor(), dy.data(), x.descriptor(), x.data(),
                                  detail::OptionalDescriptor(skip), skip.data(), over.workspace(), over.bytes(),
                                  dx.descriptor(), dx.data(), over.gradients()));
  return dx;
}

inline void update_running_statistics(const std::vector<RunningUpdate>& updates) {
  if (updates.empty()) return;
  const int device = updates[0].running.mean.device();
  std::vector<convprimRunningStatistics_t> entries;
  for (const RunningUpdate& update : updates) {
    const int64_t channels = update.running.mean.size();
    const convprimDataType_t type = update.running.mean.type(), of_batch = detail::sum_type(type);
    entries.push_back({channels, update.count, update.momentum, type,
                       detail::packed_array(update.batch.mean, "mean", channels, of_batch, device),
                       detail::packed_array(update.batch.variance, "variance", channels, of_batch, device),
                       detail::packed_array(update.running.mean, "the running mean", channels, type, device),
                       detail::packed_array(update.running.variance, "the running variance", channels, type, device)});
  }
  check(convprimUpdateRunningStatistics(Handle::of(device), int(entries.size()), entries.data()));
}

inline void fold_batch_norms(const std::vector<BatchNormFold>& folds) {
  if (folds.empty()) return;
  const int device = folds[0].running.mean.device();
  std::vector<convprimBatchNormFold_t> entries;
  for (const BatchNormFold& fold : folds) {
    const int64_t channels = fold.running.mean.size();
    const convprimDataType_t type = fold.running.mean.type();
    if (!fold.running.mean || !fold.running.variance) detail::refuse("a fold needs the running mean and variance");
    auto input = [&](const Tensor& array, const char* name) {
      return detail::packed_array(array, name, channels, type, device);
    };
    entries.push_back({channels, fold.norm.epsilon, type, input(fold.norm.weight, "weight"),
                       input(fold.norm.bias, "bias"), input(fold.convolution_bias, "convolution_bias"),
                       input(fold.running.mean, "the running mean"),
                       input(fold.running.variance, "the running variance"),
                       detail::packed_array(fold.scale, "scale", channels, detail::sum_type(type), device),
                       detail::packed_array(fold.shift, "shift", channels, detail::sum_type(type), device)});
  }
  check(convprimFoldBatchNorms(Handle::of(device), int(entries.size()), entries.data()));
}

}  // namespace v1
}  // namespace convprim
