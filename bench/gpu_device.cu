// The benchmark on a GPU. Data is made and checked there, and calls are timed as replays of a captured graph.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "device.h"

namespace bench {
namespace {

constexpr int kThreads = 256, kBlocks = 2048;
constexpr double kGraphMicroseconds = 500;  // the gap between two replays is then under 1% of one
constexpr int kMostCallsPerGraph = 32;
constexpr int kReplays = 5, kFewReplays = 3;  // few in a quick run, or where a graph is far longer than aimed at
constexpr size_t kScratchBytes = 4 << 20;

void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Load {
  convprimDataType_t type;

  __device__ double operator()(const void* data, int64_t offset) const {
    if (type == CONVPRIM_DATA_FLOAT) return static_cast<const float*>(data)[offset];
    if (type == CONVPRIM_DATA_DOUBLE) return static_cast<const double*>(data)[offset];
    if (type == CONVPRIM_DATA_HALF) return __half2float(static_cast<const __half*>(data)[offset]);
    return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[offset]);
  }
};

__device__ int64_t first_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }
__device__ int64_t index_step() { return int64_t(gridDim.x) * kThreads; }

__global__ void fill_kernel(convprimDataType_t type, void* data, int64_t first, int64_t end) {
  for (int64_t i = first + first_index(); i < end; i += index_step()) {
    const double value = random_normal(i);
    if (type == CONVPRIM_DATA_FLOAT) static_cast<float*>(data)[i] = float(value);
    if (type == CONVPRIM_DATA_DOUBLE) static_cast<double*>(data)[i] = value;
    if (type == CONVPRIM_DATA_HALF) static_cast<__half*>(data)[i] = __float2half(float(value));
    if (type == CONVPRIM_DATA_BFLOAT16) static_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16(float(value));
  }
}

__global__ void find_non_finite_kernel(Load load, const void* data, int64_t count, double* found) {
  double sum = 0;
#pragma unroll 4
  for (int64_t i = first_index(); i < count; i += index_step()) sum += load(data, i);
  if (!isfinite(sum)) *found = 1;
}

__global__ void gather_kernel(Load load, const void* data, const int64_t* offsets, int64_t count, double* values) {
  for (int64_t i = first_index(); i < count; i += index_step()) values[i] = load(data, offsets[i]);
}

// A row of blocks shares the terms of one output.
__global__ void reference_kernel(Reference reference, const Index* outputs, double* sums) {
  const Index output = outputs[blockIdx.y];
  const int64_t terms = reference.terms();
  double sum = 0;
  for (int64_t i = first_index(); i < terms; i += index_step()) sum += reference.term(output, i, Load{reference.type});
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&sums[blockIdx.y], sum);
}

class GpuDevice final : public Device {
 public:
  GpuDevice(Handle owner, int ordinal) : Device(std::move(owner)) {
    check_cuda(cudaSetDevice(ordinal));
    check_cuda(cudaStreamCreate(&stream_));
    check(convprimSetStream(handle(), stream_));
    for (cudaEvent_t& event : events_) check_cuda(cudaEventCreate(&event));
    check_cuda(cudaMalloc(&arguments_, kScratchBytes));
    check_cuda(cudaMalloc(&results_, kScratchBytes));
  }
  ~GpuDevice() override {
    convprimSetStream(handle(), nullptr);
    cudaFree(arguments_);
    cudaFree(results_);
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    cudaStreamDestroy(stream_);
  }

  bool usable() override {
    cudaGetLastError();
    return cudaDeviceSynchronize() == cudaSuccess;
  }
  void poison(void* data, size_t bytes) override { check_cuda(cudaMemsetAsync(data, 0xff, bytes, stream_)); }

  bool all_finite(convprimDataType_t type, const void* data, int64_t count) override {
    return results_of(1, [&] {
             find_non_finite_kernel<<<kBlocks, kThreads, 0, stream_>>>({type}, data, count, results_);
           })[0] == 0;
  }

  std::vector<double> gather(convprimDataType_t type, const void* data, const Sizes& offsets) override {
    const size_t count = offsets.size();
    return results_of(count, [&] {
      gather_kernel<<<count / kThreads + 1, kThreads, 0, stream_>>>({type}, data, upload(offsets), int64_t(count),
                                                                    results_);
    });
  }

  std::vector<double> evaluate(const Reference& reference, const std::vector<Index>& outputs) override {
    const dim3 grid(kBlocks / outputs.size() + 1, outputs.size());
    return results_of(outputs.size(),
                      [&] { reference_kernel<<<grid, kThreads, 0, stream_>>>(reference, upload(outputs), results_); });
  }

  double time_once(const Call& call) override {
    check_cuda(cudaEventRecord(events_[0], stream_));
    call(0);
    check_cuda(cudaEventRecord(events_[1], stream_));
    return microseconds_before(1);
  }

  // A burst is one replay that warms the card and hides the host's launches, then the timed ones. The card then idles
  // for as long, which keeps it under its power limit.
  std::vector<double> time_bursts(const Call& call, int sets, double expected, int bursts) override {
    int calls = int(std::clamp<double>(kGraphMicroseconds / expected, 1, kMostCallsPerGraph));
    if (expected < 2 * kGraphMicroseconds) calls = (calls + sets - 1) / sets * sets;
    const int replays = bursts == 1 || calls * expected > 3 * kGraphMicroseconds ? kFewReplays : kReplays;
    const auto graph = capture(call, sets, calls);
    std::vector<double> samples;
    for (int burst = 0; burst < bursts; ++burst) {
      for (int replay = 0; replay <= replays; ++replay) {
        check_cuda(cudaGraphLaunch(graph.get(), stream_));
        check_cuda(cudaEventRecord(events_[replay], stream_));
      }
      for (int replay = 1; replay <= replays; ++replay) samples.push_back(microseconds_before(replay) / calls);
      std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(samples.back() * calls * (replays + 1)));
    }
    return samples;
  }

 private:
  void fill(convprimDataType_t type, void* data, int64_t first, int64_t end) override {
    fill_kernel<<<kBlocks, kThreads, 0, stream_>>>(type, data, first, end);
    check_cuda(cudaGetLastError());
  }

  template <class T>
  const T* upload(const std::vector<T>& values) {
    check_cuda(cudaMemcpyAsync(arguments_, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, stream_));
    return static_cast<const T*>(arguments_);
  }

  // What `launch` leaves in `count` results that start as 0.
  std::vector<double> results_of(size_t count, const std::function<void()>& launch) {
    std::vector<double> values(count);
    check_cuda(cudaMemsetAsync(results_, 0, count * sizeof(double), stream_));
    launch();
    check_cuda(cudaGetLastError());
    check_cuda(cudaMemcpyAsync(values.data(), results_, count * sizeof(double), cudaMemcpyDefault, stream_));
    check_cuda(cudaStreamSynchronize(stream_));
    return values;
  }

  double microseconds_before(int event) {
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(events_[event]));
    check_cuda(cudaEventElapsedTime(&milliseconds, events_[event - 1], events_[event]));
    return 1e3 * milliseconds;
  }

  std::shared_ptr<CUgraphExec_st> capture(const Call& call, int sets, int calls) {
    std::exception_ptr failure;
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    try {
      for (int i = 0; i < calls; ++i) call(i % sets);
    } catch (...) {
      failure = std::current_exception();  // the stream must leave capture first
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream_, &graph);
    const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> owner(graph, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check_cuda(ended);
    cudaGraphExec_t executable = nullptr;
    check_cuda(cudaGraphInstantiate(&executable, graph));
    return {executable, cudaGraphExecDestroy};
  }

  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, kReplays + 1> events_{};
  void* arguments_ = nullptr;
  double* results_ = nullptr;
};

}  // namespace

std::unique_ptr<Device> make_gpu_device(Handle handle, int ordinal) {
  return std::make_unique<GpuDevice>(std::move(handle), ordinal);
}

}  // namespace bench
