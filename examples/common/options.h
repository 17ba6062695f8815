// The examples' command line.
#pragma once
#include <convprim.h>

#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

struct Options {
  std::string folder = "/usr/share/datasets/fashion-mnist";
  int device = CONVPRIM_DEVICE_AUTO;
  convprimAlgorithm_t algorithm = CONVPRIM_ALGO_AUTO;
  int epochs = 0, seed = 1;
  int images = INT_MAX;  // the most to train on, and to test on
};

struct Program {
  const char* name;
  int epochs;  // by default
  bool has_backends;
};

// Ends the program after --help or a mistake.
inline Options parse_options(int argc, char** argv, const Program& program) {
  const std::string usage = "usage: " + std::string(program.name) +
                            " [--data FOLDER] [--device auto|host|N] [--epochs " + std::to_string(program.epochs) +
                            "] [--images MOST] [--seed 1]\n" +
                            (program.has_backends ? "       [--backend auto|direct|im2col|implicit_gemm|fft]\n" : "");
  const std::map<std::string, int> devices{{"auto", CONVPRIM_DEVICE_AUTO}, {"host", CONVPRIM_DEVICE_HOST}};
  const std::map<std::string, convprimAlgorithm_t> backends{{"auto", CONVPRIM_ALGO_AUTO},
                                                            {"direct", CONVPRIM_ALGO_DIRECT},
                                                            {"im2col", CONVPRIM_ALGO_IM2COL},
                                                            {"implicit_gemm", CONVPRIM_ALGO_IMPLICIT_GEMM},
                                                            {"fft", CONVPRIM_ALGO_FFT}};
  Options options;
  options.epochs = program.epochs;
  for (int i = 1; i < argc; i += 2) {
    const std::string flag = argv[i], value = i + 1 < argc ? argv[i + 1] : "";
    int number = -1;
    const char* end = value.data() + value.size();
    if (std::from_chars(value.data(), end, number).ptr != end) number = -1;

    if (flag == "--help") {
      std::fputs(usage.c_str(), stdout);
      std::exit(0);
    } else if (flag == "--data" && !value.empty()) {
      options.folder = value;
    } else if (flag == "--device" && (number >= 0 || devices.count(value) != 0)) {
      options.device = number >= 0 ? number : devices.at(value);
    } else if (flag == "--backend" && program.has_backends && backends.count(value) != 0) {
      options.algorithm = backends.at(value);
    } else if (flag == "--epochs" && number >= 1) {
      options.epochs = number;
    } else if (flag == "--images" && number >= 1) {
      options.images = number;
    } else if (flag == "--seed" && number >= 0) {
      options.seed = number;
    } else {
      std::fprintf(stderr, "%s: \"%s %s\" is not understood\n%s", program.name, flag.c_str(), value.c_str(),
                   usage.c_str());
      std::exit(2);
    }
  }
  return options;
}
