// The command line as typed, and the subcommands. Each returns the exit status, and throws on a mistake.
#pragma once
#include <string>

namespace cli {

struct Arguments {
  std::string input, filter, layers;
  std::string pad, stride, dilation, groups;
  std::string type = "f32", layout = "nchw", pass = "forward", math = "default";
  bool flip = false;
  std::string workspace = "unlimited", device = "auto", algorithm = "all";
  int threads = 0;
  bool kernels = false;
  double max_seconds = 2;
  bool json = false;
  std::string csv, tuning;
};

int run_query(const Arguments& arguments);
int run_bench(const Arguments& arguments);
int run_tune(const Arguments& arguments);
int run_info(const Arguments& arguments);

}  // namespace cli
