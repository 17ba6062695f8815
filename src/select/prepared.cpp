#include "select/prepared.h"

#include <algorithm>

#include "quantized/quantized.h"
#include "select/steps.h"
#include "transform/transform.h"

namespace convprim {
namespace {

// Both layouts, and channels last with each tap starting on a vector. The data's own layout is first, to win a tie.
std::vector<Tensor> packed_forms(const Tensor& w, Layout layout) {
  Tensor padded = w;
  padded.dims[kC] = round_up(w.dims[kC], kVectorBytes / element_bytes(w.type));
  padded = padded.packed(Layout::kChannelsLast);
  padded.dims[kC] = w.dims[kC];
  std::vector<Tensor> forms = {w.packed(layout)};
  for (const Tensor& form : {w.packed(Layout::kChannelsFirst), w.packed(Layout::kChannelsLast), padded})
    if (std::none_of(forms.begin(), forms.end(), [&](const Tensor& other) { return other.same_strides(form); }))
      forms.push_back(form);
  return forms;
}

}  // namespace

Refusal plan_prepared(const Solver& solver, const Request& request, std::vector<Plan>& plans) {
  Refusal refusal = plan_with_steps(solver, request, plans);
  plans.erase(std::remove_if(plans.begin(), plans.end(), [](const Plan& plan) { return !plan.prepare; }), plans.end());

  Problem problem = request.problem;
  Request plain = request.inner(problem);
  plain.prepares_filter = false;
  plain.alignment.w = kVectorBytes;
  std::vector<Plan> offered;
  for (const Tensor& form : packed_forms(request.problem.w, problem.x.nearest_layout())) {
    problem.w = form;
    offered.clear();
    if (const Refusal reason = plan_with_steps(solver, plain, offered)) refusal = reason;
    for (Plan& plan : offered) {
      plan.prepared_bytes = size_t(form.span()) * element_bytes(form.type);
      plan.prepare = [given = request.problem.w, form](const Buffers& buffers, void* prepared, Context& context) {
        if (!is_real(form.type)) return quantized::convert(context, {given, buffers.w}, {form, prepared});
        convert(context, given, buffers.w, form, prepared);
      };
      plans.push_back(std::move(plan));
    }
  }
  return refusal;
}

}  // namespace convprim
