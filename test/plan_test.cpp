// Plans, and their prepared filters.
#include "harness/harness.h"

namespace {

Owned<convprimFusionDescriptor_t> describe_fusion(const Convolution& convolution) {
  const Case& c = convolution.problem();
  Owned<convprimFusionDescriptor_t> fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  if (convolution.z) ok(convprimSetFusionResidual(fusion, convolution.z->descriptor()));
  if (convolution.bias) ok(convprimSetFusionBias(fusion, convolution.bias->descriptor()));
  ok(convprimSetFusionActivation(fusion, c.activation.describe()));
  if (c.pool) ok(convprimSetFusionPooling(fusion, c.pool->describe(c.size.size())));
  return fusion;
}

// The descriptors that it is made from are gone by the time it runs.
class Plan {
 public:
  Plan(const Device& device, const Convolution& convolution, convprimAlgorithm_t algorithm, convprimFilterForm_t form,
       size_t limit = SIZE_MAX)
      : convolution_(convolution) {
    const Case& c = convolution.problem();
    const auto fusion = describe_fusion(convolution);
    ok(convprimCreatePlan(device, *c.pass, convolution.x.descriptor(), convolution.w.descriptor(), c.describe(),
                          c.is_fused() ? convprimFusionDescriptor_t(fusion) : nullptr, convolution.y.descriptor(),
                          algorithm, limit, form, &plan));
    ok(convprimGetPlan(plan, &kernel, &prepared_bytes));
  }
  ~Plan() { convprimDestroyPlan(plan); }
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  convprimStatus_t run(const Device& device, const void* filter, void* workspace, size_t bytes) const {
    const Case& c = convolution_.problem();
    const auto &z = convolution_.z, &bias = convolution_.bias;
    return convprimRunPlan(device, plan, c.alpha, (c.pass == kForward ? convolution_.x : convolution_.y).data(), filter,
                           workspace, bytes, c.beta, z ? z->data() : nullptr, bias ? bias->data() : nullptr,
                           convolution_.output().data());
  }

  convprimPlan_t plan = nullptr;
  convprimAlgorithmResult_t kernel{};
  size_t prepared_bytes = 0;

 private:
  const Convolution& convolution_;
};

bool is_refused(convprimStatus_t status, const std::string& words, convprimStatus_t as = CONVPRIM_STATUS_BAD_PARAM) {
  return status == as && std::string(convprimGetLastErrorMessage()).find(words) != std::string::npos;
}

}  // namespace

DEVICE_TEST("a plan gives the oracle's result, with its filter as given or prepared", "[plan]") {
  for (const char* words :
       {"pass=data flip beta=1 k=100", "pass=forward k=70 bias activation=relu",
        "pass=forward type=bfloat16 layout=nhwc w=nchw", "pass=forward type=half flip beta=2",
        "pass=forward math=tf32 w=odd c=3", "pass=forward type=double groups=2 stride=2", "pass=forward filter=7 pad=3",
        "pass=forward type=half groups=16 k=16 filter=5", "pass=data type=bfloat16 stride=2 flip alpha=2",
        "pass=data layout=nhwc beta=-1", "pass=forward type=half layout=nhwc z=nchw beta=1 bias activation=relu",
        "pass=forward bias pool_filter=2 pool_stride=2", "pass=forward n=0",
        "pass=data math=tf32 layout=nhwc flip n=16 c=64 k=64 size=40x40", "pass=forward flip n=16 c=64 k=64 size=40x40",
        "pass=data flip c=4 k=4 groups=4 size=40x40 filter=9",
        "pass=forward type=half layout=nhwc n=8 c=117 k=261 filter=1 pad=0"}) {
    Convolution convolution(device, Case("n=2 c=16 k=24 size=12x10 filter=3 pad=1").with(words));
    for (int algorithm = CONVPRIM_ALGO_AUTO; algorithm <= CONVPRIM_ALGO_FFT; ++algorithm)
      for (const auto form : {CONVPRIM_FILTER_AS_GIVEN, CONVPRIM_FILTER_PREPARED}) {
        convolution.randomize(Data::kReals);
        const Convolution::Expected expected = convolution.expected();
        const Plan plan(device, convolution, convprimAlgorithm_t(algorithm), form);
        INFO(words << " by " << plan.kernel.kernel << " in form " << form);
        CHECK((algorithm == CONVPRIM_ALGO_AUTO || plan.kernel.algorithm == algorithm));
        CHECK((plan.prepared_bytes > 0) == (form == CONVPRIM_FILTER_PREPARED));
        const Buffer workspace(device, plan.kernel.workspace), prepared(device, plan.prepared_bytes);
        workspace.fill_with_nan();
        prepared.fill_with_nan();
        const void* filter = convolution.w.data();
        if (form == CONVPRIM_FILTER_PREPARED) {
          ok(convprimPrepareFilter(device, plan.plan, filter, workspace.data(), workspace.bytes(), prepared.data()));
          filter = prepared.data();
          convolution.w.buffer().fill_with_nan();
          workspace.fill_with_nan();
        }
        if (convolution.problem().beta == 0) convolution.output().buffer().fill_with_nan();
        ok(plan.run(Device(device.ordinal()), filter, workspace.data(), workspace.bytes()));
        CHECK(convolution.output().mismatch(expected.exact, expected.tolerance).empty());
        CHECK(workspace.damage() + prepared.damage() == "");
      }
  }
}

HOST_TEST("a plan refuses what it was not made for", "[plan]") {
  const Case c = "pass=forward n=2 c=8 k=8 size=9x9 filter=3";
  const Convolution convolution(device, c);
  const Plan plan(device, convolution, CONVPRIM_ALGO_IM2COL, CONVPRIM_FILTER_AS_GIVEN);
  const Buffer workspace(device, plan.kernel.workspace);
  char* const w = static_cast<char*>(convolution.w.data());
  CHECK(is_refused(plan.run(device, w, workspace.data(), workspace.bytes() - 1), "plan needs",
                   CONVPRIM_STATUS_WORKSPACE_TOO_SMALL));
  CHECK(is_refused(plan.run(device, w + 4, workspace.data(), workspace.bytes()), "filter is not aligned"));
  CHECK(is_refused(plan.run(device, nullptr, workspace.data(), workspace.bytes()), "w is null"));
  CHECK(is_refused(convprimPrepareFilter(device, plan.plan, w, workspace.data(), workspace.bytes(), w), "as given"));
  CHECK(is_refused(convprimGetPlan(nullptr, nullptr, nullptr), "plan is null"));
  const Owned<convprimHandle_t> card(convprimCreateForCard, convprimDestroy, static_cast<const char*>("a100"));
  CHECK(is_refused(convprimPrepareFilter(card, plan.plan, w, nullptr, 0, w), "was made for host"));
  CHECK(convolution.y.is_unchanged());

  CHECK(Plan(device, convolution, CONVPRIM_ALGO_AUTO, CONVPRIM_FILTER_PREPARED, 0).kernel.workspace == 0);
  CHECK_THROWS(Plan(device, convolution, CONVPRIM_ALGO_IM2COL, CONVPRIM_FILTER_AS_GIVEN, 0));
  CHECK_THROWS(Plan(device, convolution, CONVPRIM_ALGO_AUTO, CONVPRIM_FILTER_MAX_ENUM));
  CHECK_THROWS(Plan(device, Convolution(device, c.with("pass=filter")), CONVPRIM_ALGO_AUTO, CONVPRIM_FILTER_AS_GIVEN));
}
