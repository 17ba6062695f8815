// The benchmark must pass a right result and catch a wrong one, on the GPU if there is one.
#include "measure.h"

#include <cstdio>

using namespace bench;

namespace {

int passed = 0, failed = 0;

void expect(const Row& row, const char* what, const Measurement& measurement, const std::string& failure) {
  const bool holds = measurement.failure == failure;
  ++(holds ? passed : failed);
  if (!holds)
    std::printf("%s %s %s, %s: expected '%s', got '%s'\n", row.name.c_str(), row.configuration.name().c_str(),
                row.pass.c_str(), what, failure.c_str(), measurement.failure.c_str());
}

void test_row(Device& device, const Row& row) {
  const Candidate right = row.candidates(device, {}).at(0);
  Workload workload(device, row);
  auto measure = [&](const std::function<void(const Buffers&)>& run) {
    return workload.measure({"", 0, right.workspace, run}, 1, 0, row.configuration.tolerance());
  };
  const size_t element = element_bytes(row.output_type);
  auto shifted_input = [&](Buffers buffers) {
    buffers.inputs[0] = static_cast<const char*>(buffers.inputs[0]) + element;
    right.run(buffers);
  };
  auto one_hole = [&](const Buffers& buffers) {
    right.run(buffers);
    device.poison(static_cast<char*>(buffers.output) + row.output_elements / 2 * element, element);
  };
  expect(row, "the library", measure(right.run), "");
  expect(row, "no write after a right result", measure([](const Buffers&) {}), "WRONG");
  expect(row, "an input off by one", measure(shifted_input), "WRONG");
  expect(row, "one NaN", measure(one_hole), "WRONG");
  expect(row, "an error", measure([](const Buffers&) { throw std::runtime_error("cause"); }), "FAILED: cause");
}

}  // namespace

int main() {
  const std::unique_ptr<Device> device = open_device("auto");
  std::vector<Layer> layers = parse_layers(
      "name,n,c,k,groups,input,filter,stride,pad,dilation\n"
      "image,2,6,4,2,9x11,3x2,2x1,1x0:2x1,1x2\n"
      "volume,1,2,3,1,4x5x6,2x3x1,1,same,1\n"
      "flipped,3,4,8,4,21,5,3,2,1\n");
  layers.back().flipped = true;
  for (const Layer& layer : layers)
    for (const Configuration& configuration : configurations()) {
      for (const auto pass : {CONVPRIM_PASS_FORWARD, CONVPRIM_PASS_BACKWARD_DATA, CONVPRIM_PASS_BACKWARD_FILTER})
        test_row(*device, convolution_row({layer, configuration, pass}));
      for (const bool pooled : {false, true}) test_row(*device, fused_row(layer, configuration, pooled));
    }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 ? 0 : 1;
}
