// The three passes are one trilinear form seen from three sides: <conv(x, w), dy> = <x, dx> = <w, dw>. This holds the
// backends to each other without the oracle.
#include <cmath>
#include <numeric>

#include "harness/harness.h"

namespace {

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.data.begin(), a.data.end(), b.data.begin(), 0.0);
}

}  // namespace

DEVICE_TEST("the three passes of every backend satisfy the adjoint identities", "[adjoint]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (int i = 0; i < 3 * kFamilies; ++i) {
    const Case drawn = generate(Family(i % kFamilies), random, kHostMultiplyAdds);
    Case c;
    static_cast<Window&>(c) = drawn;
    c.n = drawn.n;
    c.c = drawn.c;
    c.k = drawn.k;
    c.groups = drawn.groups;
    c.size = drawn.size;
    c.flip = drawn.flip;
    c.type = i % 4 == 0 ? kDouble : kFloat;
    c.x = c.w = c.y = random.pick({kNchw, kNhwc, kOdd});
    const Values x = random_values(c.x_dims(), Data::kReals, c.type, random);
    const Values w = random_values(c.w_dims(), Data::kReals, c.type, random);
    const Values dy = random_values(c.y_dims(), Data::kReals, c.type, random);
    // The form is a sum of so many products of unit variance.
    const double allowed = (c.type == kDouble ? 1e-13 : 2e-5) * std::sqrt(c.multiply_adds());

    std::optional<double> first;
    for (const convprimPass_t pass : {kForward, kBackwardData, kBackwardFilter}) {
      c.pass = pass;
      Convolution convolution(device, c);
      convolution.x.write(x);
      convolution.w.write(w);
      convolution.y.write(dy);
      for (const auto algorithm :
           {CONVPRIM_ALGO_DIRECT, CONVPRIM_ALGO_IM2COL, CONVPRIM_ALGO_IMPLICIT_GEMM, CONVPRIM_ALGO_FFT}) {
        Route route{algorithm};
        INFO(c.text() << " by " << route.text());
        ok(convolution.query(route));
        ok(convolution.run(route));
        const double form = dot(convolution.output().read(), convolution.output().written());
        if (!first) first = form;
        CHECK(std::abs(form - *first) <= allowed);
      }
    }
  }
}
