#include "report.h"

#include <algorithm>

namespace bench {
namespace {

constexpr size_t kWorstShown = 10;
constexpr const char* kColumns = "%-22s %-11s %-15s %9s %9s %9s %8s %8s %7s %7s %s\n";

void print(const Line& line) {
  const Measurement& own = line.measurement;
  std::string tail = (line.chosen ? "" : "  ") + own.kernel;
  if (!line.peer.kernel.empty() && line.chosen) tail += "  against " + line.peer.kernel;
  if (!line.peer.kernel.empty() && line.chosen && !std::isnan(line.peer.recorded))
    tail += format_number(" (recorded %.1f)", line.peer.recorded);
  if (!own.failure.empty()) tail += "  " + own.failure;
  std::printf(kColumns, line.name.c_str(), line.configuration.c_str(), line.pass.c_str(),
              format_number("%.1f", own.microseconds).c_str(), format_number("%.1f", own.estimate).c_str(),
              format_number("%.1f", line.peer.microseconds).c_str(), format_number("%.2f", line.speedup()).c_str(),
              format_number("%.1f", line.floor).c_str(),
              format_number("%.1f", double(own.workspace) / (1 << 20)).c_str(),
              format_number("%.1e", own.error).c_str(), tail.c_str());
  std::fflush(stdout);
}

class GeometricMean {
 public:
  void add(double value) {
    if (std::isnan(value)) return;
    logarithms_ += std::log(value);
    ++count_;
  }
  std::string text() const { return format_number("%.2f", count_ == 0 ? NAN : std::exp(logarithms_ / count_)); }

 private:
  double logarithms_ = 0;
  int count_ = 0;
};

}  // namespace

Report::Report(const Options& options, bool prints_lines)
    : csv_(options.csv, options.layers), all_kernels_(options.all_kernels), prints_lines_(prints_lines) {
  csv_.write({"family", "name",        "config",           "pass",      "kernel",   "chosen",
              "us",     "estimate_us", "peer_us",          "speedup",   "floor_us", "workspace_bytes",
              "error",  "peer_kernel", "recorded_peer_us", "status",    "input",    "filter",
              "output", "stride",      "pad_before",       "pad_after", "dilation", "groups"});
}

void Report::print_heading() {
  std::printf(kColumns, "name", "config", "pass", "us", "estimate", "peer", "speed-up", "floor", "work MB", "error",
              "kernel");
}

void Report::add(const Line& line) {
  const Measurement& own = line.measurement;
  if (prints_lines_) print(line);
  auto cell = [](double value) { return format_number("%.3f", value, ""); };
  const Layer layer = line.layer.value_or(Layer{});
  csv_.write({line.family,
              line.name,
              line.configuration,
              line.pass,
              own.kernel,
              line.chosen ? "1" : "0",
              cell(own.microseconds),
              cell(own.estimate),
              cell(line.peer.microseconds),
              cell(line.speedup()),
              cell(line.floor),
              std::to_string(own.workspace),
              format_number("%.2e", own.error, ""),
              line.peer.kernel,
              cell(line.peer.recorded),
              own.failure.empty() ? "ok" : own.failure,
              join_sizes(layer.x),
              join_sizes(layer.w),
              join_sizes(layer.y),
              join_sizes(layer.stride),
              join_sizes(layer.pad_before),
              join_sizes(layer.pad_after),
              join_sizes(layer.dilation),
              line.layer ? std::to_string(layer.groups) : ""});

  if (line.chosen) row_counts_ = own.failure.empty();
  if (!own.failure.empty()) {
    failed_.push_back(line);
  } else if (line.chosen) {
    results_.push_back({line, own.microseconds});
  } else if (row_counts_) {
    results_.back().fastest = std::min(results_.back().fastest, own.microseconds);
  }
}

void Report::print_means() const {
  struct Group {
    int rows = 0;
    GeometricMean speedup, fastest_speedup, over_floor, over_estimate;
    std::array<GeometricMean, kPassNames.size()> by_pass;
    double least = NAN;
  };
  std::map<std::pair<std::string, std::string>, Group> groups;
  for (const auto& [line, fastest] : results_)
    for (const std::string& configuration : {line.configuration, std::string("(all)")}) {
      Group& group = groups[{line.family, configuration}];
      ++group.rows;
      group.speedup.add(line.speedup());
      group.fastest_speedup.add(line.peer.microseconds / fastest);
      group.over_floor.add(line.measurement.microseconds / line.floor);
      group.over_estimate.add(line.measurement.microseconds / line.measurement.estimate);
      group.least = std::fmin(group.least, line.speedup());
      for (size_t pass = 0; pass < kPassNames.size(); ++pass)
        if (line.pass == kPassNames.at(pass)) group.by_pass.at(pass).add(line.speedup());
    }
  constexpr const char* kFormat = "%-14s %-11s %5s %9s %8s %8s %8s %7s %12s %9s %12s\n";
  std::printf("\nGeometric means\n");
  std::printf(kFormat, "family", "config", "rows", "speed-up", "forward", "data", "filter", "least", "with fastest",
              "us/floor", "us/estimate");
  for (const auto& [key, group] : groups)
    std::printf(kFormat, key.first.c_str(), key.second.c_str(), std::to_string(group.rows).c_str(),
                group.speedup.text().c_str(), group.by_pass[0].text().c_str(), group.by_pass[1].text().c_str(),
                group.by_pass[2].text().c_str(), format_number("%.2f", group.least).c_str(),
                group.fastest_speedup.text().c_str(), group.over_floor.text().c_str(),
                group.over_estimate.text().c_str());
}

void Report::print_selection() const {
  constexpr double kNear = 1.25;
  double logarithms = 0, worst = 1;
  int near = 0;
  for (const auto& [line, fastest] : results_) {
    const double ratio = line.measurement.microseconds / fastest;
    logarithms += std::log(ratio);
    worst = std::max(worst, ratio);
    near += ratio <= kNear ? 1 : 0;
  }
  std::printf(
      "\nThe untimed choice over the fastest kernel: %.3f on geometric average, within 25%% on %d of %zu rows, "
      "%.2f at worst\n",
      std::exp(logarithms / double(results_.size())), near, results_.size(), worst);
}

void Report::print_summary() const {
  if (results_.size() > 1) print_means();
  if (results_.size() > 1 && all_kernels_) print_selection();
  std::vector<Line> compared;
  for (const Result& result : results_)
    if (!std::isnan(result.chosen.speedup())) compared.push_back(result.chosen);
  if (compared.size() > kWorstShown) {
    std::sort(compared.begin(), compared.end(), [](const Line& a, const Line& b) { return a.speedup() < b.speedup(); });
    std::printf("\nLowest speed-ups\n");
    std::for_each_n(compared.begin(), kWorstShown, print);
  }
  if (failed_.empty()) return;
  std::printf("\n%zu wrong or failed, and left out of the means\n", failed_.size());
  std::for_each_n(failed_.begin(), std::min(failed_.size(), kWorstShown), print);
}

}  // namespace bench
