// The handle lends out blocks of memory. After a plain call, the same stream may have a block again at once, and
// another stream when the call has ended. A captured call keeps its block until the graph is destroyed. cudaMallocAsync
// would do much the same, but a graph that holds its nodes cannot be cloned, nested or instantiated twice.
#include <atomic>
#include <list>
#include <memory>

#include "runtime/gpu.h"
#include "runtime/launch.h"
#include "runtime/scratch.h"

namespace convprim {

using StreamId = unsigned long long;  // NOLINT(google-runtime-int): CUDA's own type

struct ScratchBlock {
  size_t bytes = 0;
  std::shared_ptr<void> memory;
  std::shared_ptr<CUevent_st> last_use;  // of a block for plain calls
  StreamId last_stream = 0;              // unlike its address, a stream's id is never given to another
  // Of a block for captured calls. A thread of CUDA's clears it, perhaps after the handle has gone.
  std::shared_ptr<std::atomic<bool>> in_graph;
};

namespace {

constexpr size_t kLeastBlockBytes = 4096;

// While any thread captures, CUDA refuses allocations and queries unless the caller vouches that no graph needs them
// repeated.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

class Blocks {
 public:
  ScratchBlock& for_stream(cudaStream_t stream, size_t bytes) {
    StreamId id = 0;
    check_cuda(cudaStreamGetId(stream, &id), "asking for the stream's id");
    for (ScratchBlock& block : plain_)
      if (block.bytes == bytes && block.last_stream == id) return block;
    const OutsideCapture outside;
    for (ScratchBlock& block : plain_) {
      if (block.bytes != bytes || cudaEventQuery(block.last_use.get()) != cudaSuccess) continue;
      block.last_stream = id;
      return block;
    }
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    const std::shared_ptr<CUevent_st> last_use(event, cudaEventDestroy);
    return plain_.emplace_back(ScratchBlock{bytes, {gpu::allocate(bytes), cudaFree}, last_use, id});
  }

  ScratchBlock& for_graph(cudaGraph_t graph, size_t bytes) {
    constexpr const char* kLending = "lending memory to a graph";
    using Flag = std::shared_ptr<std::atomic<bool>>;
    ScratchBlock& block = in_no_graph(bytes);
    auto flag = std::make_unique<Flag>(block.in_graph);
    const cudaHostFn_t give_back = [](void* data) {
      const std::unique_ptr<Flag> in_graph(static_cast<Flag*>(data));
      **in_graph = false;
    };
    cudaUserObject_t loan = nullptr;
    check_cuda(cudaUserObjectCreate(&loan, flag.get(), give_back, 1, cudaUserObjectNoDestructorSync), kLending);
    **flag.release() = true;
    const cudaError_t retained = cudaGraphRetainUserObject(graph, loan);
    cudaUserObjectRelease(loan);
    check_cuda(retained, kLending);
    return block;
  }

 private:
  ScratchBlock& in_no_graph(size_t bytes) {
    for (ScratchBlock& block : captured_)
      if (block.bytes == bytes && !*block.in_graph) return block;
    const OutsideCapture outside;
    return captured_.emplace_back(
        ScratchBlock{bytes, {gpu::allocate(bytes), cudaFree}, nullptr, 0, std::make_shared<std::atomic<bool>>(false)});
  }

  std::list<ScratchBlock> plain_, captured_;
};

}  // namespace

StreamScratch::StreamScratch(Context& context, size_t bytes) : stream_(context.stream) {
  size_t block_bytes = kLeastBlockBytes;
  while (block_bytes < bytes) block_bytes *= 2;
  auto* const stream = static_cast<cudaStream_t>(stream_);
  cudaStreamCaptureStatus capture{};
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream, &capture, nullptr, &graph),
             "asking whether the stream is being captured");
  is_captured_ = capture != cudaStreamCaptureStatusNone;
  auto& blocks = context.state<Blocks>();
  block_ = is_captured_ ? &blocks.for_graph(graph, block_bytes) : &blocks.for_stream(stream, block_bytes);
}

StreamScratch::~StreamScratch() {
  if (!is_captured_) cudaEventRecord(block_->last_use.get(), static_cast<cudaStream_t>(stream_));
}

void* StreamScratch::data() const { return block_->memory.get(); }

}  // namespace convprim
