#include <cmath>

#include "harness/blend.h"
#include "harness/harness.h"

namespace {

constexpr int kModes = CONVPRIM_ACTIVATION_MISH + 1;

// A few roundings in the type that the arithmetic is done in, on values up to about 10.
Tolerance tolerance_for(convprimDataType_t type) {
  const double unit = roundoff(type == kDouble ? kDouble : kFloat);
  return {16 * unit, 8 * unit};
}

}  // namespace

DEVICE_TEST("activations and their gradients, in place too", "[activation]") {
  Random random(1);
  for (int i = 0; i < 16 * kModes; ++i) {
    const Activation activation{convprimActivationMode_t(i % kModes), 0.75};
    const Dims dims{random.between(1, 3), random.pick({1, 3, 8, 40}), random.between(1, 12), random.pick({1, 7, 16})};
    const convprimDataType_t type = generate_type(random);
    const Data data = i % 4 == 0 ? Data::kIntegers : Data::kReals;
    const Storage usual = generate_storage(random);
    auto storage = [&] { return random.one_in(4) ? generate_storage(random) : usual; };
    const DeviceTensor x(device, type, random_values(dims, data, type, random), storage());
    const DeviceTensor dy(device, type, random_values(dims, data, type, random), storage());
    const Blend blend = generate_blend(random);
    const DeviceTensor other = blend.output(device, type, dims, storage(), random);
    for (const DeviceTensor* out : {&other, &x, &dy}) {
      INFO("mode " << i % kModes << " x " << text_of(x) << " dy " << text_of(dy) << " to " << text_of(*out)
                   << blend.text());
      ok(convprimActivationForward(device, activation.describe(), blend.alpha, x.descriptor(), x.data(), blend.beta,
                                   out->descriptor(), out->data()));
      CHECK(out->mismatch(blend(oracle::activation_forward(activation, x.written()), *out), tolerance_for(type)) == "");
      out->restore();
      ok(convprimActivationBackward(device, activation.describe(), blend.alpha, dy.descriptor(), dy.data(),
                                    x.descriptor(), x.data(), blend.beta, out->descriptor(), out->data()));
      const Values exact = oracle::activation_backward(activation, dy.written(), x.written());
      CHECK(out->mismatch(blend(exact, *out), tolerance_for(type)) == "");
      out->restore();
    }
  }
}

DEVICE_TEST("the hard activations have PyTorch's slopes at their kinks", "[activation]") {
  Values kinks({1, 1, 2});
  kinks.data = {-3, 3};
  const DeviceTensor x(device, kFloat, kinks), dy(device, kFloat, Values(kinks.dims, 1)),
      dx(device, kFloat, kinks.dims);
  for (const auto& [mode, upper] :
       {std::pair{CONVPRIM_ACTIVATION_HARDSIGMOID, 0.0}, {CONVPRIM_ACTIVATION_HARDSWISH, 1.0}}) {
    ok(convprimActivationBackward(device, Activation{mode}.describe(), 1, dy.descriptor(), dy.data(), x.descriptor(),
                                  x.data(), 0, dx.descriptor(), dx.data()));
    CHECK(dx.read().data == std::vector{0.0, upper});
  }
}

DEVICE_TEST("activations of NaN, of zero and of extreme values", "[activation]") {
  Values values({1, 1, 12});
  values.data = {NAN, 0, 0.75, 1e-4, -1e-4, 9, -9, 80, -80, 200, -200, -60000};
  for (int mode = 0; mode < kModes; ++mode)
    for (const convprimDataType_t type : kTypes) {
      const Activation activation{convprimActivationMode_t(mode), 0.75};
      const DeviceTensor x(device, type, values), dy(device, type, Values(values.dims, 1)),
          y(device, type, values.dims);
      INFO("mode " << mode << " " << text_of(x));
      ok(convprimActivationForward(device, activation.describe(), 1, x.descriptor(), x.data(), 0, y.descriptor(),
                                   y.data()));
      const Tolerance tolerance = tolerance_for(type);
      CHECK(y.mismatch(oracle::activation_forward(activation, x.written()), {1e-12, tolerance.relative}) == "");
      ok(convprimActivationBackward(device, activation.describe(), 1, dy.descriptor(), dy.data(), x.descriptor(),
                                    x.data(), 0, y.descriptor(), y.data()));
      CHECK(y.mismatch(oracle::activation_backward(activation, dy.written(), x.written()), tolerance) == "");
    }
}
