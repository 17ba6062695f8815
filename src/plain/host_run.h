// The plain sums of a run of outputs along W, which the host makes together in vectors.
#pragma once
#include "cpu/vector.h"
#include "plain/sum.h"

namespace convprim {

constexpr int kLongestRun = 64;

struct OutputRun {
  int64_t offset;  // of the first output
  int64_t step;    // between outputs along W. In backward-data it is a multiple of the stride.
  int count;
  bool has_finite_weights;  // so that stretches of zeros in the signal may be skipped
};

// Gives about how many nanoseconds that took, by a count of its steps.
int64_t add_run(cpu::InstructionSet set, const PlainSum& plain, const OutputRun& run, double* sums);

}  // namespace convprim
