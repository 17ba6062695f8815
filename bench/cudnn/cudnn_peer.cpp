#include "cudnn_peer.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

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

// Whether a kernel that the candidate would launch is built for Hopper, by its name. Nothing runs.
bool needs_hopper(const Candidate& candidate, Buffers buffers, cudaStream_t stream) {
  buffers.workspace = buffers.output;
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
  bool is_refused = false;
  try {
    candidate.run(buffers);
  } catch (const std::runtime_error&) {
    is_refused = true;
  }
  const auto path = std::filesystem::temp_directory_path() / ("convprim_bench_" + std::to_string(getpid()) + ".dot");
  if (cudaStreamEndCapture(stream, &graph) != cudaSuccess) return true;
  is_refused |= cudaGraphDebugDotPrint(graph, path.c_str(), 0) != cudaSuccess;
  cudaGraphDestroy(graph);
  std::ostringstream description;
  description << std::ifstream(path).rdbuf();
  std::filesystem::remove(path);
  auto names = [&](const char* word) { return description.str().find(word) != std::string::npos; };
  return is_refused || names("sm90") || names("nvjet");
}

class CudnnPeer final : public Peer {
 public:
  explicit CudnnPeer(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {
    check(cudnnSetStream(handle_.get(), stream_));
  }

  std::string name() const override {
    const size_t version = cudnnGetVersion();
    return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) +
           (kOnlySm80 ? " without its Hopper kernels" : "");
  }

  // The descriptor API's few algorithms go near the front, so that a search cut short has tried both interfaces.
  std::vector<Candidate> candidates(const ConvolutionProblem& problem, const Buffers& buffers,
                                    double seconds) override {
    constexpr ptrdiff_t kEnginesFirst = 3;
    const ConvolutionProblem image = as_image(problem);
    const Admits admits = [&](const Candidate& one) { return !kOnlySm80 || !needs_hopper(one, buffers, stream_); };
    std::vector<Candidate> list = graph_api_candidates(handle_.get(), image, seconds, admits);
    std::vector<Candidate> algorithms = descriptor_api_candidates(handle_.get(), image);
    algorithms.erase(std::remove_if(algorithms.begin(), algorithms.end(), std::not_fn(admits)), algorithms.end());
    list.insert(list.begin() + std::min(kEnginesFirst, list.end() - list.begin()), algorithms.begin(),
                algorithms.end());
    return list;
  }

 private:
  cudaStream_t stream_;
  std::shared_ptr<cudnnContext> handle_ = make_owned(cudnnCreate, cudnnDestroy);
};

}  // namespace
}  // namespace bench::cudnn

bench::Peer* convprim_bench_make_peer(convprimHandle_t handle) {
  return new bench::cudnn::CudnnPeer(bench::PeerGpu(handle, "cuDNN").stream);
}
