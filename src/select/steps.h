// Runs as steps of their own the parts of a request that a solver does not fuse, so that every part works on every
// backend. output_steps.cpp has those after the convolution, and input_steps.cpp those before it.
#pragma once
#include "core/fusion.h"
#include "core/solver.h"

namespace convprim {

// Takes any request: an empty batch, a problem of any size, pooling and every part of a Fusion.
Refusal plan_with_steps(const Solver& solver, const Request& request, std::vector<Plan>& plans);

// Adds the parts of `fusion` before the convolution. The request has only those after it that the solver fuses.
Refusal plan_input_steps(const Solver& solver, const Request& request, const Fusion& fusion, std::vector<Plan>& plans);

}  // namespace convprim
