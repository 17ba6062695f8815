// The C API: norms.
#include "api/norm.h"

#include "core/solver.h"
#include "norm/pass.h"
#include "runtime/device.h"

namespace convprim {
namespace {

Tensor array_of(DataType type, int64_t count) {
  return Tensor{type, {1, count, 1, 1, 1}}.packed(Layout::kChannelsLast);
}

void require_fit(const Norm& norm, const TensorDescriptor& x, const char* x_name, bool is_training) {
  const Tensor& tensor = x.tensor;
  require(tensor.dims[kC] % norm.groups == 0, x_name, " has ", tensor.dims[kC], " channels, which the norm's ",
          norm.groups, " groups do not divide");
  if (norm.parameter_type != tensor.type &&
      (norm.parameter_type != DataType::kFloat || element_bytes(tensor.type) != 2)) {
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, "the norm's parameters are ", type_name(norm.parameter_type), ", but ", x_name,
         " is ", type_name(tensor.type), ", and that mix of types is not supported");
  }
  const bool is_batch = norm.mode == NormMode::kBatch;
  if (is_training && (is_batch || norm.mode == NormMode::kInstance) && NormSets(norm, tensor).size == 1) {
    fail(CONVPRIM_STATUS_BAD_PARAM, x_name, " is ", x.shape(), ", but ", is_batch ? "a batch" : "an instance",
         " norm needs more than one value for each channel to find its statistics");
  }
}

// Checks one call's arguments as they are named. The inputs must be named before the outputs.
class NormCall {
 public:
  NormCall(convprimHandle_t handle, convprimNormDescriptor_t descriptor, convprimTensorDescriptor_t x_descriptor,
           const void* x_data, bool is_training = false)
      : context(context_of(handle)),
        norm(*ready(descriptor, "norm").norm),
        x{ready(x_descriptor, "xDesc").tensor, x_data},
        scope_(context),
        shape_(*x_descriptor) {
    require_fit(norm, shape_, "x", is_training);
    add({"x", x.tensor, x.data}, Use::kTensorRead);
  }

  Context& context;
  const Norm& norm;
  const Input x;

  Input input(const char* name, const char* descriptor_name, convprimTensorDescriptor_t descriptor, const void* data,
              bool is_optional = false) {
    if (is_optional && descriptor == nullptr && data == nullptr) return {};
    add({name, like_x(name, descriptor_name, descriptor), data}, Use::kTensorRead);
    return {descriptor->tensor, data};
  }

  // It may be any input that has its strides, unless a later pass reads that input again.
  Output output(const char* name, const char* descriptor_name, convprimTensorDescriptor_t descriptor, void* data,
                bool is_optional = false) {
    if (is_optional && descriptor == nullptr && data == nullptr) return {};
    add({name, like_x(name, descriptor_name, descriptor), data}, Use::kTensorWritten);
    return {descriptor->tensor, data};
  }

  NormParameters parameters(const convprimNormParameters_t* given) {
    const NormParameters checked = checked_norm_parameters(norm, x.tensor, non_null(given, "parameters"));
    weight_and_bias(checked.weight, checked.bias);
    statistics(checked.mean, checked.variance, Use::kArrayRead);
    return checked;
  }

  void weight_and_bias(const void* weight, const void* bias) {
    per_channel("weight", weight, Use::kArrayRead);
    per_channel("bias", bias, Use::kArrayRead);
  }

  void written_statistics(void* mean, void* variance) { statistics(mean, variance, Use::kArrayWritten); }

  RunningStatistics running(const RunningStatistics& given) {
    const Tensor array = array_of(given.type, x.tensor.dims[kC]);
    add({"runningMean", array, given.mean}, Use::kArrayWritten);
    add({"runningVariance", array, given.variance}, Use::kArrayWritten);
    return given;
  }

  void sums(const void* data, bool is_written) {
    const Tensor array = array_of(sum_type(x.tensor.type), 2 * sets().images * x.tensor.dims[kC]);
    add({"sums", array, data}, is_written ? Use::kArrayWritten : Use::kArrayRead);
  }

  NormGradients gradients(const convprimNormGradients_t* given) {
    if (given == nullptr) return {};
    per_channel("gradients->weight", given->weight, Use::kArrayWritten);
    per_channel("gradients->bias", given->bias, Use::kArrayWritten);
    per_channel("gradients->inputSum", given->inputSum, Use::kArrayWritten);
    return {given->weight, given->bias, given->inputSum};
  }

  char* workspace(void* data, size_t bytes) {
    const size_t needed = workspace_bytes(context, norm, x.tensor);
    if (bytes < needed) {
      fail(CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "the norm needs a workspace of ", needed, " bytes, but bytes is ",
           bytes);
    }
    if (needed == 0) return nullptr;
    for (int i = 0; i < count_; ++i) check_workspace(data, bytes, {{seen_[i].name, seen_[i].tensor, seen_[i].data}});
    return static_cast<char*>(data) + -reinterpret_cast<uintptr_t>(data) % kWorkspaceAlignment;
  }

  void require_halves() const {
    require(!norm.is_per_pixel(), "norm is over the channels of each pixel, and its backward pass has no halves: ",
            "call convprimNormBackward");
  }

  static size_t workspace_bytes(const Context& context, const Norm& norm, const Tensor& x) {
    const size_t usable = norm_workspace(context.facts, norm, x);
    return usable == 0 ? 0 : usable + kWorkspaceAlignment;
  }

 private:
  enum class Use { kTensorRead, kTensorWritten, kArrayRead, kArrayWritten };
  struct Seen {
    const char* name;
    Tensor tensor;
    const void* data;
    Use use;
  };

  NormSets sets() const { return {norm, x.tensor}; }

  const Tensor& like_x(const char* name, const char* descriptor_name, convprimTensorDescriptor_t descriptor) const {
    require_dims(ready(descriptor, descriptor_name), name, shape_, "x is");
    require_type(*descriptor, name, shape_, "x");
    return descriptor->tensor;
  }

  void per_channel(const char* name, const void* data, Use use) {
    if (data != nullptr) add({name, array_of(norm.parameter_type, x.tensor.dims[kC]), data}, use);
  }

  void statistics(const void* mean, const void* variance, Use use) {
    const Tensor array = array_of(statistics_type(norm, x.tensor.type), sets().count);
    if (mean != nullptr || norm.mode != NormMode::kRms) add({"mean", array, mean}, use);
    add({"variance", array, variance}, use);
  }

  void add(const NamedTensor& operand, Use use) {
    check_pointer(operand);
    if (use == Use::kTensorWritten) check_no_overlap(operand.tensor, operand.name);
    for (int i = 0; i < count_ && (use == Use::kTensorWritten || use == Use::kArrayWritten); ++i) {
      const Seen& other = seen_[i];
      const NamedTensor earlier{other.name, other.tensor, other.data};
      if (other.data == operand.data && use == Use::kTensorWritten && other.use == Use::kTensorRead) {
        check_operands({earlier}, operand, true);
      } else {
        check_apart(operand, earlier);
      }
    }
    seen_[count_++] = {operand.name, operand.tensor, operand.data, use};
  }

  static constexpr int kMostOperands = 13;  // of convprimNormBackward
  const DeviceScope scope_;
  const TensorDescriptor& shape_;
  Seen seen_[kMostOperands];
  int count_ = 0;
};

constexpr bool kOptional = true;

}  // namespace

void require_norm_fits(const Norm& norm, const TensorDescriptor& x, const char* x_name, bool is_training) {
  if (norm.has_narrow_statistics || norm.has_inverted_variance)
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, "a fusion's norm must keep its statistics in their plain form");
  require_fit(norm, x, x_name, is_training);
}

NormParameters checked_norm_parameters(const Norm& norm, const Tensor& x, const convprimNormParameters_t& parameters) {
  const Tensor per_channel = array_of(norm.parameter_type, x.dims[kC]);
  const Tensor per_set = array_of(statistics_type(norm, x.type), NormSets(norm, x).count);
  if (parameters.weight != nullptr) check_pointer({"weight", per_channel, parameters.weight});
  if (parameters.bias != nullptr) check_pointer({"bias", per_channel, parameters.bias});
  if (norm.mode != NormMode::kRms) check_pointer({"mean", per_set, parameters.mean});
  check_pointer({"variance", per_set, parameters.variance});
  return {parameters.weight, parameters.bias, parameters.mean, parameters.variance};
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreateNormDescriptor(convprimNormDescriptor_t* norm) {
  return create_descriptor(norm, "norm");
}

convprimStatus_t convprimDestroyNormDescriptor(convprimNormDescriptor_t norm) { return destroy_descriptor(norm); }

convprimStatus_t convprimSetNormDescriptor(convprimNormDescriptor_t norm, convprimNormMode_t mode, int64_t groups,
                                           double epsilon, convprimDataType_t parameterType,
                                           convprimActivationDescriptor_t activation) {
  return guarded([&] {
    Norm checked{checked_enum<NormMode>(mode, CONVPRIM_NORM_RMS, "mode"),
                 checked_enum<DataType>(parameterType, CONVPRIM_DATA_BFLOAT16, "parameterType")};
    if (checked.mode == NormMode::kGroup) checked.groups = groups;
    require(checked.groups >= 1, "groups is ", groups, ", but must be at least 1");
    if (epsilon < 0 || !std::isfinite(epsilon))
      fail(CONVPRIM_STATUS_BAD_PARAM, "epsilon is ", std::to_string(epsilon), ", but must be finite and at least 0");
    checked.epsilon = epsilon;
    if (activation != nullptr) checked.activation = *ready(activation, "activation").activation;
    non_null(norm, "norm").norm = checked;
  });
}

convprimStatus_t convprimGetNormDescriptor(convprimNormDescriptor_t norm, convprimNormMode_t* mode, int64_t* groups,
                                           double* epsilon, convprimDataType_t* parameterType,
                                           convprimActivationDescriptor_t activation) {
  return guarded([&] {
    const Norm& own = *ready(norm, "norm").norm;
    give(mode, own.mode);
    give(groups, own.groups);
    give(epsilon, own.epsilon);
    give(parameterType, own.parameter_type);
    if (activation != nullptr) activation->activation = own.activation;
  });
}

convprimStatus_t convprimSetNormStatisticsForm(convprimNormDescriptor_t norm, int narrow, int inverted) {
  return guarded([&] {
    ready(norm, "norm");
    norm->norm->has_narrow_statistics = narrow != 0;
    norm->norm->has_inverted_variance = inverted != 0;
  });
}

convprimStatus_t convprimGetNormWorkspaceSize(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                              convprimTensorDescriptor_t xDesc, size_t* bytes) {
  return guarded([&] {
    const Norm& own = *ready(norm, "norm").norm;
    require_fit(own, ready(xDesc, "xDesc"), "x", false);
    non_null(bytes, "bytes") = NormCall::workspace_bytes(context_of(handle), own, xDesc->tensor);
  });
}

convprimStatus_t convprimNormForward(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                     convprimTensorDescriptor_t xDesc, const void* x, const void* weight,
                                     const void* bias, convprimTensorDescriptor_t zDesc, const void* z, void* workspace,
                                     size_t bytes, void* mean, void* variance, convprimTensorDescriptor_t yDesc,
                                     void* y) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x, true);
    call.weight_and_bias(weight, bias);
    const Input residual = call.input("z", "zDesc", zDesc, z, kOptional);
    if (mean != nullptr || variance != nullptr) call.written_statistics(mean, variance);
    const Output output = call.output("y", "yDesc", yDesc, y);
    const bool needs_workspace = !call.norm.is_per_pixel() || variance == nullptr;
    norm_forward(call.context, call.norm, {weight, bias, mean, variance}, call.x, residual,
                 needs_workspace ? call.workspace(workspace, bytes) : nullptr, output);
  });
}

convprimStatus_t convprimBatchNormTraining(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                           convprimTensorDescriptor_t xDesc, const void* x, const void* weight,
                                           const void* bias, convprimTensorDescriptor_t zDesc, const void* z,
                                           void* workspace, size_t bytes, void* mean, void* variance, double momentum,
                                           convprimDataType_t runningType, void* runningMean, void* runningVariance,
                                           convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x, true);
    require(call.norm.mode == NormMode::kBatch, "norm is not a batch norm, and has no running statistics");
    require(std::isfinite(momentum), "momentum is not finite");
    const auto type = checked_enum<DataType>(runningType, CONVPRIM_DATA_BFLOAT16, "runningType");
    if (sum_type(type) != sum_type(call.x.tensor.type)) {
      fail(CONVPRIM_STATUS_NOT_SUPPORTED, "runningType is ", type_name(type), ", but x is ",
           type_name(call.x.tensor.type), ", and that mix of types is not supported");
    }
    call.weight_and_bias(weight, bias);
    const Input residual = call.input("z", "zDesc", zDesc, z, kOptional);
    if (mean != nullptr || variance != nullptr) call.written_statistics(mean, variance);
    const RunningStatistics running = call.running({runningMean, runningVariance, type, momentum});
    const Output output = call.output("y", "yDesc", yDesc, y);
    norm_forward(call.context, call.norm, {weight, bias, mean, variance}, call.x, residual,
                 call.workspace(workspace, bytes), output, running);
  });
}

convprimStatus_t convprimNormStatistics(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                        convprimTensorDescriptor_t xDesc, const void* x, void* workspace, size_t bytes,
                                        void* mean, void* variance) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x);
    call.written_statistics(mean, variance);
    norm_statistics(call.context, call.norm, call.x, call.workspace(workspace, bytes), mean, variance);
  });
}

convprimStatus_t convprimNormApply(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                   const convprimNormParameters_t* parameters, convprimTensorDescriptor_t xDesc,
                                   const void* x, convprimTensorDescriptor_t zDesc, const void* z,
                                   convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x);
    const NormParameters arrays = call.parameters(parameters);
    const Input residual = call.input("z", "zDesc", zDesc, z, kOptional);
    norm_apply(call.context, call.norm, arrays, call.x, residual, call.output("y", "yDesc", yDesc, y));
  });
}

convprimStatus_t convprimNormBackward(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                      const convprimNormParameters_t* parameters, convprimTensorDescriptor_t dyDesc,
                                      const void* dy, convprimTensorDescriptor_t xDesc, const void* x,
                                      convprimTensorDescriptor_t savedDesc, const void* saved,
                                      convprimTensorDescriptor_t skipDesc, const void* skip, void* workspace,
                                      size_t bytes, convprimTensorDescriptor_t dzDesc, void* dz,
                                      convprimTensorDescriptor_t dxDesc, void* dx,
                                      const convprimNormGradients_t* gradients) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x);
    const NormParameters arrays = call.parameters(parameters);
    const Input gradient = call.input("dy", "dyDesc", dyDesc, dy);
    const Input kept = call.input("saved", "savedDesc", savedDesc, saved, kOptional);
    const Input skipped = call.input("skip", "skipDesc", skipDesc, skip, kOptional);
    const Output through = call.output("dz", "dzDesc", dzDesc, dz, kOptional);
    require(dz == nullptr || (dz != x && dz != skip), "dz and ", dz == x ? "x" : "skip",
            " are the same pointer, but it is read after dz is written");
    const Output output = call.output("dx", "dxDesc", dxDesc, dx);
    const NormGradients written = call.gradients(gradients);
    norm_backward(call.context, call.norm, arrays, gradient, call.x, kept, skipped, call.workspace(workspace, bytes),
                  through, output, written);
  });
}

convprimStatus_t convprimNormBackwardSums(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                          const convprimNormParameters_t* parameters, convprimTensorDescriptor_t dyDesc,
                                          const void* dy, convprimTensorDescriptor_t xDesc, const void* x,
                                          convprimTensorDescriptor_t savedDesc, const void* saved, void* workspace,
                                          size_t bytes, convprimTensorDescriptor_t dzDesc, void* dz, void* sums) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x);
    call.require_halves();
    const NormParameters arrays = call.parameters(parameters);
    const Input gradient = call.input("dy", "dyDesc", dyDesc, dy);
    const Input kept = call.input("saved", "savedDesc", savedDesc, saved, kOptional);
    const Output through = call.output("dz", "dzDesc", dzDesc, dz, kOptional);
    call.sums(sums, true);
    norm_backward_sums(call.context, call.norm, arrays, gradient, call.x, kept, call.workspace(workspace, bytes),
                       through, sums);
  });
}

convprimStatus_t convprimNormBackwardApply(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                           const convprimNormParameters_t* parameters, const void* sums, double count,
                                           convprimTensorDescriptor_t dyDesc, const void* dy,
                                           convprimTensorDescriptor_t xDesc, const void* x,
                                           convprimTensorDescriptor_t skipDesc, const void* skip, void* workspace,
                                           size_t bytes, convprimTensorDescriptor_t dxDesc, void* dx,
                                           const convprimNormGradients_t* gradients) {
  return guarded([&] {
    NormCall call(handle, norm, xDesc, x);
    call.require_halves();
    if (count != 0 && !(count >= 1))
      fail(CONVPRIM_STATUS_BAD_PARAM, "count is ", std::to_string(count), ", but must be 0 or at least 1");
    const NormParameters arrays = call.parameters(parameters);
    const bool wants_sums = gradients != nullptr && (gradients->weight != nullptr || gradients->bias != nullptr);
    if (wants_sums || !std::isinf(count)) call.sums(sums, false);
    const Input gradient = call.input("dy", "dyDesc", dyDesc, dy);
    const Input skipped = call.input("skip", "skipDesc", skipDesc, skip, kOptional);
    const Output output = call.output("dx", "dxDesc", dxDesc, dx);
    const NormGradients written = call.gradients(gradients);
    norm_backward_apply(call.context, call.norm, arrays, sums, count, gradient, call.x, skipped,
                        call.workspace(workspace, bytes), output, written);
  });
}
