#include <array>

#include "harness/refusals.h"
#include "norm_case.h"

namespace {

constexpr int kActivations = CONVPRIM_ACTIVATION_MISH + 1;

// The optional parts, at random.
NormCase with_random_parts(NormCase c, Random& random) {
  if (!random.one_in(4)) c.activation = {convprimActivationMode_t(random.between(0, kActivations - 1)), 0.75};
  for (bool* part : {&c.has_z, &c.has_skip, &c.has_dz, &c.has_float_parameters, &c.in_halves}) *part = random.one_in(2);
  c.has_parameters = !random.one_in(5);
  c.in_place = random.one_in(4);
  return c;
}

// Calls check(case) for each mode in both layouts, on a shape that the vector kernels take and one that they do not.
template <class Check>
void for_each_kind(const Check& check) {
  for (const convprimNormMode_t mode : kNormModes)
    for (const Storage& storage : {kNhwc, kNchw})
      for (const Dims& dims : {Dims{3, 48, 8, 12}, Dims{2, 21, 7, 9}}) check(NormCase{mode, dims, kFloat, storage, 3});
}

}  // namespace

DEVICE_TEST("norms of every mode, type, rank and storage", "[norm]") {
  Random random(1);
  for (int i = 0; i < (device.is_gpu() ? 1500 : 400); ++i) {
    const int64_t channels = random.pick({1, 3, 8, 24, 40, 66, 96});
    NormCase c{kNormModes[i % 5], {random.between(1, 4), channels}, generate_type(random), generate_storage(random)};
    for (int64_t axes = random.between(1, 3); axes > 0; --axes) c.dims.push_back(random.pick({1, 2, 5, 8}));
    if (random.one_in(2)) c.storage = {random.pick({Layout::kNhwc, Layout::kNchw}), random.pick({0, 0, 8})};
    do c.groups = random.between(1, channels);
    while (channels % c.groups != 0);
    const bool has_one_value = product(c.dims, 2) * (c.mode == kBatchNorm ? c.dims[0] : 1) == 1;
    if (has_one_value && (c.mode == kBatchNorm || c.mode == kInstanceNorm)) c.dims.back() = 16;
    c.mixes_storage = random.one_in(6);
    c.epsilon = 0.125;  // a set of a few values may have almost no deviation, which would magnify all rounding
    check_norm(device, with_random_parts(c, random), i);
  }
}

DEVICE_TEST("norms of tensors that take many tiles, blocks and parts", "[norm]") {
  const std::pair<convprimNormMode_t, Dims> shapes[] = {
      {kBatchNorm, {4, 16, 40, 41}},   {kBatchNorm, {5, 144, 7, 7}},  {kBatchNorm, {40, 24, 7, 7}},
      {kBatchNorm, {700, 72, 1}},      {kBatchNorm, {2500, 3, 5}},    {kBatchNorm, {2, 2056, 3, 3}},
      {kGroupNorm, {2, 96, 24, 16}},   {kGroupNorm, {1, 1280, 8, 4}}, {kInstanceNorm, {2, 8, 96, 64}},
      {kInstanceNorm, {90, 16, 4, 4}}, {kLayerNorm, {2, 96, 15, 15}}, {kLayerNorm, {130, 384, 1}},
      {kLayerNorm, {1, 768, 7, 7}},    {kLayerNorm, {9, 2056, 1, 1}}, {kRmsNorm, {3, 1000, 11}},
      {kRmsNorm, {2, 8, 50, 40}}};
  Random random(2);
  for (const auto& [mode, dims] : shapes)
    for (const Storage& storage : {kNhwc, kNchw})
      for (const convprimDataType_t type : {kBfloat16, kFloat})
        check_norm(device, with_random_parts({mode, dims, type, storage, 32}, random));
}

DEVICE_TEST("layer and RMS norms whose threads take several packs", "[norm]") {
  const int64_t elements = device.is_gpu() ? 1'700'000 : 30'000;
  Random random(6);
  for (const int64_t channels : {96, 128, 768, 1024, 3072})
    for (const convprimDataType_t type : {kBfloat16, kHalf, kFloat}) {
      NormCase c{random.pick({kLayerNorm, kLayerNorm, kRmsNorm}), {elements / channels + 1, channels, 1}, type};
      c.has_skip = random.one_in(2);
      c.has_float_parameters = random.one_in(2);
      check_norm(device, c, channels);
    }
}

GPU_TEST("norms of tensors that fill the card", "[norm]") {
  const std::pair<convprimNormMode_t, Dims> shapes[] = {{kBatchNorm, {33, 24, 56, 57}},
                                                        {kGroupNorm, {2, 96, 128, 120}},
                                                        {kLayerNorm, {4, 192, 56, 57}},
                                                        {kRmsNorm, {33, 264, 20, 20}}};
  Random random(3);
  for (const auto& [mode, dims] : shapes)
    for (const Storage& storage : {kNhwc, kNchw})
      check_norm(device, with_random_parts({mode, dims, kBfloat16, storage, 32}, random));
}

DEVICE_TEST("norms of data whose mean is 1,000 times its deviation", "[norm]") {
  for_each_kind([&](NormCase c) {
    c.shape_x = [](Values& x) {
      for (double& value : x.data) value += 1000;
    };
    c.mean_over_deviation = 1000;
    for (const convprimDataType_t type : {kFloat, kHalf}) {
      c.type = type;
      check_norm(device, c);
    }
  });
}

DEVICE_TEST("a constant has no variance, and is normalised to the bias", "[norm]") {
  for_each_kind([&](const NormCase& c) {
    if (c.mode == kRmsNorm) return;
    const DeviceTensor x(device, kFloat, Values(c.dims, 1234.567), c.storage), y(device, kFloat, c.dims, c.storage);
    const Values ones({1, c.dims[1], 1}, 1);
    const Dims sets = oracle::Norm(c.mode, c.groups, 1, x.written(), ones, ones, x.written()).mean.dims;
    const DeviceTensor bias(device, kFloat, ones), mean(device, kFloat, sets), variance(device, kFloat, sets);
    const Buffer workspace = norm_workspace(device, c.describe(), x);
    INFO("mode " << c.mode << " " << text_of(x));
    ok(convprimNormForward(device, c.describe(), x.descriptor(), x.data(), nullptr, bias.data(), nullptr, nullptr,
                           workspace.data(), workspace.bytes(), mean.data(), variance.data(), y.descriptor(),
                           y.data()));
    CHECK(mean.mismatch(Values(sets, 1234.567)) == "");
    CHECK(variance.mismatch(Values(sets, 0)) == "");
    CHECK(y.mismatch(Values(c.dims, 1)) == "");
  });
}

DEVICE_TEST("a NaN stays in its own set", "[norm]") {
  for_each_kind([&](NormCase c) {
    c.shape_x = [](Values& x) { x.data[x.data.size() / 2 + 5] = NAN; };
    c.type = kBfloat16;
    check_norm(device, c);
  });
}

DEVICE_TEST("norms repeat their bits, with or without statistics in any form", "[norm]") {
  for_each_kind([&](NormCase c) {
    c.type = kBfloat16;
    Random random(4);
    const DeviceTensor x(device, c.type, random_values(c.dims, Data::kReals, c.type, random), c.storage);
    const DeviceTensor y(device, c.type, c.dims, c.storage);
    const Dims per_channel{1, c.dims[1], 1};
    const oracle::Norm exact(c.mode, c.groups, c.epsilon, x.written(), Values(per_channel, 1), Values(per_channel),
                             Values(c.dims));
    const auto norm = c.describe();
    const Buffer workspace = norm_workspace(device, norm, x);
    auto forward = [&](void* mean, void* variance) {
      const bool needs_none = c.mode >= CONVPRIM_NORM_LAYER && variance != nullptr;
      ok(convprimNormForward(device, norm, x.descriptor(), x.data(), nullptr, nullptr, nullptr, nullptr,
                             needs_none ? nullptr : workspace.data(), needs_none ? 0 : workspace.bytes(), mean,
                             variance, y.descriptor(), y.data()));
      return y.read().data;
    };
    INFO("mode " << c.mode << " " << text_of(x));
    const DeviceTensor mean(device, kFloat, exact.mean.dims), variance(device, kFloat, exact.mean.dims);
    const std::vector<double> first = forward(mean.data(), variance.data());
    ok(convprimSetHostThreads(device, 3));
    CHECK((forward(nullptr, nullptr) == first));
    ok(convprimSetHostThreads(device, 0));

    Values inverse = exact.variance;
    for (double& value : inverse.data) value = 1 / std::sqrt(value + c.epsilon);
    for (const convprimDataType_t type : {kFloat, kBfloat16}) {
      const DeviceTensor own_mean(device, type, inverse.dims), own_inverse(device, type, inverse.dims);
      const Tolerance tolerance{1e-5 + roundoff(type), 1e-5 + roundoff(type)};
      ok(convprimSetNormStatisticsForm(norm, type == kBfloat16 ? 1 : 0, 1));
      forward(own_mean.data(), own_inverse.data());
      CHECK(own_mean.mismatch(exact.mean, {1e-6}) == "");
      CHECK(own_inverse.mismatch(inverse, {1e-5}) == "");
      CHECK(y.mismatch(exact.preactivation, tolerance) == "");
      y.restore();
      const convprimNormParameters_t parameters{nullptr, nullptr, own_mean.data(), own_inverse.data()};
      ok(convprimNormApply(device, norm, &parameters, x.descriptor(), x.data(), nullptr, nullptr, y.descriptor(),
                           y.data()));
      CHECK(y.mismatch(exact.preactivation, tolerance) == "");
    }
  });
}

DEVICE_TEST("with fixed statistics, dx is dy scaled, whatever x holds", "[norm]") {
  const NormCase c{kBatchNorm, {2, 16, 3, 4}};
  const Dims per_channel{1, 16, 1};
  const DeviceTensor x(device, kFloat, c.dims, kNhwc), dy(device, kFloat, Values(c.dims, 3), kNhwc);
  const DeviceTensor dx(device, kFloat, c.dims, kNhwc), four(device, kFloat, Values(per_channel, 4));
  const Buffer workspace = norm_workspace(device, c.describe(), x);
  const convprimNormParameters_t parameters{four.data(), nullptr, four.data(), four.data()};
  ok(convprimNormBackwardApply(device, c.describe(), &parameters, nullptr, INFINITY, dy.descriptor(), dy.data(),
                               x.descriptor(), x.data(), nullptr, nullptr, workspace.data(), workspace.bytes(),
                               dx.descriptor(), dx.data(), nullptr));
  CHECK(dx.mismatch(Values(c.dims, 3 * 4 / std::sqrt(4 + c.epsilon)), {0, 1e-6}) == "");
}

DEVICE_TEST("an empty batch has zeros for statistics and gradients", "[norm]") {
  const NormCase c{kBatchNorm, {0, 5, 3}};
  const Values zeros({1, 5, 1});
  const DeviceTensor x(device, kFloat, c.dims), mean(device, kFloat, zeros.dims), variance(device, kFloat, zeros.dims);
  const DeviceTensor dweight(device, kFloat, zeros.dims);
  ok(convprimNormForward(device, c.describe(), x.descriptor(), nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, 0,
                         mean.data(), variance.data(), x.descriptor(), nullptr));
  const convprimNormParameters_t parameters{nullptr, nullptr, mean.data(), variance.data()};
  const convprimNormGradients_t gradients{dweight.data()};
  ok(convprimNormBackward(device, c.describe(), &parameters, x.descriptor(), nullptr, x.descriptor(), nullptr, nullptr,
                          nullptr, nullptr, nullptr, nullptr, 0, nullptr, nullptr, x.descriptor(), nullptr,
                          &gradients));
  for (const DeviceTensor* array : {&mean, &variance, &dweight}) CHECK(array->mismatch(zeros) == "");
}

DEVICE_TEST("running statistics follow PyTorch, and fold into a scale and a shift", "[norm]") {
  constexpr int kNorms = 150;  // more than one launch takes
  for (const convprimDataType_t type : kTypes) {
    const NormCase c{kBatchNorm, {2, 8, 2}, type};
    const Dims dims{1, 8, 1};
    Values values(c.dims);
    for (size_t i = 0; i < values.data.size(); ++i) values.data[i] = std::array{1, 3, 5, 7}[i / 8];  // 4 and 5
    const DeviceTensor x(device, type, values, kNhwc), y(device, type, c.dims, kNhwc);
    const DeviceTensor mean(device, c.sum_type(), dims), variance(device, c.sum_type(), dims);
    const DeviceTensor running_mean(device, type, Values(dims, 2)), running_variance(device, type, Values(dims, 4));
    const Buffer workspace = norm_workspace(device, c.describe(), x);
    const Tolerance tolerance{0, 8 * roundoff(c.sum_type())};
    ok(convprimBatchNormTraining(device, c.describe(), x.descriptor(), x.data(), nullptr, nullptr, nullptr, nullptr,
                                 workspace.data(), workspace.bytes(), mean.data(), variance.data(), 0.75, type,
                                 running_mean.data(), running_variance.data(), y.descriptor(), y.data()));
    CHECK(running_mean.mismatch(Values(dims, 3.5), tolerance) == "");
    CHECK(running_variance.mismatch(Values(dims, 6), tolerance) == "");

    // The last two share their arrays, as when a network calls one module twice.
    const Dims all{1, 8 * kNorms, 1};
    const DeviceTensor means(device, type, Values(all, 0)), variances(device, type, Values(all, 4));
    std::vector<convprimRunningStatistics_t> updates;
    for (int64_t i = 0; i <= kNorms; ++i) {
      const int64_t offset = std::min<int64_t>(i, kNorms - 1) * 8 * bytes_of(type);
      updates.push_back({8, 4, 0.75, type, mean.data(), variance.data(), static_cast<char*>(means.data()) + offset,
                         static_cast<char*>(variances.data()) + offset});
    }
    ok(convprimUpdateRunningStatistics(device, kNorms + 1, updates.data()));
    Values exact_means(all, 3), exact_variances(all, 6);
    std::fill_n(exact_means.data.rbegin(), 8, 3.75);
    std::fill_n(exact_variances.data.rbegin(), 8, 6.5);
    CHECK(means.mismatch(exact_means, tolerance) == "");
    CHECK(variances.mismatch(exact_variances, tolerance) == "");

    const DeviceTensor three(device, type, Values(dims, 3)), two(device, type, Values(dims, 2));
    convprimBatchNormFold_t fold{8,          13,           type,        three.data(),   two.data(), three.data(),
                                 two.data(), three.data(), mean.data(), variance.data()};
    ok(convprimFoldBatchNorms(device, 1, &fold));
    CHECK(mean.mismatch(Values(dims, 0.75)) == "");
    CHECK(variance.mismatch(Values(dims, 2.75)) == "");
    fold = {8, 0, type, three.data(), nullptr, two.data(), nullptr, nullptr, mean.data(), variance.data()};
    ok(convprimFoldBatchNorms(device, 1, &fold));
    CHECK(mean.mismatch(Values(dims, 3)) == "");
    CHECK(variance.mismatch(Values(dims, 6)) == "");
  }
}

DEVICE_TEST("global average pooling and its gradient", "[norm][pooling]") {
  Random random(5);
  for (int i = 0; i < 40; ++i) {
    const Dims dims{random.between(1, 3), random.pick({1, 5, 64}), random.pick({1, 7}), random.pick({1, 7, 32})};
    const Dims small{dims[0], dims[1], 1, 1};
    const convprimDataType_t type = generate_type(random);
    const Blend blend = generate_blend(random);
    const DeviceTensor x(device, type, random_values(dims, Data::kReals, type, random), generate_storage(random));
    const DeviceTensor dy(device, type, random_values(small, Data::kReals, type, random), generate_storage(random));
    const DeviceTensor y = blend.output(device, type, small, generate_storage(random), random);
    const DeviceTensor dx = blend.output(device, type, dims, generate_storage(random), random);
    const int64_t pixels = product(dims, 2);
    Values means = oracle::channel_sums(x.written(), dims[0]), shares(dims);
    means.dims = small;
    for (double& value : means.data) value /= double(pixels);
    const Values gradient = dy.written();
    for (int64_t at = 0; at < product(dims); ++at)
      shares.data[at] = gradient.data[at / (pixels * dims[1]) * dims[1] + at % dims[1]] / double(pixels);
    const Tolerance tolerance{32 * roundoff(type == kDouble ? kDouble : kFloat)};
    INFO(text_of(x) << blend.text());
    ok(convprimGlobalAveragePoolingForward(device, blend.alpha, x.descriptor(), x.data(), blend.beta, y.descriptor(),
                                           y.data()));
    CHECK(y.mismatch(blend(means, y), tolerance) == "");
    ok(convprimGlobalAveragePoolingBackward(device, blend.alpha, dy.descriptor(), dy.data(), blend.beta,
                                            dx.descriptor(), dx.data()));
    CHECK(dx.mismatch(blend(shares, dx), tolerance) == "");
  }
}

DEVICE_TEST("a norm refuses bad input, and writes nothing", "[norm][errors]") {
  const NormCase c{kBatchNorm, {2, 6, 4}};
  const Dims per_channel{1, 6, 1};
  const auto norm = c.describe();
  const DeviceTensor x(device, kFloat, Values(c.dims, 1)), ones(device, kFloat, Values(per_channel, 1));
  const DeviceTensor y(device, kFloat, Values(c.dims, 7)), dz(device, kFloat, Values(c.dims, 7));
  const DeviceTensor mean(device, kFloat, Values(per_channel, 7)), variance(device, kFloat, Values(per_channel, 7));
  const DeviceTensor one_value(device, kFloat, Dims{1, 6, 1}), halves(device, kHalf, c.dims);
  const DeviceTensor sums(device, kFloat, Values({1, 12, 1}, 7));
  const Buffer workspace = norm_workspace(device, norm, x);
  const Damage damage = [&] {
    const bool kept = y.is_unchanged() && dz.is_unchanged() && mean.is_unchanged() && variance.is_unchanged();
    return std::string(kept && sums.is_unchanged() ? "" : "an output");
  };
  const auto four_groups = NormCase{kGroupNorm, c.dims, kFloat, kNchw, 4}.describe();
  const auto of_doubles = NormCase{kBatchNorm, c.dims, kDouble}.describe(), layer = NormCase{kLayerNorm}.describe();

  Call(damage, convprimSetNormDescriptor,
       "convprimSetNormDescriptor norm mode groups epsilon parameterType activation?", layer, kGroupNorm, 2, 0.0,
       kFloat, nullptr)
      .refuses("groups", 0, "groups is 0")
      .refuses("epsilon", -1.0, "must be finite and at least 0")
      .refuses("epsilon", double(NAN), "must be finite and at least 0");
  Call(damage, convprimNormForward,
       "convprimNormForward handle norm xDesc x weight? bias? zDesc z workspace bytes mean variance yDesc y", device,
       norm, x.descriptor(), x.data(), ones.data(), ones.data(), x.descriptor(), x.data(), workspace.data(),
       workspace.bytes(), mean.data(), variance.data(), y.descriptor(), y.data())
      .refuses("norm", four_groups, "x has 6 channels, which the norm's 4 groups do not divide")
      .refuses("norm", of_doubles, "parameters are double, but x is float", CONVPRIM_STATUS_NOT_SUPPORTED)
      .refuses("xDesc", one_value.descriptor(), "more than one value for each channel")
      .refuses("yDesc", one_value.descriptor(), "y is 1x6x1, but x is 2x6x4")
      .refuses("zDesc", halves.descriptor(), "z is half", CONVPRIM_STATUS_NOT_SUPPORTED)
      .refuses("variance", mean.data(), "variance and mean are the same pointer")
      .refuses("workspace", y.data(), "workspace and y are the same pointer")
      .refuses("bytes", workspace.bytes() - 1, "needs a workspace of", CONVPRIM_STATUS_WORKSPACE_TOO_SMALL);
  const convprimNormParameters_t parameters{nullptr, nullptr, ones.data(), ones.data()};
  Call(
      damage, convprimNormBackward,
      "convprimNormBackward handle norm parameters dyDesc dy xDesc x savedDesc? saved? skipDesc? skip? workspace bytes "
      "dzDesc dz dxDesc dx gradients?",
      device, norm, &parameters, x.descriptor(), x.data(), x.descriptor(), x.data(), nullptr, nullptr, nullptr, nullptr,
      workspace.data(), workspace.bytes(), dz.descriptor(), dz.data(), y.descriptor(), y.data(), nullptr)
      .refuses("dz", x.data(), "dz and x are the same pointer")
      .refuses("dx", dz.data(), "dx and dz are the same pointer");
  Call(damage, convprimNormBackwardApply,
       "convprimNormBackwardApply handle norm parameters sums count dyDesc dy xDesc x skipDesc? skip? workspace bytes "
       "dxDesc dx gradients?",
       device, norm, &parameters, sums.data(), 0.0, x.descriptor(), x.data(), x.descriptor(), x.data(), nullptr,
       nullptr, workspace.data(), workspace.bytes(), y.descriptor(), y.data(), nullptr)
      .refuses("count", -1.0, "must be 0 or at least 1")
      .refuses("norm", layer, "has no halves");
  const convprimRunningStatistics_t good{6, 2, 0.1, kFloat, ones.data(), ones.data(), mean.data(), variance.data()};
  std::array<convprimRunningStatistics_t, 2> one_count{good, good};
  one_count[1].count = 1;
  const std::array<convprimRunningStatistics_t, 2> valid{good, good};
  Call(damage, convprimUpdateRunningStatistics, "convprimUpdateRunningStatistics handle count norms", device, 2,
       valid.data())
      .refuses("norms", one_count.data(), "norms[1].count is 1");
}
