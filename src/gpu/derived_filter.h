// What a kernel needs in the filter's place, such as its tiles or its spectrum. A call makes that in its workspace. A
// plan that prepares its filter makes it once, and keeps the filter itself before it, since plain sums read that.
#pragma once
#include "core/solver.h"
#include "transform/transform.h"

namespace convprim {

class DerivedFilter {
 public:
  // A filter with wide gaps is better packed first, and `select` does that for an 8-bit one too.
  static bool can_prepare(const Request& request) {
    return request.prepares_filter && !request.problem.is_quantized() &&
           request.problem.w.span() <= 2 * request.problem.w.elements();
  }

  DerivedFilter() = default;
  // A prepared one.
  DerivedFilter(const Tensor& w, size_t bytes)
      : w_(w),
        is_prepared_(true),
        bytes_(bytes),
        offset_(round_up(size_t(w.span()) * element_bytes(w.type), kWorkspaceAlignment)) {}
  // A prepared one where the request allows it.
  DerivedFilter(const Request& request, size_t bytes, WorkspaceLayout& workspace)
      : DerivedFilter(request.problem.w, bytes) {
    is_prepared_ = can_prepare(request);
    if (!is_prepared_) offset_ = workspace.add(bytes);
  }

  bool is_prepared() const { return is_prepared_; }

  // Completes a plan. derive(buffers, to, context) reads the filter, and run(buffers, derived, context) does the rest.
  template <class Derive, class Run>
  void attach(Plan& plan, const Derive& derive, const Run& run) const {
    if (!is_prepared_) {
      plan.run = [offset = offset_, derive, run](const Buffers& buffers, Context& context) {
        derive(buffers, buffers.workspace + offset, context);
        run(buffers, buffers.workspace + offset, context);
      };
      return;
    }
    plan.prepared_bytes = offset_ + bytes_;
    plan.prepare = [*this, derive](const Buffers& buffers, void* prepared, Context& context) {
      convert(context, w_, buffers.w, w_, static_cast<char*>(prepared) + first_tap_offset(w_));
      derive(buffers, static_cast<char*>(prepared) + offset_, context);
    };
    plan.run = [*this, run](Buffers buffers, Context& context) {
      char* const prepared = static_cast<char*>(buffers.w);
      buffers.w = prepared + first_tap_offset(w_);
      run(buffers, prepared + offset_, context);
    };
  }

 private:
  Tensor w_;
  bool is_prepared_ = false;
  size_t bytes_ = 0, offset_ = 0;  // in the workspace, or in the prepared filter
};

}  // namespace convprim
