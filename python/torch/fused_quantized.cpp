// The forward pass on 8-bit tensors, as an operator.
#include "fused_call.h"

namespace convprim::pytorch::fused {
namespace {

// The scale is ignored for a real type.
TensorDescriptor describe(const Tensor& tensor, double scale) {
  if (tensor.type() <= Type::kBfloat16) return tensor.descriptor();
  TensorDescriptor descriptor;
  check(convprimSetTensorDescriptor(descriptor, convprimDataType_t(tensor.type()), tensor.rank(), tensor.sizes().data(),
                                    tensor.strides().data()));
  check(convprimSetTensorQuantization(descriptor, scale, 0));
  return descriptor;
}

// `w` has the bytes of fp8 if the input is that. `filter_scales` has the bits of floats. `scales` are those of the
// input, of z and of the output, whose `type` is a convprimDataType_t.
Tensors quantized_convolution(const Tensor& input, const Tensor& w, const Ints& size, bool channels_last,
                              const Ints& geometry, int64_t type, const std::vector<double>& scales,
                              const Tensor& filter_scales, const Optional& scale, const Optional& bias,
                              const Optional& z, int64_t activation, double parameter) {
  if (scales.size() != 3 || type < 0 || Type(type) > Type::kFloat8 || input.type() > Type::kFloat8 ||
      w.type() != Type::kInt8)
    refuse("the types or the scales are not those of an 8-bit convolution");
  if (filter_scales.type() != Type::kInt32 || !filter_scales.is_packed(false) || filter_scales.elements() != w.size(0))
    refuse("the filter needs one scale for each of its filters");
  Call call(input, geometry);
  const Tensor output = Tensor::empty(size, Type(type), input.device(), channels_last);
  call.set_terms(scale, bias);
  check(convprimSetFusionFilterScales(call.fusion, 1));
  call.data.filterScales = static_cast<const float*>(filter_scales.data());
  check(convprimSetFusionActivation(call.fusion, describe_activation(activation, parameter)));
  Tensor residual = z.value_or(Tensor());
  if (z) {
    residual = z->packed(channels_last);
    check(convprimSetFusionResidual(call.fusion, describe(residual, scales[1])));
    call.data.z = residual.data();
    call.data.beta = 1;
  }
  TensorDescriptor filter;
  check(convprimSetTensorDescriptor(filter, input.type() == Type::kFloat8 ? CONVPRIM_DATA_FP8_E4M3 : CONVPRIM_DATA_INT8,
                                    w.rank(), w.sizes().data(), w.strides().data()));
  call.run(CONVPRIM_PASS_FORWARD, input, describe(input, scales[0]), w, filter, output, describe(output, scales[2]));
  return {output};
}

const Operator kQuantizedConvolution = define<quantized_convolution>(
    "fused_quantized_convolution(Tensor input, Tensor w, SymInt[] size, bool channels_last, int[] geometry, int type, "
    "float[] scales, Tensor filter_scales, Tensor? scale, Tensor? bias, Tensor? z, int activation, float parameter) "
    "-> Tensor[]");

}  // namespace
}  // namespace convprim::pytorch::fused
