// The C API's objects for a layer and a configuration, shared so that a row's closures can keep them.
#pragma once
#include <memory>
#include <stdexcept>

#include "layer.h"

namespace bench {

inline void check(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS) throw std::runtime_error(convprimGetLastErrorMessage());
}

template <class Object>
std::shared_ptr<Object> make_owned(convprimStatus_t (*create)(Object**), convprimStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  check(create(&object));
  return {object, destroy};
}

using Handle = std::shared_ptr<convprimHandle>;
using Tensor = std::shared_ptr<convprimTensorDescriptor>;
using Convolution = std::shared_ptr<convprimConvolutionDescriptor>;

inline convprimDeviceProperties_t device_properties(const Handle& handle) {
  convprimDeviceProperties_t properties{};
  check(convprimGetDeviceProperties(handle.get(), &properties));
  return properties;
}

inline bool is_h100(const convprimDeviceProperties_t& device) {
  return std::string_view(device.name).find("H100") != std::string_view::npos;
}

inline std::shared_ptr<void> allocate(convprimHandle_t handle, size_t bytes) {
  void* memory = nullptr;
  check(convprimMalloc(handle, &memory, bytes));
  return {memory, [handle](void* pointer) { convprimFree(handle, pointer); }};
}

inline Tensor make_tensor(const Sizes& dims, const Configuration& configuration) {
  Tensor tensor = make_owned(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
  check(convprimSetPackedTensorDescriptor(tensor.get(), configuration.layout, configuration.type, int(dims.size()),
                                          dims.data()));
  return tensor;
}

inline Convolution make_convolution(const Layer& layer, const Configuration& configuration) {
  Convolution conv = make_owned(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor);
  check(convprimSetConvolutionDescriptor(conv.get(), int(layer.stride.size()), layer.pad_before.data(),
                                         layer.pad_after.data(), layer.stride.data(), layer.dilation.data(),
                                         layer.groups));
  check(convprimSetConvolutionMath(conv.get(), configuration.math));
  if (layer.flipped) check(convprimSetConvolutionMode(conv.get(), CONVPRIM_MODE_CONVOLUTION));
  return conv;
}

inline auto make_activation(convprimActivationMode_t mode, double parameter = 0) {
  auto activation = make_owned(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);
  check(convprimSetActivationDescriptor(activation.get(), mode, parameter));
  return activation;
}

// What convprimRankConvolutionAlgorithms or convprimListConvolutionKernels says of a problem.
inline std::vector<convprimAlgorithmResult_t> query(decltype(convprimListConvolutionKernels)* function,
                                                    convprimHandle_t handle, convprimPass_t pass, const Tensor& x,
                                                    const Tensor& w, const Convolution& conv, const Tensor& y,
                                                    size_t workspace_limit) {
  int count = 0;
  check(function(handle, pass, x.get(), w.get(), conv.get(), y.get(), workspace_limit, 0, &count, nullptr));
  if (count == 0) throw std::runtime_error("this build of convprim has no kernel for the device");
  std::vector<convprimAlgorithmResult_t> results(count);
  check(function(handle, pass, x.get(), w.get(), conv.get(), y.get(), workspace_limit, count, &count, results.data()));
  return results;
}

inline std::vector<convprimAlgorithmResult_t> query(decltype(convprimListConvolutionKernels)* function,
                                                    convprimHandle_t handle, const Layer& layer,
                                                    const Configuration& configuration, convprimPass_t pass,
                                                    size_t workspace_limit) {
  return query(function, handle, pass, make_tensor(layer.x, configuration), make_tensor(layer.w, configuration),
               make_convolution(layer, configuration), make_tensor(layer.y, configuration), workspace_limit);
}

// What convprimListFusedKernels says of a problem.
inline std::vector<convprimAlgorithmResult_t> query_fused(convprimHandle_t handle, convprimPass_t pass, const Tensor& x,
                                                          const Tensor& w, const Convolution& conv,
                                                          convprimFusionDescriptor_t fusion, const Tensor& y,
                                                          size_t workspace_limit) {
  auto list = [&](int capacity, convprimAlgorithmResult_t* results) {
    int count = 0;
    check(convprimListFusedKernels(handle, pass, x.get(), w.get(), conv.get(), fusion, y.get(), workspace_limit,
                                   capacity, &count, results));
    return count;
  };
  std::vector<convprimAlgorithmResult_t> results(list(0, nullptr));
  list(int(results.size()), results.data());
  return results;
}

}  // namespace bench
