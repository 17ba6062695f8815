// Streams, graphs and the current device, as a program with a CUDA runtime of its own sees them.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "harness/each_kernel.h"
#include "harness/harness.h"

namespace {

void cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// It does not wait for the default stream, nor that for it.
std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

// Capture fails if the calls allocate or synchronise, and leaves out whatever they put on another stream.
class Graph {
 public:
  Graph(const Device& device, const std::function<convprimStatus_t()>& calls,
        std::shared_ptr<CUstream_st> stream = make_stream())
      : stream_(std::move(stream)) {
    ok(convprimSetStream(device, stream_.get()));
    cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal));
    const convprimStatus_t status = calls();
    cudaGraph_t graph = nullptr;
    const cudaError_t captured = cudaStreamEndCapture(stream_.get(), &graph);
    const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
    ok(convprimSetStream(device, nullptr));
    ok(status);
    cuda(captured);
    cudaGraphExec_t executable = nullptr;
    cuda(cudaGraphInstantiate(&executable, graph, 0));
    executable_.reset(executable, cudaGraphExecDestroy);
  }

  void launch(cudaStream_t stream) const { cuda(cudaGraphLaunch(executable_.get(), stream)); }
  void replay() const {
    launch(stream_.get());
    cuda(cudaStreamSynchronize(stream_.get()));
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUgraphExec_st> executable_;
};

// A bias's gradient whose sums are split among blocks, and so meet in memory that the caller does not give.
class SplitSum {
 public:
  SplitSum(const Device& device, double value)
      : device_(device),
        value_(value),
        dy_(device, kFloat, Values(Dims{32, 16, 56, 56}, value)),
        sums_(device, kFloat, Values(Dims{1, 16, 1, 1}, 0)) {}

  // It adds to the sums, so that a wrong one in any round shows at the end.
  convprimStatus_t add() const {
    return convprimBiasBackward(device_, 1, dy_.descriptor(), dy_.data(), 1, sums_.descriptor(), sums_.data());
  }
  std::string mismatch_after(int rounds) const {
    return sums_.mismatch(Values(sums_.dims(), rounds * value_ * 32 * 56 * 56));
  }

 private:
  Device device_;
  double value_;
  DeviceTensor dy_, sums_;
};

template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

}  // namespace

GPU_TEST("every kernel can be captured and replayed on new data", "[promises][graphs]") {
  for_each_kernel(device, [&](Convolution& convolution, const Route& route) {
    const Buffer workspace(device, route.workspace);
    const DeviceTensor& output = convolution.output();
    ok(convolution.run(route));
    output.restore();
    const Graph graph(device, [&] { return convolution.call(route, workspace.data()); });
    cuda(cudaDeviceSynchronize());
    expect(output.is_unchanged(), "the captured call ran");
    Random random(1);
    for (int replay = 0; replay < 2; ++replay) {
      for (DeviceTensor* input : {&convolution.x, &convolution.w, &convolution.y})
        if (input != &output) input->write(random_values(input->dims(), Data::kReals, input->type(), random));
      const Buffer::Image plain = output_of(convolution, route);
      output.restore();
      graph.replay();
      expect(output.buffer().download() == plain, "the replay gave other bits than the call");
    }
  });
}

GPU_TEST("a graph outlives the plans that it was captured from", "[promises][graphs]") {
  Convolution convolution(device, "pass=forward type=half layout=nhwc n=2 c=64 k=64 size=12x12 filter=3 pad=1");
  convolution.randomize(Data::kReals);
  std::vector<std::tuple<Buffer, Buffer::Image, Graph>> captured;
  for (const Route& route : routes_of(convolution)) {
    const Buffer workspace(device, route.workspace);
    const Buffer::Image plain = output_of(convolution, route);
    captured.emplace_back(workspace, plain, Graph(device, [&] { return convolution.call(route, workspace.data()); }));
  }
  // Each size of workspace is a query of its own, and these are more than the handle remembers.
  constexpr size_t kQueries = 10000;
  const Convolution tiny(device, "pass=forward");
  const Buffer spare(device, kQueries);
  for (size_t bytes = 1; bytes <= kQueries; ++bytes) ok(tiny.call({CONVPRIM_ALGO_DIRECT, "", bytes}, spare.data()));
  for (const auto& [workspace, plain, graph] : captured) {
    convolution.y.restore();
    graph.replay();
    CHECK((convolution.y.buffer().download() == plain));
  }
}

GPU_TEST("the layers round a convolution can be captured", "[promises][graphs]") {
  Random random(1);
  const Case c = "n=16 c=8 size=64x64 pool_filter=3 pool_stride=2 activation=relu";
  const Values input = random_values(c.x_dims(), Data::kIntegers, kFloat, random);
  const DeviceTensor x(device, kFloat, input, kNchw), y(device, kFloat, c.x_dims(), kNhwc);
  const DeviceTensor dx(device, kFloat, c.x_dims(), kNhwc), bias(device, kFloat, Dims{1, c.c, 1, 1});
  const DeviceTensor pooled(device, kFloat, c.pool->output_dims(c.x_dims()), kNhwc);
  const auto pool = c.pool->describe(2);
  const auto relu = c.activation.describe();
  auto calls = [&] {
    ok(convprimTransformTensor(device, 1, x.descriptor(), x.data(), 0, y.descriptor(), y.data()));
    ok(convprimActivationForward(device, relu, 1, y.descriptor(), y.data(), 0, y.descriptor(), y.data()));
    ok(convprimPoolingForward(device, pool, 1, y.descriptor(), y.data(), 0, pooled.descriptor(), pooled.data()));
    ok(convprimPoolingBackward(device, pool, 1, pooled.descriptor(), pooled.data(), y.descriptor(), y.data(), 0,
                               dx.descriptor(), dx.data()));
    ok(convprimBiasBackward(device, 1, dx.descriptor(), dx.data(), 0, bias.descriptor(), bias.data()));
    return convprimAddBias(device, 1, bias.descriptor(), bias.data(), 1, y.descriptor(), y.data());
  };
  ok(calls());
  for (const DeviceTensor* tensor : {&y, &dx, &pooled, &bias}) tensor->restore();
  Graph(device, calls).replay();
  const Values active = oracle::activation_forward(c.activation, input);
  const Values gradient = oracle::pooling_backward(*c.pool, oracle::pooling_forward(*c.pool, active), active);
  CHECK(y.mismatch(oracle::add_bias(active, oracle::bias_backward(gradient))) == "");
}

GPU_TEST("calls of one handle on two streams share nothing", "[promises][streams]") {
  constexpr int kRounds = 4;
  const std::shared_ptr<CUstream_st> streams[] = {make_stream(), make_stream()};
  auto visit = [&](Convolution& first, const Route& route) {
    Convolution second(device, first.problem().with("seed=1000"));
    second.randomize(Data::kReals);
    const Convolution* const both[] = {&first, &second};
    const Buffer::Image plain[] = {output_of(first, route), output_of(second, route)};
    const Buffer workspaces[] = {{device, route.workspace}, {device, route.workspace}};
    first.output().restore();
    second.output().restore();
    for (int i = 0; i < 2 * kRounds; ++i) {
      ok(convprimSetStream(device, streams[i % 2].get()));
      ok(both[i % 2]->call(route, workspaces[i % 2].data()));
    }
    ok(convprimSetStream(device, nullptr));
    for (int i = 0; i < 2; ++i) {
      cuda(cudaStreamSynchronize(streams[i].get()));
      expect(both[i]->output().buffer().download() == plain[i], "the bits differ from those on the default stream");
    }
  };
  for_each_kernel(device, visit, [](Case& c) { c.beta = 0; });
}

GPU_TEST("bias gradients that were captured on one stream can be replayed at once on two", "[promises][graphs]") {
  constexpr int kRounds = 100;
  const std::shared_ptr<CUstream_st> streams[] = {make_stream(), make_stream()};
  const SplitSum first(device, 1), second(device, -2), plain(device, 4);
  ok(convprimSetStream(device, streams[0].get()));
  ok(plain.add());
  const Graph graphs[] = {{device, [&] { return first.add(); }, streams[0]},
                          {device, [&] { return second.add(); }, streams[0]}};
  ok(convprimSetStream(device, streams[0].get()));
  for (int round = 0; round < kRounds; ++round) {
    for (int i = 0; i < 2; ++i) graphs[i].launch(streams[i].get());
    ok(plain.add());
  }
  ok(convprimSetStream(device, nullptr));
  cuda(cudaDeviceSynchronize());
  CHECK(first.mismatch_after(kRounds) == "");
  CHECK(second.mismatch_after(kRounds) == "");
  CHECK(plain.mismatch_after(kRounds + 1) == "");
}

GPU_TEST("bias gradients share nothing on streams that come and go, or beside a capture", "[promises][streams]") {
  std::vector<SplitSum> sums;
  for (const double value : {1, -2, 4, -8, 16}) sums.emplace_back(device, value);
  constexpr int kRounds = 20;
  for (size_t i = 0; i < 3; ++i) {
    const auto stream = make_stream();  // destroyed while its work is under way, so the next may have its address
    ok(convprimSetStream(device, stream.get()));
    for (int round = 0; round < kRounds; ++round) ok(sums[i].add());
  }
  const auto captured = make_stream(), other = make_stream();
  ok(convprimSetStream(device, captured.get()));
  ok(sums[3].add());
  const auto calls = [&] {
    ok(sums[3].add());
    ok(convprimSetStream(device, other.get()));
    return sums[4].add();
  };
  Graph(device, calls, captured).replay();
  cuda(cudaDeviceSynchronize());
  for (size_t i = 0; i < sums.size(); ++i) CHECK(sums[i].mismatch_after(i < 3 ? kRounds : i == 3 ? 2 : 1) == "");
}

GPU_TEST("a problem on cuFFT can be captured after many others", "[promises][graphs]") {
  auto run_on_cufft = [&](Convolution& convolution) {
    Route route{CONVPRIM_ALGO_FFT, "fft.cufft"};
    convolution.randomize(Data::kReals);
    ok(convolution.query(route));
    ok(convolution.run(route));
    return route;
  };
  const Case c = "pass=forward n=1 c=2 k=3 size=40 filter=9";
  Convolution first(device, c);
  const Route route = run_on_cufft(first);
  const Buffer::Image plain = first.y.buffer().download();
  for (int batch = 2; batch < 150; ++batch) {
    Convolution other(device, c.with("c=5 k=7 n=" + std::to_string(batch)));
    run_on_cufft(other);
  }
  const Buffer workspace(device, route.workspace);
  first.y.restore();
  Graph(device, [&] { return first.call(route, workspace.data()); }).replay();
  CHECK((first.y.buffer().download() == plain));
}

GPU_TEST("a handle runs in the program's own CUDA context, and leaves it current", "[promises]") {
  auto* const create = driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2");
  auto* const destroy = driver_function<CUresult(CUcontext)>("cuCtxDestroy_v2");
  auto* const get_current = driver_function<CUresult(CUcontext*)>("cuCtxGetCurrent");
  ok(convprimSynchronize(device));  // this handle now has the primary context
  CUcontext own = nullptr, current = nullptr;
  REQUIRE(create(&own, 0, device.ordinal()) == CUDA_SUCCESS);
  const std::shared_ptr<CUctx_st> owner(own, destroy);
  const Device inside(device.ordinal());
  for (const Device& handle : {inside, device}) {
    CHECK(check(handle, "n=2 c=16 k=16 size=9x9 filter=3 type=half layout=nhwc").count() > 0);
    get_current(&current);
    CHECK(current == own);
  }
  const Buffer memory(inside, 256);
  auto* const get_attribute = driver_function<CUresult(void*, CUpointer_attribute, void*)>("cuPointerGetAttribute");
  get_attribute(&current, CU_POINTER_ATTRIBUTE_CONTEXT, memory.data());
  CHECK(current == own);
}

// With one GPU this can show only that the calls work.
GPU_TEST("a call leaves the current device as it was", "[promises]") {
  int count = 0, current = -1;
  cuda(cudaGetDeviceCount(&count));
  cuda(cudaSetDevice(count - 1));
  CHECK(check(Device(0), "n=2 c=16 k=16 size=9x9 filter=3").count() > 0);
  const Owned<convprimHandle_t> automatic(convprimCreate, convprimDestroy, CONVPRIM_DEVICE_AUTO);
  ok(convprimGetDevice(automatic, &current));
  CHECK(current == count - 1);
  cuda(cudaGetDevice(&current));
  CHECK(current == count - 1);
  cuda(cudaSetDevice(0));
}
