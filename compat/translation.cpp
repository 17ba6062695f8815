#include "translation.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <string_view>

#include "../src/select/behind_cudnn.h"

namespace compat {
namespace {

using Ints = std::array<int, CUDNN_DIM_MAX>;
using Sizes = std::array<int64_t, CUDNN_DIM_MAX>;

Sizes widened(const Ints& values) {
  Sizes sizes{};
  std::copy(values.begin(), values.end(), sizes.begin());
  return sizes;
}

void read(cudnnStatus_t status) { decline_unless(status == CUDNN_STATUS_SUCCESS, "a descriptor cannot be read"); }

template <class Object, class... Arguments>
Owner<Object> make(convprimStatus_t (*create)(Object**, Arguments...), convprimStatus_t (*destroy)(Object*),
                   Arguments... arguments) {
  Object* object = nullptr;
  check(create(&object, arguments...));
  return {object, destroy};
}

struct Twins {
  std::mutex mutex;
  std::map<cudnnHandle_t, Twin> of;
};

// Never destroyed: programs destroy their handles in destructors of their own, at exit.
Twins& twins() {
  static auto* const all = new Twins;
  return *all;
}

Twin& twin_of(cudnnHandle_t handle) {
  decline_unless(handle != nullptr, "the handle is null");
  const std::lock_guard lock(twins().mutex);
  return twins().of[handle];
}

convprimDataType_t data_type(cudnnDataType_t type) {
  switch (type) {
    case CUDNN_DATA_FLOAT:
      return CONVPRIM_DATA_FLOAT;
    case CUDNN_DATA_DOUBLE:
      return CONVPRIM_DATA_DOUBLE;
    case CUDNN_DATA_HALF:
      return CONVPRIM_DATA_HALF;
    case CUDNN_DATA_BFLOAT16:
      return CONVPRIM_DATA_BFLOAT16;
    default:
      throw Declined("a tensor is not of float, double, half or bfloat16");
  }
}

cudnnDataType_t set_tensor(convprimTensorDescriptor_t tensor, cudnnTensorDescriptor_t given) {
  cudnnDataType_t type{};
  int rank = 0;
  Ints dims{}, strides{};
  read(REAL(cudnnGetTensorNdDescriptor)(given, CUDNN_DIM_MAX, &type, &rank, dims.data(), strides.data()));
  check(convprimSetTensorDescriptor(tensor, data_type(type), rank, widened(dims).data(), widened(strides).data()));
  return type;
}

void set_filter(convprimTensorDescriptor_t tensor, cudnnFilterDescriptor_t given) {
  cudnnDataType_t type{};
  cudnnTensorFormat_t format{};
  int rank = 0;
  Ints dims{};
  read(REAL(cudnnGetFilterNdDescriptor)(given, CUDNN_DIM_MAX, &type, &format, &rank, dims.data()));
  decline_unless(format == CUDNN_TENSOR_NCHW || format == CUDNN_TENSOR_NHWC, "the filter is in a vector layout");
  check(convprimSetPackedTensorDescriptor(tensor,
                                          format == CUDNN_TENSOR_NHWC ? CONVPRIM_LAYOUT_NHWC : CONVPRIM_LAYOUT_NCHW,
                                          data_type(type), rank, widened(dims).data()));
}

// cuDNN allows TF32 under every math type but FMA, unless the environment forbids it.
convprimMath_t math_of(cudnnMathType_t math, cudnnDataType_t type) {
  static const char* const setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool allows_tf32 = setting == nullptr || std::string_view(setting) != "0";
  if (math == CUDNN_FMA_MATH) return CONVPRIM_MATH_STRICT;
  return type == CUDNN_DATA_FLOAT && allows_tf32 ? CONVPRIM_MATH_TF32 : CONVPRIM_MATH_DEFAULT;
}

}  // namespace

void check(convprimStatus_t status) {
  if (status == CONVPRIM_STATUS_SUCCESS) return;
  if (status <= CONVPRIM_STATUS_WORKSPACE_TOO_SMALL || status == CONVPRIM_STATUS_NO_DEVICE)
    throw Declined(convprimGetLastErrorMessage());
  throw Failed(convprimGetLastErrorMessage());
}

void decline_unless(bool condition, const char* reason) {
  if (!condition) throw Declined(reason);
}

// cuDNN too wants a handle's GPU to be the current one.
Twin::Twin()
    : handle(make(convprimCreate, convprimDestroy, CONVPRIM_DEVICE_AUTO)),
      conv(make(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor)),
      activation(make(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor)),
      fusion(make(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor)) {
  int device = 0;
  check(convprimGetDevice(handle.get(), &device));
  decline_unless(device != CONVPRIM_DEVICE_HOST, "convprim finds no GPU");
  for (auto* tensor : {&x, &w, &y, &part})
    *tensor = make(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
}

void forget(cudnnHandle_t handle) {
  const std::lock_guard lock(twins().mutex);
  twins().of.erase(handle);
}

Translation::Translation(convprimPass_t pass, const Descriptors& given)
    : twin_(twin_of(given.handle)), lock_(twin_.mutex), type_(set_tensor(x(), given.x)) {
  set_tensor(y(), given.y);
  set_filter(w(), given.w);
  set_convolution(given.conv);
  decline_unless(!convprim::is_behind_cudnn(handle(), pass, x(), w(), conv(), y()), convprim::kBehindCudnn);
  cudaStream_t stream = nullptr;
  read(REAL(cudnnGetStream)(given.handle, &stream));
  check(convprimSetStream(handle(), stream));
}

void Translation::set_convolution(cudnnConvolutionDescriptor_t given) {
  int rank = 0, groups = 0;
  Ints pad{}, stride{}, dilation{};
  cudnnConvolutionMode_t mode{};
  cudnnDataType_t sums{};
  read(REAL(cudnnGetConvolutionNdDescriptor)(given, CUDNN_DIM_MAX - 2, &rank, pad.data(), stride.data(),
                                             dilation.data(), &mode, &sums));
  read(REAL(cudnnGetConvolutionGroupCount)(given, &groups));
  read(REAL(cudnnGetConvolutionMathType)(given, &math_));
  decline_unless(sums == type_ || (sums == CUDNN_DATA_FLOAT && type_ != CUDNN_DATA_DOUBLE),
                 "the compute type is neither the data's nor float for 16-bit data");
  check(convprimSetConvolutionDescriptor(conv(), rank, widened(pad).data(), widened(pad).data(), widened(stride).data(),
                                         widened(dilation).data(), groups));
  check(convprimSetConvolutionMode(
      conv(), mode == CUDNN_CONVOLUTION ? CONVPRIM_MODE_CONVOLUTION : CONVPRIM_MODE_CROSS_CORRELATION));
  check(convprimSetConvolutionMath(conv(), math_of(math_, type_)));
}

double Translation::scalar(const void* factor) const {
  decline_unless(factor != nullptr, "a scaling factor is null");
  return type_ == CUDNN_DATA_DOUBLE ? *static_cast<const double*>(factor) : *static_cast<const float*>(factor);
}

convprimFusionDescriptor_t Translation::fusion(cudnnTensorDescriptor_t z, cudnnTensorDescriptor_t bias,
                                               cudnnActivationDescriptor_t activation) const {
  convprimFusionDescriptor_t fusion = twin_.fusion.get();
  convprimTensorDescriptor_t part = twin_.part.get();
  if (z != nullptr) set_tensor(part, z);
  check(convprimSetFusionResidual(fusion, z != nullptr ? part : nullptr));
  set_tensor(part, bias);
  check(convprimSetFusionBias(fusion, part));

  cudnnActivationMode_t mode{};
  cudnnNanPropagation_t nan{};
  double parameter = 0;
  read(REAL(cudnnGetActivationDescriptor)(activation, &mode, &nan, &parameter));
  decline_unless(mode == CUDNN_ACTIVATION_RELU || mode == CUDNN_ACTIVATION_IDENTITY,
                 "cuDNN defines this call for ReLU and the identity alone");
  check(convprimSetActivationDescriptor(
      twin_.activation.get(), mode == CUDNN_ACTIVATION_RELU ? CONVPRIM_ACTIVATION_RELU : CONVPRIM_ACTIVATION_IDENTITY,
      0));
  check(convprimSetFusionActivation(fusion, twin_.activation.get()));
  return fusion;
}

}  // namespace compat
