// The three passes of convprimFusedConvolution as operators, and the gradient of a bias.
#include "fused_call.h"

namespace convprim::pytorch::fused {
namespace {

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

  call.set_input(input_scale, input_shift, input_activation, input_parameter);
  call.set_terms(scale, bias);
  call.set_residual(z);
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
                        const Ints& geometry, const Optional& input_scale, const Optional& input_shift,
                        int64_t input_activation, double input_parameter, bool wants_dbias) {
  const Type type = as_float ? Type::kFloat : x.type();
  Tensors results{Tensor::empty(size, type, x.device(), channels_last)};
  Call call(x, geometry);
  call.set_input(input_scale, input_shift, input_activation, input_parameter);
  if (wants_dbias) {
    const Tensor& dbias = results.emplace_back(Tensor::empty({dy.size(1)}, type, dy.device()));
    check(convprimSetFusionBiasGradient(call.fusion, dbias.channel_descriptor(dy.rank())));
    call.data.biasGradient = dbias.mutable_data();
  }
  call.run(CONVPRIM_PASS_BACKWARD_FILTER, x, results[0], dy);
  return results;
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
    "fused_filter_gradient(Tensor x, Tensor dy, SymInt[] size, bool channels_last, bool as_float, int[] geometry, "
    "Tensor? input_scale, Tensor? input_shift, int input_activation, float input_parameter, bool wants_dbias) -> "
    "Tensor[]");
const Operator kBiasGradient = define<bias_gradient>("fused_bias_gradient(Tensor dy, bool as_float) -> Tensor[]");
const Operator kKernelName = define<kernel_name>("fused_kernel_name(Tensor any) -> int[]");

}  // namespace
}  // namespace convprim::pytorch::fused
