#include "parts.h"

#include <algorithm>

namespace cli {
namespace {

using bench::check;
using bench::make_activation;
using bench::make_owned;
using bench::make_tensor;
using bench::Sizes;

// The padding modes and the activations follow these, in the order of the C API's values, from 1.
enum Part : size_t {
  kInputNorm,
  kUpsample,
  kScale,
  kBias,
  kResidual,
  kPreactivation,
  kPool,
  kStatistics,
  kGradient,
  kNormGradient,
  kFirstPadding,
  kFirstActivation = kFirstPadding + CONVPRIM_PADDING_SYMMETRIC,
};

const bench::Names& part_names() {
  static const bench::Names names = {{"input_norm"},
                                     {"upsample"},
                                     {"scale"},
                                     {"bias"},
                                     {"residual"},
                                     {"preactivation"},
                                     {"pool"},
                                     {"statistics"},
                                     {"gradient"},
                                     {"norm_gradient"},
                                     {"reflect"},
                                     {"replicate"},
                                     {"circular"},
                                     {"symmetric"},
                                     {"relu"},
                                     {"leaky_relu"},
                                     {"clipped_relu", "relu6"},
                                     {"sigmoid"},
                                     {"tanh"},
                                     {"elu"},
                                     {"silu", "swish"},
                                     {"gelu"},
                                     {"gelu_tanh"},
                                     {"hardsigmoid"},
                                     {"hardswish"},
                                     {"mish"}};
  return names;
}

// One value for each of a tensor's channels, in the type of the sums.
bench::Tensor term_for(const Sizes& dims, bench::Configuration configuration) {
  Sizes sizes(dims.size(), 1);
  sizes[1] = dims[1];
  if (configuration.type != CONVPRIM_DATA_DOUBLE) configuration.type = CONVPRIM_DATA_FLOAT;
  return make_tensor(sizes, configuration);
}

// Upsampling and pooling leave a volume's depth alone.
Sizes twos_for(const bench::Layer& layer) {
  Sizes factors(layer.stride.size(), 2);
  if (factors.size() == CONVPRIM_MAX_SPATIAL_RANK) factors[0] = 1;
  return factors;
}

Sizes before_upsampling(const bench::Layer& layer) {
  Sizes dims = layer.x;
  for (size_t axis = 2; axis < dims.size(); ++axis) {
    const int64_t factor = twos_for(layer)[axis - 2];
    if (dims[axis] % factor != 0) throw std::runtime_error("the input is the upsampled one, so its sizes must be even");
    dims[axis] /= factor;
  }
  return dims;
}

}  // namespace

Parts::Parts(const std::vector<std::string>& words) {
  for (const std::string& word : words)
    if (const size_t part = bench::choose(word, part_names()); !has(part)) chosen_.push_back(part);
  auto count = [&](size_t first, size_t end) {
    return std::count_if(chosen_.begin(), chosen_.end(), [&](size_t part) { return part >= first && part < end; });
  };
  if (count(kFirstPadding, kFirstActivation) > 1) throw std::runtime_error("a call has one padding mode");
  if (count(kFirstActivation, SIZE_MAX) > 1) throw std::runtime_error("a call has one activation");
  if (has(kGradient) && count(kFirstActivation, SIZE_MAX) == 0)
    throw std::runtime_error("name the activation whose gradient it is too, as in gradient,relu");
}

bool Parts::has(size_t part) const { return std::count(chosen_.begin(), chosen_.end(), part) > 0; }

std::vector<std::string> Parts::names() const {
  std::vector<std::string> names(chosen_.size());
  std::transform(chosen_.begin(), chosen_.end(), names.begin(), [](size_t part) { return part_names()[part][0]; });
  return names;
}

std::vector<convprimAlgorithmResult_t> Parts::list_kernels(convprimHandle_t handle, const Task& task) const {
  const auto& [layer, configuration, pass] = task.problem;
  const bool transposed = pass == CONVPRIM_PASS_BACKWARD_DATA;
  const Sizes twos = twos_for(layer), x_dims = has(kUpsample) ? before_upsampling(layer) : layer.x;
  Descriptors given(task);
  if (has(kUpsample)) given.x = make_tensor(x_dims, configuration);
  const bench::Tensor output = transposed ? given.x : given.y;
  const bench::Tensor input_term = term_for(transposed ? layer.y : layer.x, configuration),
                      term = term_for(transposed ? layer.x : layer.y, configuration);

  const auto owner = make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  convprimFusionDescriptor_t fusion = owner.get();
  std::shared_ptr<convprimActivationDescriptor> activation;
  for (const size_t part : chosen_) {
    if (part >= kFirstActivation) {
      // A query depends on no activation's parameter.
      activation = make_activation(convprimActivationMode_t(part - kFirstActivation + 1), 0.5);
    } else if (part >= kFirstPadding) {
      check(convprimSetFusionPaddingMode(fusion, convprimPaddingMode_t(part - kFirstPadding + 1)));
    }
  }
  const auto norm = make_owned(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  check(convprimSetNormDescriptor(norm.get(), CONVPRIM_NORM_BATCH, 1, 1e-5,
                                  configuration.type == CONVPRIM_DATA_DOUBLE ? configuration.type : CONVPRIM_DATA_FLOAT,
                                  has(kNormGradient) ? activation.get() : nullptr));
  if (has(kInputNorm))
    check(convprimSetFusionInput(fusion, input_term.get(), input_term.get(),
                                 make_activation(CONVPRIM_ACTIVATION_RELU).get()));
  if (has(kUpsample)) check(convprimSetFusionUpsampling(fusion, int(twos.size()), twos.data()));
  if (has(kScale)) check(convprimSetFusionScale(fusion, term.get()));
  if (has(kBias)) check(convprimSetFusionBias(fusion, term.get()));
  if (has(kResidual)) check(convprimSetFusionResidual(fusion, output.get()));
  if (has(kPreactivation)) check(convprimSetFusionPreactivation(fusion, output.get()));
  if (has(kStatistics)) check(convprimSetFusionStatistics(fusion, norm.get()));
  if (has(kGradient)) check(convprimSetFusionActivationGradient(fusion, activation.get(), output.get()));
  if (has(kNormGradient)) check(convprimSetFusionNormGradient(fusion, norm.get(), output.get(), nullptr));
  if (!has(kGradient) && !has(kNormGradient)) check(convprimSetFusionActivation(fusion, activation.get()));
  if (has(kPool)) {
    const auto pool = make_owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
    const Sizes zeros(twos.size(), 0), ones(twos.size(), 1);
    check(convprimSetPoolingDescriptor(pool.get(), CONVPRIM_POOLING_MAX, int(twos.size()), twos.data(), zeros.data(),
                                       zeros.data(), twos.data(), ones.data(), 0));
    check(convprimSetFusionPooling(fusion, pool.get()));
    Sizes pooled = layer.y;
    check(convprimGetFusedOutputDims(given.x.get(), given.w.get(), given.conv.get(), fusion, pooled.data()));
    given.y = make_tensor(pooled, configuration);
  }

  std::vector<convprimAlgorithmResult_t> results;
  for (int count = 0, round = 0; round < 2; ++round) {  // the first only counts them
    check(convprimListFusedKernels(handle, pass, given.x.get(), given.w.get(), given.conv.get(), fusion, given.y.get(),
                                   task.workspace_limit, int(results.size()), &count, results.data()));
    results.resize(count);
  }
  if (results.empty()) throw std::runtime_error("this build of convprim has no kernel for the device");
  return results;
}

}  // namespace cli
