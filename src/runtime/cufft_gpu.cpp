#include <cufft.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

#include "runtime/cufft.h"
#include "runtime/launch.h"
#include "runtime/shared_library.h"

namespace convprim {
namespace {

// Each plan holds tables on the GPU. Those that have lost their users are dropped once this many new ones were made.
constexpr int kPlansBetweenSweeps = 128;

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

double bytes_of(const Transforms& transforms, int64_t count) {
  const int64_t* lengths = transforms.lengths;
  return double(count) * double(lengths[0] * lengths[1] * lengths[2]) *
         (transforms.is_double ? sizeof(double2) : sizeof(float2));
}

using User = std::weak_ptr<const void>;

struct CachedPlan {
  explicit CachedPlan(const Api& api) : api(api) { check(api.create(&handle)); }
  ~CachedPlan() { api.destroy(handle); }
  CachedPlan(const CachedPlan&) = delete;
  CachedPlan& operator=(const CachedPlan&) = delete;

  void add_user(const User& user) {
    if (users.insert(user).second) forget_dead_users();
  }
  void forget_dead_users() {
    for (auto user = users.begin(); user != users.end();) user = user->expired() ? users.erase(user) : std::next(user);
  }

  const Api& api;
  cufftHandle handle = 0;
  size_t work_bytes = 0;
  bool captured = false;  // a graph reads its tables, so it stays as long as the handle
  std::set<User, std::owner_less<User>> users;
};

class Cufft {
 public:
  // Halves the batch until cuFFT can do with the work area.
  void run(const Transforms& transforms, char* data, int sign, void* work_area, double work_bytes,
           cudaStream_t stream) {
    CachedPlan& plan = plan_for(transforms);
    plan.add_user(user);
    if (double(plan.work_bytes) <= work_bytes)
      return execute(plan, transforms.is_double, data, sign, work_area, stream);
    if (transforms.batch == 1) {
      fail(CONVPRIM_STATUS_INTERNAL_ERROR, "cuFFT wants a work area of ", plan.work_bytes, " bytes to transform ",
           int64_t(bytes_of(transforms, 1)));
    }
    Transforms first = transforms, second = transforms;
    first.batch /= 2;
    second.batch -= first.batch;
    const size_t offset = first.batch * first.batch_stride * (first.is_double ? sizeof(double2) : sizeof(float2));
    run(first, data, sign, work_area, work_bytes, stream);
    run(second, data + offset, sign, work_area, work_bytes, stream);
  }

  User user;  // of the run that is under way

 private:
  using Key = std::array<int64_t, 7>;

  CachedPlan& plan_for(const Transforms& transforms) {
    const int64_t* lengths = transforms.lengths;
    const Key key{lengths[0],
                  lengths[1],
                  lengths[2],
                  transforms.batch,
                  transforms.batch_stride,
                  transforms.point_stride,
                  int64_t(transforms.is_double)};
    if (const auto found = plans_.find(key); found != plans_.end()) return *found->second;
    if (++made_ % kPlansBetweenSweeps == 0) drop_unused_plans();
    return *plans_.emplace(key, make(transforms)).first->second;
  }

  std::unique_ptr<CachedPlan> make(const Transforms& transforms) const {
    long long lengths[kSpatialRank];  // NOLINT(google-runtime-int): cuFFT's own type
    int rank = 0;
    for (const int64_t length : transforms.lengths)
      if (length > 1) lengths[rank++] = length;
    auto plan = std::make_unique<CachedPlan>(api_);
    check(api_.set_allocation(plan->handle, 0));
    check(api_.make_plan(plan->handle, rank, lengths, lengths, transforms.point_stride, transforms.batch_stride,
                         lengths, transforms.point_stride, transforms.batch_stride,
                         transforms.is_double ? CUFFT_Z2Z : CUFFT_C2C, transforms.batch, &plan->work_bytes));
    return plan;
  }

  void drop_unused_plans() {
    std::vector<Key> unused;
    for (const auto& [key, plan] : plans_) {
      plan->forget_dead_users();
      if (plan->users.empty() && !plan->captured) unused.push_back(key);
    }
    if (unused.empty()) return;
    check_cuda(cudaDeviceSynchronize(), "dropping cuFFT plans");  // a kernel may still be reading their tables
    for (const Key& key : unused) plans_.erase(key);
  }

  void execute(CachedPlan& plan, bool is_double, void* data, int sign, void* work_area, cudaStream_t stream) const {
    cudaStreamCaptureStatus capture{};
    check_cuda(cudaStreamIsCapturing(stream, &capture), "asking whether the stream is being captured");
    plan.captured = plan.captured || capture != cudaStreamCaptureStatusNone;
    check(api_.set_stream(plan.handle, stream));
    check(api_.set_work_area(plan.handle, work_area));
    check(is_double ? api_.run_double(plan.handle, static_cast<double2*>(data), static_cast<double2*>(data), sign)
                    : api_.run_float(plan.handle, static_cast<float2*>(data), static_cast<float2*>(data), sign));
  }

  const Api api_{};
  std::map<Key, std::unique_ptr<CachedPlan>> plans_;
  int64_t made_ = 0;
};

}  // namespace

void load_cufft(Context& context, const std::shared_ptr<const void>& user) {
  try {
    context.state<Cufft>().user = user;
  } catch (const MissingLibrary&) {
    context.facts.has_cufft = false;
    throw;
  }
}

void transform(Context& context, const Transforms& transforms, void* data, int sign, void* work_area) {
  if (*std::max_element(transforms.lengths, transforms.lengths + kSpatialRank) == 1) return;
  const double work_bytes = cufft_work_bytes(bytes_of(transforms, transforms.batch), bytes_of(transforms, 1));
  context.state<Cufft>().run(transforms, static_cast<char*>(data), sign, work_area, work_bytes,
                             static_cast<cudaStream_t>(context.stream));
}

}  // namespace convprim
