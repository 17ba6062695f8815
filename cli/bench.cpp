// convprim bench: runs each algorithm by the benchmark's method.
#include "measure.h"
#include "progress.h"
#include "request.h"

namespace cli {
namespace {

constexpr int kBursts = 3;

struct Outcome {
  convprimAlgorithmResult_t estimate;
  std::string status, reason;
  double microseconds = NAN, error = NAN;

  bool is_fault() const { return status == "wrong" || status == "failed"; }
};

bench::Row row_of(const bench::ConvolutionProblem& problem) {
  const auto& [layer, configuration, pass] = problem;
  if (!bench::is_8_bit(configuration.type)) return bench::convolution_row(problem);
  return bench::quantized_row(layer, {CONVPRIM_DATA_FLOAT, configuration.layout}, configuration.type);
}

class Runner {
 public:
  Runner(bench::Device& device, const bench::ConvolutionProblem& problem)
      : device_(device), problem_(problem), row_(row_of(problem)) {}

  Outcome run(const convprimAlgorithmResult_t& result, double max_seconds) {
    if (result.status != CONVPRIM_STATUS_SUCCESS) return {result, to_json(result)["status"], result.reason};
    if (result.microseconds > 1e6 * max_seconds)
      return {result, "skipped",
              bench::format_number("a call would take about %.3g s, which is over --max-seconds",
                                   result.microseconds / 1e6)};
    try {
      if (!workload_) workload_.emplace(device_, row_);
    } catch (const std::runtime_error& error) {
      return {result, "failed", error.what()};
    }
    const bench::Measurement measured = workload_->measure(candidate(result), kBursts, INFINITY,
                                                           std::max(row_.tolerance, row_.configuration.tolerance()));
    const char* status = measured.failure.empty() ? "ok" : measured.failure == "WRONG" ? "wrong" : "failed";
    return {result, status, measured.failure, measured.microseconds, measured.error};
  }

 private:
  bench::Candidate candidate(const convprimAlgorithmResult_t& result) const {
    if (!row_.quantized) return bench::convolution_candidate(device_.handle(), problem_, result, true);
    bench::Options options;
    options.kernels = {result.kernel};
    options.workspace = result.workspace;
    return row_.candidates(device_, options).at(0);
  }

  bench::Device& device_;
  const bench::ConvolutionProblem& problem_;
  const bench::Row row_;
  std::optional<bench::Workload> workload_;  // made when a first algorithm is run
};

const char* name_of(const Outcome& outcome) { return bench::kAlgorithmNames.at(outcome.estimate.algorithm); }

void print_table(const Task& task, const std::vector<Outcome>& outcomes, const char* best) {
  using bench::format_number;
  constexpr const char* kColumns = "%-14s %12s %13s %9s %11s %8s  %s\n";
  std::printf("\n%s\n", describe(task).c_str());
  std::printf(kColumns, "algorithm", "time (us)", "estimate (us)", "TFLOP/s", "workspace", "error", "kernel");
  for (const Outcome& outcome : outcomes)
    std::printf(kColumns, name_of(outcome), format_number("%.1f", outcome.microseconds).c_str(),
                format_number("%.1f", outcome.estimate.microseconds).c_str(),
                format_number("%.3g", task.problem.layer.operations() / outcome.microseconds / 1e6).c_str(),
                describe_bytes(double(outcome.estimate.workspace)).c_str(),
                format_number("%.1e", outcome.error).c_str(),
                outcome.reason.empty() ? outcome.estimate.kernel : outcome.reason.c_str());
  std::printf("best: %s\n", best != nullptr ? best : "none");
}

Json to_json(const std::vector<Outcome>& outcomes) {
  Json results = Json::array();
  for (const Outcome& outcome : outcomes) {
    Json& result = results.emplace_back(cli::to_json(outcome.estimate));
    result["status"] = outcome.status;
    if (!outcome.reason.empty()) result["reason"] = outcome.reason;
    result["us"] = outcome.microseconds;
    result["error"] = outcome.error;
  }
  return results;
}

void write_row(bench::CsvWriter& csv, const bench::ConvolutionProblem& problem, const Outcome& outcome) {
  using bench::format_number;
  csv.write({problem.layer.name, bench::join_sizes(problem.layer.x), bench::join_sizes(problem.layer.w),
             problem.configuration.name(), bench::kPassNames.at(problem.pass), name_of(outcome),
             outcome.estimate.kernel, format_number("%.3f", outcome.microseconds, ""),
             format_number("%.3f", outcome.estimate.microseconds, ""), std::to_string(outcome.estimate.workspace),
             format_number("%.2e", outcome.error, ""), outcome.status, outcome.reason});
}

// The benchmark's tensors are packed, and of one type.
void make_plain(std::vector<Task>& tasks) {
  bool has_changed = false;
  for (Task& task : tasks) {
    const auto elements = bench::parse_elements({}, task.problem.configuration.type, task.problem.pass, "");
    const Task plain{task.problem, task.workspace_limit, elements, {}, task.calls};
    has_changed = has_changed || plain.identity() != task.identity();
    task = plain;
  }
  if (!has_changed) return;
  std::fputs("note: problems with other strides, mixed types or zero points are timed on packed tensors of one type\n",
             stderr);
  merge_equal(tasks);
}

}  // namespace

int run_bench(const Arguments& arguments) {
  Request request(arguments);
  request.require_runnable();
  for (const Task& task : request.list)
    if (bench::is_8_bit(task.input().type) && task.problem.pass != CONVPRIM_PASS_FORWARD)
      throw std::runtime_error("--pass: `bench` runs 8-bit problems forward only, and `tune` times both passes");
  const auto device = bench::naming("--device", [&] { return bench::open_device(request.device); });
  configure(device->handle(), arguments);
  make_plain(request.list);
  request.put_costly_first(device->handle());
  bench::CsvWriter csv(arguments.csv, arguments.layers, arguments.tuning);
  csv.write({"name", "input", "filter", "config", "pass", "algorithm", "kernel", "us", "estimate_us", "workspace_bytes",
             "error", "status", "reason"});
  if (!arguments.json) std::printf("device: %s\n", device->name().c_str());

  const ProgressBar progress;
  Json answers = Json::array();
  bool all_well = true;
  double total = 0;
  for (size_t done = 0; done < request.list.size(); ++done) {
    const Task& task = request.list[done];
    const bench::ConvolutionProblem& problem = task.problem;
    const Ranking ranking = request.rank(device->handle(), task);
    Runner runner(*device, problem);
    std::vector<Outcome> outcomes;
    const char* best = nullptr;
    double fastest = INFINITY;
    for (const convprimAlgorithmResult_t& result : ranking) {
      progress.show((double(done) + double(outcomes.size()) / double(ranking.size())) / double(request.list.size()));
      const Outcome& outcome = outcomes.emplace_back(runner.run(result, arguments.max_seconds));
      progress.clear();
      write_row(csv, problem, outcome);
      all_well = all_well && !outcome.is_fault();
      if (outcome.status != "ok" || outcome.microseconds >= fastest) continue;
      fastest = outcome.microseconds;
      best = name_of(outcome);
    }
    all_well = all_well && best != nullptr;
    total += double(task.calls) * fastest;
    if (!arguments.json) print_table(task, outcomes, best);
    answers.push_back({{"best", best != nullptr ? Json(best) : Json()},
                       {"device", device->name()},
                       {"problem", cli::to_json(task)},
                       {"calls", task.calls},
                       {"algorithms", to_json(outcomes)}});
  }
  if (arguments.json) request.print_json(answers);
  if (!arguments.json && request.is_list && all_well)
    std::printf("\ntotal: %s with the fastest of each\n", describe_time(total).c_str());
  return all_well ? 0 : 1;
}

}  // namespace cli
