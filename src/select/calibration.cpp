#include "select/calibration.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>

namespace convprim {
namespace {

// Measured on an H100. scripts/refit writes the rows from the benchmark's output.
const std::initializer_list<Correction> kCorrections = {
    // solver, {forward, backward-data, backward-filter}, microseconds added
    {"direct.depthwise", {1.069, 1.1, 0.943}, 0},
    {"direct.general", {1, 1.008, 1.006}, 0},
    {"direct.small_planes", {1.087, 0.992, 1}, 0},
    {"direct.small_window", {0.855, 0.866, 1}, 0},
    {"fft.cufft", {1, 1.024, 1}, 0},
    {"fft.fused", {1.079, 1.126, 1}, 0},
    {"fft.shared", {0.967, 0.989, 0.991}, 0},
    {"im2col.cublas", {1.07, 0.983, 1.026}, 0},
    {"implicit_gemm.ampere", {0.971, 0.992, 0.948}, 0},
    {"implicit_gemm.cluster", {0.993, 1, 0.975}, 0},
    {"implicit_gemm.float_data", {0.975, 0.978, 1}, 0},
    {"implicit_gemm.float_filter", {1, 1, 1.034}, 0},
    {"implicit_gemm.general", {1, 1.007, 1.008}, 0},
    {"implicit_gemm.hopper", {0.961, 0.973, 1}, 0},
    {"implicit_gemm.hopper_filter", {1, 1, 0.987}, 0},
    {"implicit_gemm.thin", {0.977, 1.035, 0.984}, 0},
};

Correction look_up(const Solver& solver) {
  if (solver.processor == Processor::kHost) return {};
  for (const Correction& correction : kCorrections)
    if (std::strcmp(correction.solver, solver.name) == 0) return correction;
  return {};
}

}  // namespace

Correction correction_for(const Solver& solver) {
  static const std::vector<Correction> corrections = [] {
    std::vector<Correction> all(solvers().size());
    std::transform(solvers().begin(), solvers().end(), all.begin(), look_up);
    return all;
  }();
  return corrections[&solver - solvers().data()];
}

}  // namespace convprim
