// The plain sums of a run of outputs along W, which the host makes together in vectors.
#pragma once
#include "cpu/vector.h"
#include "plain/sum.h"

namespace convprim {

constexpr int kLongestRun = 64;

// The first output lies at `offset`, and the others follow at intervals of `step` along W. In backward-data that is
// a multiple of the stride.
void add_run(cpu::InstructionSet set, const PlainSum& plain, int64_t offset, int64_t step, int count, double* sums);

}  // namespace convprim
