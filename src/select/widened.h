// Any solver for real types runs an 8-bit problem exactly. Its operands are widened to float, or to double where sums
// could pass 2^24, without their zero points. They are summed with STRICT math, and a last pass makes the results.
#pragma once
#include "core/solver.h"

namespace convprim {

using PlanKernel = Refusal (*)(const Solver&, Request, std::vector<Plan>&);

Refusal plan_widened(const Solver& solver, const Request& request, std::vector<Plan>& plans, PlanKernel plan_inner);

}  // namespace convprim
