// The C API: workspace sizes, rankings and the timed search.
#include <algorithm>
#include <cstdio>

#include "api/convolution.h"
#include "select/plan_cache.h"
#include "select/search.h"

namespace convprim {

size_t preferred_workspace(Context& context, const Query& query) {
  return context.state<PlanCache>().best(query, context).plan.workspace;
}

convprimAlgorithmResult_t to_result(const Context& context, const Candidate& candidate) {
  const Plan& plan = candidate.plan;
  convprimAlgorithmResult_t result{convprimAlgorithm_t(candidate.solver->algorithm), candidate.status,
                                   plan.microseconds / (context.is_gpu() ? 1 : context.threads()), plan.workspace,
                                   plan.least_workspace};
  std::snprintf(result.kernel, sizeof result.kernel, "%s", candidate.kernel().c_str());
  std::snprintf(result.reason, sizeof result.reason, "%s", candidate.reason().c_str());
  result.measured = int(candidate.measured);
  return result;
}

Query limited_query(convprimPass_t pass, convprimTensorDescriptor_t x, convprimTensorDescriptor_t w,
                    convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t y, convprimAlgorithm_t algorithm,
                    size_t workspace_limit) {
  const Pass checked = checked_enum<Pass>(pass, CONVPRIM_PASS_BACKWARD_FILTER, "pass");
  Query query = checked_query(checked, x, w, conv, y, algorithm);
  check_no_overlap(query.output(), output_name(checked));
  query.workspace_limit = workspace_limit;
  return query;
}

namespace {

// Keeps the best of each algorithm, and gives it the least workspace of any of that algorithm's kernels.
std::vector<Candidate> best_of_each_algorithm(std::vector<Candidate> ranking) {
  std::vector<Candidate> best;
  for (Candidate& candidate : ranking) {
    const auto kept = std::find_if(best.begin(), best.end(), [&](const Candidate& other) {
      return other.solver->algorithm == candidate.solver->algorithm;
    });
    if (kept == best.end()) {
      best.push_back(std::move(candidate));
    } else if (candidate.refusal == nullptr) {
      kept->plan.least_workspace = std::min(kept->plan.least_workspace, candidate.plan.least_workspace);
    }
  }
  return best;
}

}  // namespace

void check_results(int capacity, const int* count, const convprimAlgorithmResult_t* results) {
  require(capacity >= 0, "capacity is ", capacity, ", but must be at least 0");
  require(capacity == 0 || results != nullptr, "results is null, but capacity is ", capacity);
  non_null(count, "count");
}

void write_results(const Context& context, const std::vector<Candidate>& ranking, int capacity, int* count,
                   convprimAlgorithmResult_t* results) {
  check_results(capacity, count, results);
  *count = int(ranking.size());
  for (int i = 0; i < std::min(capacity, *count); ++i) results[i] = to_result(context, ranking[i]);
}

}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimGetConvolutionWorkspaceSize(convprimHandle_t handle, convprimPass_t pass,
                                                     convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                     convprimConvolutionDescriptor_t conv,
                                                     convprimTensorDescriptor_t yDesc, convprimAlgorithm_t algorithm,
                                                     size_t* bytes) {
  return guarded([&] {
    Context& context = context_of(handle);
    non_null(bytes, "bytes");
    *bytes = preferred_workspace(context, limited_query(pass, xDesc, wDesc, conv, yDesc, algorithm, kNoLimit));
  });
}

convprimStatus_t convprimGetConvolutionAlgorithm(convprimHandle_t handle, convprimPass_t pass,
                                                 convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                 convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t yDesc,
                                                 size_t workspaceLimit, convprimAlgorithm_t* best) {
  return guarded([&] {
    Context& context = context_of(handle);
    non_null(best, "best");
    const Query query = limited_query(pass, xDesc, wDesc, conv, yDesc, CONVPRIM_ALGO_AUTO, workspaceLimit);
    *best = convprimAlgorithm_t(context.state<PlanCache>().best(query, context).solver->algorithm);
  });
}

convprimStatus_t convprimRankConvolutionAlgorithms(convprimHandle_t handle, convprimPass_t pass,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                   convprimConvolutionDescriptor_t conv,
                                                   convprimTensorDescriptor_t yDesc, size_t workspaceLimit,
                                                   int capacity, int* count, convprimAlgorithmResult_t* results) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = limited_query(pass, xDesc, wDesc, conv, yDesc, CONVPRIM_ALGO_AUTO, workspaceLimit);
    write_results(context, best_of_each_algorithm(rank_candidates(query, context)), capacity, count, results);
  });
}

convprimStatus_t convprimListConvolutionKernels(convprimHandle_t handle, convprimPass_t pass,
                                                convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t yDesc,
                                                size_t workspaceLimit, int capacity, int* count,
                                                convprimAlgorithmResult_t* results) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = limited_query(pass, xDesc, wDesc, conv, yDesc, CONVPRIM_ALGO_AUTO, workspaceLimit);
    write_results(context, rank_candidates(query, context), capacity, count, results);
  });
}

convprimStatus_t convprimFindConvolutionAlgorithms(convprimHandle_t handle, convprimPass_t pass,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                   convprimConvolutionDescriptor_t conv,
                                                   convprimTensorDescriptor_t yDesc, size_t workspaceLimit,
                                                   double seconds, int capacity, int* count,
                                                   convprimAlgorithmResult_t* results) {
  return guarded([&] {
    Context& context = context_of(handle);
    const Query query = limited_query(pass, xDesc, wDesc, conv, yDesc, CONVPRIM_ALGO_AUTO, workspaceLimit);
    require(seconds >= 0, "seconds is ", std::to_string(seconds), ", but must be at least 0");
    require(query.kernel.empty(), "conv names the kernel \"", query.kernel, "\", but a search must be free to choose");
    check_results(capacity, count, results);
    search(context, query, seconds);
    write_results(context, best_of_each_algorithm(rank_candidates(query, context)), capacity, count, results);
  });
}
