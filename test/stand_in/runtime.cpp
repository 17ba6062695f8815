// Runs the library's scratch memory, cuFFT plans and launches over stand-ins for the CUDA runtime and cuFFT. They can
// do what no test can make a real GPU do: keep work under way, ask for the largest work area, and refuse a cluster.
// This is a program of its own, because the other tests link the real runtime.
#include <cufft.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "runtime/cufft.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"
#include "runtime/scratch.h"
#include "runtime/shared_library.h"

using Long = long long;  // NOLINT(google-runtime-int): CUDA's own type

struct CUuserObject_st {
  void* data;
  cudaHostFn_t destroy;
  int references = 1;
};
struct CUgraph_st {
  std::vector<cudaUserObject_t> objects;
};
struct CUstream_st {
  Long id;
  cudaGraph_t capture = nullptr;
  bool is_busy = true;
};
struct CUevent_st {
  cudaStream_t stream = nullptr;
};

namespace {

struct FakePlan {
  Long points, distance, batch;
};

struct Fakes {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  int allocations = 0, plans_made = 0;
  std::map<cufftHandle, FakePlan> plans;
  Long most_work = 0;
  std::multiset<const float2*> transformed;
} fakes;

int failures = 0;

void expect(bool condition, const char* promise) {
  if (condition) return;
  std::printf("failed: %s\n", promise);
  ++failures;
}

cufftResult create_plan(cufftHandle* handle) {
  *handle = ++fakes.plans_made;
  return CUFFT_SUCCESS;
}

cufftResult destroy_plan(cufftHandle handle) {
  return fakes.plans.erase(handle) == 1 ? CUFFT_SUCCESS : CUFFT_INVALID_PLAN;
}

Long work_of(const FakePlan& plan) { return 8 * plan.points * plan.batch * Long(sizeof(float2)); }

cufftResult make_plan(cufftHandle handle, int /*rank*/, const Long* lengths, Long* /*in*/, Long /*in_stride*/,
                      Long distance, Long* /*out*/, Long /*out_stride*/, Long /*out_distance*/, cufftType /*type*/,
                      Long batch, size_t* work) {
  *work = work_of(fakes.plans[handle] = {lengths[0], distance, batch});
  return CUFFT_SUCCESS;
}

cufftResult run_plan(cufftHandle handle, float2* data, float2* /*out*/, int /*sign*/) {
  const FakePlan& plan = fakes.plans.at(handle);
  fakes.most_work = std::max(fakes.most_work, work_of(plan));
  for (Long i = 0; i < plan.batch; ++i) fakes.transformed.insert(data + i * plan.distance);
  return CUFFT_SUCCESS;
}

cufftResult do_nothing() { return CUFFT_SUCCESS; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "a stand-in's error"; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return config->numAttrs > 0 && config->attrs[0].val.clusterDim.x > 3 ? cudaErrorInvalidClusterSize : cudaSuccess;
}
cudaError_t cudaFree(void* memory) {
  std::free(memory);
  return cudaSuccess;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, fakes.mode);
  return cudaSuccess;
}
cudaError_t cudaStreamGetId(cudaStream_t stream, std::make_unsigned_t<Long>* id) {
  *id = stream->id;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, std::make_unsigned_t<Long>*,
                                     cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  *graph = stream->capture;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->stream = stream;
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return event->stream->is_busy ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned, unsigned) {
  *object = new CUuserObject_st{data, destroy};
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned) {
  ++graph->objects.emplace_back(object)->references;
  return cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  if (--object->references > 0) return cudaSuccess;
  object->destroy(object->data);
  delete object;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)

namespace convprim {

void* gpu::allocate(size_t bytes) {
  expect(fakes.mode == cudaStreamCaptureModeRelaxed, "an allocation does not end a capture");
  ++fakes.allocations;
  return std::malloc(bytes);
}

SharedLibrary::SharedLibrary(const std::string& file) : file_(file), handle_(nullptr) {}

void* SharedLibrary::symbol(const char* name) const {
  const std::map<std::string, void*> functions = {{"cufftCreate", reinterpret_cast<void*>(create_plan)},
                                                  {"cufftDestroy", reinterpret_cast<void*>(destroy_plan)},
                                                  {"cufftMakePlanMany64", reinterpret_cast<void*>(make_plan)},
                                                  {"cufftExecC2C", reinterpret_cast<void*>(run_plan)}};
  return handle_ == nullptr && functions.count(name) > 0 ? functions.at(name) : reinterpret_cast<void*>(do_nothing);
}

namespace {

void test_scratch() {
  Context context(0, {}, "a stand-in");
  auto borrow = [&](CUstream_st& stream) {
    context.stream = &stream;
    return StreamScratch(context, 5000).data();
  };
  CUstream_st first{1}, second{2}, third{3};
  const void* const firsts = borrow(first);
  expect(borrow(first) == firsts, "a stream has its block again");
  const void* const seconds = borrow(second);
  expect(seconds != firsts, "busy streams share nothing");
  first.is_busy = false;
  expect(borrow(third) == firsts, "an idle stream's block goes to another");
  expect(borrow(first) != firsts, "and is then no longer its own");

  CUgraph_st graphs[2];
  std::set<const void*> blocks{firsts, seconds, borrow(first)};
  for (CUgraph_st& graph : graphs) {
    first.capture = &graph;
    for (int call = 0; call < 2; ++call) expect(blocks.insert(borrow(first)).second, "a captured call shares nothing");
  }
  const int allocations = fakes.allocations;
  for (int round = 0; round < 100; ++round) {
    for (cudaUserObject_t object : std::exchange(graphs[1].objects, {})) cudaUserObjectRelease(object);
    borrow(first);
  }
  expect(fakes.allocations == allocations, "a graph that is destroyed gives its blocks back");
  expect(fakes.mode == cudaStreamCaptureModeGlobal, "the thread's capture mode is left as it was");
  for (const CUgraph_st& graph : graphs)
    for (cudaUserObject_t object : graph.objects) cudaUserObjectRelease(object);
}

void test_cufft() {
  constexpr int64_t kPoints = 4096, kShapes = 2000;
  CUstream_st stream{1};
  Context context(0, {}, "a stand-in");
  context.stream = &stream;
  std::vector<float2> data(37 * kPoints);
  auto run = [&](const std::shared_ptr<const void>& user, int64_t points, int64_t batch) {
    load_cufft(context, user);
    transform(context, {{1, 1, points}, batch, points}, data.data(), 1, nullptr);
  };
  const auto user = std::make_shared<char>();
  for (const int64_t batch : {1, 2, 37}) {
    fakes.transformed.clear();
    fakes.most_work = 0;
    run(user, kPoints, batch);
    std::multiset<const float2*> all;
    for (int64_t i = 0; i < batch; ++i) all.insert(&data[i * kPoints]);
    expect(fakes.transformed == all, "each transform of a batch is done once");
    const double bytes = kPoints * sizeof(float2);
    expect(double(fakes.most_work) <= cufft_work_bytes(double(batch) * bytes, bytes), "the work area is large enough");
  }

  std::vector<std::shared_ptr<char>> users;
  for (int64_t shape = 0; shape < kShapes; ++shape) run(users.emplace_back(std::make_shared<char>()), 2 + shape, 1);
  const int made = fakes.plans_made;
  run(user, kPoints, 37);
  run(users[0], 2, 1);
  expect(fakes.plans_made == made, "a plan stays as long as its user");
  users.clear();
  for (int64_t shape = 0; shape < kShapes; ++shape) run(std::make_shared<char>(), 2 + shape, 2);
  expect(fakes.plans.size() < 200, "plans without users are dropped");
}

void test_cluster() {
  Context context(0, {}, "a stand-in");
  auto is_launched = [&](int cluster) {
    try {
      launch_untyped(context, nullptr, {1, 32, 0, cluster}, nullptr);
      return true;
    } catch (const MissingLibrary&) {
      return false;
    }
  };
  expect(is_launched(3) && context.facts.most_cluster == 8, "a cluster that fits changes nothing");
  expect(!is_launched(4) && context.facts.most_cluster == 3, "a refused cluster has the call planned again without it");
}

}  // namespace
}  // namespace convprim

int main() try {
  convprim::test_scratch();
  convprim::test_cufft();
  convprim::test_cluster();
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
