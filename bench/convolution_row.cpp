#include <algorithm>

#include "row.h"

namespace bench {
namespace {

const Sizes& output_dims(const ConvolutionProblem& problem) {
  const Layer& layer = problem.layer;
  return problem.pass == CONVPRIM_PASS_FORWARD         ? layer.y
         : problem.pass == CONVPRIM_PASS_BACKWARD_DATA ? layer.x
                                                       : layer.w;
}

Index spatial_index(const Sizes& sizes, int64_t otherwise) {
  Index index{};
  std::fill(std::begin(index.at), std::end(index.at), otherwise);
  std::copy_backward(sizes.begin(), sizes.end(), std::end(index.at));
  return index;
}

std::vector<Candidate> candidates(const ConvolutionProblem& problem, Device& device, const Options& options) {
  const auto results = query(convprimListConvolutionKernels, device.handle(), problem.layer, problem.configuration,
                             problem.pass, options.workspace);
  return choose_candidates(results, options, [&](const convprimAlgorithmResult_t& result, bool forced) {
    return convolution_candidate(device.handle(), problem, result, forced);
  });
}

Samples expected(const ConvolutionProblem& problem, Device& device, const Buffers& buffers) {
  const Reference reference = convolution_reference(problem, buffers);
  const Operand output = packed_operand(output_dims(problem), problem.configuration.layout);
  const std::vector<Index> indices = sample_indices(output, reference.terms());
  Samples samples{{}, device.evaluate(reference, indices)};
  for (const Index& index : indices) samples.offsets.push_back(output.offset(index));
  return samples;
}

}  // namespace

std::vector<Candidate> choose_candidates(const std::vector<convprimAlgorithmResult_t>& results, const Options& options,
                                         const MakeCandidate& make) {
  const bool filtered = !options.backends.empty() || !options.kernels.empty();
  if (!filtered && results[0].status != CONVPRIM_STATUS_SUCCESS) throw std::runtime_error(results[0].reason);
  std::vector<Candidate> list;
  for (const convprimAlgorithmResult_t& result : results) {
    if (result.status != CONVPRIM_STATUS_SUCCESS) continue;
    if (!options.backends.empty() && !matches(options.backends, kAlgorithmNames.at(result.algorithm))) continue;
    if (!options.kernels.empty() && !matches(options.kernels, result.kernel, "*")) continue;
    if (options.slowest > 0 && result.microseconds > options.slowest) break;
    if (!list.empty() && (!options.all_kernels || result.microseconds > options.hopeless * list[0].estimate)) break;
    list.push_back(make(result, filtered || !list.empty()));
  }
  return list;
}

Candidate convolution_candidate(convprimHandle_t handle, const ConvolutionProblem& problem,
                                const convprimAlgorithmResult_t& result, bool forced) {
  const auto& [layer, configuration, pass] = problem;
  const Convolution conv = make_convolution(layer, configuration);
  if (forced) check(convprimSetConvolutionKernel(conv.get(), result.kernel));
  auto run = [handle, conv, pass = pass, bytes = result.workspace, x = make_tensor(layer.x, configuration),
              w = make_tensor(layer.w, configuration),
              y = make_tensor(layer.y, configuration)](const Buffers& buffers) {
    auto call = [&](auto function, const Tensor& first, const Tensor& second, const Tensor& output) {
      check(function(handle, 1, first.get(), buffers.inputs[0], second.get(), buffers.inputs[1], conv.get(),
                     CONVPRIM_ALGO_AUTO, buffers.workspace, bytes, 0, output.get(), buffers.output));
    };
    if (pass == CONVPRIM_PASS_FORWARD) call(convprimConvolutionForward, x, w, y);
    if (pass == CONVPRIM_PASS_BACKWARD_DATA) call(convprimConvolutionBackwardData, w, y, x);
    if (pass == CONVPRIM_PASS_BACKWARD_FILTER) call(convprimConvolutionBackwardFilter, x, y, w);
  };
  return {result.kernel, result.microseconds, result.workspace, run};
}

Reference convolution_reference(const ConvolutionProblem& problem, const Buffers& buffers) {
  const auto& [layer, configuration, pass] = problem;
  return {configuration.type,
          pass,
          packed_operand(layer.x, configuration.layout),
          packed_operand(layer.w, configuration.layout),
          packed_operand(layer.y, configuration.layout),
          spatial_index(layer.stride, 1),
          spatial_index(layer.pad_before, 0),
          spatial_index(layer.dilation, 1),
          layer.w[0] / layer.groups,
          layer.flipped,
          {buffers.inputs[0], buffers.inputs[1]}};
}

Row convolution_row(const ConvolutionProblem& problem) {
  const auto& [layer, configuration, pass] = problem;
  Row row{layer.family, layer.name, kPassNames.at(pass), configuration};
  row.input_elements = {product(pass == CONVPRIM_PASS_BACKWARD_DATA ? layer.w : layer.x),
                        product(pass == CONVPRIM_PASS_FORWARD ? layer.w : layer.y)};
  row.output_elements = product(output_dims(problem));
  row.output_type = configuration.type;
  row.operations = layer.operations();
  row.convolution = problem;
  row.candidates = [problem](Device& device, const Options& options) { return candidates(problem, device, options); };
  row.expected = [problem](Device& device, const Buffers& buffers) { return expected(problem, device, buffers); };
  return row;
}

}  // namespace bench
