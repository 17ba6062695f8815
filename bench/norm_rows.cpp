// Norms with their activations, as networks have them. The floor counts every pass over memory that a call needs.
#include <algorithm>

#include "row.h"

namespace bench {
namespace {

constexpr double kEpsilon = 1e-5;
constexpr int64_t kGroups = 32;
enum Input { kX, kWeight, kBias, kOther };  // the other is dy, or z

struct NormLayer {
  const char* name;
  convprimNormMode_t mode;
  Sizes dims;
  convprimActivationMode_t activation = CONVPRIM_ACTIVATION_IDENTITY;

  bool is_per_pixel() const { return mode == CONVPRIM_NORM_LAYER; }
  int64_t sets() const {
    if (is_per_pixel()) return product(dims) / dims[1];
    return mode == CONVPRIM_NORM_BATCH ? dims[1] : dims[0] * kGroups;
  }
  // The activation is x times this.
  double gate(double x) const {
    if (activation == CONVPRIM_ACTIVATION_SILU) return 1 / (1 + std::exp(-x));
    return activation == CONVPRIM_ACTIVATION_IDENTITY || x > 0 ? 1 : 0;
  }
  double slope(double x) const {
    return gate(x) * (activation == CONVPRIM_ACTIVATION_SILU ? 1 + x * (1 - gate(x)) : 1);
  }
};

struct NormPass {
  const char* name;
  bool is_backward, is_whole, has_residual;  // a pass that is not whole is the second half, as after a fused call
};
constexpr NormPass kPasses[] = {{"norm", false, true, false},
                                {"norm_backward", true, true, false},
                                {"apply", false, false, false},
                                {"apply_residual", false, false, true},
                                {"apply_backward", true, false, false}};

// The outputs of the last set of values that share their statistics, and of no other, since it may be millions.
Samples expected(const NormLayer& layer, const NormPass& pass, const Configuration& configuration, Device& device,
                 const Buffers& buffers) {
  const Operand tensor = packed_operand(layer.dims, configuration.layout);
  const int64_t images = layer.dims[0], all = layer.dims[1], width = layer.dims[3], pixels = layer.dims[2] * width;
  const int64_t group = layer.is_per_pixel() ? all : layer.mode == CONVPRIM_NORM_GROUP ? all / kGroups : 1;
  Sizes offsets, channels(group);
  for (int64_t i = 0; i < group; ++i) channels[i] = all - group + i;
  for (int64_t image = layer.mode == CONVPRIM_NORM_BATCH ? 0 : images - 1; image < images; ++image)
    for (int64_t pixel = layer.is_per_pixel() ? pixels - 1 : 0; pixel < pixels; ++pixel)
      for (const int64_t channel : channels)
        offsets.push_back(tensor.offset({{image, channel, 0, pixel / width, pixel % width}}));
  auto read = [&](Input input, const Sizes& at) {
    return gather_all(device, configuration.type, buffers.inputs.at(input), at);
  };
  const std::vector<double> x = read(kX, offsets), weight = read(kWeight, channels), bias = read(kBias, channels);
  const std::vector<double> other =
      pass.is_backward || pass.has_residual ? read(kOther, offsets) : std::vector<double>(x.size());
  auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (size_t i = 0; i < x.size(); ++i) sum += term(i);
    return sum / double(x.size());
  };
  const double mean = mean_of([&](size_t i) { return x[i]; });
  const double deviation = std::sqrt(mean_of([&](size_t i) { return (x[i] - mean) * (x[i] - mean); }) + kEpsilon);
  auto normalised = [&](size_t i) { return (x[i] - mean) / deviation; };
  auto affine = [&](size_t i) { return weight[i % group] * normalised(i) + bias[i % group]; };
  auto gradient = [&](size_t i) { return weight[i % group] * other[i] * layer.slope(affine(i)); };
  const double mean_gradient = pass.is_backward ? mean_of(gradient) : 0;
  const double mean_product = pass.is_backward ? mean_of([&](size_t i) { return gradient(i) * normalised(i); }) : 0;
  Samples samples;
  constexpr size_t kMostSamples = 2048;
  for (size_t i = 0; i < x.size(); i += x.size() / kMostSamples | 1) {
    const double input = affine(i) + other[i];
    samples.offsets.push_back(offsets[i]);
    samples.values.push_back(pass.is_backward ? (gradient(i) - mean_gradient - normalised(i) * mean_product) / deviation
                                              : input * layer.gate(input));
  }
  return samples;
}

// The small arrays lie after the library's workspace, once for each set of tensors.
class NormCalls {
 public:
  NormCalls(convprimHandle_t handle, const NormLayer& layer, const Configuration& configuration)
      : handle_(handle),
        tensor_(make_tensor(layer.dims, configuration)),
        array_bytes_(2 * sizeof(double) *
                     std::max(layer.sets(), layer.is_per_pixel() ? layer.dims[1] : layer.dims[0] * layer.dims[1])) {
    const auto activation = make_owned(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);
    check(convprimSetActivationDescriptor(activation.get(), layer.activation, 0));
    check(convprimSetNormDescriptor(norm_.get(), layer.mode, kGroups, kEpsilon, configuration.type, activation.get()));
    check(convprimGetNormWorkspaceSize(handle, norm_.get(), tensor_.get(), &bytes_));
  }

  size_t workspace() const { return bytes_ + kMostSets * kArrays * array_bytes_; }

  void prepare(const NormPass& pass, const Buffers& b) {
    sets_.push_back(b.output);
    check(convprimNormStatistics(handle_, norm_.get(), tensor_.get(), b.inputs[kX], b.workspace, bytes_,
                                 array(b, kMean), array(b, kVariance)));
    if (!pass.is_backward || pass.is_whole) return;
    const convprimNormParameters_t arrays = parameters(b);
    check(convprimNormBackwardSums(handle_, norm_.get(), &arrays, tensor_.get(), b.inputs[kOther], tensor_.get(),
                                   b.inputs[kX], nullptr, nullptr, b.workspace, bytes_, nullptr, nullptr,
                                   array(b, kSums)));
  }

  convprimStatus_t run(const NormPass& pass, const Buffers& b) const {
    const convprimNormParameters_t arrays = parameters(b);
    const convprimNormGradients_t gradients{array(b, kWeightGradient), array(b, kBiasGradient)};
    convprimTensorDescriptor_t all = tensor_.get();
    const void *x = b.inputs[kX], *other = b.inputs[kOther];
    if (!pass.is_backward && pass.is_whole)
      return convprimNormForward(handle_, norm_.get(), all, x, arrays.weight, arrays.bias, nullptr, nullptr,
                                 b.workspace, bytes_, array(b, kMean), array(b, kVariance), all, b.output);
    if (!pass.is_backward)
      return convprimNormApply(handle_, norm_.get(), &arrays, all, x, pass.has_residual ? all : nullptr, other, all,
                               b.output);
    if (pass.is_whole)
      return convprimNormBackward(handle_, norm_.get(), &arrays, all, other, all, x, nullptr, nullptr, nullptr, nullptr,
                                  b.workspace, bytes_, nullptr, nullptr, all, b.output, &gradients);
    return convprimNormBackwardApply(handle_, norm_.get(), &arrays, array(b, kSums), 0, all, other, all, x, nullptr,
                                     nullptr, b.workspace, bytes_, all, b.output, &gradients);
  }

 private:
  enum Array { kMean, kVariance, kSums, kWeightGradient, kBiasGradient, kArrays };

  void* array(const Buffers& b, Array which) const {
    const auto set = std::find(sets_.begin(), sets_.end(), b.output) - sets_.begin();
    return static_cast<char*>(b.workspace) + bytes_ + (set * kArrays + which) * array_bytes_;
  }
  convprimNormParameters_t parameters(const Buffers& b) const {
    return {b.inputs[kWeight], b.inputs[kBias], array(b, kMean), array(b, kVariance)};
  }

  convprimHandle_t handle_;
  Tensor tensor_;
  std::shared_ptr<convprimNormDescriptor> norm_ =
      make_owned(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  size_t array_bytes_, bytes_ = 0;
  std::vector<const void*> sets_;  // their outputs
};

Row norm_row(const NormLayer& layer, const NormPass& pass, const Configuration& configuration) {
  Row row{"norm", layer.name, pass.name, configuration};
  row.usual_configuration = configuration.type == CONVPRIM_DATA_BFLOAT16 || configuration.type == CONVPRIM_DATA_FLOAT;
  row.output_elements = product(layer.dims);
  row.output_type = configuration.type;
  row.input_elements = {row.output_elements, layer.dims[1], layer.dims[1]};
  if (pass.is_backward || pass.has_residual) row.input_elements.push_back(row.output_elements);
  if (pass.is_whole && !layer.is_per_pixel())
    row.reread_bytes =
        double((pass.is_backward ? 2 : 1) * row.output_elements) * double(element_bytes(configuration.type));
  row.candidates = [=](Device& device, const Options& /*options*/) {
    const auto calls = std::make_shared<NormCalls>(device.handle(), layer, configuration);
    return std::vector<Candidate>{{"-", NAN, calls->workspace(), [=](const Buffers& b) { check(calls->run(pass, b)); },
                                   [=](const Buffers& b) { calls->prepare(pass, b); }}};
  };
  row.expected = [=](Device& device, const Buffers& buffers) {
    return expected(layer, pass, configuration, device, buffers);
  };
  return row;
}

}  // namespace

void add_norm_rows(std::vector<Row>& rows, int64_t batch) {
  constexpr convprimActivationMode_t kRelu = CONVPRIM_ACTIVATION_RELU, kSilu = CONVPRIM_ACTIVATION_SILU;
  NormLayer layers[] = {{"batch_256x56x56", CONVPRIM_NORM_BATCH, {128, 256, 56, 56}, kRelu},
                        {"batch_144x56x56", CONVPRIM_NORM_BATCH, {128, 144, 56, 56}, kRelu},
                        {"batch_16x112x112", CONVPRIM_NORM_BATCH, {128, 16, 112, 112}},
                        {"batch_1024x14x14", CONVPRIM_NORM_BATCH, {128, 1024, 14, 14}, kRelu},
                        {"batch_2048x7x7", CONVPRIM_NORM_BATCH, {128, 2048, 7, 7}, kRelu},
                        {"group_128x512x512", CONVPRIM_NORM_GROUP, {2, 128, 512, 512}, kSilu},
                        {"group_512x64x64", CONVPRIM_NORM_GROUP, {8, 512, 64, 64}, kSilu},
                        {"layer_96x56x56", CONVPRIM_NORM_LAYER, {128, 96, 56, 56}},
                        {"layer_384x14x14", CONVPRIM_NORM_LAYER, {256, 384, 14, 14}}};
  for (NormLayer& layer : layers) {
    if (batch > 0) layer.dims[0] = batch;
    for (const Configuration& configuration : configurations())
      for (const NormPass& pass : kPasses)
        if (configuration.math == CONVPRIM_MATH_DEFAULT && (pass.is_whole || !layer.is_per_pixel()))
          rows.push_back(norm_row(layer, pass, configuration));
  }
}

}  // namespace bench
