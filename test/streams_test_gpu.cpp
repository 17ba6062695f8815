// Streams, graphs and the current device, as a program with a CUDA runtime of its own sees them.
#include <cuda_runtime_api.h>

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
  Graph(const Device& device, const std::function<convprimStatus_t()>& calls) {
    ok(convprimSetStream(device, stream_.get()));
    cuda(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal));
    const convprimStatus_t status = calls();
    cudaGraph_t graph = nullptr;
    const cudaError_t captured = cudaStreamEndCapture(stream_.get(), &graph);
    const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
    ok(convprimSetStream(device, nullptr));
    ok(status), cuda(captured);
    cudaGraphExec_t executable = nullptr;
    cuda(cudaGraphInstantiate(&executable, graph, 0));
    executable_.reset(executable, cudaGraphExecDestroy);
  }

  void replay() const {
    cuda(cudaGraphLaunch(executable_.get(), stream_.get()));
    cuda(cudaStreamSynchronize(stream_.get()));
  }

 private:
  std::shared_ptr<CUstream_st> stream_ = make_stream();
  std::shared_ptr<CUgraphExec_st> executable_;
};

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
    first.output().restore(), second.output().restore();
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
