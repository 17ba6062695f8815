#include <algorithm>
#include <chrono>
#include <random>
#include <system_error>

#include "report.h"

namespace bench {
namespace {

PeerTime time_baseline(const Row& row, Device& device, Options options) {
  options.kernels.clear();
  const Candidate candidate = row.candidates(device, options).at(0);
  const Measurement alone =
      Workload(device, row).measure(candidate, options.bursts, INFINITY, row.configuration.tolerance());
  return {alone.failure.empty() ? alone.microseconds : NAN, NAN, alone.kernel + " alone"};
}

// Returns false if the options leave the row no candidate.
bool run_row(const Row& row, Device& device, const Comparison& comparison, const Options& options, Report& report) {
  Line line{row.family, row.name, row.configuration.name(), row.pass};
  if (const Row& plain = row.baseline ? *row.baseline : row; plain.convolution) line.layer = plain.convolution->layer;
  if (device.is_h100()) line.floor = row.h100_floor();
  Configuration output = row.configuration;
  output.type = row.output_type;
  try {
    const std::vector<Candidate> candidates = row.candidates(device, options);
    if (candidates.empty()) return false;
    if (row.baseline && options.peer != "none") line.peer = time_baseline(*row.baseline, device, options);
    Workload workload(device, row);
    if (row.convolution || (row.quantized && comparison.is_live())) line.peer = comparison.time(row, workload);
    double best = INFINITY;
    for (const Candidate& candidate : candidates) {
      line.measurement =
          workload.measure(candidate, options.bursts, give_up_time(best), std::max(row.tolerance, output.tolerance()));
      report.add(line);
      line.chosen = false;
      if (line.measurement.failure.empty()) {
        best = std::min(best, line.measurement.microseconds);
      } else if (!device.usable()) {
        break;
      }
    }
  } catch (const std::system_error&) {
    throw;  // the report cannot be written
  } catch (const std::runtime_error& error) {
    line.measurement.failure = std::string("FAILED: ") + error.what();
    report.add(line);
  }
  return true;
}

}  // namespace

int run_benchmark(const Options& options, const std::function<void(double)>& progress) {
  const auto seconds = [start = std::chrono::steady_clock::now()] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  const std::unique_ptr<Device> device = naming("--device", [&] { return open_device(options.device); });
  check(convprimSetHostThreads(device->handle(), options.threads));
  std::vector<Row> rows = select_rows(options, device->is_gpu());
  if (options.seconds > 0) std::shuffle(rows.begin(), rows.end(), std::mt19937_64(options.seed));
  if (options.list) {
    for (const Row& row : rows)
      std::printf("%s %s %s %s\n", row.family.c_str(), row.name.c_str(), row.configuration.name().c_str(),
                  row.pass.c_str());
    return 0;
  }
  const Comparison comparison(*device, options);
  Report report(options, !progress);
  std::printf("%zu rows on %s; peer: %s\n", rows.size(), device->name().c_str(), comparison.name().c_str());
  if (!progress) Report::print_heading();
  int measured = 0, skipped = 0;
  for (const Row& row : rows) {
    const double share_of_time = options.seconds > 0 ? seconds() / options.seconds : 0;
    if (share_of_time >= 1 && measured > 0) break;
    if (progress) progress(std::min(std::max(share_of_time, (measured + skipped) / double(rows.size())), 0.99));
    ++(run_row(row, *device, comparison, options, report) ? measured : skipped);
    if (device->usable()) continue;
    std::printf("The GPU has faulted, and this process can run nothing more on it.\n");
    break;
  }
  if (progress) progress(1);
  report.print_summary();
  std::printf("\n%d rows in %.1f s", measured, seconds());
  if (skipped > 0) std::printf(", and %d that no selected kernel takes", skipped);
  std::printf("\n");
  return report.failures() > 0 || measured == 0 ? 1 : 0;
}

}  // namespace bench
