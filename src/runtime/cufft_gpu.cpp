#include <cufft.h>

#include <algorithm>
#include <array>
#include <list>

#include "runtime/cufft.h"
#include "runtime/launch.h"
#include "runtime/shared_library.h"

namespace convprim {
namespace {

// A run needs up to twelve plans (three operands, with whole and ragged chunks), and each holds tables on the GPU.
constexpr size_t kCachedPlans = 128;

struct Api {
  SharedLibrary library{text("libcufft.so.", CUFFT_VER_MAJOR)};
  decltype(cufftCreate)* create = library.function<decltype(cufftCreate)>("cufftCreate");
  decltype(cufftDestroy)* destroy = library.function<decltype(cufftDestroy)>("cufftDestroy");
  decltype(cufftSetAutoAllocation)* set_allocation =
      library.function<decltype(cufftSetAutoAllocation)>("cufftSetAutoAllocation");
  decltype(cufftMakePlanMany64)* make_plan = library.function<decltype(cufftMakePlanMany64)>("cufftMakePlanMany64");
  decltype(cufftSetStream)* set_stream = library.function<decltype(cufftSetStream)>("cufftSetStream");
  decltype(cufftSetWorkArea)* set_work_area = library.function<decltype(cufftSetWorkArea)>("cufftSetWorkArea");
  decltype(cufftExecC2C)* run_float = library.function<decltype(cufftExecC2C)>("cufftExecC2C");
  decltype(cufftExecZ2Z)* run_double = library.function<decltype(cufftExecZ2Z)>("cufftExecZ2Z");
};

void check(cufftResult result) {
  if (result == CUFFT_SUCCESS) return;
  fail(result == CUFFT_ALLOC_FAILED ? CONVPRIM_STATUS_ALLOC_FAILED : CONVPRIM_STATUS_EXECUTION_FAILED,
       "cuFFT failed with error ", int(result));
}

using Key = std::array<int64_t, 7>;

struct CachedPlan {
  CachedPlan(const Api& api, const Key& key) : api(api), key(key) { check(api.create(&handle)); }
  ~CachedPlan() { api.destroy(handle); }
  CachedPlan(const CachedPlan&) = delete;
  CachedPlan& operator=(const CachedPlan&) = delete;

  const Api& api;
  Key key;
  cufftHandle handle = 0;
  bool captured = false;  // a graph reads its tables, so it stays as long as the handle
};

class Cufft {
 public:
  CachedPlan& plan_for(const Transforms& transforms) {
    const int64_t* lengths = transforms.lengths;
    const Key key{lengths[0],
                  lengths[1],
                  lengths[2],
                  transforms.batch,
                  transforms.batch_stride,
                  transforms.point_stride,
                  int64_t(transforms.is_double)};
    const auto found =
        std::find_if(plans_.begin(), plans_.end(), [&](const CachedPlan& plan) { return plan.key == key; });
    if (found != plans_.end()) {
      plans_.splice(plans_.end(), plans_, found);
      return plans_.back();
    }
    std::list<CachedPlan> fresh;
    make(fresh.emplace_back(api, key).handle, transforms);
    auto may_go = [](const CachedPlan& plan) { return !plan.captured; };
    if (size_t(std::count_if(plans_.begin(), plans_.end(), may_go)) >= kCachedPlans) {
      check_cuda(cudaDeviceSynchronize(), "dropping a cuFFT plan");  // a kernel may still be reading its tables
      plans_.erase(std::find_if(plans_.begin(), plans_.end(), may_go));
    }
    plans_.splice(plans_.end(), fresh);
    return plans_.back();
  }

  const Api api{};

 private:
  void make(cufftHandle handle, const Transforms& transforms) const {
    long long lengths[kSpatialRank];  // NOLINT(google-runtime-int): cuFFT's own type
    int rank = 0;
    double bytes = double(transforms.batch) * (transforms.is_double ? sizeof(double2) : sizeof(float2));
    for (const int64_t length : transforms.lengths) {
      if (length > 1) lengths[rank++] = length;
      bytes *= double(length);
    }
    size_t work_bytes = 0;
    check(api.set_allocation(handle, 0));
    check(api.make_plan(handle, rank, lengths, lengths, transforms.point_stride, transforms.batch_stride, lengths,
                        transforms.point_stride, transforms.batch_stride, transforms.is_double ? CUFFT_Z2Z : CUFFT_C2C,
                        transforms.batch, &work_bytes));
    if (double(work_bytes) > cufft_work_bytes(bytes))
      fail(CONVPRIM_STATUS_INTERNAL_ERROR, "cuFFT wants a work area of ", work_bytes, " bytes to transform ",
           int64_t(bytes));
  }

  std::list<CachedPlan> plans_;  // the least recently used first
};

}  // namespace

void load_cufft(Context& context) {
  try {
    context.state<Cufft>();
  } catch (const MissingLibrary&) {
    context.facts.has_cufft = false;
    throw;
  }
}

void transform(Context& context, const Transforms& transforms, void* data, int sign, void* work_area) {
  if (*std::max_element(transforms.lengths, transforms.lengths + kSpatialRank) == 1) return;
  auto& cufft = context.state<Cufft>();
  CachedPlan& plan = cufft.plan_for(transforms);
  auto* stream = static_cast<cudaStream_t>(context.stream);
  cudaStreamCaptureStatus capture{};
  check_cuda(cudaStreamIsCapturing(stream, &capture), "asking whether the stream is being captured");
  plan.captured = plan.captured || capture != cudaStreamCaptureStatusNone;
  check(cufft.api.set_stream(plan.handle, stream));
  check(cufft.api.set_work_area(plan.handle, work_area));
  check(transforms.is_double
            ? cufft.api.run_double(plan.handle, static_cast<double2*>(data), static_cast<double2*>(data), sign)
            : cufft.api.run_float(plan.handle, static_cast<float2*>(data), static_cast<float2*>(data), sign));
}

}  // namespace convprim
