// Every engine configuration that the heuristics of cuDNN's graph API propose.
#include <algorithm>
#include <chrono>

#include "cudnn_peer.h"

namespace bench::cudnn {
namespace {

// A descriptor of the graph API, which keeps alive the descriptors that it refers to.
class Node {
 public:
  explicit Node(cudnnBackendDescriptorType_t type) {
    void* descriptor = nullptr;
    check(cudnnBackendCreateDescriptor(type, &descriptor));
    descriptor_.reset(descriptor, cudnnBackendDestroyDescriptor);
  }

  void* get() const { return descriptor_.get(); }
  cudnnStatus_t finalize() const { return cudnnBackendFinalize(get()); }

  template <class T>
  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(get(), name, type, int64_t(values.size()), values.data()));
  }
  template <class T>
  void set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    set(name, type, std::vector<T>{value});
  }
  void set(cudnnBackendAttributeName_t name, const Sizes& values) { set(name, CUDNN_TYPE_INT64, values); }
  void link(cudnnBackendAttributeName_t name, const Node& part) {
    set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
    parts_.push_back(std::make_shared<Node>(part));
  }

  // Fills `values`, and returns how many there are; 0 on failure.
  template <class T>
  int64_t read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t capacity, T* values) const {
    int64_t count = 0;
    return cudnnBackendGetAttribute(get(), name, type, capacity, &count, values) == CUDNN_STATUS_SUCCESS ? count : 0;
  }

 private:
  std::vector<std::shared_ptr<Node>> parts_;
  std::shared_ptr<void> descriptor_;
};

// Tensors are numbered as a call takes them: its two inputs, then its output.
Node tensor(int64_t number, const Sizes& dims, const Configuration& configuration) {
  constexpr int64_t kAlignment = 32;
  Node node(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  node.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(configuration));
  node.set(CUDNN_ATTR_TENSOR_DIMENSIONS, dims);
  node.set(CUDNN_ATTR_TENSOR_STRIDES, packed_strides(dims, configuration.layout));
  node.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {number});
  node.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {kAlignment});
  check(node.finalize());
  return node;
}

Node convolution(const Layer& layer, const Configuration& configuration) {
  Node node(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  node.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, sum_type(configuration));
  node.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, mode(layer));
  node.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {int64_t(layer.stride.size())});
  node.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, layer.pad_before);
  node.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, layer.pad_after);
  node.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, layer.dilation);
  node.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, layer.stride);
  check(node.finalize());
  return node;
}

struct PassNames {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t x, w, y, conv, alpha, beta;
  int64_t x_number, w_number, y_number;
};

#define CONVOLUTION(NAME) CUDNN_ATTR_OPERATION_CONVOLUTION_##NAME
constexpr std::array<PassNames, 3> kPasses = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CONVOLUTION(FORWARD_X), CONVOLUTION(FORWARD_W),
     CONVOLUTION(FORWARD_Y), CONVOLUTION(FORWARD_CONV_DESC), CONVOLUTION(FORWARD_ALPHA), CONVOLUTION(FORWARD_BETA), 1,
     2, 3},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CONVOLUTION(BWD_DATA_DX), CONVOLUTION(BWD_DATA_W),
     CONVOLUTION(BWD_DATA_DY), CONVOLUTION(BWD_DATA_CONV_DESC), CONVOLUTION(BWD_DATA_ALPHA), CONVOLUTION(BWD_DATA_BETA),
     3, 1, 2},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CONVOLUTION(BWD_FILTER_X),
     CONVOLUTION(BWD_FILTER_DW), CONVOLUTION(BWD_FILTER_DY), CONVOLUTION(BWD_FILTER_CONV_DESC),
     CONVOLUTION(BWD_FILTER_ALPHA), CONVOLUTION(BWD_FILTER_BETA), 1, 3, 2},
}};
#undef CONVOLUTION

Node operation_graph(cudnnHandle_t handle, const ConvolutionProblem& problem) {
  const auto& [layer, configuration, pass] = problem;
  const PassNames& names = kPasses.at(pass);
  Node operation(names.operation);
  operation.link(names.x, tensor(names.x_number, layer.x, configuration));
  operation.link(names.w, tensor(names.w_number, layer.w, configuration));
  operation.link(names.y, tensor(names.y_number, layer.y, configuration));
  operation.link(names.conv, convolution(layer, configuration));
  for (const auto& [name, value] : {std::pair{names.alpha, 1.0}, {names.beta, 0.0}}) {
    if (configuration.type == CONVPRIM_DATA_DOUBLE) {
      operation.set(name, CUDNN_TYPE_DOUBLE, value);
    } else {
      operation.set(name, CUDNN_TYPE_FLOAT, float(value));
    }
  }
  check(operation.finalize());
  Node graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle);
  check(graph.finalize());
  return graph;
}

std::vector<Node> engine_configurations(const Node& graph, cudnnBackendHeurMode_t mode) {
  Node heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
  heuristic.set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (heuristic.finalize() != CUDNN_STATUS_SUCCESS) return {};
  std::vector<void*> descriptors(
      heuristic.read<void*>(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr));
  std::vector<Node> nodes;
  for (void*& descriptor : descriptors) descriptor = nodes.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
  const auto capacity = int64_t(nodes.size());
  const int64_t count =
      heuristic.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, capacity, descriptors.data());
  return {nodes.begin(), nodes.begin() + std::min(count, capacity)};
}

// The engine's number, or nothing if it would round the operands more than the configuration allows.
std::optional<int64_t> allowed_engine(const Node& engine_configuration, const Configuration& configuration) {
  const Node engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  void* descriptor = engine.get();
  engine_configuration.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &descriptor);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(
      engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, int64_t(notes.size()), notes.data()));
  for (const cudnnBackendNumericalNote_t note : notes)
    if (note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
        (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && forbids_tensor_cores(configuration)))
      return std::nullopt;
  int64_t number = 0;
  engine.read(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &number);
  return number;
}

void execute(cudnnHandle_t handle, const Node& plan, const Buffers& buffers) {
  Node pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
           std::vector<const void*>{buffers.inputs[0], buffers.inputs[1], buffers.output});
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {1, 2, 3});
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, buffers.workspace);
  check(pack.finalize());
  check(cudnnBackendExecute(handle, plan.get(), pack.get()));
}

}  // namespace

std::vector<Candidate> graph_api_candidates(cudnnHandle_t handle, const ConvolutionProblem& problem, double seconds,
                                            const Admits& admits) {
  const Node graph = operation_graph(handle, problem);
  std::vector<Candidate> list;
  // Some engines are compiled when their plan is built.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK})
    for (const Node& engine_configuration : engine_configurations(graph, mode)) {
      if (!list.empty() && std::chrono::steady_clock::now() > deadline) return list;
      const std::optional<int64_t> engine = allowed_engine(engine_configuration, problem.configuration);
      if (!engine) continue;
      Node plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle);
      plan.link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine_configuration);
      if (plan.finalize() != CUDNN_STATUS_SUCCESS) continue;
      int64_t bytes = 0;
      plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
      if (size_t(bytes) > kMostWorkspace) continue;
      list.push_back({"engine_" + std::to_string(*engine), NAN, size_t(bytes),
                      [handle, plan, graph](const Buffers& buffers) { execute(handle, plan, buffers); }});
      if (!admits(list.back())) list.pop_back();
    }
  return list;
}

}  // namespace bench::cudnn
