// cuDNN has two interfaces, and each reaches kernels that the other does not.
#pragma once
#include <cudnn.h>

#include "peer.h"

namespace bench::cudnn {

constexpr size_t kMostWorkspace = size_t(16) << 30;  // its FFT kernels take gigabytes

inline void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

template <class Object>
std::shared_ptr<Object> make_owned(cudnnStatus_t (*create)(Object**), cudnnStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  check(create(&object));
  return {object, destroy};
}

inline cudnnDataType_t data_type(const Configuration& configuration) {
  return std::array{CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16}.at(configuration.type);
}
inline cudnnDataType_t sum_type(const Configuration& configuration) {
  return configuration.type == CONVPRIM_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
}
// On float data cuDNN's tensor-core kernels are TF32.
inline bool forbids_tensor_cores(const Configuration& configuration) {
  return configuration.type == CONVPRIM_DATA_FLOAT && configuration.math != CONVPRIM_MATH_TF32;
}
inline cudnnConvolutionMode_t mode(const Layer& layer) {
  return layer.flipped ? CUDNN_CONVOLUTION : CUDNN_CROSS_CORRELATION;
}

// The module cudnn_sm80 leaves out the kernels that need a Hopper card, and so stands in for cuDNN on an older one.
constexpr bool kOnlySm80 = CONVPRIM_BENCH_ONLY_SM80;
using Admits = std::function<bool(const Candidate&)>;

// Both take a problem of two or three spatial axes, and list the likeliest first.
std::vector<Candidate> descriptor_api_candidates(cudnnHandle_t handle, const ConvolutionProblem& problem);
std::vector<Candidate> graph_api_candidates(cudnnHandle_t handle, const ConvolutionProblem& problem, double seconds,
                                            const Admits& admits);

}  // namespace bench::cudnn
