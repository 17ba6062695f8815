// Has the kernels of direct.general compute the outputs that another solver marks. That takes at most as long as they
// would for the whole call, and with no marks it costs two launches that do next to nothing.
#pragma once
#include "core/solver.h"
#include "plain/marks.h"

namespace convprim {

// direct/general defines this.
void compute_marked(Context& context, const Problem& problem, const Buffers& buffers, const Marks& marks);

class Repair {
 public:
  explicit Repair(const Problem& problem) : problem_(problem), bytes_(Marks::bytes(problem.output())) {}

  // What is left of a request for the solver itself.
  Request rest_of(const Request& request) const { return request.inner(request.problem, bytes_, kMicroseconds); }

  void charge(Plan& plan) const {
    plan.microseconds += kMicroseconds;
    plan.workspace += bytes_;
    plan.least_workspace += bytes_;
  }

  // Calls solve(buffers, marks) with the rest of the workspace. It must leave a marked output's residual as it was.
  // Its first kernel follows one that has waited for all earlier kernels, and that only clears the marks.
  template <class Solve>
  void run(Context& context, Buffers buffers, const Solve& solve) const {
    const Marks marks(problem_.output(), buffers.workspace);
    buffers.workspace += bytes_;
    clear_marks(context, marks);
    solve(buffers, marks);
    compute_marked(context, problem_, buffers, marks);
  }

 private:
  static constexpr double kMicroseconds = 2 * kLaunchMicroseconds;

  Problem problem_;
  size_t bytes_;
};

}  // namespace convprim
