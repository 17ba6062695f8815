// The C API: convolution with bias, residual, activation and pooling in one call.
#include "api/convolution.h"

namespace convprim {
namespace {

template <class Part>
convprimStatus_t set_part(convprimFusionDescriptor_t fusion, Part convprimFusionDescriptor::*member, const Part* part,
                          const char* name) {
  return guarded([&] { non_null(fusion, "fusion").*member = part != nullptr ? ready(part, name) : Part(); });
}

}  // namespace

Query fused_query(convprimTensorDescriptor_t x, convprimTensorDescriptor_t w, convprimConvolutionDescriptor_t conv,
                  const convprimFusionDescriptor& fusion, const TensorDescriptor& y, convprimAlgorithm_t algorithm) {
  Axis axes[kSpatialRank];
  TensorDescriptor unpooled = convolution_output(Pass::kForward, x, w, conv, axes);
  if (fusion.bias.is_set()) require_bias(fusion.bias, "bias", unpooled, "x");
  if (fusion.residual.is_set()) {
    require_dims(fusion.residual, "z", unpooled, "the convolution gives");
    require_type(fusion.residual, "z", *x, "x");
  }
  auto query_into = [&](const TensorDescriptor& output) {
    Query query = checked_query(Pass::kForward, x, w, conv, &output, algorithm);
    query.has_epilogue = fusion.bias.is_set() || fusion.residual.is_set() || fusion.activation.is_set();
    return query;
  };
  if (!fusion.pooling.is_set()) return query_into(y);

  // No descriptor has vouched for the size of this tensor.
  double elements = 1;
  for (const int64_t size : unpooled.tensor.dims) elements *= double(size > 0 ? size : 1);
  if (elements > double(kMaxSize)) {
    fail(CONVPRIM_STATUS_BAD_PARAM, "the convolution gives ", unpooled.shape(), ", which is more than 2^48 elements");
  }
  const Pooling pooling = pooling_over(fusion.pooling, unpooled, "x");
  require_dims(y, "y", with_spatial_sizes(unpooled, pooling.axes, &Axis::output), "the pooling gives");
  require_type(y, "y", *x, "x");
  unpooled.tensor =
      fusion.residual.is_set() ? fusion.residual.tensor : unpooled.tensor.packed(y.tensor.nearest_layout());
  Query query = query_into(unpooled);
  const Activation<double> activation = fusion.activation.activation.value_or(Activation<double>());
  const bool rises =
      activation.mode == ActivationMode::kLeakyRelu ? activation.parameter > 0 : activation.is_piecewise_linear();
  query.pooling = FusedPooling{pooling, y.tensor, rises && !fusion.residual.is_set()};
  return query;
}

Epilogue<double> checked_epilogue(const convprimFusionDescriptor& fusion, double alpha, double beta, const void* z,
                                  const void* bias, const Operand& y) {
  Epilogue<double> epilogue{alpha, beta};
  require(fusion.residual.is_set() || (z == nullptr && beta == 0),
          "z or a beta other than 0 is given, but fusion has no residual: call convprimSetFusionResidual");
  require(fusion.bias.is_set() || bias == nullptr, "bias is given, but fusion has none: call convprimSetFusionBias");
  if (beta != 0) {
    check_operands({{"z", fusion.residual.tensor, z}}, y, !fusion.pooling.is_set());
    epilogue.residual = z;
  }
  if (fusion.bias.is_set()) {
    check_operands({{"bias", fusion.bias.tensor, bias}}, y);
    epilogue.bias = bias;
    epilogue.bias_stride = fusion.bias.tensor.strides[kC];
    epilogue.bias_is_float = fusion.bias.tensor.type == DataType::kFloat;
  }
  if (fusion.activation.is_set()) epilogue.activation = *fusion.activation.activation;
  return epilogue;
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreateFusionDescriptor(convprimFusionDescriptor_t* fusion) {
  return create_descriptor(fusion, "fusion");
}

convprimStatus_t convprimDestroyFusionDescriptor(convprimFusionDescriptor_t fusion) {
  return destroy_descriptor(fusion);
}

convprimStatus_t convprimSetFusionBias(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t biasDesc) {
  return set_part(fusion, &convprimFusionDescriptor::bias, biasDesc, "biasDesc");
}

convprimStatus_t convprimSetFusionResidual(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t zDesc) {
  return set_part(fusion, &convprimFusionDescriptor::residual, zDesc, "zDesc");
}

convprimStatus_t convprimSetFusionActivation(convprimFusionDescriptor_t fusion,
                                             convprimActivationDescriptor_t activation) {
  return set_part(fusion, &convprimFusionDescriptor::activation, activation, "activation");
}

convprimStatus_t convprimSetFusionPooling(convprimFusionDescriptor_t fusion, convprimPoolingDescriptor_t pool) {
  return set_part(fusion, &convprimFusionDescriptor::pooling, pool, "pool");
}

convprimStatus_t convprimGetFusedConvolutionWorkspaceSize(convprimHandle_t handle, convprimTensorDescriptor_t xDesc,
                                                          convprimTensorDescriptor_t wDesc,
                                                          convprimConvolutionDescriptor_t conv,
                                                          convprimFusionDescriptor_t fusion,
                                                          convprimTensorDescriptor_t yDesc,
                                                          convprimAlgorithm_t algorithm, size_t* bytes) {
  return guarded([&] {
    Context& context = context_of(handle);
    non_null(bytes, "bytes");
    const Query query = fused_query(xDesc, wDesc, conv, non_null(fusion, "fusion"), ready(yDesc, "yDesc"), algorithm);
    check_no_overlap(yDesc->tensor, "y");
    *bytes = preferred_workspace(context, query);
  });
}

convprimStatus_t convprimFusedConvolutionForward(convprimHandle_t handle, double alpha,
                                                 convprimTensorDescriptor_t xDesc, const void* x,
                                                 convprimTensorDescriptor_t wDesc, const void* w,
                                                 convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                 void* workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                                 double beta, const void* z, const void* bias,
                                                 convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = fused_query(xDesc, wDesc, conv, non_null(fusion, "fusion"), ready(yDesc, "yDesc"), algorithm);
    const Buffers buffers{const_cast<void*>(x), const_cast<void*>(w), y, static_cast<char*>(workspace),
                          checked_epilogue(*fusion, alpha, beta, z, bias, {"y", yDesc->tensor, y})};
    run_checked(context, query, bytes, fusion->residual.tensor, buffers);
  });
}
