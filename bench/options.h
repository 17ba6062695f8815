// What a run measures. An empty list lets through what is scored.
#pragma once
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace bench {

struct Options {
  std::string device = "auto";
  int threads = 0;
  std::string layers;  // a file to take instead of the built-in lists
  int random = 0;      // or this many random problems
  uint64_t seed = 1;
  int64_t batch = 0;                                                 // instead of each layer's own
  std::vector<std::string> families, names, configurations, passes;  // shell patterns
  std::vector<std::string> backends, kernels;
  bool all_kernels = false;
  bool prepared = false;  // through a plan whose filter is prepared once
  double hopeless = 10;   // a candidate estimated at this many times the best estimate is not run
  double slowest = 0;     // nor one estimated at more microseconds than this
  size_t workspace = SIZE_MAX;
  int bursts = 1;
  std::string peer = "recorded";
  double peer_seconds = 2;
  double seconds = 0;  // if not 0, the rows are shuffled, and those that would start later than this are left out
  std::string csv;
  bool list = false;
};

// Returns the program's exit status. With `progress`, that is told the share of the rows that is done, and only the
// summary is printed.
int run_benchmark(const Options& options, const std::function<void(double)>& progress = {});

}  // namespace bench
