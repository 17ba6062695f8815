// A convolution with one more part of the fused call, beside the convolution alone. The norms' means and the biases are
// 0, and the variances 1, so that what each row must give follows from the plain reference.
#include <algorithm>
#include <cmath>

#include "row.h"

namespace bench {
namespace {

enum class Part { kStatistics, kNormGradient, kInputNorm, kUpsampled, kReflected, kClipped, kGelu, kResidual };
constexpr const char* kPartNames[] = {"statistics", "norm_gradient", "input_norm", "upsampled",
                                      "reflected",  "bias_relu6",    "bias_gelu",  "residual"};
constexpr size_t kThird = 2;  // among the inputs: the norm's, or the residual
constexpr double kCeiling = 6;
constexpr int64_t kFactor = 2;

struct PartProblem {
  ConvolutionProblem convolution;
  Part part;

  // Upsampling is along H and W, and the layer is the one on the large image.
  Sizes factors() const {
    Sizes factors(convolution.layer.stride.size(), part == Part::kUpsampled ? kFactor : 1);
    if (factors.size() == CONVPRIM_MAX_SPATIAL_RANK) factors[0] = 1;
    return factors;
  }
  Sizes x_dims() const {
    Sizes dims = convolution.layer.x;
    for (size_t axis = 2; axis < dims.size(); ++axis) dims[axis] /= factors()[axis - 2];
    return dims;
  }
  const Sizes& output_dims() const { return part == Part::kNormGradient ? convolution.layer.x : convolution.layer.y; }
};

auto make_relu() { return make_activation(CONVPRIM_ACTIVATION_RELU); }

std::shared_ptr<convprimFusionDescriptor> make_fusion(const PartProblem& problem) {
  const auto& [layer, configuration, pass] = problem.convolution;
  auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  const auto norm = make_owned(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  check(convprimSetNormDescriptor(norm.get(), CONVPRIM_NORM_BATCH, 1, 0, CONVPRIM_DATA_FLOAT, make_relu().get()));
  Sizes term_dims(layer.x.size(), 1);
  term_dims[1] = layer.x[1];
  const Tensor term = make_tensor(term_dims, {}), x = make_tensor(layer.x, configuration);
  switch (problem.part) {
    case Part::kStatistics:
      check(convprimSetFusionStatistics(fusion.get(), norm.get()));
      break;
    case Part::kNormGradient:
      check(convprimSetFusionNormGradient(fusion.get(), norm.get(), x.get(), nullptr));
      break;
    case Part::kInputNorm:
      check(convprimSetFusionInput(fusion.get(), term.get(), term.get(), make_relu().get()));
      break;
    case Part::kUpsampled:
      check(convprimSetFusionUpsampling(fusion.get(), int(layer.stride.size()), problem.factors().data()));
      break;
    case Part::kReflected:
      check(convprimSetFusionPaddingMode(fusion.get(), CONVPRIM_PADDING_REFLECT));
      break;
    case Part::kClipped:
    case Part::kGelu: {
      const auto activation = problem.part == Part::kGelu ? make_activation(CONVPRIM_ACTIVATION_GELU)
                                                          : make_activation(CONVPRIM_ACTIVATION_CLIPPED_RELU, kCeiling);
      term_dims[1] = layer.y[1];
      check(convprimSetFusionBias(fusion.get(), make_tensor(term_dims, {}).get()));
      check(convprimSetFusionActivation(fusion.get(), activation.get()));
      break;
    }
    case Part::kResidual:
      check(convprimSetFusionResidual(fusion.get(), make_tensor(layer.y, configuration).get()));
  }
  return fusion;
}

// `arrays` holds zeros, ones, and room for two results, each as long as `channels`.
convprimFusionData_t make_data(Part part, float* arrays, int64_t channels, const Buffers& buffers) {
  convprimFusionData_t data{1};
  float *const zeros = arrays, *const ones = zeros + channels, *const results = ones + channels;
  if (part == Part::kStatistics) {
    data.mean = results;
    data.variance = results + channels;
  } else if (part == Part::kNormGradient) {
    data.normInput = buffers.inputs[kThird];
    data.norm = {ones, zeros, zeros, ones};
    data.sums = results;
  } else if (part == Part::kInputNorm) {
    data.inputScale = ones;
    data.inputShift = zeros;
  } else if (part == Part::kClipped || part == Part::kGelu) {
    data.bias = zeros;
  } else if (part == Part::kResidual) {
    data.z = buffers.inputs[kThird];
    data.beta = 1;
  }
  return data;
}

std::vector<Candidate> candidates(const PartProblem& problem, Device& device, const Options& options) {
  const auto& [layer, configuration, pass] = problem.convolution;
  convprimHandle_t handle = device.handle();
  const Tensor x = make_tensor(problem.x_dims(), configuration), w = make_tensor(layer.w, configuration),
               y = make_tensor(layer.y, configuration);
  const auto fusion = make_fusion(problem);
  const auto results =
      query_fused(handle, pass, x, w, make_convolution(layer, configuration), fusion.get(), y, options.workspace);

  const int64_t channels = std::max(layer.x[1], layer.y[1]);
  std::vector<float> values(4 * channels);
  std::fill_n(values.begin() + channels, channels, 1.0F);
  const auto arrays = allocate(handle, values.size() * sizeof(float));
  check(convprimMemcpy(handle, arrays.get(), values.data(), values.size() * sizeof(float)));
  return choose_candidates(results, options, [&](const convprimAlgorithmResult_t& result, bool forced) {
    const Convolution conv = make_convolution(problem.convolution.layer, problem.convolution.configuration);
    if (forced) check(convprimSetConvolutionKernel(conv.get(), result.kernel));
    auto run = [=, part = problem.part, bytes = result.workspace](const Buffers& buffers) {
      const convprimFusionData_t data = make_data(part, static_cast<float*>(arrays.get()), channels, buffers);
      void *const first = const_cast<void*>(buffers.inputs[0]),
                  *const second =
                      const_cast<void*>(buffers.inputs[1]);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
      const bool backward = part == Part::kNormGradient;
      check(convprimFusedConvolution(handle, backward ? CONVPRIM_PASS_BACKWARD_DATA : CONVPRIM_PASS_FORWARD, x.get(),
                                     backward ? buffers.output : first, w.get(), backward ? first : second, conv.get(),
                                     CONVPRIM_ALGO_AUTO, buffers.workspace, bytes, fusion.get(), &data, y.get(),
                                     backward ? second : buffers.output));
    };
    return Candidate{result.kernel, result.microseconds, result.workspace, run};
  });
}

bool meets_padding(const Layer& layer, const Index& index) {
  for (size_t axis = 0; axis < layer.stride.size(); ++axis) {
    const int64_t first =
        index.at[CONVPRIM_MAX_RANK - layer.stride.size() + axis] * layer.stride[axis] - layer.pad_before[axis];
    if (first < 0 || first + (layer.w[2 + axis] - 1) * layer.dilation[axis] >= layer.x[2 + axis]) return true;
  }
  return false;
}

// The reference reads a copy of x', and knows only padding of zeros, so a reflected layer's border is left to the
// tests.
Samples expected(const PartProblem& problem, Device& device, Buffers buffers) {
  const Layer& layer = problem.convolution.layer;
  const Configuration& configuration = problem.convolution.configuration;
  const auto copy = allocate(device.handle(), product(layer.x) * element_bytes(configuration.type));
  const Tensor given = make_tensor(problem.x_dims(), configuration), x = make_tensor(layer.x, configuration);
  if (problem.part == Part::kInputNorm)
    check(convprimActivationForward(device.handle(), make_relu().get(), 1, x.get(), buffers.inputs[0], 0, x.get(),
                                    copy.get()));
  if (problem.part == Part::kUpsampled)
    check(convprimUpsampleForward(device.handle(), 1, given.get(), buffers.inputs[0], 0, x.get(), copy.get()));
  if (problem.part == Part::kInputNorm || problem.part == Part::kUpsampled) buffers.inputs[0] = copy.get();

  const Reference reference = convolution_reference(problem.convolution, buffers);
  const Operand output = packed_operand(problem.output_dims(), configuration.layout);
  std::vector<Index> indices = sample_indices(output, reference.terms());
  if (problem.part == Part::kReflected)
    indices.erase(
        std::remove_if(indices.begin(), indices.end(), [&](const Index& index) { return meets_padding(layer, index); }),
        indices.end());
  Samples samples{{}, device.evaluate(reference, indices)};
  for (const Index& index : indices) samples.offsets.push_back(output.offset(index));
  for (double& value : samples.values) {
    if (problem.part == Part::kClipped) value = std::clamp(value, 0.0, kCeiling);
    if (problem.part == Part::kGelu) value *= std::erfc(-value / std::sqrt(2.0)) / 2;
  }
  if (problem.part != Part::kNormGradient && problem.part != Part::kResidual) return samples;
  const std::vector<double> inputs = device.gather(configuration.type, buffers.inputs[kThird], samples.offsets);
  for (size_t i = 0; i < inputs.size(); ++i)
    samples.values[i] =
        problem.part == Part::kResidual ? samples.values[i] + inputs[i] : samples.values[i] * double(inputs[i] > 0);
  return samples;
}

bool applies(const PartProblem& problem) {
  const Layer& layer = problem.convolution.layer;
  const bool pads = product(layer.pad_after) + layer.pad_before.back() > 0,
             slides = product(layer.stride) * product(layer.dilation) == 1;
  if (problem.part == Part::kUpsampled)
    return problem.convolution.configuration.type != CONVPRIM_DATA_DOUBLE && pads && slides &&
           product(problem.x_dims()) * product(problem.factors()) == product(layer.x);
  for (size_t axis = 0; problem.part == Part::kReflected && axis < layer.stride.size(); ++axis)
    if (!pads || layer.x[2 + axis] <= 2 * std::max(layer.pad_before[axis], layer.pad_after[axis])) return false;
  return problem.convolution.configuration.type != CONVPRIM_DATA_DOUBLE;
}

}  // namespace

void add_part_rows(std::vector<Row>& rows, const Layer& layer, const Configuration& configuration) {
  for (size_t i = 0; i < std::size(kPartNames); ++i) {
    const bool backward = Part(i) == Part::kNormGradient;
    const PartProblem problem{{layer, configuration, backward ? CONVPRIM_PASS_BACKWARD_DATA : CONVPRIM_PASS_FORWARD},
                              Part(i)};
    if (!applies(problem)) continue;
    Row& row = rows.emplace_back(convolution_row(problem.convolution));
    row.baseline = std::make_shared<Row>(row);
    row.convolution.reset();
    row.pass = kPartNames[i];
    if (backward || Part(i) == Part::kResidual) {
      row.input_elements.push_back(product(problem.output_dims()));
    } else {
      row.input_elements[0] = product(problem.x_dims());
    }
    row.candidates = [problem](Device& device, const Options& options) { return candidates(problem, device, options); };
    row.expected = [problem](Device& device, const Buffers& buffers) { return expected(problem, device, buffers); };
  }
}

}  // namespace bench
