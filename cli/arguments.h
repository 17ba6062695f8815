// The command line as typed, and the subcommands. Each returns the exit status, and throws on a mistake.
#pragma once
#include <string>
#include <vector>

#include "../src/words/problem.h"

namespace cli {

struct Arguments {
  convprim::words::ProblemText problem;
  std::string layers;  // a layer list or a log
  std::string device = "auto", algorithm = "all";
  std::vector<std::string> parts;  // of a fused call
  int threads = 0;
  bool kernels = false;
  double max_seconds = 2, minutes = 5;
  bool json = false;
  std::string csv, tuning, report;
};

int run_query(const Arguments& arguments);
int run_bench(const Arguments& arguments);
int run_tune(const Arguments& arguments);
int run_check(const Arguments& arguments);
int run_info(const Arguments& arguments);

}  // namespace cli
