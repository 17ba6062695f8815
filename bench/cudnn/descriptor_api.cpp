// Every algorithm of cuDNN's descriptor API: the list that its own timed search goes through.
#include <climits>

#include "cudnn_peer.h"

namespace bench::cudnn {
namespace {

std::vector<int> narrow(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

struct Descriptors {
  std::shared_ptr<cudnnTensorStruct> x = make_owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor),
                                     y = make_owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  std::shared_ptr<cudnnFilterStruct> w = make_owned(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  std::shared_ptr<cudnnConvolutionStruct> conv =
      make_owned(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);

  Descriptors(const Layer& layer, const Configuration& configuration) {
    const int rank = int(layer.x.size());
    const cudnnDataType_t type = data_type(configuration);
    const auto format = configuration.layout == CONVPRIM_LAYOUT_NHWC ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW;
    for (const auto& [tensor, dims] : {std::pair{x, layer.x}, {y, layer.y}})
      check(cudnnSetTensorNdDescriptor(tensor.get(), type, rank, narrow(dims).data(),
                                       narrow(packed_strides(dims, configuration.layout)).data()));
    check(cudnnSetFilterNdDescriptor(w.get(), type, format, rank, narrow(layer.w).data()));
    check(cudnnSetConvolutionNdDescriptor(conv.get(), rank - 2, narrow(layer.pad_before).data(),
                                          narrow(layer.stride).data(), narrow(layer.dilation).data(), mode(layer),
                                          sum_type(configuration)));
    check(cudnnSetConvolutionGroupCount(conv.get(), int(layer.groups)));
  }
};

// The three passes' functions differ only in the types of their descriptors and of their algorithm.
template <class First, class Second, class Output, class Algorithm, class Rank, class Run>
std::vector<Candidate> pass_candidates(
    cudnnHandle_t handle, const Configuration& configuration, const std::shared_ptr<cudnnConvolutionStruct>& conv,
    const std::shared_ptr<First>& first, const std::shared_ptr<Second>& second, const std::shared_ptr<Output>& output,
    cudnnStatus_t (*rank)(cudnnHandle_t, First*, Second*, cudnnConvolutionDescriptor_t, Output*, int, int*, Rank*),
    cudnnStatus_t (*size)(cudnnHandle_t, First*, Second*, cudnnConvolutionDescriptor_t, Output*, Algorithm, size_t*),
    Run* run) {
  constexpr int kMostAlgorithms = 32;
  const bool plain = forbids_tensor_cores(configuration), doubles = configuration.type == CONVPRIM_DATA_DOUBLE;
  check(cudnnSetConvolutionMathType(conv.get(), plain ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH));
  std::vector<Rank> ranking(kMostAlgorithms);
  int count = 0;
  rank(handle, first.get(), second.get(), conv.get(), output.get(), kMostAlgorithms, &count, ranking.data());
  ranking.resize(count);
  std::vector<Candidate> list;
  for (const Rank& entry : ranking) {
    const cudnnMathType_t math = plain ? CUDNN_FMA_MATH : entry.mathType;
    size_t bytes = 0;
    check(cudnnSetConvolutionMathType(conv.get(), math));
    if (size(handle, first.get(), second.get(), conv.get(), output.get(), entry.algo, &bytes) != CUDNN_STATUS_SUCCESS ||
        bytes > kMostWorkspace)
      continue;
    auto call = [=](const Buffers& buffers) {
      const float one_float = 1;
      const double one_double = 1, zero = 0;  // 0 has the same first bytes in both types
      check(cudnnSetConvolutionMathType(conv.get(), math));
      check(run(handle, doubles ? static_cast<const void*>(&one_double) : &one_float, first.get(), buffers.inputs[0],
                second.get(), buffers.inputs[1], conv.get(), entry.algo, buffers.workspace, bytes, &zero, output.get(),
                buffers.output));
    };
    list.push_back({"algorithm_" + std::to_string(entry.algo), NAN, bytes, call});
  }
  return list;
}

}  // namespace

std::vector<Candidate> descriptor_api_candidates(cudnnHandle_t handle, const ConvolutionProblem& problem) {
  const auto& [layer, configuration, pass] = problem;
  if (layer.pad_before != layer.pad_after || std::max({product(layer.x), product(layer.w), product(layer.y)}) > INT_MAX)
    return {};
  const auto [x, y, w, conv] = Descriptors(layer, configuration);
  if (pass == CONVPRIM_PASS_FORWARD)
    return pass_candidates(handle, configuration, conv, x, w, y, cudnnGetConvolutionForwardAlgorithm_v7,
                           cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward);
  if (pass == CONVPRIM_PASS_BACKWARD_DATA)
    return pass_candidates(handle, configuration, conv, w, y, x, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                           cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnConvolutionBackwardData);
  return pass_candidates(handle, configuration, conv, x, y, w, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                         cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnConvolutionBackwardFilter);
}

}  // namespace bench::cudnn
