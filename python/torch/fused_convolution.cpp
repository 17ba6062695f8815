// The three passes of convprimFusedConvolution as operators, and the gradient of a bias.
#include <algorithm>
#include <limits>

#include "fused.h"

namespace convprim::pytorch::fused {
namespace {

thread_local convprimAlgorithmResult_t last_kernel;

// One fused call, while its parts are gathered.
struct Call {
  // `geometry` is the groups and the padding mode, and then the padding before, the padding after, the stride, the
  // dilation and the upsampling of each spatial axis.
  Call(const Tensor& like, const Ints& geometry) : rank(like.rank()) {
    const int spatial_rank = rank - 2;
    if (spatial_rank < 1 || int(geometry.size()) != 2 + 5 * spatial_rank) {
      refuse("the geometry does not fit the tensor's rank");
    }
    const auto list = [&](int index) { return &geometry[2 + index * spatial_rank]; };
    check(convprimSetConvolutionDescriptor(convolution, spatial_rank, list(0), list(1), list(2), list(3), geometry[0]));
    check(convprimSetConvolutionMath(convolution, math_for(like)));
    check(convprimSetFusionPaddingMode(fusion, convprimPaddingMode_t(geometry[1])));
    if (std::any_of(list(4), list(4) + spatial_rank, [](int64_t factor) { return factor != 1; })) {
      check(convprimSetFusionUpsampling(fusion, spatial_rank, list(4)));
    }
    data.alpha = 1;
  }

  // Values for each channel, [C], or for each image and channel, [N][C].
  MaybeDescriptor describe_channels(const Optional& values) const {
    if (!values) return {};
    if (values->rank() != 2) return MaybeDescriptor(values->channel_descriptor(rank));
    Ints sizes = values->sizes(), strides = values->strides();
    sizes.resize(rank, 1);
    strides.resize(rank, 1);
    return MaybeDescriptor(values->descriptor(sizes, strides));
  }

  void run(convprimPass_t pass, const Tensor& x, const Tensor& w, const Tensor& y) const {
    convprimHandle_t handle = handle_for(x);
    const TensorDescriptor x_descriptor = x.descriptor(), w_descriptor = w.descriptor(), y_descriptor = y.descriptor();
    check(convprimGetFusedKernel(handle, pass, x_descriptor, w_descriptor, convolution, fusion, y_descriptor,
                                 CONVPRIM_ALGO_AUTO, std::numeric_limits<size_t>::max(), &last_kernel));
    Workspace workspace(x, last_kernel.workspace);
    if (workspace.bytes() < last_kernel.leastWorkspace) workspace = Workspace(x, last_kernel.leastWorkspace);
    const auto address = [](const Tensor& tensor) { return const_cast<void*>(tensor.data()); };
    const convprimStatus_t status = convprimFusedConvolution(
        handle, pass, x_descriptor, address(x), w_descriptor, address(w), convolution, CONVPRIM_ALGO_AUTO,
        workspace.data(), workspace.bytes(), fusion, &data, y_descriptor, address(y));
    if (status == CONVPRIM_STATUS_WORKSPACE_TOO_SMALL) throw OutOfMemory(convprimGetLastErrorMessage());
    check(status);
  }

  int rank;
  ConvolutionDescriptor convolution;
  FusionDescriptor fusion;
  convprimFusionData_t data{};
};

// With `norm_input` the activation and the norm are those whose gradient is taken, and with `saved` alone the
// activation is. Otherwise a `norm_mode` of 0 or more asks for statistics.
Tensors convolution(const Tensor& out, const Tensor& input, const Tensor& w, bool transposed, const Ints& size,
                    bool channels_last, const Ints& geometry, const Optional& input_scale, const Optional& input_shift,
                    int64_t input_activation, double input_parameter, const Optional& scale, const Optional& bias,
                    const Optional& z, bool z_last, int64_t activation, double parameter, bool preactivation,
                    const Ints& pooling, int64_t norm_mode, int64_t groups, double epsilon, const Optional& saved,
                    const Optional& norm_input, const Optional& norm_weight, const Optional& norm_bias,
                    const Optional& mean, const Optional& variance) {
  Call call(input, geometry);
  convprimFusionData_t& data = call.data;
  const Tensor output = out ? out : input.new_empty(size, channels_last);
  Tensors results{output};
  const auto add_result = [&](Tensor tensor) { return results.emplace_back(std::move(tensor)).mutable_data(); };

  if (input_scale || input_shift || input_activation != CONVPRIM_ACTIVATION_IDENTITY) {
    check(convprimSetFusionInput(call.fusion, call.describe_channels(input_scale), call.describe_channels(input_shift),
                                 describe_activation(input_activation, input_parameter)));
    data.inputScale = data_of(input_scale);
    data.inputShift = data_of(input_shift);
  }
  check(convprimSetFusionScale(call.fusion, call.describe_channels(scale)));
  check(convprimSetFusionBias(call.fusion, call.describe_channels(bias)));
  check(convprimSetFusionResidual(call.fusion, MaybeDescriptor(z)));
  data.scale = data_of(scale);
  data.bias = data_of(bias);
  data.z = data_of(z);
  data.beta = z ? 1 : 0;
  data.saved = data_of(saved);
  if (z_last) check(convprimSetFusionResidualOrder(call.fusion, CONVPRIM_RESIDUAL_AFTER_ACTIVATION));
  if (!pooling.empty()) check(convprimSetFusionPooling(call.fusion, describe_pooling(pooling, call.rank - 2)));
  if (preactivation) {
    data.preactivation = add_result(input.new_empty(size, channels_last));
    check(convprimSetFusionPreactivation(call.fusion, results.back().descriptor()));
  }

  const Tensor arrays[] = {array_of(norm_weight), array_of(norm_bias), array_of(mean), array_of(variance)};
  const Type parameters = parameter_type(input, norm_weight, norm_bias);
  if (norm_input) {
    check(convprimSetFusionNormGradient(call.fusion,
                                        describe_norm(norm_mode, groups, epsilon, parameters, activation, parameter),
                                        norm_input->descriptor(), MaybeDescriptor(saved)));
    data.normInput = norm_input->data();
    data.norm = {arrays[0].data(), arrays[1].data(), arrays[2].data(), arrays[3].data()};
    const int64_t images = norm_mode == CONVPRIM_NORM_BATCH ? 1 : output.size(0);
    data.sums = add_result(Tensor::empty({2 * images * output.size(1)}, statistics_type(input), input.device()));
  } else if (saved) {
    check(convprimSetFusionActivationGradient(call.fusion, describe_activation(activation, parameter),
                                              saved->descriptor()));
  } else if (activation != CONVPRIM_ACTIVATION_IDENTITY) {
    check(convprimSetFusionActivation(call.fusion, describe_activation(activation, parameter)));
  }
  if (!norm_input && norm_mode >= 0) {
    check(convprimSetFusionStatistics(
        call.fusion, describe_norm(norm_mode, groups, epsilon, parameters, CONVPRIM_ACTIVATION_IDENTITY, 0)));
    data.mean = add_result(new_statistics(output, norm_mode, groups));
    data.variance = add_result(new_statistics(output, norm_mode, groups));
  }

  if (transposed) {
    call.run(CONVPRIM_PASS_BACKWARD_DATA, output, w, input);
  } else {
    call.run(CONVPRIM_PASS_FORWARD, input, w, output);
  }
  return results;
}

Tensors filter_gradient(const Tensor& x, const Tensor& dy, const Ints& size, bool channels_last, bool as_float,
                        const Ints& geometry) {
  const Tensor dw = Tensor::empty(size, as_float ? Type::kFloat : x.type(), x.device(), channels_last);
  Call(x, geometry).run(CONVPRIM_PASS_BACKWARD_FILTER, x, dw, dy);
  return {dw};
}

Tensors bias_gradient(const Tensor& dy, bool as_float) {
  const TensorDescriptor dy_descriptor = dy.descriptor();
  const Tensor dbias = Tensor::empty({dy.size(1)}, as_float ? Type::kFloat : dy.type(), dy.device());
  check(convprimBiasBackward(handle_for(dy), 1, dy_descriptor, dy.data(), 0, dbias.channel_descriptor(dy.rank()),
                             dbias.mutable_data()));
  return {dbias};
}

// The characters of the name of the kernel that this thread's last fused convolution chose. The tensor only selects
// the dispatcher's backend.
Ints kernel_name(const Tensor& /*any*/) {
  return {last_kernel.kernel, last_kernel.kernel + std::strlen(last_kernel.kernel)};
}

const auto kConvolutions = Forms<convolution>::define_both(
    "fused_convolution",
    "Tensor input, Tensor w, bool transposed, SymInt[] size, bool channels_last, int[] geometry, "
    "Tensor? input_scale, Tensor? input_shift, int input_activation, float input_parameter, Tensor? scale, "
    "Tensor? bias, Tensor? z, bool z_last, int activation, float parameter, bool preactivation, int[] pooling, "
    "int norm_mode, int groups, float epsilon, Tensor? saved, Tensor? norm_input, Tensor? norm_weight, "
    "Tensor? norm_bias, Tensor? mean, Tensor? variance");
const Operator kFilterGradient = define<filter_gradient>(
    "fused_filter_gradient(Tensor x, Tensor dy, SymInt[] size, bool channels_last, bool as_float, int[] geometry) "
    "-> Tensor[]");
const Operator kBiasGradient = define<bias_gradient>("fused_bias_gradient(Tensor dy, bool as_float) -> Tensor[]");
const Operator kKernelName = define<kernel_name>("fused_kernel_name(Tensor any) -> int[]");

}  // namespace
}  // namespace convprim::pytorch::fused
