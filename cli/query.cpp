// convprim query: the cost model's ranking, and what bounds the layer.
#include "request.h"

namespace cli {
namespace {

// The least time that a device needs for the direct operation count, and for moving each tensor once. NaN on the host.
struct Bounds {
  double operations, bytes = 0, compute_us = NAN, memory_us = NAN;

  Bounds(const Task& task, const convprimDeviceProperties_t& device) : operations(task.problem.layer.operations()) {
    const bench::ConvolutionProblem& problem = task.problem;
    const std::array dims = {problem.layer.x, problem.layer.w, problem.layer.y};
    for (size_t i = 0; i < dims.size(); ++i)
      bytes += double(bench::product(dims.at(i))) * double(bench::element_bytes(task.elements.at(i).type));
    if (device.computeCapability == 0) return;
    compute_us = 1e6 * operations / peak_rate(problem.configuration, device);
    memory_us = 1e6 * bytes / device.memoryBytesPerSecond;
  }

  // Float accuracy takes two TF32 products.
  static double peak_rate(const bench::Configuration& configuration, const convprimDeviceProperties_t& device) {
    constexpr int kFirstWithTensorKernels = 80;
    if (configuration.type == CONVPRIM_DATA_DOUBLE) return device.doubleFlops;
    if (configuration.math == CONVPRIM_MATH_STRICT || device.computeCapability < kFirstWithTensorKernels)
      return device.floatFlops;
    if (bench::is_8_bit(configuration.type)) return 2 * device.tensorFlops;
    if (configuration.type != CONVPRIM_DATA_FLOAT) return device.tensorFlops;
    return std::max(device.floatFlops, device.tensorFlops / (configuration.math == CONVPRIM_MATH_TF32 ? 2 : 4));
  }

  const char* cause() const {
    constexpr double kLaunchMicroseconds = 2;
    if (std::isnan(compute_us)) return nullptr;
    if (std::max(compute_us, memory_us) < kLaunchMicroseconds) return "launch";
    return compute_us > memory_us ? "compute" : "memory";
  }
};

bool has_best(const Ranking& ranking) { return !ranking.empty() && ranking[0].status == CONVPRIM_STATUS_SUCCESS; }

void print_table(const Ranking& ranking, const Bounds& bounds) {
  constexpr const char* kColumns = "%-14s %13s %11s %11s  %s\n";
  std::printf(kColumns, "algorithm", "estimate (us)", "workspace", "least", "kernel");
  for (const convprimAlgorithmResult_t& result : ranking) {
    const bool runs = result.status == CONVPRIM_STATUS_SUCCESS;
    std::printf(
        kColumns, bench::kAlgorithmNames.at(result.algorithm),
        runs ? bench::format_number("%.1f", result.microseconds).c_str() : "-",
        runs ? describe_bytes(double(result.workspace)).c_str() : "-",
        result.status == CONVPRIM_STATUS_NOT_SUPPORTED ? "-" : describe_bytes(double(result.leastWorkspace)).c_str(),
        !runs                  ? result.reason
        : result.measured != 0 ? (result.kernel + std::string(" (tuned)")).c_str()
                               : result.kernel);
  }
  std::printf("best: %s\n", has_best(ranking) ? bench::kAlgorithmNames.at(ranking[0].algorithm) : "none");
  std::printf("work: %.4g GFLOP on %s of tensors\n", bounds.operations / 1e9, describe_bytes(bounds.bytes).c_str());
  if (bounds.cause() != nullptr)
    std::printf("bound: %s (the arithmetic takes %.1f us at the card's peak, and the memory traffic %.1f us)\n",
                bounds.cause(), bounds.compute_us, bounds.memory_us);
}

}  // namespace

int run_query(const Arguments& arguments) {
  Request request(arguments);
  const bench::Handle handle = is_card(request.device) ? open_card(request.device) : bench::naming("--device", [&] {
    return bench::open_handle(request.device, ", " + card_list());
  });
  configure(handle.get(), arguments);
  request.put_costly_first(handle.get());
  const convprimDeviceProperties_t device = bench::device_properties(handle);
  const bool calibrated = bench::is_h100(device);
  if (!arguments.json)
    std::printf("device: %s%s\n", device.name,
                calibrated ? "" : " (the cost model was not measured on it: `convprim bench` gives real times)");
  Json answers = Json::array();
  bool all_run = true;
  double total = 0;
  for (const Task& task : request.list) {
    const Ranking ranking = request.rank(handle.get(), task);
    if (has_best(ranking)) total += double(task.calls) * ranking[0].microseconds;
    const Bounds bounds(task, device);
    all_run = all_run && has_best(ranking);
    if (!arguments.json) {
      std::printf("\n%s\n", describe(task).c_str());
      print_table(ranking, bounds);
      continue;
    }
    Json results = Json::array();
    for (const convprimAlgorithmResult_t& result : ranking) results.push_back(to_json(result));
    answers.push_back({{"best", has_best(ranking) ? results[0]["algorithm"] : Json()},
                       {"device", device.name},
                       {"calibrated", calibrated},
                       {"problem", to_json(task)},
                       {"fused", request.parts.names()},
                       {"calls", task.calls},
                       {"operations", bounds.operations},
                       {"tensor_bytes", bounds.bytes},
                       {"bound", bounds.cause() != nullptr ? Json(bounds.cause()) : Json()},
                       {"compute_us", bounds.compute_us},
                       {"memory_us", bounds.memory_us},
                       {"algorithms", results}});
  }
  if (arguments.json) request.print_json(answers);
  if (!arguments.json && request.is_list && all_run)
    std::printf("\ntotal: %s by estimate\n", describe_time(total).c_str());
  return all_run ? 0 : 1;
}

}  // namespace cli
