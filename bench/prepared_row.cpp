// A convolution as inference runs it: through a plan whose filter was prepared beforehand.
#include <map>

#include "row.h"

namespace bench {
namespace {

Candidate prepared_candidate(convprimHandle_t handle, const ConvolutionProblem& problem, size_t workspace_limit) {
  const auto& [layer, configuration, pass] = problem;
  convprimPlan_t made = nullptr;
  check(convprimCreatePlan(handle, pass, make_tensor(layer.x, configuration).get(),
                           make_tensor(layer.w, configuration).get(), make_convolution(layer, configuration).get(),
                           nullptr, make_tensor(layer.y, configuration).get(), CONVPRIM_ALGO_AUTO, workspace_limit,
                           CONVPRIM_FILTER_PREPARED, &made));
  const std::shared_ptr<convprimPlan> plan(made, convprimDestroyPlan);
  convprimAlgorithmResult_t result{};
  size_t prepared_bytes = 0;
  check(convprimGetPlan(plan.get(), &result, &prepared_bytes));

  const size_t bytes = result.workspace, w = pass == CONVPRIM_PASS_FORWARD ? 1 : 0;
  const auto prepared = std::make_shared<std::map<const void*, std::shared_ptr<void>>>();  // by the filter as given
  Candidate candidate{result.kernel, result.microseconds, bytes};
  candidate.prepare = [=](const Buffers& buffers) {
    void* memory = nullptr;
    check(convprimMalloc(handle, &memory, prepared_bytes));
    (*prepared)[buffers.inputs.at(w)] = {memory, [handle](void* pointer) { convprimFree(handle, pointer); }};
    check(convprimPrepareFilter(handle, plan.get(), buffers.inputs.at(w), buffers.workspace, bytes, memory));
  };
  candidate.run = [=](const Buffers& buffers) {
    check(convprimRunPlan(handle, plan.get(), 1, buffers.inputs.at(1 - w), prepared->at(buffers.inputs.at(w)).get(),
                          buffers.workspace, bytes, 0, nullptr, nullptr, buffers.output));
  };
  return candidate;
}

}  // namespace

Row prepared_row(const Row& plain) {
  Row row = plain;
  row.baseline = std::make_shared<Row>(plain);
  row.candidates = [problem = *plain.convolution](Device& device, const Options& options) {
    return std::vector{prepared_candidate(device.handle(), problem, options.workspace)};
  };
  row.convolution.reset();
  return row;
}

}  // namespace bench
