// Backward-filter in direct.small_window: by pairs of channels, or by the columns of one.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "direct/small_window/plan.h"
#include "gpu/cost.h"
#include "gpu/split_k.h"

namespace convprim::small_window {
namespace {

double estimate(const Request& request, const FilterArguments& arguments, Square square, int splits) {
  // Cycles of a multiprocessor for a warp's strip: for each load with its widening, and for each pair of products.
  constexpr double kStripCycles = 18.1, kLoadCycles = 2.65, kProductCycles = 0.708, kRowCycles = 202;
  constexpr double kStripLatency = 645, kMemoryShare = 1.03, kOverlap = 0.261, kStartMicroseconds = 2.05;
  const int loads = square.taps * ((kStrip - 1) * square.stride + square.taps) + kStrip;
  const double strip = kStripCycles + kLoadCycles * loads + kProductCycles * kStrip * square.taps * square.taps;
  const double turns = ceil_div(arguments.split_strips, arguments.strip_lanes);
  const double blocks = waves_of(request.device, int64_t(splits) * arguments.channel_tiles.value);
  const double waiting =
      std::ceil(blocks / filter_residency(square.taps)) * (turns * kStripLatency + square.taps * kRowCycles);
  const double cycles = overlapped(blocks * turns * kFilterThreads / 32 * strip, waiting, kOverlap);
  return kStartMicroseconds + roofline(request.device, cycles, kMemoryShare * request.problem.bytes(), kOverlap);
}

void offer_pairs(const Request& request, int index, std::vector<Plan>& plans) {
  constexpr int kMostPairs = 32;
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  const Square& square = kSquares[index];
  FilterArguments arguments{Image(problem.x), Image(problem.y), int(problem.groups), int(rows.pad), int(columns.pad)};
  arguments.channel_tiles = Divisor(ceil_div(problem.groups / 2, kMostPairs));
  arguments.pairs = Divisor(ceil_div(problem.groups / 2, arguments.channel_tiles.value));
  arguments.strip_lanes = kFilterThreads / arguments.pairs.value;
  arguments.across = Divisor(ceil_div(columns.output, kStrip));
  arguments.down = Divisor(rows.output);
  arguments.strips = int(problem.batch() * rows.output) * arguments.across.value;
  const int64_t most_splits = splits_that_fill(request, arguments.channel_tiles.value,
                                               int64_t(filter_residency(square.taps)) * request.device.multiprocessors,
                                               arguments.strips, arguments.strip_lanes);
  arguments.split_strips = int(round_up(ceil_div(arguments.strips, most_splits), arguments.strip_lanes));
  const int splits = ceil_div(arguments.strips, arguments.split_strips);

  Tensor partial = problem.w;
  partial.strides[kN] = 1;
  partial.strides[kW] = problem.groups;
  partial.strides[kH] = problem.groups * columns.taps;
  const SplitK split(problem.w, partial, splits, true);
  Plan plan{"filter", estimate(request, arguments, square, splits), 0, partial_sums_bytes(problem.w, 1)};
  split.charge(plan, request.device);
  // The pixels that a row's last strip lacks are zeros, which may meet an infinity.
  plan.run = [=, type = problem.type(), plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
    split.run(context, {buffers.w, buffers.epilogue, plain.on(buffers)}, buffers.workspace,
              [&](const SumTarget& target) {
                launch_filter(context, type, index, arguments, buffers, static_cast<float*>(target.data));
              });
  };
  plans.push_back(std::move(plan));
}

// The lines of the cache that a warp's load touches, whose lanes lie so many bytes apart if a row is contiguous.
double lines_of(const Image& image, int columns, int column_bytes) {
  constexpr int kLineBytes = 128;
  const double run = std::min(columns, 32);
  return std::min(32.0, 32 / run * (1 + (run - 1) * column_bytes * image.w / kLineBytes));
}

double estimate(const Request& request, const ColumnArguments& arguments, Square square, int splits) {
  // Cycles of a multiprocessor for a warp's strip: for each load, for each line that it touches, and for each product.
  // Then for each tap of a warp in the end.
  constexpr double kColumnLoad = 1.63, kColumnLine = 0.502, kColumnProduct = 0.25, kColumnTap = 4.72;
  constexpr double kLoneLine = 1.0;  // for a line that gives one element
  // Cycles of a block that is alone: for a strip, and for each load of that.
  constexpr double kColumnLatency = 676, kLoadLatency = 9.07;
  constexpr double kColumnShare = 1.0, kColumnOverlap = 0.448, kColumnStart = 1.36;
  constexpr double kSplitStart = 0.456;  // in its place, where this kernel hides part of a second one's launch
  const int taps = square.taps * square.taps, loads = square.taps * ((kStrip - 1) * square.stride + square.taps);
  const int bytes = element_bytes(request.problem.type());
  const double lines = loads * lines_of(arguments.x, arguments.columns.value, square.stride * bytes) +
                       kStrip * lines_of(arguments.dy, arguments.columns.value, bytes);
  const double strip = std::hypot(kColumnLoad * (loads + kStrip) + kColumnProduct * kStrip * taps,
                                  (arguments.x.w > 1 ? kLoneLine : kColumnLine) * lines);
  const double turns = ceil_div(arguments.split_strips, arguments.strip_lanes);
  const double blocks = waves_of(request.device, int64_t(splits) * arguments.channels.value);
  const double warps = ceil_div(std::min(arguments.strip_lanes, arguments.split_strips) * arguments.columns.value, 32);
  const int resident = columns_residency(square.taps) * kFilterThreads / arguments.threads;
  const double waiting = std::ceil(blocks / resident) * turns * (kColumnLatency + kLoadLatency * loads);
  const double cycles = std::hypot(blocks * warps * (turns * strip + kColumnTap * taps), waiting);
  return (arguments.writes_partials ? kSplitStart : kColumnStart) +
         roofline(request.device, cycles, kColumnShare * request.problem.bytes(), kColumnOverlap);
}

// Few turns to a block fill the card evenly, and many spare it the partial results. More would be too long a sum for
// floats.
void offer_columns(const Request& request, int square, std::vector<Plan>& plans) {
  constexpr int kLeastThreads = 64;
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  ColumnArguments arguments{Image(problem.x), Image(problem.y), int(rows.pad), int(columns.pad)};
  arguments.channels = Divisor(problem.groups);
  arguments.columns = Divisor(columns.output);
  arguments.down = Divisor(ceil_div(rows.output, kStrip));
  arguments.strips = int(problem.batch()) * arguments.down.value;
  arguments.threads = std::max(kLeastThreads, power_of_two_from(arguments.strips * columns.output, kFilterThreads));
  arguments.strip_lanes = arguments.threads / arguments.columns.value;
  arguments.tap_sharers = arguments.threads / power_of_two_from(problem.taps(), kLeastThreads);
  const int all_turns = ceil_div(arguments.strips, arguments.strip_lanes);
  for (const int most_turns : {2, 4, 8, 16}) {
    arguments.split_strips = ceil_div(all_turns, ceil_div(all_turns, most_turns)) * arguments.strip_lanes;
    const SplitK split(problem.w, problem.w, ceil_div(arguments.strips, arguments.split_strips),
                       problem.w.type != problem.type());
    arguments.writes_partials = split.writes_partials;
    Plan plan{text("columns", most_turns), estimate(request, arguments, kSquares[square], int(split.splits))};
    split.charge(plan, request.device);
    plan.least_workspace = plan.workspace;
    // The pixels that a column's last strip lacks are zeros, which may meet an infinity.
    plan.run = [=, type = problem.type(), plain = PlainSum(problem)](const Buffers& buffers, Context& context) {
      split.run(context, {buffers.w, buffers.epilogue, plain.on(buffers)}, buffers.workspace,
                [&](const SumTarget& target) { launch_columns(context, type, square, arguments, buffers, target); });
    };
    plans.push_back(std::move(plan));
    if (split.splits == 1) break;
  }
}

}  // namespace

Refusal plan_filter(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  const auto* const found = std::find_if(std::begin(kSquares), std::end(kSquares), [&](const Square& compiled) {
    return rows.taps == compiled.taps && columns.taps == compiled.taps && rows.stride == compiled.stride &&
           columns.stride == compiled.stride && std::max(rows.pad, columns.pad) <= kMostPad;
  });
  if (found == std::end(kSquares)) return "needs a 3x3 or 5x5 filter with a stride of 1 or 2, or a 7x7 one";
  const int square = int(found - kSquares);
  const bool has_pairs = element_bytes(problem.type()) == 2 && has_packs(problem.x, request.alignment.x, 2) &&
                         has_packs(problem.y, request.alignment.y, 2);
  const bool has_columns = columns.output <= kFilterThreads;
  if (has_pairs) offer_pairs(request, square, plans);
  if (has_columns) offer_columns(request, square, plans);
  return has_pairs || has_columns
             ? nullptr
             : "needs 16-bit data in aligned pairs of channels for the gradient of rows longer than 256";
}

}  // namespace convprim::small_window
