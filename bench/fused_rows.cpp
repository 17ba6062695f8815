// A forward convolution with bias and ReLU, and then either a residual or a max pool of two by two.
#include <algorithm>

#include "row.h"

namespace bench {
namespace {

constexpr int64_t kWindow = 2;
constexpr size_t kBias = 2, kResidual = 3;  // among the inputs, after x and w

struct FusedProblem {
  ConvolutionProblem convolution;
  bool pooled;

  Sizes output_dims() const {
    Sizes dims = convolution.layer.y;
    for (size_t axis = 2; pooled && axis < dims.size(); ++axis) dims[axis] /= kWindow;
    return dims;
  }
};

std::shared_ptr<convprimFusionDescriptor> make_fusion(const FusedProblem& problem) {
  const auto& [layer, configuration, pass] = problem.convolution;
  auto fusion = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  Sizes bias_dims(layer.y.size(), 1);
  bias_dims[1] = layer.y[1];
  check(convprimSetFusionBias(fusion.get(), make_tensor(bias_dims, configuration).get()));
  const auto relu = make_owned(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);
  check(convprimSetActivationDescriptor(relu.get(), CONVPRIM_ACTIVATION_RELU, 0));
  check(convprimSetFusionActivation(fusion.get(), relu.get()));
  if (problem.pooled) {
    const size_t rank = layer.stride.size();
    const Sizes window(rank, kWindow), zeros(rank, 0), ones(rank, 1);
    const auto pool = make_owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
    check(convprimSetPoolingDescriptor(pool.get(), CONVPRIM_POOLING_MAX, int(rank), window.data(), zeros.data(),
                                       zeros.data(), window.data(), ones.data(), 0));
    check(convprimSetFusionPooling(fusion.get(), pool.get()));
  } else {
    check(convprimSetFusionResidual(fusion.get(), make_tensor(layer.y, configuration).get()));
  }
  return fusion;
}

std::vector<Candidate> candidates(const FusedProblem& problem, convprimHandle_t handle, const Options& options) {
  const Layer& layer = problem.convolution.layer;
  const Configuration& configuration = problem.convolution.configuration;
  const Tensor x = make_tensor(layer.x, configuration), w = make_tensor(layer.w, configuration),
               y = make_tensor(problem.output_dims(), configuration);
  const auto fusion = make_fusion(problem);
  const auto results = query_fused(handle, CONVPRIM_PASS_FORWARD, x, w, make_convolution(layer, configuration),
                                   fusion.get(), y, options.workspace);
  return choose_candidates(results, options, [&](const convprimAlgorithmResult_t& result, bool forced) {
    const Convolution conv = make_convolution(layer, configuration);
    if (forced) check(convprimSetConvolutionKernel(conv.get(), result.kernel));
    auto run = [=, bytes = result.workspace, beta = problem.pooled ? 0 : 1](const Buffers& buffers) {
      check(convprimFusedConvolutionForward(handle, 1, x.get(), buffers.inputs[0], w.get(), buffers.inputs[1],
                                            conv.get(), CONVPRIM_ALGO_AUTO, buffers.workspace, bytes, fusion.get(),
                                            beta, buffers.inputs[kResidual], buffers.inputs[kBias], y.get(),
                                            buffers.output));
    };
    return Candidate{result.kernel, result.microseconds, result.workspace, run};
  });
}

Samples expected(const FusedProblem& problem, Device& device, const Buffers& buffers) {
  const auto& [layer, configuration, pass] = problem.convolution;
  const Reference reference = convolution_reference(problem.convolution, buffers);
  const Operand output = packed_operand(problem.output_dims(), configuration.layout);
  const int pooled_axes = problem.pooled ? int(layer.stride.size()) : 0, taps = 1 << pooled_axes;
  Samples samples;
  Sizes channels;
  std::vector<Index> unpooled;
  for (const Index& index : sample_indices(output, reference.terms() * taps)) {
    samples.offsets.push_back(output.offset(index));
    channels.push_back(index.at[1]);
    for (int tap = 0; tap < taps; ++tap) {
      int64_t* last_axis = &unpooled.emplace_back(index).at[CONVPRIM_MAX_RANK - 1];
      for (int axis = 0; axis < pooled_axes; ++axis) last_axis[-axis] = last_axis[-axis] * kWindow + (tap >> axis & 1);
    }
  }
  const std::vector<double> sums = device.evaluate(reference, unpooled);
  samples.values = device.gather(configuration.type, buffers.inputs[kBias], channels);
  const std::vector<double> residuals =
      problem.pooled ? std::vector<double>(channels.size())
                     : device.gather(configuration.type, buffers.inputs[kResidual], samples.offsets);
  for (size_t i = 0; i < channels.size(); ++i) {
    const double* window = &sums[i * taps];
    samples.values[i] = std::max(*std::max_element(window, window + taps) + samples.values[i] + residuals[i], 0.0);
  }
  return samples;
}

}  // namespace

Row fused_row(const Layer& layer, const Configuration& configuration, bool pooled) {
  const FusedProblem problem{{layer, configuration}, pooled};
  Row row = convolution_row(problem.convolution);
  row.baseline = std::make_shared<Row>(row);
  row.convolution.reset();
  row.pass = pooled ? "bias_relu_pool" : "residual_relu";
  row.input_elements.push_back(layer.y[1]);
  if (!pooled) row.input_elements.push_back(product(layer.y));
  row.output_elements = product(problem.output_dims());
  row.candidates = [problem](Device& device, const Options& options) {
    return candidates(problem, device.handle(), options);
  };
  row.expected = [problem](Device& device, const Buffers& buffers) { return expected(problem, device, buffers); };
  return row;
}

}  // namespace bench
