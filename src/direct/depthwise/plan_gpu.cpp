// direct.depthwise: one channel of x in each group, in either layout, at the speed of memory.
#include <algorithm>
#include <memory>

#include "core/error.h"
#include "direct/depthwise/tiling.h"
#include "gpu/split_k.h"

namespace convprim::depthwise {
namespace {

void run(const Problem& problem, const Program& program, const PlainSum& plain, const Buffers& buffers,
         Context& context) {
  if (problem.pass != Pass::kBackwardFilter) {
    const void* in = problem.pass == Pass::kForward ? buffers.x : buffers.y;
    launch_data(context, program.launch, program.arguments, in, buffers.w, buffers.output(problem.pass),
                buffers.epilogue.as<float>(), plain,
                Lookahead(problem.w, buffers.w, problem.output(), buffers.epilogue));
    return;
  }
  const SplitK split(problem.w, Layout::kChannelsFirst, program.arguments.splits.value);
  split.run(context, {buffers.w, buffers.epilogue, plain}, buffers.workspace, [&](const SumTarget& target) {
    launch_filter(context, program.launch, program.arguments, program.reduction, buffers.x, buffers.y, target.data,
                  target.epilogue.as<float>(), target.plain);
  });
}

size_t workspace_of(const Shape& shape, const Choice& choice, const Tensor& w) {
  return shape.is_backward_filter() && choice.tiling.splits > 1 ? partial_sums_bytes(w, choice.tiling.splits) : 0;
}

struct Design {
  Choice choice;
  std::shared_ptr<const Program> program;  // null if no tile fits
};

// If the padding of the chosen tile costs a multiprocessor a block, the search is made again with that much padding.
Design design(const Shape& shape, const DeviceFacts& device, int most_splits) {
  constexpr int kMostSearches = 3;
  Design best;
  float shared_overhead = 1;
  for (int search = 0; search < kMostSearches; ++search) {
    const Choice choice = choose_tiling(shape, device, most_splits, shared_overhead);
    if (choice.microseconds == 0) break;
    const auto program = std::make_shared<const Program>(lay_out(shape, choice.tiling));
    const Box* boxes = program->arguments.boxes;
    const int room = room_for_blocks(device, round_up(program->launch.shared_bytes, kSharedGrain));
    if (room > 0 && std::max(boxes[0].starts, boxes[1].starts) <= kMostSpread) best = {choice, program};
    if (room >= choice.resident) break;
    shared_overhead = float(program->launch.shared_bytes) / float(choice.shared_bytes);
  }
  return best;
}

// The model ranks one kernel's tilings. These shares, fitted to timings on an H100, put the kernels on one scale.
double share_of(const Shape& shape) {
  constexpr double kShortStrips = 1.21, kLongStrips = 0.939, kShortSums = 0.965, kLongSums = 1.11, kNarrowScalar = 1.07,
                   kDiagonal = 0.933, kBandedData = 0.9, kBandedSums = 1.06;
  if (shape.core == Core::kDiagonal) return kDiagonal;
  if (shape.core == Core::kBanded) return shape.is_backward_filter() ? kBandedSums : kBandedData;
  if (shape.bytes == 2) return kNarrowScalar;
  if (shape.is_backward_filter()) return shape.strip == kLongestStrip ? kLongSums : kShortSums;
  return shape.strip == kLongestStrip ? kLongStrips : kShortStrips;
}

// The model counts too little for the sums of a strided layer.
double stride_share(const Shape& shape) {
  constexpr double kStridedSums = 1.15;
  return shape.is_backward_filter() && !shape.problem.is_unit_stride() ? kStridedSums : 1;
}

// Rows of an odd length are loaded two bytes at a time, and the banded core has too few warps to hide that.
double waits(const Shape& shape, const DeviceFacts& device) {
  constexpr double kSingleShare = 0.639;
  return shape.core == Core::kBanded && shape.in_chunk == 1
             ? kSingleShare * double(shape.in.bytes()) / device.bytes_per_us
             : 0;
}

Refusal offer(const Request& request, Core core, int strip, const char* variant, std::vector<Plan>& plans) {
  constexpr int64_t kMostSplits = 1 << 16;
  const Problem& problem = request.problem;
  Shape shape;
  if (const Refusal refusal = describe(request, core, strip, shape)) return refusal;
  const int64_t most_splits = std::min(splits_that_fit(request), kMostSplits);
  // A block takes only so many tiles, so backward-filter may be split even when it is asked not to be.
  Design best = design(shape, request.device, shape.is_backward_filter() ? 1 : INT32_MAX);
  // What runs in the least workspace decides whether there is a plan, so that no limit above it loses the plan.
  if (best.program == nullptr) return "has a window too large for shared memory";
  const size_t least = workspace_of(shape, best.choice, problem.w);
  if (shape.is_backward_filter() && most_splits > 1) {
    const Design split = design(shape, request.device, int(most_splits));
    if (split.program != nullptr && workspace_of(shape, split.choice, problem.w) <= request.workspace_limit)
      best = split;
  }

  Plan plan{text(shape.pools ? "pooled_" : "", variant),
            share_of(shape) * stride_share(shape) * best.choice.microseconds + waits(shape, request.device),
            std::max(least, workspace_of(shape, best.choice, problem.w)), least};
  plan.run = [problem, program = best.program, plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
    run(problem, *program, plain.on(buffers), buffers, context);
  };
  plans.push_back(std::move(plan));
  return nullptr;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.group_channels() != 1) return "needs one input channel in each group";
  if (const Refusal refusal = refuse_other_pooling(request)) return refusal;
  if (problem.type() == DataType::kFloat) {
    const Refusal refusal = offer(request, Core::kScalar, 7, "scalar7", plans);
    if (refusal == nullptr) offer(request, Core::kScalar, 14, "scalar14", plans);
    return refusal;
  }
  const bool is_last = layout_of(problem) == Layout::kChannelsLast;
  const Refusal refusal =
      offer(request, is_last ? Core::kDiagonal : Core::kBanded, 7, is_last ? "diagonal" : "banded", plans);
  return offer(request, Core::kScalar, 7, "scalar7", plans) == nullptr ? nullptr : refusal;
}

const Registration kRegistration({"direct.depthwise", Algorithm::kDirect, Processor::kGpu, plan,
                                  kSm80 | kNoDouble | kNoStrictMath, kPooling});

}  // namespace
}  // namespace convprim::depthwise
