// Plans whose filter is prepared once.
#pragma once
#include "core/solver.h"

namespace convprim {

// The solver's plans that prepare the filter themselves, and its plans for each packed form of the filter, with a
// copy as their preparation.
Refusal plan_prepared(const Solver& solver, const Request& request, std::vector<Plan>& plans);

}  // namespace convprim
