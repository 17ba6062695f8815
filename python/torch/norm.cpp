// PyTorch's batch, group and layer norms, and their gradients. Instance norm is its batch norm of a reshaped tensor.
//
// What a forward pass saves is what PyTorch's would: the mean and the inverse deviation, in the same type and shape.
#include <algorithm>
#include <cmath>

#include "replace.h"

namespace convprim::pytorch {
namespace {

using NormDescriptor = Owner<convprimNormDescriptor_t, convprimCreateNormDescriptor, convprimDestroyNormDescriptor>;
using Optional = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;
using Mask = std::vector<bool>;

constexpr double kUnusedEpsilon = 1;  // a gradient reads the inverse deviation, which holds the real one

Type sum_type(Type type) { return type == Type::kDouble ? type : Type::kFloat; }
const void* data_of(const Optional& tensor) { return tensor ? tensor->data() : nullptr; }

// The type of a norm's weight and bias, or of its running statistics.
Type parameter_type(const Tensor& x, const Optional& first, const Optional& second, bool may_be_wider) {
  const Type type = first ? first->type() : second ? second->type() : x.type();
  serve_if(type == x.type() || (may_be_wider && type == sum_type(x.type())), "the parameters have another type");
  return type;
}

void require_array(const Optional& array, int64_t elements, Type type, const Tensor& x) {
  serve_if(!array || (array->elements() == elements && array->is_packed(false) && array->type() == type &&
                      array->device() == x.device()),
           "a parameter or a statistic does not match x");
}

// A norm of x, whose elements the library sees as `sizes`: images, channels and pixels.
class Norm {
 public:
  struct Form {
    convprimNormMode_t mode;
    Ints sizes;
    bool channels_last;
    int64_t groups;
    double epsilon;
    Type parameters, statistics;
    bool inverted = true;  // whether the statistics hold the inverse deviation, or the variance
  };

  Norm(const Tensor& x, const Optional& weight, const Optional& bias, Form form)
      : x_(x), weight_(weight), bias_(bias), form_(std::move(form)), handle_(handle_for(x)) {
    const Ints& sizes = form_.sizes;
    serve_if(x.elements() > 0 && sizes[0] * sizes[1] * sizes[2] == x.elements(), "x is empty, or has other sizes");
    layout_ = x.descriptor(sizes, packed_strides(sizes, form_.channels_last));
    require_array(weight, sizes[1], form_.parameters, x);
    require_array(bias, sizes[1], form_.parameters, x);
    check(convprimSetNormDescriptor(norm_, form_.mode, form_.groups, form_.epsilon,
                                    convprimDataType_t(form_.parameters), nullptr));
    check(convprimSetNormStatisticsForm(norm_, int(form_.statistics != sum_type(x.type())), int(form_.inverted)));
  }

  // Gives y and its statistics. With running statistics it also updates them.
  Three forward(const Ints& statistics_sizes, const Optional& running_mean = {}, const Optional& running_variance = {},
                double momentum = 0) const {
    Tensor y = new_like_x();
    Tensor mean = Tensor::empty(statistics_sizes, form_.statistics, x_.device());
    Tensor inverse = mean.new_empty(statistics_sizes);
    const Workspace workspace = form_.mode == CONVPRIM_NORM_LAYER ? Workspace(x_, 0) : new_workspace();
    check(running_mean && running_variance
              ? convprimBatchNormTraining(handle_, norm_, layout_, x_.data(), data_of(weight_), data_of(bias_), nullptr,
                                          nullptr, workspace.data(), workspace.bytes(), mean.mutable_data(),
                                          inverse.mutable_data(), momentum, running_mean->data_type(),
                                          running_mean->mutable_data(), running_variance->mutable_data(), layout_,
                                          y.mutable_data())
              : convprimNormForward(handle_, norm_, layout_, x_.data(), data_of(weight_), data_of(bias_), nullptr,
                                    nullptr, workspace.data(), workspace.bytes(), mean.mutable_data(),
                                    inverse.mutable_data(), layout_, y.mutable_data()));
    return {std::move(y), std::move(mean), std::move(inverse)};
  }

  Tensor apply(const Tensor& mean, const Tensor& inverse) const {
    const convprimNormParameters_t parameters{data_of(weight_), data_of(bias_), mean.data(), inverse.data()};
    Tensor y = new_like_x();
    check(convprimNormApply(handle_, norm_, &parameters, layout_, x_.data(), nullptr, nullptr, layout_,
                            y.mutable_data()));
    return y;
  }

  // dy has x's layout. `are_fixed` says that the statistics do not depend on x.
  Three backward(const Tensor& dy, const Tensor& mean, const Tensor& inverse, const Ints& parameter_sizes,
                 const Mask& wanted, bool are_fixed = false) const {
    require_alike(dy, x_);
    serve_if(dy.sizes() == x_.sizes() && wanted.size() == 3, "the gradient does not match x");
    const int64_t images = form_.sizes[0], channels = form_.sizes[1];
    const int64_t count = form_.mode == CONVPRIM_NORM_BATCH   ? channels
                          : form_.mode == CONVPRIM_NORM_GROUP ? images * form_.groups
                                                              : images * form_.sizes[2];
    require_array(mean, count, form_.statistics, x_);
    require_array(inverse, count, form_.statistics, x_);
    auto parameter_gradient = [&](bool is_wanted) {
      return is_wanted ? Tensor::empty(parameter_sizes, form_.parameters, x_.device()) : Tensor();
    };
    Tensor dx = new_like_x(), dweight = parameter_gradient(wanted[1]), dbias = parameter_gradient(wanted[2]);
    const convprimNormParameters_t parameters{data_of(weight_), nullptr, mean.data(), inverse.data()};
    const convprimNormGradients_t gradients{dweight.mutable_data(), dbias.mutable_data(), nullptr};
    const Workspace workspace = new_workspace();
    if (are_fixed) {
      const Tensor sums = dweight || dbias ? Tensor::empty({2, channels}, sum_type(x_.type()), x_.device()) : Tensor();
      if (sums) {
        check(convprimNormBackwardSums(handle_, norm_, &parameters, layout_, dy.data(), layout_, x_.data(), nullptr,
                                       nullptr, workspace.data(), workspace.bytes(), nullptr, nullptr,
                                       sums.mutable_data()));
      }
      check(convprimNormBackwardApply(handle_, norm_, &parameters, sums.data(), INFINITY, layout_, dy.data(), layout_,
                                      x_.data(), nullptr, nullptr, workspace.data(), workspace.bytes(), layout_,
                                      dx.mutable_data(), &gradients));
    } else {
      check(convprimNormBackward(handle_, norm_, &parameters, layout_, dy.data(), layout_, x_.data(), nullptr, nullptr,
                                 nullptr, nullptr, workspace.data(), workspace.bytes(), nullptr, nullptr, layout_,
                                 dx.mutable_data(), &gradients));
    }
    return {wanted[0] ? std::move(dx) : Tensor(), std::move(dweight), std::move(dbias)};
  }

 private:
  Tensor new_like_x() const {
    if (form_.mode == CONVPRIM_NORM_LAYER) return x_.new_empty(x_.sizes());
    return Tensor::empty_strided(x_.sizes(), x_.strides(), x_.type(), x_.device());
  }
  Workspace new_workspace() const {
    size_t bytes = 0;
    check(convprimGetNormWorkspaceSize(handle_, norm_, layout_, &bytes));
    return {x_, bytes};
  }

  const Tensor& x_;
  const Optional &weight_, &bias_;
  Form form_;
  convprimHandle_t handle_;
  TensorDescriptor layout_;
  NormDescriptor norm_;
};

// Batch and group norm keep x's layout.
bool is_channels_last(const Tensor& x) {
  serve_if(x.rank() >= 2, "x has no channels");
  if (x.is_packed(false)) return false;
  serve_if(x.suggests_channels_last() && x.is_packed(true), "x is contiguous in neither layout");
  return true;
}

// ---- Batch norm ----

Norm::Form batch_form(const Tensor& x, const Optional& weight, const Optional& bias, double epsilon) {
  const bool channels_last = is_channels_last(x);
  serve_if(x.elements() > 0, "x is empty");
  const Ints sizes = {x.size(0), x.size(1), x.elements() / x.size(0) / x.size(1)};
  serve_if((!weight || weight->rank() == 1) && (!bias || bias->rank() == 1), "a parameter is not a vector");
  const Type parameters = parameter_type(x, weight, bias, true);
  return {CONVPRIM_NORM_BATCH, sizes, channels_last, 1, epsilon, parameters, sum_type(x.type())};
}

void require_running_statistics(const Tensor& x, const Optional& mean, const Optional& variance) {
  serve_if(mean && variance, "a running statistic is missing");
  const Type type = parameter_type(x, mean, variance, true);
  require_array(mean, x.size(1), type, x);
  require_array(variance, x.size(1), type, x);
}

// The running statistics as a mean and an inverse deviation.
std::pair<Tensor, Tensor> fixed_statistics(const Tensor& x, const Optional& running_mean,
                                           const Optional& running_variance, double epsilon) {
  require_running_statistics(x, running_mean, running_variance);
  const Ints sizes = {x.size(1)};
  Tensor mean = Tensor::empty(sizes, sum_type(x.type()), x.device()), inverse = mean.new_empty(sizes);
  serve_if(epsilon > 0, "epsilon is not positive");
  // One launch gives both: with no weight the scale is the inverse deviation, and with no mean the shift is the bias.
  convprimBatchNormFold_t fold{x.size(1), epsilon, running_mean->data_type()};
  fold.bias = running_mean->data();
  fold.runningVariance = running_variance->data();
  fold.scale = inverse.mutable_data();
  fold.shift = mean.mutable_data();
  check(convprimFoldBatchNorms(handle_for(x), 1, &fold));
  return {std::move(mean), std::move(inverse)};
}

Three batch_norm(const Tensor& x, const Optional& weight, const Optional& bias, const Optional& running_mean,
                 const Optional& running_variance, bool training, double momentum, double epsilon) {
  const Norm norm(x, weight, bias, batch_form(x, weight, bias, epsilon));
  if (training) {
    if (running_mean || running_variance) require_running_statistics(x, running_mean, running_variance);
    return norm.forward({x.size(1)}, running_mean, running_variance, momentum);
  }
  auto [mean, inverse] = fixed_statistics(x, running_mean, running_variance, epsilon);
  Tensor y = norm.apply(mean, inverse);
  return {std::move(y), std::move(mean), std::move(inverse)};
}

Three batch_norm_backward(const Tensor& dy, const Tensor& x, const Optional& weight, const Optional& running_mean,
                          const Optional& running_variance, const Optional& saved_mean, const Optional& saved_inverse,
                          bool training, double epsilon, const Mask& wanted) {
  const Optional none;
  const Norm::Form form = batch_form(x, weight, none, epsilon);
  const Norm norm(x, weight, none, form);
  serve_if(!training || (saved_mean && saved_inverse), "a saved statistic is missing");
  const auto [mean, inverse] =
      training ? std::pair(*saved_mean, *saved_inverse) : fixed_statistics(x, running_mean, running_variance, epsilon);
  Three gradients = norm.backward(dy.packed(form.channels_last), mean, inverse, {x.size(1)}, wanted, !training);
  Tensor& dx = std::get<0>(gradients);
  if (x.on_gpu() && !training) dx = dx.packed(false);  // as PyTorch's own kernel gives it
  return gradients;
}

// PyTorch sends most batch norms of floats and halves here. In inference it saves nothing, and the last result is for
// cuDNN's own use.
std::tuple<Tensor, Tensor, Tensor, Tensor> cudnn_batch_norm(const Tensor& x, const Tensor& weight, const Optional& bias,
                                                            const Optional& running_mean,
                                                            const Optional& running_variance, bool training,
                                                            double momentum, double epsilon) {
  serve_if(weight && bias, "a parameter is missing");
  Tensor reserve = Tensor::empty({0}, Type::kByte, x.device());
  if (training) {
    auto [y, mean, inverse] = batch_norm(x, weight, bias, running_mean, running_variance, true, momentum, epsilon);
    return {std::move(y), std::move(mean), std::move(inverse), std::move(reserve)};
  }
  const Optional scale = weight;
  Norm::Form form = batch_form(x, scale, bias, epsilon);
  form.inverted = false;
  require_running_statistics(x, running_mean, running_variance);
  form.statistics = running_mean->type();
  Tensor y = Norm(x, scale, bias, form).apply(*running_mean, *running_variance);
  return {std::move(y), weight.new_empty({0}), weight.new_empty({0}), std::move(reserve)};
}

Three cudnn_batch_norm_backward(const Tensor& x, const Tensor& dy, const Tensor& weight, const Optional& running_mean,
                                const Optional& running_variance, const Optional& saved_mean,
                                const Optional& saved_inverse, double epsilon, const Tensor& /*reserve*/) {
  return batch_norm_backward(dy, x, weight, running_mean, running_variance, saved_mean, saved_inverse, true, epsilon,
                             {true, true, true});
}

// ---- Group norm ----

// Its statistics have the parameters' type, and only on the host may that be wider than the data's.
Norm::Form group_form(const Tensor& x, const Optional& weight, const Optional& bias, Ints sizes, int64_t groups,
                      double epsilon) {
  const bool channels_last = is_channels_last(x);
  serve_if(!channels_last || !x.on_gpu(), "x is not contiguous");
  serve_if(sizes[0] == x.size(0) && sizes[1] == x.size(1), "x has other sizes");
  serve_if((!weight || weight->rank() == 1) && (!bias || bias->rank() == 1), "a parameter is not a vector");
  const Type type = parameter_type(x, weight, bias, !x.on_gpu());
  return {CONVPRIM_NORM_GROUP, std::move(sizes), channels_last, groups, epsilon, type, type};
}

Three group_norm(const Tensor& x, const Optional& weight, const Optional& bias, int64_t images, int64_t channels,
                 int64_t pixels, int64_t groups, double epsilon) {
  serve_if(groups > 0 && groups <= channels, "the number of groups is out of range");
  const Norm norm(x, weight, bias, group_form(x, weight, bias, {images, channels, pixels}, groups, epsilon));
  return norm.forward({images, groups});
}

Three group_norm_backward(const Tensor& dy, const Tensor& x, const Tensor& mean, const Tensor& inverse,
                          const Optional& weight, int64_t images, int64_t channels, int64_t pixels, int64_t groups,
                          const Mask& wanted) {
  const Optional none;
  const Norm::Form form = group_form(x, weight, none, {images, channels, pixels}, groups, kUnusedEpsilon);
  return Norm(x, weight, none, form).backward(dy.packed(form.channels_last), mean, inverse, {channels}, wanted);
}

// ---- Layer norm ----

// With fewer elements, the way back to PyTorch costs more than it saves.
constexpr int64_t kLeastLargeNorm = 1 << 20;

// Whether a block's threads hold such a row in their registers, as one or two vectors each.
bool is_one_pass(Type type, int64_t width) {
  constexpr int64_t kVector = 16, kWarp = 32 * kVector, kBlock = 8 * kWarp;
  const int64_t bytes = width * (type == Type::kFloat ? 4 : 2);
  return type != Type::kDouble &&
         (bytes <= kBlock ? bytes % kVector == 0 : bytes <= 2 * kBlock && bytes % (2 * kWarp) == 0);
}

// x's rows are the pixels of one channels-last image. On a GPU the statistics are wide and the parameters never are.
Norm::Form layer_form(const Tensor& x, const Ints& shape, const Optional& weight, const Optional& bias,
                      double epsilon) {
  serve_if(!shape.empty() && int(shape.size()) <= x.rank() &&
               std::equal(shape.rbegin(), shape.rend(), x.sizes().rbegin()) && x.elements() > 0,
           "x is empty, or does not end with the normalised shape");
  serve_if((!weight || weight->sizes() == shape) && (!bias || bias->sizes() == shape), "a parameter has other sizes");
  int64_t width = 1;
  for (const int64_t size : shape) width *= size;
  serve_if(!x.on_gpu() || x.elements() < kLeastLargeNorm || is_one_pass(x.type(), width),
           "PyTorch is faster at rows of this width");
  const Type parameters = parameter_type(x, weight, bias, !x.on_gpu());
  const Type statistics = x.on_gpu() ? sum_type(x.type()) : parameters;
  return {CONVPRIM_NORM_LAYER, {1, width, x.elements() / width}, true, 1, epsilon, parameters, statistics};
}

Three layer_norm(const Tensor& input, const Ints& shape, const Optional& weight, const Optional& bias, double epsilon) {
  const Norm::Form form = layer_form(input, shape, weight, bias, epsilon);
  Ints statistics_sizes = input.sizes();
  std::fill(statistics_sizes.end() - int(shape.size()), statistics_sizes.end(), 1);
  const Tensor x = input.packed(false);
  return Norm(x, weight, bias, form).forward(statistics_sizes);
}

Three layer_norm_backward(const Tensor& dy, const Tensor& input, const Ints& shape, const Tensor& mean,
                          const Tensor& inverse, const Optional& weight, const Optional& bias, const Mask& wanted) {
  const Norm::Form form = layer_form(input, shape, weight, bias, kUnusedEpsilon);
  const Tensor x = input.packed(false);
  return Norm(x, weight, bias, form).backward(dy.packed(false), mean, inverse, shape, wanted);
}

const Replacement kReplacements[] = {
    replace<batch_norm>("native_batch_norm"),      replace<batch_norm_backward>("native_batch_norm_backward"),
    replace<cudnn_batch_norm>("cudnn_batch_norm"), replace<cudnn_batch_norm_backward>("cudnn_batch_norm_backward"),
    replace<group_norm>("native_group_norm"),      replace<group_norm_backward>("native_group_norm_backward"),
    replace<layer_norm>("native_layer_norm"),      replace<layer_norm_backward>("native_layer_norm_backward"),
};

}  // namespace
}  // namespace convprim::pytorch
