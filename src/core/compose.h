// Prepare an operand, run an inner problem, finish the result: the one way in which plans are built on plans.
#pragma once
#include <memory>
#include <string_view>

#include "core/solver.h"

namespace convprim {

// What the steps around an inner problem take. Their memory is the head of the workspace.
struct StepCosts {
  WorkspaceLayout workspace;
  double microseconds = 0;

  // Counts one kernel or loop that moves so many bytes.
  void add_pass(const DeviceFacts& device, size_t bytes) {
    constexpr double kHostBytesPerMicrosecond = 5e3;
    microseconds += device.is_gpu() ? kLaunchMicroseconds + double(bytes) / device.bytes_per_us
                                    : double(bytes) / kHostBytesPerMicrosecond;
  }
  Request inner(const Request& request, const Problem& problem) const {
    return request.inner(problem, workspace.bytes(), microseconds);
  }
};

// Puts steps around each plan from `first` on. steps(given, inner, run, context) gets the caller's buffers, and a copy
// of them whose workspace lies past the steps' own. It changes the copy as it needs, and calls run(inner, context).
template <class Steps>
void compose(std::vector<Plan>& plans, size_t first, const StepCosts& costs, Steps steps) {
  if (first == plans.size()) return;
  const auto shared = std::make_shared<const Steps>(std::move(steps));
  const size_t head = costs.workspace.bytes();
  for (size_t i = first; i < plans.size(); ++i) {
    Plan& plan = plans[i];
    plan.microseconds += costs.microseconds;
    plan.workspace += head;
    plan.least_workspace += head;
    plan.run = [shared, head, run = std::move(plan.run)](const Buffers& given, Context& context) {
      Buffers inner = given;
      inner.workspace += head;
      (*shared)(given, inner, run, context);
    };
  }
}

using RunPlan = decltype(Plan::run);

// For a solver that builds on another. The name is that of one which is compiled with it.
const Solver& solver_named(std::string_view name);

}  // namespace convprim
