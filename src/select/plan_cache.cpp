#include "select/plan_cache.h"

namespace convprim {
namespace {

template <class... Values>
void append(std::string& key, const Values&... values) {
  static_assert((std::has_unique_object_representations_v<Values> && ...), "padding bytes would differ between calls");
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

void append_tensor(std::string& key, const Tensor& tensor) { append(key, tensor.type, tensor.dims, tensor.strides); }

void append_activation(std::string& key, const Activation<double>& activation) {
  append(key, activation.mode, bit_cast<uint64_t>(activation.parameter));
}

void append_fusion(std::string& key, const Fusion& fusion) {
  for (const auto* tensor : {&fusion.input_scale, &fusion.input_shift, &fusion.scale, &fusion.bias, &fusion.residual,
                             &fusion.preactivation, &fusion.saved, &fusion.norm_input, &fusion.bias_gradient}) {
    append(key, tensor->has_value());
    if (*tensor) append_tensor(key, **tensor);
  }
  append_activation(key, fusion.input_activation);
  append_activation(key, fusion.activation);
  append(key, fusion.resampling, fusion.residual_is_late, fusion.norm.has_value());
  if (!fusion.norm) return;
  append(key, fusion.norm->mode, fusion.norm->parameter_type, fusion.norm->groups,
         bit_cast<uint64_t>(fusion.norm->epsilon));
  append_activation(key, fusion.norm->activation);
}

}  // namespace

void write_key(const Query& query, size_t workspace_limit, std::string& key) {
  const Problem& problem = query.problem;
  key.clear();
  append(key, problem.pass, problem.math, problem.groups, problem.axes, problem.input_zero, problem.filter_zero);
  for (const Tensor* tensor : {&problem.x, &problem.w, &problem.y}) append_tensor(key, *tensor);
  append(key, query.alignment, query.algorithm, workspace_limit, query.epilogue.has_terms, query.epilogue.has_residual,
         query.epilogue.mode, query.epilogue.has_8_bit_parts, query.pooling.has_value());
  if (query.pooling) {
    append(key, query.pooling->pooling.mode, query.pooling->pooling.axes, query.pooling->pooling.pad_after,
           query.pooling->keeps_order);
    append_tensor(key, query.pooling->pooled);
  }
  append(key, query.fusion.has_value());
  if (query.fusion) append_fusion(key, *query.fusion);
  key += query.kernel;
}

// The size query and every call with at least that much workspace share one plan. A named kernel may exist only under
// a limit, so it is always planned for its own.
const Candidate& PlanCache::best(const Query& query, Context& context) {
  if (query.kernel.empty()) {
    const Candidate& preferred = find(query, kNoLimit, context);
    if (preferred.plan.workspace <= query.workspace_limit) return preferred;
  }
  return find(query, query.workspace_limit, context);
}

const Candidate& PlanCache::find(const Query& query, size_t workspace_limit, Context& context) {
  write_key(query, workspace_limit, key_);
  if (const auto found = recent_.find(key_); found != recent_.end()) return found->second;
  auto old = older_.extract(key_);
  Query limited = query;
  limited.workspace_limit = workspace_limit;
  return add(old ? std::move(old.mapped()) : best_candidate(limited, context));
}

void PlanCache::replace(const Query& query, Candidate candidate) {
  write_key(query, kNoLimit, key_);
  add(std::move(candidate));
}

const Candidate& PlanCache::add(Candidate candidate) {
  if (recent_.size() == kGeneration) {
    older_.swap(recent_);
    recent_.clear();
  }
  return recent_.insert_or_assign(key_, std::move(candidate)).first->second;
}

}  // namespace convprim
