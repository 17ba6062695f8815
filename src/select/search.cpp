#include "select/search.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>

#include "quantized/quantized.h"
#include "runtime/device.h"
#include "runtime/shared_library.h"
#include "select/log.h"
#include "select/stopwatch.h"
#include "select/tuning.h"
#include "transform/transform.h"

namespace convprim {
namespace {

// A kernel is timed if its estimate is within this factor of the best estimate, and an algorithm's first kernel, whose
// time the caller is shown, within the second.
constexpr double kHopeless = 3, kHopelessAlgorithm = 10;
constexpr double kSelfTimingMicroseconds = 20e3;  // one call of this length is measure enough

class Clock {
 public:
  double microseconds() const { return std::chrono::duration<double, std::micro>(now() - start_).count(); }

 private:
  static std::chrono::steady_clock::time_point now() { return std::chrono::steady_clock::now(); }
  std::chrono::steady_clock::time_point start_ = now();
};

using Memory = std::shared_ptr<char>;

Memory allocate_memory(const Context& context, size_t bytes) {
  return {static_cast<char*>(allocate(context, bytes)), [&context](char* data) {
            try {
              release(context, data);
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the fault that caused this is on its way out
            }
          }};
}

// Random tensors for a problem. A card multiplies zeros faster, since they draw less power.
class Scratch {
 public:
  Scratch(Context& context, const Problem& problem) : context_(context) {
    std::minstd_rand random;
    std::vector<float> values(kPeriod);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
    period_ = allocate_memory(context, sizeof(float) * kPeriod);
    copy(context, period_.get(), values.data(), sizeof(float) * kPeriod);
    buffers_.x = add(problem.x);
    buffers_.w = add(problem.w);
    buffers_.y = add(problem.y);
  }

  const Buffers& with_workspace(size_t bytes) {
    if (bytes > workspace_bytes_) {
      workspace_.reset();
      workspace_bytes_ = 0;
      workspace_ = allocate_memory(context_, bytes);
      workspace_bytes_ = bytes;
    }
    buffers_.workspace = workspace_.get();
    return buffers_;
  }

 private:
  static constexpr int64_t kPeriod = 4096;

  void* add(const Tensor& tensor) {
    const int64_t periods = ceil_div(tensor.span(), kPeriod);
    const Tensor from{DataType::kFloat, {periods, kPeriod, 1, 1, 1}, {0, 1}};
    const Tensor to = Tensor{tensor.type, {periods, kPeriod, 1, 1, 1}}.packed(Layout::kChannelsFirst);
    char* const data = tensors_.emplace_back(allocate_memory(context_, to.bytes())).get();
    if (is_real(to.type)) {
      convert(context_, from, period_.get(), to, data);
    } else {
      quantized::convert(context_, {from, period_.get()}, {to, data}, INT8_MAX);
    }
    return data + first_tap_offset(tensor);
  }

  Context& context_;
  Memory period_, workspace_;
  std::vector<Memory> tensors_;
  size_t workspace_bytes_ = 0;
  Buffers buffers_;
};

}  // namespace

double measure(Context& context, const std::function<void()>& call) {
  constexpr int kMostHostCalls = 20;
  const auto time_once = [&] {
    const Clock clock;
    call();
    synchronize(context);
    return clock.microseconds();
  };
  time_once();  // loads code, and touches the memory
  double least = time_once();
  if (least > kSelfTimingMicroseconds) return least;
#ifdef CONVPRIM_WITH_CUDA
  if (context.is_gpu()) return time_on_gpu(context, call, least);
#endif
  const Clock clock;
  for (int i = 0; i < kMostHostCalls && clock.microseconds() < kSelfTimingMicroseconds; ++i)
    least = std::min(least, time_once());
  return least;
}

void search(Context& context, const Query& query, double seconds) {
  constexpr int kLeastCalls = 2;
  const Clock clock;
  const DeviceScope scope(context);
  const std::vector<Candidate> ranking = rank_by_estimate(query, context.facts);
  if (query.problem.batch() == 0 || ranking.empty() || ranking[0].status != CONVPRIM_STATUS_SUCCESS) return;
  Finding finding{query.workspace_limit, context.is_gpu() ? 1 : context.threads()};
  std::optional<Scratch> scratch;
  std::map<Algorithm, Winner> winners;
  std::optional<Winner> untimed_choice;
  for (const Candidate& candidate : ranking) {
    if (candidate.status != CONVPRIM_STATUS_SUCCESS) break;
    const Algorithm algorithm = candidate.solver->algorithm;
    const double estimate = candidate.plan.microseconds;
    const bool has_rival = winners.count(algorithm) > 0;
    if (estimate > (has_rival ? kHopeless : kHopelessAlgorithm) * ranking[0].plan.microseconds) continue;
    if (clock.microseconds() + kLeastCalls * estimate / finding.threads > 1e6 * seconds) break;
    if (!scratch) scratch.emplace(context, query.problem);
    try {
      const Buffers& buffers = scratch->with_workspace(candidate.plan.workspace);
      const double time = measure(context, [&] { candidate.plan.run(buffers, context); });
      const Winner timed{candidate.kernel(), candidate.plan.workspace, std::floor(time * 1e3 + 1) / 1e3};
      if (!has_rival || time < winners[algorithm].microseconds) winners[algorithm] = timed;
      if (&candidate == ranking.data()) untimed_choice = timed;
    } catch (const MissingLibrary& error) {
      log_remark(text(candidate.kernel(), " is not timed: ", error.what()));
    } catch (const Error& error) {
      if (error.status() != CONVPRIM_STATUS_ALLOC_FAILED) throw;
      log_remark(text(candidate.kernel(), " is not timed: ", error.what()));
    }
  }
  for (const auto& [algorithm, winner] : winners) finding.winners.push_back(winner);
  if (untimed_choice && winners[ranking[0].solver->algorithm].kernel != untimed_choice->kernel)
    finding.winners.push_back(*untimed_choice);
  learn(context, winners.empty() ? Findings() : Findings{{tuning_key(query.problem), finding}});
}

}  // namespace convprim
