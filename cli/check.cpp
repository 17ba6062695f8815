// convprim check: the benchmark with every likely kernel, within a time limit, on whatever device its user has.
#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "progress.h"
#include "request.h"

namespace cli {
namespace {

// One that no earlier report has.
std::string new_report_path(std::string device) {
  std::replace_if(
      device.begin(), device.end(), [](unsigned char each) { return std::isalnum(each) == 0; }, '-');
  const std::string stem = "convprim-check-" + bench::lower(device);
  std::string path = stem + ".csv";
  for (int number = 2; std::filesystem::exists(path); ++number) path = stem + "-" + std::to_string(number) + ".csv";
  return path;
}

}  // namespace

int run_check(const Arguments& arguments) {
  constexpr double kHopeless = 2.5, kPeerSeconds = 0.25, kSlowestHostMicroseconds = 2e6;
  const convprimDeviceProperties_t device =
      bench::device_properties(bench::naming("--device", [&] { return bench::open_handle(arguments.device); }));
  const bool is_gpu = device.computeCapability != 0;
  bench::Options options;
  options.device = arguments.device;
  options.all_kernels = true;
  options.hopeless = kHopeless;
  options.slowest = is_gpu ? 0 : kSlowestHostMicroseconds;
  options.seconds = 60 * arguments.minutes;
  options.csv = arguments.report.empty() ? new_report_path(device.name) : arguments.report;
  options.peer_seconds = kPeerSeconds;
  if (is_gpu && dlopen("libconvprim_bench_cudnn.so", RTLD_NOW) != nullptr) options.peer = "cudnn";

  const ProgressBar bar;
  const int status = bench::run_benchmark(options, [&](double share) { share < 1 ? bar.show(share) : bar.clear(); });
  std::printf("%s The report is in %s\n", status == 0 ? "Every result was right." : "THE CHECK FAILED.",
              options.csv.c_str());
  return status;
}

}  // namespace cli
