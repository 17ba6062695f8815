// Calls the layers other than a convolution, and chains, with any sizes and strides on the GPUs of
// test/stand_in/cards.cpp, which check their launches.
#include "input.h"

using namespace fuzz;  // NOLINT(google-build-using-namespace)

namespace {

struct Operand {
  bench::Tensor owner;
  convprimTensorDescriptor_t descriptor;
  void* data;
};

// An operand that is refused, or larger than any card, is null, and so has the call refused.
struct Call {
  Input& input;
  convprimHandle_t handle;
  Sizes dims;
  convprimDataType_t type;
  convprimLayout_t layout;
  double beta = input.rarely() ? 1 : 0;
  Memory memory{input, handle, input.rarely()};
  Operand x = operand(dims);

  Operand operand(const Sizes& sizes) {
    const bench::Tensor tensor = describe(input, sizes, type, layout);
    return {tensor, tensor.get(), memory.tensor(tensor.get())};
  }
  Operand operand_or_none() { return input.ConsumeBool() ? operand(dims) : Operand{}; }
  // The dims of x, but 1 on the spatial axes and with so many images.
  Sizes per_channel(int64_t images) const {
    Sizes sizes(dims.size(), 1);
    sizes[0] = images;
    sizes[1] = dims[1];
    return sizes;
  }
  auto activation() { return bench::make_activation(convprimActivationMode_t(input.ConsumeIntegralInRange(0, 12)), 1); }
};

void elementwise(Call& c) {
  const Operand y = c.operand(c.dims), z = c.operand(c.dims), bias = c.operand(c.per_channel(1));
  const Operand &x = c.x, means = c.operand(c.per_channel(c.dims[0]));
  const auto activation = c.activation();
  accepted(
      convprimActivationForward(c.handle, activation.get(), 1, x.descriptor, x.data, c.beta, y.descriptor, y.data));
  accepted(convprimActivationBackward(c.handle, activation.get(), 1, z.descriptor, z.data, x.descriptor, x.data, c.beta,
                                      y.descriptor, y.data));
  accepted(convprimAddBias(c.handle, 1, bias.descriptor, bias.data, c.beta, y.descriptor, y.data));
  accepted(convprimBiasBackward(c.handle, 1, x.descriptor, x.data, c.beta, bias.descriptor, bias.data));
  accepted(
      convprimGlobalAveragePoolingForward(c.handle, 1, x.descriptor, x.data, c.beta, means.descriptor, means.data));
  accepted(
      convprimGlobalAveragePoolingBackward(c.handle, 1, means.descriptor, means.data, c.beta, y.descriptor, y.data));
  c.type = c.input.choice(CONVPRIM_DATA_INT32);
  c.layout = c.input.choice(CONVPRIM_LAYOUT_NHWC);
  const Operand other = c.operand(c.dims);
  accepted(convprimTransformTensor(c.handle, 1, x.descriptor, x.data, c.beta, other.descriptor, other.data));
  const convprimTransform_t transform{x.descriptor, x.data, other.descriptor, other.data};
  accepted(convprimTransformTensors(c.handle, 1, &transform));
}

void upsampling(Call& c) {
  Sizes dims = c.dims;
  for (size_t i = 2; i < dims.size(); ++i) dims[i] = int64_t(uint64_t(dims[i]) * uint64_t(c.input.size(1)));
  const Operand &x = c.x, y = c.operand(dims);
  accepted(convprimUpsampleForward(c.handle, 1, x.descriptor, x.data, c.beta, y.descriptor, y.data));
  accepted(convprimUpsampleBackward(c.handle, 1, y.descriptor, y.data, c.beta, x.descriptor, x.data));
}

void pooling(Call& c) {
  const auto owner = describe_pooling(c.input, c.dims.size() - 2);
  convprimPoolingDescriptor_t pool = owner.get();
  Sizes dims(c.dims.size());
  if (!accepted(convprimGetPoolingOutputDims(pool, c.x.descriptor, dims.data()))) return;
  const Operand &x = c.x, y = c.operand(dims), dx = c.operand(c.dims);
  auto* const indices = reinterpret_cast<int32_t*>(c.memory.bytes());
  auto* const positions = reinterpret_cast<int64_t*>(c.memory.bytes());
  accepted(convprimPoolingForward(c.handle, pool, 1, x.descriptor, x.data, c.beta, y.descriptor, y.data));
  accepted(convprimPoolingBackward(c.handle, pool, 1, y.descriptor, y.data, x.descriptor, x.data, c.beta, dx.descriptor,
                                   dx.data));
  accepted(convprimPoolingForwardWithIndices(c.handle, pool, 1, x.descriptor, x.data, c.beta, y.descriptor, y.data,
                                             indices));
  accepted(convprimPoolingBackwardWithIndices(c.handle, pool, 1, y.descriptor, y.data, indices, c.beta, dx.descriptor,
                                              dx.data));
  accepted(convprimPoolingIndicesToPositions(c.handle, pool, x.descriptor, y.descriptor, indices, positions));
  accepted(convprimPoolingPositionsToIndices(c.handle, pool, x.descriptor, y.descriptor, positions, indices));
}

void norm(Call& c) {
  const auto owner = make_owned(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);
  convprimNormDescriptor_t norm = owner.get();
  const convprimNormMode_t mode = c.input.choice(CONVPRIM_NORM_RMS);
  accepted(convprimSetNormDescriptor(norm, mode, mode == CONVPRIM_NORM_GROUP ? c.input.size(1) : 1, 1e-5, c.type,
                                     c.activation().get()));
  size_t bytes = 0;
  if (!accepted(convprimGetNormWorkspaceSize(c.handle, norm, c.x.descriptor, &bytes))) return;
  const Operand &x = c.x, y = c.operand(c.dims), dy = c.operand(c.dims), z = c.operand_or_none();
  const Operand dz = c.operand_or_none();
  void *const workspace = c.memory.bytes(bytes), *const mean = c.memory.bytes(), *const variance = c.memory.bytes();
  const convprimNormParameters_t given{c.memory.bytes(), c.memory.bytes(), mean, variance};
  const convprimNormGradients_t gradients{c.memory.bytes(), c.memory.bytes()};
  auto runs = [](convprimStatus_t status) {
    accepted(status);
    verify(status != CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "a call runs in the workspace that the query gave");
  };
  runs(convprimNormForward(c.handle, norm, x.descriptor, x.data, given.weight, given.bias, z.descriptor, z.data,
                           workspace, bytes, mean, variance, y.descriptor, y.data));
  runs(convprimNormStatistics(c.handle, norm, x.descriptor, x.data, workspace, bytes, mean, variance));
  runs(convprimNormApply(c.handle, norm, &given, x.descriptor, x.data, z.descriptor, z.data, y.descriptor, y.data));
  runs(convprimNormBackward(c.handle, norm, &given, dy.descriptor, dy.data, x.descriptor, x.data, nullptr, nullptr,
                            z.descriptor, z.data, workspace, bytes, dz.descriptor, dz.data, y.descriptor, y.data,
                            &gradients));
}

// Layers that keep their size, or halve it. Each is pointwise, depthwise or dense.
void chain(Call& c) {
  constexpr int kMostLayers = 3, kMostKernels = 32;
  constexpr double kMostMicroseconds = 2e4;
  const int count = c.input.ConsumeIntegralInRange(2, kMostLayers), axes = int(c.dims.size()) - 2;
  std::vector<std::shared_ptr<void>> owners;
  auto keep = [&](auto owner) {
    owners.push_back(owner);
    return owner.get();
  };
  const convprimFusionData_t data{1};
  std::array<convprimChainLayer_t, kMostLayers> layers{};
  Operand x = c.x;
  for (int i = 0; i < count; ++i) {
    const int kind = c.input.ConsumeIntegralInRange(0, 2);
    const int64_t taps = kind == 0 ? 1 : c.input.rarely() ? c.input.size(1) % 64 : 3;
    const int64_t dilation = c.input.rarely() ? c.input.size(1) % 4096 : 1, groups = kind == 1 ? c.dims[1] : 1;
    Sizes w_dims(c.dims.size(), taps);
    w_dims[0] = kind == 1 ? groups : c.input.size(1) % 4096 * 8;
    w_dims[1] = kind == 1 ? 1 : c.dims[1];
    const Operand w = c.operand(w_dims);
    convprimChainLayer_t& layer = layers.at(i);
    layer.conv = keep(make_owned(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor));
    layer.fusion = keep(make_owned(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor));
    const Sizes pad(axes, taps / 2 * dilation), stride(axes, c.input.rarely() ? 2 : 1), dilations(axes, dilation);
    accepted(convprimSetConvolutionDescriptor(layer.conv, axes, pad.data(), pad.data(), stride.data(), dilations.data(),
                                              groups));
    if (c.input.ConsumeBool()) accepted(convprimSetFusionActivation(layer.fusion, c.activation().get()));
    if (!accepted(convprimGetConvolutionOutputDims(x.descriptor, w.descriptor, layer.conv, c.dims.data()))) return;
    x = c.operand(c.dims);
    layer.wDesc = keep(w.owner);
    layer.yDesc = keep(x.owner);
    layer.data = &data;
    layer.w = w.data;
    layer.y = i == count - 1 || c.input.rarely() ? x.data : nullptr;
  }
  static std::array<convprimAlgorithmResult_t, kMostKernels> kernels;
  int listed = 0;
  if (!accepted(convprimListChainKernels(c.handle, c.x.descriptor, c.x.data, count, layers.data(), kMostKernels,
                                         &listed, kernels.data())))
    return;
  for (int i = 0; i < listed; ++i) {
    const convprimAlgorithmResult_t& kernel = kernels.at(i);
    if (kernel.microseconds > kMostMicroseconds) continue;
    bench::check(convprimSetConvolutionKernel(layers[0].conv, kernel.kernel));
    const convprimStatus_t status = convprimChainedConvolution(c.handle, c.x.descriptor, c.x.data, count, layers.data(),
                                                               c.memory.bytes(kernel.workspace), kernel.workspace);
    accepted(status);
    verify(status != CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "a call runs in the workspace that the query gave");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const convprimHandle_t handles[] = {open(kH100), open(kH100), open(kA100), open(kT4)};
  constexpr void (*kLayers[])(Call&) = {elementwise, upsampling, pooling, norm, chain};
  Input input(data, size);
  auto* const layer = input.PickValueInArray(kLayers);
  Call call{input, input.PickValueInArray(handles), input.sizes(input.ConsumeIntegralInRange(3, CONVPRIM_MAX_RANK), 1),
            input.choice(CONVPRIM_DATA_FP8_E4M3), input.choice(CONVPRIM_LAYOUT_NHWC)};
  layer(call);
  return 0;
}
