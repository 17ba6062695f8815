// Problems too large for 32-bit offsets, run as pieces that the tuned kernels take.
#pragma once
#include "core/solver.h"

namespace convprim {

// The solver's own plans and, for such a problem on a GPU, one more that runs its best plan for each piece.
Refusal plan_any_size(const Solver& solver, const Request& request, std::vector<Plan>& plans);

}  // namespace convprim
