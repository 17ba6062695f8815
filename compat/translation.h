// From cuDNN's handles and descriptors to convprim's.
#pragma once
#include <convprim.h>

#include <memory>
#include <mutex>
#include <stdexcept>

#include "real_cudnn.h"

namespace compat {

// The call is cuDNN's to serve, or to refuse. Nothing has been written.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The call began on convprim and failed.
struct Failed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(convprimStatus_t status);
void decline_unless(bool condition, const char* reason);

// x, w and y also stand for their gradients.
struct Descriptors {
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t x;
  cudnnFilterDescriptor_t w;
  cudnnConvolutionDescriptor_t conv;
  cudnnTensorDescriptor_t y;
};

template <class Object>
using Owner = std::shared_ptr<Object>;

// What stands behind one cuDNN handle. The descriptors are set anew for each call.
struct Twin {
  Twin();

  std::mutex mutex;
  Owner<convprimHandle> handle;
  Owner<convprimTensorDescriptor> x, w, y, part;
  Owner<convprimConvolutionDescriptor> conv;
  Owner<convprimActivationDescriptor> activation;
  Owner<convprimFusionDescriptor> fusion;
};

void forget(cudnnHandle_t handle);

// One call's view of its twin, which it holds locked. Throws Declined.
class Translation {
 public:
  Translation(convprimPass_t pass, const Descriptors& given);

  convprimHandle_t handle() const { return twin_.handle.get(); }
  convprimTensorDescriptor_t x() const { return twin_.x.get(); }
  convprimTensorDescriptor_t w() const { return twin_.w.get(); }
  convprimTensorDescriptor_t y() const { return twin_.y.get(); }
  convprimConvolutionDescriptor_t conv() const { return twin_.conv.get(); }
  cudnnMathType_t math() const { return math_; }
  // A scaling factor is a double with double data, and else a float.
  double scalar(const void* factor) const;
  // z is null for none.
  convprimFusionDescriptor_t fusion(cudnnTensorDescriptor_t z, cudnnTensorDescriptor_t bias,
                                    cudnnActivationDescriptor_t activation) const;

 private:
  void set_convolution(cudnnConvolutionDescriptor_t given);

  Twin& twin_;
  const std::lock_guard<std::mutex> lock_;
  cudnnDataType_t type_ = CUDNN_DATA_FLOAT;
  cudnnMathType_t math_ = CUDNN_DEFAULT_MATH;
};

}  // namespace compat
