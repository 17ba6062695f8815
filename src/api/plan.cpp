// The C API: plans, which keep one problem and its kernel.
#include "api/quantization.h"
#include "runtime/device.h"
#include "runtime/shared_library.h"
#include "select/run.h"

struct convprimPlan {
  convprim::Query query;  // its workspace limit is the workspace that the plan needs
  std::optional<convprimFusionDescriptor> fusion;
  std::string card;
  convprim::Candidate candidate;
  convprimAlgorithmResult_t result;

  void choose_kernel(convprim::Context& context) {
    candidate = best_candidate(query, context);
    result = to_result(context, candidate);
    query.workspace_limit = candidate.plan.workspace;
  }
};

namespace convprim {
namespace {

convprimPlan& checked_plan(convprimPlan_t plan, const Context& context, size_t workspace_bytes) {
  require(non_null(plan, "plan").card == context.name(), "plan was made for ", plan->card, ", but handle is for ",
          context.name());
  if (workspace_bytes < plan->result.workspace) {
    fail(CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "workspace has ", workspace_bytes, " bytes, but plan needs ",
         plan->result.workspace);
  }
  return *plan;
}

void require_aligned(const void* pointer, const char* name) {
  require(reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0, name, " is not aligned to ", kVectorBytes,
          " bytes, as a plan's tensors must be");
}

char* first_tap(const Query& query, const void* w) {
  return static_cast<char*>(const_cast<void*>(w)) + first_tap_offset(query.problem.w);
}

}  // namespace
}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimCreatePlan(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                    convprimTensorDescriptor_t wDesc, convprimConvolutionDescriptor_t conv,
                                    convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t yDesc,
                                    convprimAlgorithm_t algorithm, size_t workspaceLimit, convprimFilterForm_t form,
                                    convprimPlan_t* plan) {
  return guarded([&] {
    Context& context = context_of(handle);
    non_null(plan, "plan");
    if (pass == CONVPRIM_PASS_BACKWARD_FILTER) fail(CONVPRIM_STATUS_NOT_SUPPORTED, "a plan cannot do backward-filter");
    auto made = std::make_unique<convprimPlan>();
    if (fusion != nullptr) {
      made->query = fused_query(pass, xDesc, wDesc, conv, *fusion, yDesc, algorithm, workspaceLimit);
      made->fusion = *fusion;
    } else {
      made->query = limited_query(pass, xDesc, wDesc, conv, yDesc, algorithm, workspaceLimit);
    }
    made->query.prepares_filter = checked_enum<bool>(form, CONVPRIM_FILTER_PREPARED, "form");
    made->card = context.name();
    made->choose_kernel(context);
    made->query.kernel = {};  // it points into conv
    *plan = made.release();
  });
}

convprimStatus_t convprimDestroyPlan(convprimPlan_t plan) { return destroy_descriptor(plan); }

convprimStatus_t convprimGetPlan(convprimPlan_t plan, convprimAlgorithmResult_t* kernel, size_t* preparedBytes) {
  return guarded([&] {
    give(kernel, non_null(plan, "plan").result);
    give(preparedBytes, plan->candidate.plan.prepared_bytes);
  });
}

convprimStatus_t convprimPrepareFilter(convprimHandle_t handle, convprimPlan_t plan, const void* w, void* workspace,
                                       size_t bytes, void* prepared) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query& query = checked_plan(plan, context, bytes).query;
    require(query.prepares_filter, "plan takes its filter as given: make it with CONVPRIM_FILTER_PREPARED");
    require(prepared != nullptr, "prepared is null");
    const Tensor memory = plain_memory(plan->candidate.plan.prepared_bytes);
    const NamedTensor input{"w", query.problem.w, w}, output{"prepared", memory, prepared};
    check_pointer(input);
    check_apart(output, input);
    check_workspace(workspace, bytes, {input, output});
    require_aligned(w, "w");
    require_aligned(prepared, "prepared");
    const DeviceScope scope(context);
    plan->candidate.plan.prepare({nullptr, first_tap(query, w), nullptr, aligned_workspace(workspace)}, prepared,
                                 context);
  });
}

convprimStatus_t convprimRunPlan(convprimHandle_t handle, convprimPlan_t plan, double alpha, const void* input,
                                 const void* filter, void* workspace, size_t bytes, double beta, const void* z,
                                 const void* bias, void* output) {
  const convprimFusionData_t data = basic_data(alpha, beta, z, bias);
  return convprimRunFusedPlan(handle, plan, input, filter, workspace, bytes, &data, output);
}

convprimStatus_t convprimRunFusedPlan(convprimHandle_t handle, convprimPlan_t plan, const void* input,
                                      const void* filter, void* workspace, size_t bytes,
                                      const convprimFusionData_t* data, void* output) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query& query = checked_plan(plan, context, bytes).query;
    Buffers buffers{const_cast<void*>(input), const_cast<void*>(filter), output, static_cast<char*>(workspace)};
    if (query.problem.pass == Pass::kBackwardData) std::swap(buffers.x, buffers.y);
    FusionData checked;
    convprimFusionData_t values = non_null(data, "data");
    // Without a fusion, beta scales the output, and every other value is refused as a part that is not there.
    if (!plan->fusion) {
      require(values.z == nullptr && values.bias == nullptr, "z or bias is given, but plan has no fusion");
      values.beta = 0;
    }
    static const convprimFusionDescriptor kNoParts;
    add_fusion_data(query, plan->fusion ? *plan->fusion : kNoParts, values, bytes, checked, buffers);
    if (!plan->fusion) buffers.epilogue = {data->alpha, data->beta, data->beta != 0 ? output : nullptr};
    check_buffers(query, bytes,
                  query.prepares_filter ? plain_memory(plan->candidate.plan.prepared_bytes) : query.problem.w, buffers);
    const std::pair<const void*, const char*> tensors[] = {{input, "input"},
                                                           {filter, "filter"},
                                                           {output, "output"},
                                                           {buffers.epilogue.residual, "z"},
                                                           {checked.preactivation, "preactivation"},
                                                           {checked.saved, "saved"},
                                                           {checked.norm_input, "normInput"}};
    for (const auto& [pointer, name] : tensors) require_aligned(pointer, name);
    apply_quantizations(context, query, buffers);
    if (!query.prepares_filter) buffers.w = first_tap(query, filter);

    const DeviceScope scope(context);
    for (;;) {
      try {
        return run_candidate(context, query, plan->candidate, buffers);
      } catch (const MissingLibrary&) {
        if (query.algorithm != Algorithm::kAuto || query.prepares_filter) throw;
        plan->choose_kernel(context);  // the facts now say that the library is missing
      }
    }
  });
}
