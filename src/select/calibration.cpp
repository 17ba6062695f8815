#include "select/calibration.h"

#include <cstring>
#include <initializer_list>

namespace convprim {
namespace {

// Measured on an H100. scripts/refit writes the rows from the benchmark's output.
const std::initializer_list<Correction> kCorrections = {
    // solver, {forward, backward-data, backward-filter}, microseconds added
};

}  // namespace

Correction correction_for(const Solver& solver) {
  if (solver.processor == Processor::kHost) return {};
  for (const Correction& correction : kCorrections)
    if (std::strcmp(correction.solver, solver.name) == 0) return correction;
  return {};
}

}  // namespace convprim
