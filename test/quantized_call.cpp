#include "quantized_call.h"

#include <cmath>

#include "harness/words.h"

namespace test {
namespace {

// A tensor with its quantization.
struct Quantized {
  DeviceTensor tensor;
  float scale = 1;
  int zero_point = 0;

  Values centred() const { return oracle::blend(1, tensor.written(), -zero_point, Values(tensor.dims(), 1)); }
};

class QuantizedCall {
 public:
  QuantizedCall(const Device& device, const Case& c, const Words& words)
      : device_(device),
        case_(c),
        words_(words),
        forward_(c.pass == kForward),
        input_(make("input", kInt8, forward_ ? c.x_dims() : c.y_dims(), forward_ ? c.x : c.y, 0.03F)),
        filter_(make("filter", input_.tensor.type() == kFp8 ? kFp8 : kInt8, c.w_dims(), c.w, 0.7F)),
        sums_(forward_ ? oracle::forward(c, input_.centred(), filter_.centred())
                       : oracle::backward_data(c, filter_.centred(), input_.centred())),
        // A few results saturate.
        output_(make("output", filter_.tensor.type(), sums_.dims, forward_ ? c.y : c.x,
                     float(sums_.largest() + 1) / 1e4F)) {
    const convprimDataType_t type = output_.tensor.type();
    if (c.z) residual_.emplace(make("residual", type, sums_.dims, *c.z, output_.scale * 0.3F));
    Dims dims(sums_.dims.size(), 1);
    dims[1] = sums_.channels();
    Values scales(dims), biases(dims);
    for (double& scale : scales.data) scale = 0.5 + std::abs(random_.normal());
    for (double& bias : biases.data) bias = random_.normal() * sums_.largest() * (c.bias ? 0.1 : 0.002);
    if (words.has("filter_scales")) filter_scales_.emplace(device, kFloat, scales);
    for (double& scale : scales.data) scale = random_.normal();
    if (words.has("scale")) scale_.emplace(device, kFloat, scales);
    ok(convprimSetFusionFilterScales(fusion_, int(filter_scales_.has_value())));
    if (c.has_bias()) bias_.emplace(device, c.bias ? kInt32 : kFloat, biases);
    if (words.has("largest")) largest_.emplace(device, kFloat, Dims{1, 1, 1});
    ok(convprimSetFusionScale(fusion_, scale_ ? scale_->descriptor() : nullptr));
    ok(convprimSetFusionBias(fusion_, bias_ ? bias_->descriptor() : nullptr));
    ok(convprimSetFusionResidual(fusion_, residual_ ? residual_->tensor.descriptor() : nullptr));
    ok(convprimSetFusionActivation(fusion_, c.activation.describe()));
    ok(convprimSetFusionLargestMagnitude(fusion_, int(largest_.has_value())));
    work_out_expected();
  }

  void check(const std::string& prefix, Coverage& coverage) {
    const auto conv = case_.describe();
    std::vector<convprimAlgorithmResult_t> kernels(400);
    int count = 0;
    ok(convprimListFusedKernels(device_, *case_.pass, x().descriptor(), filter_.tensor.descriptor(), conv, fusion_,
                                y().descriptor(), SIZE_MAX, int(kernels.size()), &count, kernels.data()));
    kernels.resize(count);
    for (const convprimAlgorithmResult_t& kernel : kernels) {
      if (kernel.status != CONVPRIM_STATUS_SUCCESS || !is_wanted(kernel.kernel, prefix)) continue;
      INFO("on " << kernel.kernel);
      ok(convprimSetConvolutionKernel(conv, kernel.kernel));
      output_.tensor.restore();
      if (largest_) largest_->restore();
      if (!run(conv)) continue;
      ++coverage.runs[kernel.kernel];
      CHECK(output_.tensor.mismatch(expected_, tolerance_) == "");
      if (largest_) CHECK(largest_->mismatch(Values({1, 1, 1}, expected_largest_), {0, tolerance_.relative}) == "");
    }
  }

 private:
  const DeviceTensor& x() const { return (forward_ ? input_ : output_).tensor; }
  const DeviceTensor& y() const { return (forward_ ? output_ : input_).tensor; }

  // Integers fill their range. fp8 has small integers, whose sums are exact too.
  Quantized make(const std::string& name, convprimDataType_t type, const Dims& dims, const Storage& storage,
                 float scale) {
    if (words_.has(name))
      type =
          convprimDataType_t(words_.choice(name, {"float", "", "half", "bfloat16", "int8", "uint8", "fp8", "int32"}));
    Values values = random_values(dims, Data::kIntegers, kFloat, random_);
    if (type == kInt8 || type == kUint8)
      for (double& value : values.data) value = double(random_.between(0, 255) - (type == kInt8 ? 128 : 0));
    Quantized made{DeviceTensor(device_, type, values, storage)};
    if (bytes_of(type) > 1) return made;
    made.scale = scale;
    made.zero_point = words_.has(name + "_zero") ? std::stoi(words_[name + "_zero"]) : 0;
    ok(convprimSetTensorQuantization(made.tensor.descriptor(), scale, made.zero_point));
    return made;
  }

  void work_out_expected() {
    expected_ = sums_;
    if (output_.tensor.type() == kInt32) return;
    const bool is_smooth = case_.activation.mode > CONVPRIM_ACTIVATION_CLIPPED_RELU;
    const float unit = is_smooth ? 1 : output_.scale;
    const auto alpha = float(case_.alpha * (double(input_.scale) * filter_.scale));
    const float beta = float(case_.beta * (residual_ ? residual_->scale : 1)) / unit;
    const Values ones({1, sums_.channels(), 1}, 1), filter_scales = filter_scales_ ? filter_scales_->written() : ones;
    const Values scales = scale_ ? scale_->written() : ones, biases = bias_ ? bias_->written() : Values();
    const Values residual = residual_ ? residual_->centred() : Values();
    for (size_t i = 0; i < expected_.data.size(); ++i) {
      const size_t channel = i % sums_.channels();
      const float multiplier = alpha * (float(filter_scales.data[channel]) * float(scales.data[channel])) / unit;
      const float bias = bias_ ? float(biases.data[channel]) : 0;
      float value = std::fma(float(sums_.data[i]) + (case_.bias ? bias : 0), multiplier, case_.bias ? 0 : bias / unit);
      if (residual_) value = std::fma(beta, float(residual.data[i]), value);
      expected_.data[i] = value;
    }
    Activation activation = case_.activation;
    if (activation.mode == CONVPRIM_ACTIVATION_CLIPPED_RELU) activation.parameter = float(activation.parameter) / unit;
    expected_ = oracle::activation_forward(activation, expected_);
    expected_largest_ = float(expected_.largest()) * unit;
    const bool is_integer = output_.tensor.type() == kInt8 || output_.tensor.type() == kUint8;
    for (double& value : expected_.data) {
      value = is_smooth ? value / output_.scale : double(float(value));
      value = (is_integer && !is_smooth ? std::nearbyint(value) : value) + output_.zero_point;
    }
    if (is_smooth) tolerance_ = {1e-5 * expected_.largest(), 1e-5};
  }

  // False if the kernel refuses pointers that are not aligned.
  bool run(convprimConvolutionDescriptor_t conv) const {
    convprimFusionData_t data{case_.alpha, case_.beta};
    data.scale = scale_ ? scale_->data() : nullptr;
    data.filterScales = filter_scales_ ? static_cast<const float*>(filter_scales_->data()) : nullptr;
    data.bias = bias_ ? bias_->data() : nullptr;
    data.z = residual_ ? residual_->tensor.data() : nullptr;
    data.largestMagnitude = largest_ ? static_cast<float*>(largest_->data()) : nullptr;
    const DeviceTensor& w = filter_.tensor;
    const auto form = convprimFilterForm_t(words_.has("prepared"));
    convprimPlan_t made = nullptr;
    ok(convprimCreatePlan(device_, *case_.pass, x().descriptor(), w.descriptor(), conv, fusion_, y().descriptor(),
                          CONVPRIM_ALGO_AUTO, SIZE_MAX, form, &made));
    const std::shared_ptr<convprimPlan> plan(made, convprimDestroyPlan);
    convprimAlgorithmResult_t kernel;
    size_t prepared_bytes = 0;
    ok(convprimGetPlan(made, &kernel, &prepared_bytes));
    const Buffer workspace(device_, kernel.workspace, 1), prepared(device_, prepared_bytes);
    workspace.fill_with_nan();
    prepared.fill_with_nan();
    if (form == CONVPRIM_FILTER_PREPARED) {
      ok(convprimPrepareFilter(device_, made, w.data(), workspace.data(), kernel.workspace, prepared.data()));
      ok(convprimRunFusedPlan(device_, made, input_.tensor.data(), prepared.data(), workspace.data(), kernel.workspace,
                              &data, output_.tensor.data()));
    } else {
      const convprimStatus_t status = convprimFusedConvolution(
          device_, *case_.pass, x().descriptor(), x().data(), w.descriptor(), w.data(), conv, CONVPRIM_ALGO_AUTO,
          workspace.data(), kernel.workspace, fusion_, &data, y().descriptor(), y().data());
      if (status != CONVPRIM_STATUS_SUCCESS && case_.x.shift + case_.w.shift + case_.y.shift > 0) return false;
      ok(status);
    }
    CHECK(workspace.damage() + prepared.damage() == "");
    return true;
  }

  Device device_;
  Case case_;
  Words words_;
  bool forward_;
  Random random_{1};
  Quantized input_, filter_;
  Values sums_;
  Quantized output_;
  std::optional<Quantized> residual_;
  std::optional<DeviceTensor> filter_scales_, scale_, bias_, largest_;
  Owned<convprimFusionDescriptor_t> fusion_{convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor};
  Values expected_;
  double expected_largest_ = 0;
  Tolerance tolerance_;
};

}  // namespace

Coverage check_quantized(const Device& device, const std::string& convolution, const std::string& words,
                         const std::string& prefix) {
  INFO(convolution << " with " << words);
  Coverage coverage;
  QuantizedCall(device, convolution, Words(words)).check(prefix, coverage);
  CHECK(coverage.count() > 0);
  return coverage;
}

}  // namespace test
