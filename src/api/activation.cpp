// The C API: activations.
#include "api/descriptors.h"
#include "relu_pool/relu_pool.h"
#include "runtime/device.h"

using namespace convprim;

convprimStatus_t convprimCreateActivationDescriptor(convprimActivationDescriptor_t* activation) {
  return create_descriptor(activation, "activation");
}

convprimStatus_t convprimDestroyActivationDescriptor(convprimActivationDescriptor_t activation) {
  return destroy_descriptor(activation);
}

convprimStatus_t convprimSetActivationDescriptor(convprimActivationDescriptor_t activation,
                                                 convprimActivationMode_t mode, double parameter) {
  return guarded([&] {
    const auto checked = checked_enum<ActivationMode>(mode, CONVPRIM_ACTIVATION_MISH, "mode");
    const bool clips = checked == ActivationMode::kClippedRelu;
    const bool scales = checked == ActivationMode::kLeakyRelu || checked == ActivationMode::kElu;
    if ((clips && !(parameter >= 0)) || (scales && !std::isfinite(parameter))) {
      fail(CONVPRIM_STATUS_BAD_PARAM, "parameter is ", std::to_string(parameter), ", but must be ",
           clips ? "at least 0" : "finite");
    }
    non_null(activation, "activation").activation = Activation<double>{checked, parameter};
  });
}

convprimStatus_t convprimGetActivationDescriptor(convprimActivationDescriptor_t activation,
                                                 convprimActivationMode_t* mode, double* parameter) {
  return guarded([&] {
    const Activation<double>& function = *ready(activation, "activation").activation;
    give(mode, function.mode);
    give(parameter, function.parameter);
  });
}

convprimStatus_t convprimActivationForward(convprimHandle_t handle, convprimActivationDescriptor_t activation,
                                           double alpha, convprimTensorDescriptor_t xDesc, const void* x, double beta,
                                           convprimTensorDescriptor_t yDesc, void* y) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const TensorDescriptor &input = ready(xDesc, "xDesc"), &output = ready(yDesc, "yDesc");
    require_dims(output, "y", input, "x is");
    require_type(output, "y", input, "x");
    check_operands({{"x", input.tensor, x}}, {"y", output.tensor, y}, true);
    activation_forward(context_of(handle), *ready(activation, "activation").activation, {input.tensor, x},
                       {output.tensor, y, alpha, beta});
  });
}

convprimStatus_t convprimActivationBackward(convprimHandle_t handle, convprimActivationDescriptor_t activation,
                                            double alpha, convprimTensorDescriptor_t dyDesc, const void* dy,
                                            convprimTensorDescriptor_t xDesc, const void* x, double beta,
                                            convprimTensorDescriptor_t dxDesc, void* dx) {
  return guarded([&] {
    const DeviceScope scope(context_of(handle));
    const TensorDescriptor &gradient = ready(dyDesc, "dyDesc"), &input = ready(xDesc, "xDesc");
    const TensorDescriptor& output = ready(dxDesc, "dxDesc");
    require_dims(gradient, "dy", input, "x is");
    require_type(gradient, "dy", input, "x");
    require_dims(output, "dx", input, "x is");
    require_type(output, "dx", input, "x");
    check_operands({{"dy", gradient.tensor, dy}, {"x", input.tensor, x}}, {"dx", output.tensor, dx}, true);
    activation_backward(context_of(handle), *ready(activation, "activation").activation, {gradient.tensor, dy},
                        {input.tensor, x}, {output.tensor, dx, alpha, beta});
  });
}
