// direct.general takes any problem on any card.
#include <algorithm>

#include "direct/general/kernels.h"
#include "gpu/split_k.h"
#include "plain/repair.h"

namespace convprim::direct {
namespace {

// `steps` are the kSide x kSide multiply-adds of all threads, and `chain` is how many of them one thread does.
double estimate(const Request& request, double steps, double chain, double instructions_per_step) {
  constexpr double kLoadMicroseconds = 0.243;  // each step waits for its operands
  constexpr double kIssueShare = 0.46, kStartMicroseconds = 5.42;
  const double lanes_per_us = kIssueShare * request.device.float_rate;
  const double doubles =
      request.problem.type() == DataType::kDouble ? steps * 2 * kSide * kSide / request.device.double_rate : 0;
  return kStartMicroseconds + request.problem.bytes() / request.device.bytes_per_us +
         std::max({steps * instructions_per_step / lanes_per_us, doubles, chain * kLoadMicroseconds});
}

Plan plan_data(const Request& request) {
  const DataArguments arguments(request.problem);
  const double phases = double(arguments.phases[0]) * double(arguments.phases[1]) * double(arguments.phases[2]);
  const double chain = double(arguments.problem.taps()) * double(arguments.in_channels) / phases;
  // Lanes are pixels, so with channels last each of them reads its own sector.
  const double step = arguments.in.nearest_layout() == Layout::kChannelsLast ? 500 : 150;
  constexpr double kStepsPerTap = 1, kStepsPerItem = 20;  // the index arithmetic around the channel loop
  const double steps = chain * (1 + kStepsPerTap / double(arguments.in_channels)) + kStepsPerItem;

  Plan plan;
  plan.microseconds = estimate(request, double(arguments.items) * kWarp * steps, steps, step);
  plan.run = [arguments](const Buffers& buffers, Context& context) { launch_data(context, arguments, buffers); };
  return plan;
}

constexpr int64_t kLeastChain = 16;  // pixels for each thread, to pay for adding the threads' sums

// Shares each sum's pixels among enough threads to fill the card.
FilterArguments filter_arguments(const Problem& problem, const DeviceFacts& device, int64_t most_splits) {
  constexpr int64_t kThreadsPerMultiprocessor = 2048;
  FilterArguments arguments(problem);
  const int64_t pixels = problem.batch() * problem.y.pixels();
  const int64_t sharers = std::clamp(device.multiprocessors * kThreadsPerMultiprocessor / arguments.items(), int64_t(1),
                                     ceil_div(pixels, kLeastChain));
  arguments.threads = int(std::min<int64_t>(round_up(sharers, kWarp), kMostFilterThreads));
  arguments.splits = std::clamp<int64_t>(sharers / arguments.threads, 1, most_splits);
  int64_t step = arguments.threads * arguments.splits;
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    arguments.step[a + 1] = step % problem.axes[a].output;
    step /= problem.axes[a].output;
  }
  arguments.step[0] = step;
  return arguments;
}

Plan plan_filter(const Request& request) {
  const Problem& problem = request.problem;
  FilterArguments arguments = filter_arguments(problem, request.device, splits_that_fit(request));
  const double chain =
      double(ceil_div(problem.batch() * problem.y.pixels(), arguments.threads * arguments.splits)) + kLeastChain;

  Plan plan;
  const double instructions = problem.x.nearest_layout() == Layout::kChannelsLast ? 800 : 250;
  plan.microseconds = estimate(request, double(arguments.items()) * arguments.threads * chain, 2 * chain, instructions);
  const SplitK split(problem.w, Layout::kChannelsFirst, arguments.splits);
  split.charge(plan, request.device);
  if (split.writes_partials) {
    arguments.target = split.partial;
    arguments.target.type = sum_type(problem.type());
  }
  plan.run = [arguments, split](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, {}}, buffers.workspace,
              [&](const SumTarget& target) { launch_filter(context, arguments, buffers, target); });
  };
  return plan;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  plans.push_back(request.problem.pass == Pass::kBackwardFilter ? plan_filter(request) : plan_data(request));
  return nullptr;
}

const Registration kRegistration({"direct.general", Algorithm::kDirect, Processor::kGpu, plan});

}  // namespace

}  // namespace convprim::direct

namespace convprim {

void compute_marked(Context& context, const Problem& problem, const Buffers& buffers, const Marks& marks) {
  if (problem.pass == Pass::kBackwardFilter) {
    direct::FilterArguments arguments = direct::filter_arguments(problem, context.facts, 1);
    arguments.marks = marks;
    return direct::launch_filter(context, arguments, buffers, {buffers.w, buffers.epilogue, {}});
  }
  direct::DataArguments arguments(problem);
  arguments.marks = marks;
  arguments.plain = PlainSum(problem).on(buffers);
  direct::launch_data(context, arguments, buffers);
}

}  // namespace convprim
