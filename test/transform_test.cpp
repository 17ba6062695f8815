// Conversion, bias and the bias gradient.
#include <cmath>
#include <deque>

#include "harness/blend.h"
#include "harness/harness.h"

namespace {

// Either what tuned kernels like, or anything.
Dims random_dims(Random& random) {
  const bool round = random.one_in(2);
  Dims dims{random.between(1, 5), round ? 8 * random.between(1, 20) : random.between(1, 90)};
  const int64_t rank = random.between(1, 3);
  for (int axis = 0; axis < rank; ++axis) dims.push_back(random.between(1, rank == 1 ? 300 : rank == 2 ? 16 : 6));
  if (round) dims.back() = (dims.back() + 7) / 8 * 8;
  return dims;
}

Dims bias_dims(const Dims& dims) {
  Dims bias(dims.size(), 1);
  bias[1] = dims[1];
  return bias;
}

convprimDataType_t bias_type(convprimDataType_t type, Random& random) {
  return bytes_of(type) == 2 && random.one_in(2) ? kFloat : type;
}

}  // namespace

DEVICE_TEST("conversion between any layouts and types", "[transform]") {
  Random random(1);
  for (int i = 0; i < 200; ++i) {
    const Dims dims = random_dims(random);
    const convprimDataType_t from = generate_type(random), to = random.one_in(2) ? from : generate_type(random);
    const Blend blend = generate_blend(random);
    const DeviceTensor x(device, from, random_values(dims, Data::kReals, from, random), generate_storage(random, true));
    const DeviceTensor y = blend.output(device, to, dims, generate_storage(random), random);
    INFO("from " << text_of(x) << " to " << text_of(y) << blend.text());
    ok(convprimTransformTensor(device, blend.alpha, x.descriptor(), x.data(), blend.beta, y.descriptor(), y.data()));
    const bool through_float = from == kDouble ? bytes_of(to) == 2 : blend.beta != 0;
    CHECK(y.mismatch(blend(x.written(), y), {0, through_float ? roundoff(kFloat) : 0}) == "");
  }
}

DEVICE_TEST("conversion of many tensors at once", "[transform]") {
  Random random(5);
  std::deque<DeviceTensor> xs, ys;
  std::vector<convprimTransform_t> transforms;
  // The first hundred have one pair of types, and so fill more than one launch.
  for (int i = 0; i < 160; ++i) {
    const bool is_usual = i < 100;
    const Dims dims = random_dims(random);
    const convprimDataType_t from = is_usual ? kFloat : generate_type(random);
    const convprimDataType_t to = is_usual ? CONVPRIM_DATA_BFLOAT16 : generate_type(random);
    const DeviceTensor& x = xs.emplace_back(device, from, random_values(dims, Data::kIntegers, from, random),
                                            is_usual ? random.pick({kNchw, kNhwc}) : generate_storage(random, true));
    const DeviceTensor& y = ys.emplace_back(device, to, dims, is_usual ? kNhwc : generate_storage(random));
    transforms.push_back({x.descriptor(), x.data(), y.descriptor(), y.data()});
  }
  ok(convprimTransformTensors(device, int(transforms.size()), transforms.data()));
  for (size_t i = 0; i < xs.size(); ++i) {
    INFO("from " << text_of(xs[i]) << " to " << text_of(ys[i]));
    CHECK(ys[i].mismatch(xs[i].written()) == "");
  }
  CHECK(convprimTransformTensors(device, 1, nullptr) == CONVPRIM_STATUS_BAD_PARAM);
}

DEVICE_TEST("conversion between the packed layouts, with short planes", "[transform]") {
  Random random(4);
  for (const Dims& dims : {Dims{70, 72, 2}, {33, 40, 3, 3}, {5, 136, 7, 7}, {3, 24, 14, 14}, {2, 8, 256}, {2, 8, 257}})
    for (const convprimDataType_t type : kTypes)
      for (const auto& [from, to] : {std::pair{kNchw, kNhwc}, {kNhwc, kNchw}}) {
        const DeviceTensor x(device, type, random_values(dims, Data::kReals, type, random), from);
        const DeviceTensor y(device, type, dims, to);
        INFO("from " << text_of(x) << " to " << text_of(y));
        ok(convprimTransformTensor(device, 1, x.descriptor(), x.data(), 0, y.descriptor(), y.data()));
        CHECK(y.mismatch(x.written()) == "");
      }
}

DEVICE_TEST("conversion rounds to nearest even, and keeps NaN, infinity and subnormals", "[transform]") {
  Values values({1, 1, 14});
  values.data = {NAN,     INFINITY,  -INFINITY,   65519,       65520,      3.4e38,     0x1p-24,
                 0x1p-25, 0x1.8p-24, 1 + 0x1p-11, 1 + 0x3p-11, 1 + 0x1p-8, 1 + 0x3p-8, 0x1p-130};
  const DeviceTensor x(device, kFloat, values), back(device, kFloat, values.dims);
  for (const convprimDataType_t type : kTypes) {
    const DeviceTensor y(device, type, values.dims);
    ok(convprimTransformTensor(device, 1, x.descriptor(), x.data(), 0, y.descriptor(), y.data()));
    CHECK(y.mismatch(x.written()) == "");
    ok(convprimTransformTensor(device, 1, y.descriptor(), y.data(), 0, back.descriptor(), back.data()));
    CHECK(back.mismatch(y.read()) == "");
  }
}

DEVICE_TEST("adding a bias", "[transform]") {
  Random random(2);
  for (int i = 0; i < 100; ++i) {
    const Dims dims = random_dims(random);
    const convprimDataType_t type = generate_type(random), other = bias_type(type, random);
    const Blend blend{random.pick({1.0, 2.0}), random.pick({1.0, 1.0, 0.0, -0.5})};
    const DeviceTensor bias(device, other, random_values(bias_dims(dims), Data::kReals, other, random),
                            generate_storage(random));
    const DeviceTensor y = blend.output(device, type, dims, generate_storage(random), random);
    INFO(text_of(bias) << " to " << text_of(y) << blend.text());
    ok(convprimAddBias(device, blend.alpha, bias.descriptor(), bias.data(), blend.beta, y.descriptor(), y.data()));
    CHECK(y.mismatch(blend(oracle::add_bias(Values(dims), bias.written()), y), {0, roundoff(kFloat)}) == "");
  }
}

DEVICE_TEST("the bias gradient", "[transform]") {
  Random random(3);
  for (int i = 0; i < 120; ++i) {
    Dims dims = random_dims(random);
    if (i % 4 == 0) {
      dims[1] = random.pick({1, 3, 8, 12, 24});
      dims[0] = 200000 / product(dims, 1) + 1;
    }
    if (i % 30 == 1) dims[0] = 0;
    const convprimDataType_t type = generate_type(random);
    const Blend blend = generate_blend(random);
    const DeviceTensor dy(device, type, random_values(dims, Data::kIntegers, type, random),
                          generate_storage(random, true));
    const DeviceTensor dbias =
        blend.output(device, bias_type(type, random), bias_dims(dims), generate_storage(random), random);
    INFO(text_of(dy) << " to " << text_of(dbias) << blend.text());
    ok(convprimBiasBackward(device, blend.alpha, dy.descriptor(), dy.data(), blend.beta, dbias.descriptor(),
                            dbias.data()));
    CHECK(dbias.mismatch(blend(oracle::bias_backward(dy.written()), dbias)) == "");
  }
}

DEVICE_TEST("the bias gradient of 400,000 positive terms does not drift", "[transform]") {
  const Values values({100, 2, 4000}, round_to(kFloat, 0.1));
  for (const Storage& storage : {kNchw, kNhwc}) {
    const DeviceTensor dy(device, kFloat, values, storage), dbias(device, kFloat, bias_dims(values.dims));
    ok(convprimBiasBackward(device, 1, dy.descriptor(), dy.data(), 0, dbias.descriptor(), dbias.data()));
    CHECK(dbias.mismatch(oracle::bias_backward(values), {0, 5e-6}) == "");
  }
}
