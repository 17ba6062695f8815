#include "select/calibration.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>

namespace convprim {
namespace {

// Measured on an H100, or for the 8-bit solvers on an H200.
// scripts/refit writes the rows from the benchmark's output.
const std::initializer_list<Correction> kCorrections = {
    // solver, {forward, backward-data, backward-filter}, microseconds added
    {"direct.depthwise", {1.098, 1.1, 0.915}, 0},
    {"direct.depthwise_8bit", {1.4, 1.4, 1}, 0},
    {"direct.general", {1.007, 1.129, 1.013}, 0},
    {"direct.small_planes", {1.05, 0.972, 1}, 0},
    {"direct.small_window", {0.799, 0.778, 1}, 0},
    {"direct.tiled", {0.861, 0.863, 0.695}, 0},
    {"fft.cufft", {1.021, 1.04, 0.979}, 0},
    {"fft.fused", {1.164, 1.262, 1}, 0},
    {"fft.shared", {0.96, 0.96, 0.951}, 0},
    {"im2col.cublas", {0.89, 0.915, 0.96}, 0.25},
    {"implicit_gemm.ampere", {1.03, 1.07, 1.03}, 0},
    {"implicit_gemm.cluster", {1.03, 1.04, 1.04}, 0},
    {"implicit_gemm.float_data", {0.984, 0.999, 1}, 0},
    {"implicit_gemm.float_filter", {1, 1, 1.014}, 0},
    {"implicit_gemm.general", {0.976, 1.038, 1.085}, 0},
    {"implicit_gemm.hopper", {0.968, 0.962, 1}, 0.25},
    {"implicit_gemm.hopper_cooperative", {1, 1, 1}, 0.1},
    {"implicit_gemm.hopper_filter", {1, 1, 0.96}, 0.25},
    {"implicit_gemm.merged", {0.93, 0.93, 0.98}, 0},
    {"implicit_gemm.mma_8bit", {1.95, 1.95, 1}, 0},
    {"implicit_gemm.resident", {0.882, 0.833, 1.157}, 0},
    {"implicit_gemm.stem", {1.3, 1, 0.82}, 0},
    {"implicit_gemm.thin", {0.981, 0.994, 1.024}, 1},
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
