#include "harness/check.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include "harness/report.h"

namespace test {
namespace {

bool starts_with(const std::string& text, const std::string& prefix) { return text.rfind(prefix, 0) == 0; }

// What ran of each prefix that the current test has named.
std::map<std::string, Coverage> named_solvers;
std::mutex named_mutex;

bool is_about_the_card(const std::string& reason) {
  auto says = [&](const char* words) { return reason.find(words) != std::string::npos; };
  return says("Hopper") || says("sm_") || says("compute capability");
}

std::string chosen_kernel() {
  const char* chosen = std::getenv("CONVPRIM_TEST_KERNEL");
  return chosen != nullptr ? chosen : "";
}

// Kernels are listed for aligned pointers.
bool is_shifted(const Case& c) {
  return c.x.shift != 0 || c.w.shift != 0 || c.y.shift != 0 || (c.z && c.z->shift != 0);
}

// Not through Catch2, which would break it into several lines.
void print_replay_line(const Device& device, const Case& c, const Route& route) {
  std::printf("Replay: CONVPRIM_TEST_KERNEL='%s' CONVPRIM_TEST_CASE='%s' convprim_tests '[replay][%s]'\n",
              route.kernel.c_str(), c.text().c_str(), device.is_gpu() ? "gpu" : "host");
  std::fflush(stdout);
}

enum class Outcome { kRight, kRefused, kWrong };

Outcome check_route(const Convolution& convolution, const Route& route, const Convolution::Expected& expected,
                    Data data) {
  const convprimStatus_t status = convolution.run(route);
  if (is_refusal_of_pointers(convolution.problem(), route, status)) return Outcome::kRefused;
  if (!expect(status == CONVPRIM_STATUS_SUCCESS,
              std::string(convprimGetErrorString(status)) + ": " + convprimGetLastErrorMessage()))
    return Outcome::kWrong;
  const DeviceTensor& output = convolution.output();
  const Buffer::Image image = output.buffer().download();
  const std::string wrong =
      output.mismatch(image, expected.exact, data == Data::kIntegers ? Tolerance{} : expected.tolerance);
  if (!expect(wrong.empty(), wrong)) return Outcome::kWrong;
  if (data == Data::kIntegers) return Outcome::kRight;
  ok(convolution.run(route));
  return expect(output.buffer().download() == image, "a second run gave other bits") ? Outcome::kRight
                                                                                     : Outcome::kWrong;
}

// No list names the kernels that pool. Each has the variant of one that does not, after "pooled_". The tiles of
// "run_128x64" and the like are strips there.
void add_pooled_routes(const Convolution& convolution, const std::string& prefix, std::vector<Route>& routes) {
  std::set<std::string> tried;
  for (const convprimAlgorithmResult_t& result : convolution.kernels()) {
    const std::string name = result.kernel;
    const size_t slash = std::min(name.find('/'), name.size());
    const std::string variant = name.substr(std::min(slash + 1, name.size()));
    const std::string size = variant.substr(std::min(variant.find('_'), variant.size()));
    for (const std::string& ending : {std::string(), "_" + variant, "_strip" + size}) {
      const std::string kernel = name.substr(0, slash).append("/pooled").append(ending);
      Route route{result.algorithm, kernel};
      if (is_wanted(kernel, prefix) && tried.insert(kernel).second &&
          convolution.query(route) == CONVPRIM_STATUS_SUCCESS)
        routes.push_back(route);
    }
  }
}

Coverage check_pass(const Device& device, const Case& c, const std::string& prefix) {
  Convolution convolution(device, c);
  Coverage coverage = refusals_of(convolution);
  const std::vector<Route> routes = routes_of(convolution, prefix);
  if (routes.empty()) return coverage;

  std::set<std::string> ran, dropped;  // one failure is enough for a kernel
  for (const Data data : {Data::kIntegers, Data::kReals}) {
    convolution.randomize(data);
    const Convolution::Expected expected = convolution.expected();
    if (data == Data::kIntegers && !expected.is_exact_on_integers) continue;
    for (const Route& route : routes) {
      const bool may_transform = route.algorithm == CONVPRIM_ALGO_FFT || route.algorithm == CONVPRIM_ALGO_AUTO;
      if ((data == Data::kIntegers && may_transform) || dropped.count(route.kernel) != 0) continue;
      with_note(route.text() + (data == Data::kIntegers ? ", on integers" : ", on reals"), [&] {
        try {
          const Outcome outcome = check_route(convolution, route, expected, data);
          (outcome == Outcome::kRight ? ran : dropped).insert(route.kernel);
          if (outcome == Outcome::kWrong) print_replay_line(device, c, route);
        } catch (const std::runtime_error& error) {
          // A fault on a GPU is final, so this ends the test, and must name its cause.
          print_replay_line(device, c, route);
          throw std::runtime_error(route.text() + " on '" + c.text() + "': " + error.what());
        }
      });
    }
    expect(convolution.inputs_are_unchanged(), "a kernel wrote to an input");
  }
  for (const std::string& kernel : ran)
    if (!kernel.empty()) ++coverage.runs[kernel];
  return coverage;
}

}  // namespace

Coverage& Coverage::operator+=(const Coverage& other) {
  for (const auto& [kernel, count] : other.runs) runs[kernel] += count;
  for (const auto& [solver, reasons] : other.refusals) refusals[solver].insert(reasons.begin(), reasons.end());
  return *this;
}

int Coverage::count(const std::string& prefix) const {
  int total = 0;
  for (const auto& [kernel, count] : runs) total += starts_with(kernel, prefix) ? count : 0;
  return total;
}

bool is_wanted(const std::string& kernel, const std::string& prefix) {
  return starts_with(kernel, prefix) && starts_with(kernel, chosen_kernel());
}

std::vector<Route> routes_of(const Convolution& convolution, const std::string& prefix) {
  const Case& c = convolution.problem();
  std::vector<Route> routes;
  std::set<convprimAlgorithm_t> algorithms{CONVPRIM_ALGO_AUTO};
  for (const convprimAlgorithmResult_t& result : convolution.kernels()) {
    const bool listed = result.status == CONVPRIM_STATUS_SUCCESS;
    // The list is for the plain call: a solver that it shows as refusing may take the call with pooling.
    if (!is_wanted(result.kernel, prefix) || !(listed || c.pool)) continue;
    Route route{result.algorithm, result.kernel, result.workspace};
    if (c.is_fused() && convolution.query(route) == CONVPRIM_STATUS_NOT_SUPPORTED) continue;
    routes.push_back(route);
    if (!c.pool && !c.z && result.leastWorkspace < route.workspace)
      routes.push_back({result.algorithm, result.kernel, result.leastWorkspace});
    if (is_shifted(c)) algorithms.insert(result.algorithm);
  }
  if (c.pool) add_pooled_routes(convolution, prefix, routes);
  if (!prefix.empty() || !chosen_kernel().empty()) return routes;
  for (const convprimAlgorithm_t algorithm : algorithms) {
    Route route{algorithm};
    ok(convolution.query(route));
    routes.push_back(route);
    if (algorithm == CONVPRIM_ALGO_AUTO && route.workspace > 0) routes.emplace_back();
  }
  return routes;
}

Coverage refusals_of(const Convolution& convolution) {
  Coverage coverage;
  for (const convprimAlgorithmResult_t& result : convolution.kernels())
    if (result.status != CONVPRIM_STATUS_SUCCESS) coverage.refusals[result.kernel].insert(result.reason);
  return coverage;
}

bool is_refusal_of_pointers(const Case& c, const Route& route, convprimStatus_t status) {
  return !route.kernel.empty() && is_shifted(c) &&
         (status == CONVPRIM_STATUS_NOT_SUPPORTED || status == CONVPRIM_STATUS_WORKSPACE_TOO_SMALL);
}

Coverage check_each_pass(const Case& c, const std::string& prefix, const std::function<Coverage(const Case&)>& check) {
  Coverage coverage;
  for (const convprimPass_t pass : {kForward, kBackwardData, kBackwardFilter}) {
    if (c.pass ? pass != *c.pass : c.is_fused() && pass != kForward) continue;
    Case one = c;
    one.pass = pass;
    with_note(one.text(), [&] { coverage += check(one); });
  }
  const std::lock_guard lock(named_mutex);
  if (!prefix.empty()) named_solvers[prefix] += coverage;
  return coverage;
}

Coverage check(const Device& device, const Case& c, const std::string& prefix) {
  return check_each_pass(c, prefix, [&](const Case& one) { return check_pass(device, one, prefix); });
}

void run_test(void (*test)(Device&), Device& device) {
  named_solvers.clear();
  test(device);
  if (!chosen_kernel().empty()) return;
  for (const auto& [prefix, coverage] : named_solvers) {
    std::string failure = "the test names " + prefix + ", which passed none of its cases. The refusals:";
    bool needs_another_card = false;
    for (const auto& [solver, reasons] : coverage.refusals) {
      if (!starts_with(solver, prefix) && !starts_with(prefix, solver)) continue;
      needs_another_card = needs_another_card || std::any_of(reasons.begin(), reasons.end(), is_about_the_card);
      for (const std::string& reason : reasons) failure += "\n  " + reason;
    }
    expect(coverage.count(prefix) > 0 || needs_another_card, failure);
  }
}

void expect_every_solver_ran(const Coverage& coverage, const std::string& prefix) {
  for (const auto& [solver, reasons] : coverage.refusals) {
    if (!is_wanted(solver, prefix) || std::all_of(reasons.begin(), reasons.end(), is_about_the_card)) continue;
    std::string failure = solver + " passed no case. It refused with:";
    for (const std::string& reason : reasons) failure += "\n  " + reason;
    expect(coverage.runs.count(solver) != 0 || coverage.count(solver + "/") > 0, failure);
  }
}

}  // namespace test
