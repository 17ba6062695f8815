// Has the general direct kernels compute the outputs that another solver marks. That takes no longer than
// direct.general would for the whole call, and with no marks it costs two launches that do next to nothing.
#pragma once
#include "direct/general/kernels.h"

namespace convprim::direct {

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
    compute_marked(context, buffers, marks);
  }

 private:
  static constexpr double kMicroseconds = kLaunchMicroseconds;

  void compute_marked(Context& context, const Buffers& buffers, const Marks& marks) const;

  Problem problem_;
  size_t bytes_;
};

}  // namespace convprim::direct
