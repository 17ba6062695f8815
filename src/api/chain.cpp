// The C API: layers that follow each other, as one kernel or one by one.
#include "chain/chain.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "api/fusion.h"
#include "runtime/device.h"
#include "select/log.h"
#include "select/plan_cache.h"
#include "select/problem_text.h"
#include "select/race.h"

namespace convprim {
namespace {

constexpr int kMostLayers = 64;
constexpr std::string_view kPrefix = "chain.", kSeparate = "chain.separate";

// An error names the layer.
template <class Body>
void in_layer(size_t index, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    fail(error.status(), "in layers[", index, "], ", error.what());
  }
}

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0; }

// A handle's kernels for its recent chains.
struct PlannedChains {
  std::unordered_map<std::string, std::vector<chain::Kernel>> kernels;
};

class Chain {
 public:
  Chain(convprimTensorDescriptor_t x_descriptor, const void* x, int count, const convprimChainLayer_t* layers)
      : x_(x), layers_(&non_null(layers, "layers")) {
    require(count >= 1 && count <= kMostLayers, "layerCount is ", count, ", but must be from 1 to ", kMostLayers);
    for (int i = 0; i < count; ++i)
      in_layer(i, [&] { add(i == 0 ? x_descriptor : layers[i - 1].yDesc, layers[i], i == count - 1); });
    if (queries_[0].kernel.substr(0, kPrefix.size()) == kPrefix) name_ = std::exchange(queries_[0].kernel, {});
    std::string one;
    for (size_t i = 0; i < queries_.size(); ++i) {
      write_key(queries_[i], kNoLimit, one);
      key_ += one + char(links_[i].is_kept);
    }
  }

  // The fastest first. The one that runs the layers one by one has no function.
  std::vector<chain::Kernel> kernels(Context& context) const {
    std::vector<chain::Kernel> kernels;
    if (may_fuse_ && is_aligned(x_)) kernels = fused_kernels(context);
    // A layer that waits for the one before it takes longer than its own estimate.
    constexpr double kWaitShare = 1.15, kWaitMicroseconds = 1;
    double separate = 0;
    for (const Query& query : queries_)
      separate += kWaitMicroseconds + kWaitShare * to_result(context, best(context, query)).microseconds;
    kernels.push_back({std::string(kSeparate), Algorithm::kAuto, separate});
    auto is_other = [&](const chain::Kernel& kernel) {
      return !name_.empty() && kernel.name != name_ && kernel.name.substr(0, kernel.name.find('/')) != name_;
    };
    kernels.erase(std::remove_if(kernels.begin(), kernels.end(), is_other), kernels.end());
    if (kernels.empty())
      fail(CONVPRIM_STATUS_NOT_SUPPORTED, "conv names the kernel \"", name_,
           "\", which is no candidate for this chain: see convprimListChainKernels");
    std::stable_sort(kernels.begin(), kernels.end(),
                     [](const auto& a, const auto& b) { return a.microseconds < b.microseconds; });
    if (const RacedChains::Winner* const winner = winner_in(context))
      std::stable_partition(kernels.begin(), kernels.end(),
                            [&](const auto& kernel) { return kernel.name == winner->kernel; });
    return kernels;
  }

  convprimAlgorithmResult_t result(Context& context, const chain::Kernel& kernel) const {
    convprimAlgorithmResult_t result{convprimAlgorithm_t(kernel.algorithm), CONVPRIM_STATUS_SUCCESS,
                                     kernel.microseconds};
    std::snprintf(result.kernel, sizeof result.kernel, "%s", kernel.name.c_str());
    if (const RacedChains::Winner* const winner = winner_in(context);
        winner != nullptr && winner->kernel == kernel.name) {
      result.microseconds = winner->microseconds;
      result.measured = 1;
    }
    if (kernel.run) return result;
    for (const Query& query : queries_) {
      const Plan& plan = best(context, query).plan;
      result.workspace = std::max(result.workspace, temporary_bytes() + plan.workspace);
      result.leastWorkspace = std::max(result.leastWorkspace, temporary_bytes() + plan.least_workspace);
    }
    return result;
  }

  void run(Context& context, char* workspace, size_t bytes) const {
    std::vector<FusionData> parts(queries_.size());
    const std::vector<Buffers> buffers = checked_buffers(workspace, bytes, parts);
    const std::vector<chain::Kernel> ranking = kernels(context);
    for (const chain::Kernel& kernel : ranking) {
      if (result(context, kernel).leastWorkspace > bytes) continue;
      if (is_logging()) log(kernel);
      return launch(context, kernel, bytes, buffers);
    }
    fail(CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "workspace has ", bytes, " bytes, but ", kSeparate,
         " needs a workspace of at least ", result(context, ranking[0]).leastWorkspace, " bytes");
  }

  void find(Context& context, char* workspace, size_t bytes) const {
    std::vector<FusionData> parts(queries_.size());
    const std::vector<Buffers> buffers = checked_buffers(workspace, bytes, parts);
    for (size_t i = 0; i < queries_.size(); ++i)
      require(!is_in_place(i), "layers[", i, "] reads its output, which a search would overwrite");
    const DeviceScope scope(context);
    if (!can_race(context) || !is_aligned(x_)) return;
    std::vector<chain::Kernel> ranking = kernels(context);
    auto is_out = [&](const chain::Kernel& kernel) { return result(context, kernel).leastWorkspace > bytes; };
    ranking.erase(std::remove_if(ranking.begin(), ranking.end(), is_out), ranking.end());
    if (ranking.empty()) return;
    // The layers enter with their own best kernels.
    if (std::any_of(ranking.begin(), ranking.end(), [](const chain::Kernel& kernel) { return !kernel.run; }))
      run_separately(context, bytes, buffers, race_convolution);
    std::vector<Runner> runners;
    runners.reserve(ranking.size());
    for (const chain::Kernel& kernel : ranking)
      runners.push_back({kernel.name, kernel.microseconds, [&] { launch(context, kernel, bytes, buffers); }});
    const Fastest fastest = race(context, runners);
    auto& winners = context.state<RacedChains>().winners;
    if (winners.size() == RacedChains::kMost) winners.clear();
    winners[key_] = {ranking[fastest.index].name, fastest.microseconds};
  }

 private:
  bool is_in_place(size_t i) const { return layers_[i].y != nullptr && layers_[i].y == layers_[i].data->z; }

  void log(const chain::Kernel& kernel) const {
    std::string remark = text(kernel.name, " runs a chain of ", links_.size(), " layers");
    for (const chain::Link& link : links_) remark += "; " + problem_arguments(link.problem);
    log_remark(remark);
  }

  const std::vector<chain::Kernel>& fused_kernels(Context& context) const {
    auto& planned = context.state<PlannedChains>().kernels;
    if (const auto found = planned.find(key_); found != planned.end()) return found->second;
    if (planned.size() == RacedChains::kMost) planned.clear();
    return planned[key_] = chain::kernels_for(links_, context.facts);
  }

  const RacedChains::Winner* winner_in(Context& context) const {
    const auto& winners = context.state<RacedChains>().winners;
    const auto found = winners.find(key_);
    return found != winners.end() ? &found->second : nullptr;
  }

  static const Candidate& best(Context& context, const Query& query) {
    return context.state<PlanCache>().best(query, context);
  }

  void add(convprimTensorDescriptor_t x, const convprimChainLayer_t& layer, bool is_last) {
    require(std::all_of(std::begin(layer.reserved), std::end(layer.reserved), [](uint64_t word) { return word == 0; }),
            "the reserved words must be 0: start from a struct of zeros");
    ready(x, "xDesc");
    const Query query = fused_query(CONVPRIM_PASS_FORWARD, x, layer.wDesc, layer.conv, non_null(layer.fusion, "fusion"),
                                    layer.yDesc, CONVPRIM_ALGO_AUTO, kNoLimit);
    Fusion rest = query.fusion.value_or(Fusion{});
    const Activation<double> input_activation =
        links_.empty() ? std::exchange(rest.input_activation, {}) : Activation<double>{};
    if (query.pooling || (rest.parts(query.problem.y) & kDataParts) != 0 || rest.transforms_input() ||
        !rest.resampling.is_identity()) {
      fail(CONVPRIM_STATUS_NOT_SUPPORTED, "fusion has more than a scale, a bias, an early residual and an activation",
           links_.empty() ? ", beside one of the input" : "");
    }
    const bool names_kernel = !query.kernel.empty() && query.kernel.substr(0, kPrefix.size()) != kPrefix;
    const bool has_vectors = is_aligned(non_null(layer.data, "data").z) && is_aligned(layer.w) && is_aligned(layer.y);
    may_fuse_ = may_fuse_ && rest.is_epilogue(query.problem.y) && !names_kernel && has_vectors;
    links_.push_back({query.problem, query.epilogue, is_last || layer.y != nullptr, input_activation});
    queries_.push_back(query);
    const Tensor& y = query.problem.y;
    starts_.push_back(temporaries_.add(links_.back().is_kept ? 0 : size_t(y.span()) * element_bytes(y.type)));
  }

  // The head of the workspace, when the layers run one by one.
  size_t temporary_bytes() const { return temporaries_.bytes() > 0 ? temporaries_.bytes() + kWorkspaceAlignment : 0; }

  // Checks every pointer before any layer runs. An output that is not kept has no memory yet, and counts as empty.
  std::vector<Buffers> checked_buffers(char* workspace, size_t bytes, std::vector<FusionData>& parts) const {
    std::vector<Buffers> buffers(queries_.size());
    for (size_t i = 0; i < queries_.size(); ++i) {
      in_layer(i, [&] {
        const convprimChainLayer_t& layer = layers_[i];
        Query query = queries_[i];
        if (i > 0 && !links_[i - 1].is_kept) query.problem.x.dims[kN] = 0;
        if (!links_[i].is_kept) query.problem.y.dims[kN] = 0;
        buffers[i] = {const_cast<void*>(i == 0 ? x_ : layers_[i - 1].y), const_cast<void*>(layer.w), layer.y,
                      workspace};
        check_buffers(query, bytes, query.problem.w, buffers[i]);
        add_fusion_data(query, *layer.fusion, *layer.data, bytes, parts[i], buffers[i]);
      });
    }
    for (size_t i = 0; i < queries_.size(); ++i)
      if (links_[i].is_kept) check_output(i, buffers);
    return buffers;
  }

  void check_output(size_t index, const std::vector<Buffers>& buffers) const {
    const std::string name = text("layers[", index, "].y");
    const NamedTensor output{name.c_str(), links_[index].problem.y, layers_[index].y};
    check_apart(output, {"x", links_[0].problem.x, x_});
    for (size_t i = 0; i < queries_.size(); ++i) {
      const convprimFusionDescriptor& fusion = *layers_[i].fusion;
      const Epilogue<double>& epilogue = buffers[i].epilogue;
      const NamedTensor operands[] = {
          {"w", layers_[i].wDesc->tensor, layers_[i].w},
          {"z", fusion.residual.tensor, i == index && is_in_place(i) ? nullptr : epilogue.residual},
          {"scale", fusion.scale.tensor, epilogue.scale},
          {"bias", fusion.bias.tensor, epilogue.bias},
          {"y", links_[i].problem.y, i != index ? layers_[i].y : nullptr}};
      in_layer(i, [&] {
        for (const NamedTensor& operand : operands)
          if (operand.data != nullptr) check_apart(output, operand);
      });
    }
  }

  void launch(Context& context, const chain::Kernel& kernel, size_t bytes, std::vector<Buffers> buffers) const {
    if (!kernel.run) return run_separately(context, bytes, buffers, run_convolution);
    const DeviceScope scope(context);
    for (size_t i = 0; i < buffers.size(); ++i)
      buffers[i].w = static_cast<char*>(buffers[i].w) + first_tap_offset(queries_[i].problem.w);
    kernel.run(buffers, context);
  }

  void run_separately(Context& context, size_t bytes, std::vector<Buffers> buffers, Runs runs) const {
    for (size_t i = 0; i < queries_.size(); ++i) {
      if (!links_[i].is_kept) buffers[i + 1].x = buffers[i].y = aligned_workspace(buffers[i].workspace) + starts_[i];
      buffers[i].workspace += temporary_bytes();
      run_checked(context, queries_[i], bytes - temporary_bytes(), buffers[i], runs);
    }
  }

  const void* x_;
  const convprimChainLayer_t* layers_;
  std::vector<Query> queries_;
  chain::Links links_;
  WorkspaceLayout temporaries_;
  std::vector<size_t> starts_;  // of each layer's output among the temporaries
  std::string_view name_;       // of the chain's kernel, if the first layer's conv gives one
  std::string key_;             // which chains share if they are planned alike
  bool may_fuse_ = true;
};

}  // namespace
}  // namespace convprim

using namespace convprim;

convprimStatus_t convprimChainedConvolution(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void* x,
                                            int layerCount, const convprimChainLayer_t* layers, void* workspace,
                                            size_t bytes) {
  return guarded([&] {
    Context& context = context_of(handle);
    Chain(xDesc, x, layerCount, layers).run(context, static_cast<char*>(workspace), bytes);
  });
}

convprimStatus_t convprimFindChainKernel(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void* x,
                                         int layerCount, const convprimChainLayer_t* layers, void* workspace,
                                         size_t bytes) {
  return guarded([&] {
    Context& context = context_of(handle);
    Chain(xDesc, x, layerCount, layers).find(context, static_cast<char*>(workspace), bytes);
  });
}

convprimStatus_t convprimListChainKernels(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void* x,
                                          int layerCount, const convprimChainLayer_t* layers, int capacity, int* count,
                                          convprimAlgorithmResult_t* results) {
  return guarded([&] {
    Context& context = context_of(handle);
    check_results(capacity, count, results);
    const Chain chain(xDesc, x, layerCount, layers);
    const std::vector<chain::Kernel> kernels = chain.kernels(context);
    *count = int(kernels.size());
    for (int i = 0; i < std::min(capacity, *count); ++i) results[i] = chain.result(context, kernels[i]);
  });
}
