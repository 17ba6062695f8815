// Random cases on every solver, and the replay of one.
#include <cstdlib>
#include <sstream>

#include "harness/harness.h"

DEVICE_TEST("every solver matches the oracle on random cases", "[sweep]") {
  Coverage coverage = sweep(device, {device.is_gpu() ? 900 : 360});
  // The families seldom or never have such layers.
  for (const char* layer : {"n=7 c=5 k=3", "c=3 k=8 size=8x8 filter=4 stride=4", "size=40 filter=4",
                            "c=8 k=8 groups=8 size=6x6 filter=5 pad=2"})
    coverage += check(device, Case("type=bfloat16").with(layer));
  coverage += check(device, "c=16 k=16 size=6x8 filter=3 pad=1");
  expect_every_solver_ran(coverage);
}

DEVICE_TEST("the cases in CONVPRIM_TEST_CASE", "[replay]") {
  const char* text = std::getenv("CONVPRIM_TEST_CASE");
  std::istringstream lines(text != nullptr ? text : "n=2 c=3 k=4 size=6x5 filter=3 pad=1");
  for (std::string line; std::getline(lines, line, ';');) {
    INFO(line);
    CHECK(check(device, line).count() > 0);
  }
}

TEST_CASE("a case's text gives the case back", "[harness]") {
  Random random(1);
  for (int i = 0; i < 200; ++i) {
    const Case c = generate(Family(i % kFamilies), random), again = c.text();
    REQUIRE(again.text() == c.text());
    REQUIRE(again.y_dims() == c.y_dims());
  }
}

TEST_CASE("the oracle gives results worked out on paper", "[harness]") {
  const Case c = "size=4 filter=2 stride=2 pad=1 after=0";
  Values x(c.x_dims()), w(c.w_dims()), dy(c.y_dims());
  x.data = {1, 2, 3, 4};
  w.data = {10, 1};
  dy.data = {1, 2};
  CHECK(oracle::forward(c, x, w).data == std::vector<double>{1, 23});
  CHECK(oracle::forward(c.with("flip"), x, w).data == std::vector<double>{10, 32});
  CHECK(oracle::backward_data(c, w, dy).data == std::vector<double>{1, 20, 2, 0});
  CHECK(oracle::backward_filter(c, x, dy).data == std::vector<double>{4, 7});
}
