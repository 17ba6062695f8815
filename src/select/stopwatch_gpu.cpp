#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/launch.h"
#include "select/stopwatch.h"

namespace convprim {
namespace {

constexpr double kGraphMicroseconds = 200;  // long beside the gap between two replays
constexpr int kMostCalls = 16, kReplays = 3;

void check(cudaError_t status) { check_cuda(status, "timing a kernel"); }

template <class Object>
using Owner = std::unique_ptr<Object, cudaError_t (*)(Object*)>;

// The handle's stream may be one that cannot be captured, so the calls go to a stream of their own.
Owner<CUgraph_st> capture(Context& context, cudaStream_t stream, const std::function<void()>& call, int calls) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  void* const callers = std::exchange(context.stream, stream);
  std::exception_ptr failure;
  try {
    for (int i = 0; i < calls; ++i) call();
  } catch (...) {
    failure = std::current_exception();
  }
  context.stream = callers;
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream, &graph);
  Owner<CUgraph_st> owner(graph, cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(ended);
  return owner;
}

}  // namespace

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &capture));
  return capture != cudaStreamCaptureStatusNone;
}

double time_on_gpu(Context& context, const std::function<void()>& call, double expected) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const Owner<CUstream_st> stream_owner(stream, cudaStreamDestroy);
  const int calls = int(std::clamp<double>(kGraphMicroseconds / expected, 1, kMostCalls));
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, capture(context, stream, call, calls).get()));
  const Owner<CUgraphExec_st> graph_owner(graph, cudaGraphExecDestroy);

  // The first replay is not timed: it keeps the card busy while the others are launched.
  std::vector<Owner<CUevent_st>> ends;
  for (int replay = 0; replay <= kReplays; ++replay) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event));
    ends.emplace_back(event, cudaEventDestroy);
  }
  for (const Owner<CUevent_st>& end : ends) {
    check(cudaGraphLaunch(graph, stream));
    check(cudaEventRecord(end.get(), stream));
  }
  check(cudaStreamSynchronize(stream));
  std::array<float, kReplays> milliseconds{};
  for (int i = 0; i < kReplays; ++i) check(cudaEventElapsedTime(&milliseconds[i], ends[i].get(), ends[i + 1].get()));
  return 1e3 * *std::min_element(milliseconds.begin(), milliseconds.end()) / calls;
}

}  // namespace convprim
