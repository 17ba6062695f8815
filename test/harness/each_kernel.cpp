#include "harness/each_kernel.h"

#include <stdexcept>
#include <utility>

#include "harness/report.h"

namespace test {

Coverage for_each_kernel(const Device& device, const std::function<void(Convolution&, const Route&)>& visit,
                         const std::function<void(Case&)>& adjust) {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  const int64_t cases = from_environment("CONVPRIM_TEST_CASES", int64_t(device.is_gpu() ? 40 : 4) * kFamilies);
  std::set<std::pair<std::string, convprimPass_t>> visited;
  Coverage coverage;
  for (int64_t i = 0; i < cases; ++i) {
    Case c = generate(Family(i % kFamilies), random, device.is_gpu() ? kGpuMultiplyAdds / 4 : kHostMultiplyAdds);
    c.x.shift = c.w.shift = c.y.shift = 0;
    if (c.z) c.z->shift = 0;
    if (adjust) adjust(c);
    Convolution convolution(device, c);
    bool has_data = false;
    for (const Route& route : routes_of(convolution)) {
      if (route.kernel.empty() || !visited.emplace(route.kernel, c.pass.value_or(kForward)).second) continue;
      if (!std::exchange(has_data, true)) convolution.randomize(Data::kReals);
      const std::string note = route.text() + " on '" + c.text() + "'";
      try {
        with_note(note, [&] { visit(convolution, route); });
      } catch (const std::runtime_error& error) {
        throw std::runtime_error(note + ": " + error.what());
      }
      ++coverage.runs[route.kernel];
    }
  }
  expect(coverage.count() > 0, "no kernel was visited");
  return coverage;
}

void remove_fusion(Case& c) {
  c.bias = c.float_bias = false;
  c.z.reset();
  c.pool.reset();
  c.activation = {};
}

Buffer::Image output_of(const Convolution& convolution, const Route& route) {
  ok(convolution.run(route));
  return convolution.output().buffer().download();
}

}  // namespace test
