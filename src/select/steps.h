// What any solver may need around it: an empty batch, a huge one, a residual in another layout, pooling that it does
// not fuse.
#pragma once
#include "core/solver.h"

namespace convprim {

// The solver's plans, each wrapped in the steps that the request needs.
Refusal plan_with_steps(const Solver& solver, const Request& request, std::vector<Plan>& plans);

// Kernels read the residual at the output's strides. One that has others is first copied into the output.
void match_residual(Context& context, const Tensor& residual, const Tensor& output, Buffers& buffers);

}  // namespace convprim
