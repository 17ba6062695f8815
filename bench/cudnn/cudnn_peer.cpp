#include "cudnn_peer.h"

#include <algorithm>

namespace bench::cudnn {
namespace {

// cuDNN takes one spatial axis as an image of one row.
ConvolutionProblem as_image(ConvolutionProblem problem) {
  Layer& layer = problem.layer;
  if (layer.stride.size() > 1) return problem;
  for (Sizes* dims : {&layer.x, &layer.w, &layer.y}) dims->insert(dims->begin() + 2, 1);
  for (Sizes* steps : {&layer.stride, &layer.dilation}) steps->insert(steps->begin(), 1);
  for (Sizes* pad : {&layer.pad_before, &layer.pad_after}) pad->insert(pad->begin(), 0);
  return problem;
}

class CudnnPeer final : public Peer {
 public:
  explicit CudnnPeer(void* stream) { check(cudnnSetStream(handle_.get(), static_cast<cudaStream_t>(stream))); }

  std::string name() const override {
    const size_t version = cudnnGetVersion();
    return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100);
  }

  // The descriptor API's few algorithms go near the front, so that a search cut short has tried both interfaces.
  std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Buffers& /*buffers*/,
                                    double seconds) override {
    constexpr ptrdiff_t kEnginesFirst = 3;
    const ConvolutionProblem image = as_image(problem);
    std::vector<Candidate> list = graph_api_candidates(handle_.get(), image, seconds);
    const std::vector<Candidate> algorithms = descriptor_api_candidates(handle_.get(), image);
    list.insert(list.begin() + std::min(kEnginesFirst, list.end() - list.begin()), algorithms.begin(),
                algorithms.end());
    return list;
  }

 private:
  std::shared_ptr<cudnnContext> handle_ = make_owned(cudnnCreate, cudnnDestroy);
};

}  // namespace
}  // namespace bench::cudnn

bench::Peer* convprim_bench_make_peer(convprimHandle_t handle) {
  int device = 0;
  void* stream = nullptr;
  bench::check(convprimGetDevice(handle, &device));
  if (device == CONVPRIM_DEVICE_HOST) throw std::runtime_error("cuDNN needs a GPU, and the device is the host");
  bench::check(convprimGetStream(handle, &stream));
  return new bench::cudnn::CudnnPeer(stream);
}
