// The forward pass with a scale for each filter, a bias and a ReLU, on 8-bit copies of a row's tensors. The scales
// bring the results to the size of the inputs, and the biases are 0. Each row is checked against the plain sum of the
// values that its copies stand for, so its error is the rounding of the output alone.
#include <algorithm>
#include <map>

#include "row.h"

namespace bench {
namespace {

struct Format {
  const char* name;
  convprimDataType_t data, filter;
  double scale, tolerance;  // the scale suits a standard normal
};
constexpr std::array kFormats = {Format{"int8", CONVPRIM_DATA_INT8, CONVPRIM_DATA_INT8, 1.0 / 32, 0.03},
                                 Format{"uint8", CONVPRIM_DATA_UINT8, CONVPRIM_DATA_INT8, 1.0 / 32, 0.03},
                                 Format{"fp8", CONVPRIM_DATA_FP8_E4M3, CONVPRIM_DATA_FP8_E4M3, 1.0 / 32, 0.04}};

float filter_scale(const Layer& layer) { return float(std::sqrt(double(layer.w[0]) / double(product(layer.w)))); }

// x, w and y in a format, or as they are.
class Copies {
 public:
  Copies(convprimHandle_t handle, const ConvolutionProblem& problem, const Format* format)
      : handle_(handle), format_(format), dims_{problem.layer.x, problem.layer.w, problem.layer.y} {
    for (size_t i = 0; i < dims_.size(); ++i) {
      Configuration configuration = problem.configuration;
      real_.at(i) = own.at(i) = make_tensor(dims_.at(i), configuration);
      if (format == nullptr) continue;
      configuration.type = i == 1 ? format->filter : format->data;
      own.at(i) = make_tensor(dims_.at(i), configuration);
      check(convprimSetTensorQuantization(own.at(i).get(), format->scale, 0));
    }
  }

  // Each is made when it is first asked for.
  void* of(size_t tensor, const void* real) {
    if (format_ == nullptr) return const_cast<void*>(real);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
    std::shared_ptr<void>& copy = copies_[real];
    if (copy) return copy.get();
    copy = allocate(handle_, product(dims_.at(tensor)));
    if (tensor < 2)
      check(convprimTransformTensor(handle_, 1, real_.at(tensor).get(), real, 0, own.at(tensor).get(), copy.get()));
    return copy.get();
  }

  void decode(size_t tensor, const void* real, void* to) {
    check(convprimTransformTensor(handle_, 1, own.at(tensor).get(), of(tensor, real), 0, real_.at(tensor).get(), to));
  }

  std::array<Tensor, 3> own;

 private:
  convprimHandle_t handle_;
  const Format* format_;
  std::array<Sizes, 3> dims_;
  std::array<Tensor, 3> real_;
  std::map<const void*, std::shared_ptr<void>> copies_;
};

std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Format* format, Device& device,
                                  const Options& options) {
  const Layer& layer = problem.layer;
  convprimHandle_t handle = device.handle();
  const auto copies = std::make_shared<Copies>(handle, problem, format);
  const auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  const int64_t filters = layer.y[1];
  Sizes term_dims(layer.y.size(), 1);
  term_dims[1] = filters;
  check(format != nullptr ? convprimSetFusionFilterScales(fusion.get(), 1)
                          : convprimSetFusionScale(fusion.get(), make_tensor(term_dims, {}).get()));
  check(convprimSetFusionBias(fusion.get(), make_tensor(term_dims, {}).get()));
  check(convprimSetFusionActivation(fusion.get(), make_activation(CONVPRIM_ACTIVATION_RELU).get()));
  std::vector<float> values(2 * filters);
  std::fill_n(values.begin(), filters, filter_scale(layer));
  const auto terms = allocate(handle, values.size() * sizeof(float));
  check(convprimMemcpy(handle, terms.get(), values.data(), values.size() * sizeof(float)));

  const auto results =
      query_fused(handle, CONVPRIM_PASS_FORWARD, copies->own[0], copies->own[1],
                  make_convolution(layer, problem.configuration), fusion.get(), copies->own[2], options.workspace);
  return choose_candidates(results, options, [&](const convprimAlgorithmResult_t& result, bool forced) {
    const Convolution conv = make_convolution(layer, problem.configuration);
    if (forced) check(convprimSetConvolutionKernel(conv.get(), result.kernel));
    Candidate candidate{result.kernel, result.microseconds, result.workspace};
    candidate.run = [=, bytes = result.workspace](const Buffers& buffers) {
      convprimFusionData_t data{1};
      data.scale = format == nullptr ? terms.get() : nullptr;
      data.filterScales = format != nullptr ? static_cast<const float*>(terms.get()) : nullptr;
      data.bias = static_cast<const float*>(terms.get()) + filters;
      const auto& [x, w, y] = copies->own;
      check(convprimFusedConvolution(handle, CONVPRIM_PASS_FORWARD, x.get(), copies->of(0, buffers.inputs[0]), w.get(),
                                     copies->of(1, buffers.inputs[1]), conv.get(), CONVPRIM_ALGO_AUTO,
                                     buffers.workspace, bytes, fusion.get(), &data, y.get(),
                                     copies->of(2, buffers.output)));
    };
    candidate.prepare = candidate.run;
    if (format != nullptr)
      candidate.decode = [copies](const Buffers& buffers) { copies->decode(2, buffers.output, buffers.output); };
    return candidate;
  });
}

Samples expected(const Row& plain, const Format* format, Device& device, Buffers buffers) {
  const ConvolutionProblem& problem = *plain.convolution;
  Copies copies(device.handle(), problem, format);
  std::array<std::shared_ptr<void>, 2> rounded;
  for (size_t i = 0; i < rounded.size() && format != nullptr; ++i) {
    rounded.at(i) = allocate(device.handle(), plain.input_elements[i] * element_bytes(problem.configuration.type));
    copies.decode(i, buffers.inputs.at(i), rounded.at(i).get());
    buffers.inputs.at(i) = rounded.at(i).get();
  }
  Samples samples = plain.expected(device, buffers);
  const double most = format == nullptr                     ? INFINITY
                      : format->data == CONVPRIM_DATA_INT8  ? INT8_MAX * format->scale
                      : format->data == CONVPRIM_DATA_UINT8 ? UINT8_MAX * format->scale
                                                            : 448 * format->scale;
  for (double& value : samples.values) value = std::clamp(value * filter_scale(problem.layer), 0.0, most);
  return samples;
}

Row make_row(const Row& plain, const Format* format) {
  Row row = plain;
  row.convolution.reset();
  row.candidates = [problem = *plain.convolution, format](Device& device, const Options& options) {
    return candidates(problem, format, device, options);
  };
  row.expected = [plain, format](Device& device, const Buffers& buffers) {
    return expected(plain, format, device, buffers);
  };
  return row;
}

}  // namespace

Row quantized_row(const Layer& layer, const Configuration& configuration, convprimDataType_t type) {
  const Format& format = kFormats.at(type - CONVPRIM_DATA_INT8);
  const Row plain = convolution_row({layer, configuration, CONVPRIM_PASS_FORWARD});
  Row row = make_row(plain, &format);
  row.pass = format.name;
  row.tolerance = format.tolerance;
  row.quantized = {*plain.convolution, format.data, format.filter, format.scale, filter_scale(layer)};
  row.baseline = std::make_shared<Row>(make_row(plain, nullptr));
  return row;
}

void add_quantized_rows(std::vector<Row>& rows, const Layer& layer, const Configuration& configuration) {
  if (configuration.type == CONVPRIM_DATA_DOUBLE || configuration.math != CONVPRIM_MATH_DEFAULT) return;
  for (const Format& format : kFormats) rows.push_back(quantized_row(layer, configuration, format.data));
}

}  // namespace bench
