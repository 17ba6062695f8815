// The fused call refuses parts and values that do not fit, and writes nothing. Plans run its parts too.
#include "harness/harness.h"
#include "harness/refusals.h"

namespace {

using Fusion = Owned<convprimFusionDescriptor_t>;
using Change = std::function<void(convprimFusionDescriptor_t, convprimFusionData_t&)>;

// A convolution of ones by threes, upsampled, with a scale of 2 and the statistics of a batch norm.
struct Layer {
  Device device;
  Case c = "n=2 c=4 k=6 size=4x4 filter=3 activation=relu";
  DeviceTensor x, w, y, other, scale, mean, variance;
  Buffer workspace;
  Owned<convprimNormDescriptor_t> norm{convprimCreateNormDescriptor, convprimDestroyNormDescriptor};

  explicit Layer(const Device& device)
      : device(device),
        x(device, kFloat, Values(c.x_dims(), 1)),
        w(device, kFloat, Values(c.w_dims(), 3)),
        y(device, kFloat, Values({2, 6, 6, 6}, 4)),
        other(device, kFloat, Values({2, 6, 6, 6}, 5)),
        scale(device, kFloat, Values({1, 6, 1, 1}, 2)),
        mean(device, kFloat, Values({1, 6, 1}, 6)),
        variance(device, kFloat, Values({1, 6, 1}, 7)),
        workspace(device, 1 << 22) {
    ok(convprimSetNormDescriptor(norm, CONVPRIM_NORM_BATCH, 1, 1e-5, kFloat, nullptr));
  }

  Fusion fusion() const {
    const int64_t factors[] = {2, 2};
    Fusion fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
    ok(convprimSetFusionUpsampling(fusion, 2, factors));
    ok(convprimSetFusionScale(fusion, scale.descriptor()));
    ok(convprimSetFusionStatistics(fusion, norm));
    return fusion;
  }
  convprimFusionData_t data() const {
    convprimFusionData_t data{1};
    data.scale = scale.data();
    data.mean = mean.data();
    data.variance = variance.data();
    return data;
  }
  std::string damage() const {
    for (const DeviceTensor* tensor : {&x, &w, &y, &other, &scale, &mean, &variance})
      if (!tensor->is_unchanged()) return "the tensor of " + to_text(tensor->dims());
    return "";
  }

  void refuses(const std::string& words, const Change& change, convprimPass_t pass = kForward,
               const std::string& geometry = "") const {
    const Fusion changed = fusion();
    convprimFusionData_t values = data();
    change(changed, values);
    expect_refusal(convprimFusedConvolution(device, pass, x.descriptor(), x.data(), w.descriptor(), w.data(),
                                            c.with(geometry).describe(), CONVPRIM_ALGO_AUTO, workspace.data(),
                                            workspace.bytes(), changed, &values, y.descriptor(), y.data()),
                   CONVPRIM_STATUS_BAD_PARAM, words, "the fused call");
    CHECK(damage() == "");
  }
};

}  // namespace

DEVICE_TEST("bad parts and values of a fused call", "[errors][fusion]") {
  const Layer l(device);
  l.refuses("fusion upsamples 1 spatial axes, but x has 2",
            [](auto fusion, auto&) { ok(convprimSetFusionUpsampling(fusion, 1, Dims{2}.data())); });
  l.refuses("longer than 2^48", [](auto fusion, auto&) {
    ok(convprimSetFusionUpsampling(fusion, 2, Dims{1, INT64_MAX}.data()));
  });
  l.refuses("y is 2x6x6x6, but the convolution gives 2x6x2x2",
            [](auto fusion, auto&) { ok(convprimSetFusionUpsampling(fusion, 0, nullptr)); });
  l.refuses(
      "padding mode allows at most 7 for a size of 8",
      [](auto fusion, auto&) { ok(convprimSetFusionPaddingMode(fusion, CONVPRIM_PADDING_REFLECT)); }, kForward,
      "pad=8");
  l.refuses(
      "backward-filter takes only those before it", [](auto, auto&) {}, kBackwardFilter);
  l.refuses("inputScale is 1x6x1x1, but one value per channel is 1x4x1x1",
            [&](auto fusion, auto&) { ok(convprimSetFusionInput(fusion, l.scale.descriptor(), nullptr, nullptr)); });
  l.refuses("a gradient, which goes with neither", [&](auto fusion, auto&) {
    ok(convprimSetFusionActivationGradient(fusion, l.c.activation.describe(), l.other.descriptor()));
  });
  l.refuses("more than one of an activation", [&](auto fusion, auto&) {
    ok(convprimSetFusionPreactivation(fusion, l.other.descriptor()));
    ok(convprimSetFusionNormGradient(fusion, l.norm, l.other.descriptor(), nullptr));
  });
  l.refuses("scale is null", [](auto, auto& data) { data.scale = nullptr; });
  l.refuses("mean is null", [](auto, auto& data) { data.mean = nullptr; });
  l.refuses("saved is given, but fusion has none", [&](auto, auto& data) { data.saved = l.other.data(); });
  l.refuses("reserved words must be 0", [](auto, auto& data) { data.reserved[3] = 1; });
  l.refuses("variance and mean", [](auto, auto& data) { data.variance = data.mean; });
  l.refuses("mean and x", [&](auto, auto& data) { data.mean = static_cast<float*>(l.x.data()) + 5; });
  l.refuses("workspace and variance", [&](auto, auto& data) { data.variance = l.workspace.data() + 64; });
  l.refuses("y and z", [&](auto fusion, auto& data) {
    ok(convprimSetFusionResidual(fusion, l.y.descriptor()));
    ok(convprimSetFusionActivation(fusion, l.c.activation.describe()));
    ok(convprimSetFusionResidualOrder(fusion, CONVPRIM_RESIDUAL_AFTER_ACTIVATION));
    data.beta = 1;
    data.z = l.y.data();
  });

  const convprimFusionData_t data = l.data();
  const Fusion fusion = l.fusion();
  const auto conv = l.c.describe();
  const Damage damage = [&] { return l.damage(); };
  Call(damage, convprimUpsampleForward, "Upsample handle alpha xDesc x beta yDesc y", device, 1, l.scale.descriptor(),
       l.scale.data(), 0, l.scale.descriptor(), l.mean.data())
      .refuses("yDesc", l.y.descriptor(), "y is 2x6x6x6, but must have the batch and channels of x");
  Call(damage, convprimFusedConvolution,
       "Fused handle pass xDesc x wDesc w conv algorithm workspace bytes fusion data yDesc y", device, kForward,
       l.x.descriptor(), l.x.data(), l.w.descriptor(), l.w.data(), conv, CONVPRIM_ALGO_AUTO, l.workspace.data(),
       l.workspace.bytes(), fusion, &data, l.y.descriptor(), l.y.data())
      .refuses("bytes", size_t(0), "needs a workspace of at least", CONVPRIM_STATUS_WORKSPACE_TOO_SMALL)
      .succeeds();
}

DEVICE_TEST("a plan runs the parts of its fusion, with its filter as given or prepared", "[plan][fusion]") {
  for (const convprimFilterForm_t form : {CONVPRIM_FILTER_AS_GIVEN, CONVPRIM_FILTER_PREPARED}) {
    const Layer l(device);
    Dims dims(4);
    ok(convprimGetFusedOutputDims(l.x.descriptor(), l.w.descriptor(), l.c.describe(), l.fusion(), dims.data()));
    CHECK(dims == l.y.dims());
    convprimPlan_t plan = nullptr;
    ok(convprimCreatePlan(device, kForward, l.x.descriptor(), l.w.descriptor(), l.c.describe(), l.fusion(),
                          l.y.descriptor(), CONVPRIM_ALGO_DIRECT, l.workspace.bytes(), form, &plan));
    const std::shared_ptr<convprimPlan> owner(plan, convprimDestroyPlan);
    size_t bytes = 0;
    ok(convprimGetPlan(plan, nullptr, &bytes));
    const Buffer prepared(device, bytes);
    if (bytes > 0)
      ok(convprimPrepareFilter(device, plan, l.w.data(), l.workspace.data(), l.workspace.bytes(), prepared.data()));
    const convprimFusionData_t data = l.data();
    ok(convprimRunFusedPlan(device, plan, l.x.data(), bytes > 0 ? prepared.data() : l.w.data(), l.workspace.data(),
                            l.workspace.bytes(), &data, l.y.data()));
    constexpr double kSum = 2 * 3 * 4 * 9;
    CHECK(l.y.mismatch(Values(dims, kSum)) == "");
    CHECK(l.mean.mismatch(Values({1, 6, 1}, kSum)) == "");
    CHECK(l.variance.mismatch(Values({1, 6, 1}, 0)) == "");
  }
}
