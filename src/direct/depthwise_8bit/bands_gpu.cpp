// The variant of direct.depthwise_8bit on tensor cores.
#include <algorithm>

#include "core/solver.h"
#include "direct/depthwise_8bit/bands.h"
#include "gpu/cost.h"
#include "quantized/quantized.h"

namespace convprim::depthwise_8bit {
namespace {

bool suits(const Problem& problem) {
  constexpr int kMostRows = 25;  // of the filter, whose table then leaves room for two blocks on most cards
  const auto& [depth, rows, columns] = problem.axes;
  for (const Axis& axis : problem.axes)
    if (axis.stride * axis.dilation > 1) return false;
  return std::max(rows.taps, columns.taps) <= kMostBandTaps && depth.taps * rows.taps <= kMostRows &&
         quantized::largest_sum(problem) <= quantized::kLargestExactOnTensorCores;
}

BandAxis axis_of(const Problem& problem, int dim, int most_tile) {
  const Tensor &in = problem.input(), &out = problem.output();
  const Axis& axis = problem.axes[dim - kD];
  const bool forward = problem.pass == Pass::kForward;
  const int64_t tiles = ceil_div(out.dims[dim], most_tile);
  return {int(in.dims[dim]),
          int(out.dims[dim]),
          int(axis.taps),
          int(forward ? axis.pad : axis.taps - 1 - axis.pad),
          int(in.strides[dim]),
          int(out.strides[dim]),
          int(forward ? problem.w.strides[dim] : -problem.w.strides[dim]),
          int(ceil_div(out.dims[dim], tiles)),
          Divisor(tiles)};
}

double microseconds(const Request& request, const BandArguments& arguments) {
  // Cycles of a multiprocessor for one block: to copy a plane's patch, for each row of the filter, and to store a tile.
  constexpr double kPatchCycles = 300, kRowCycles = 215, kStoreCycles = 400;
  constexpr double kStartMicroseconds = 4, kMemoryCost = 1.1, kOverlap = 0.2;
  const double tile = arguments.depth.taps * (kPatchCycles + arguments.rows.taps * kRowCycles) + kStoreCycles;
  const double blocks = waves_of(request.device, int64_t(arguments.splits) * arguments.channel_tiles.value);
  return kStartMicroseconds + roofline(request.device, blocks * ceil_div(arguments.tiles, arguments.splits) * tile,
                                       kMemoryCost * request.problem.bytes(), kOverlap);
}

}  // namespace

void offer_bands(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (!suits(problem)) return;
  BandArguments arguments{axis_of(problem, kD, 1),           axis_of(problem, kH, kBandSide),
                          axis_of(problem, kW, kBandSide),   int(problem.input().strides[kN]),
                          int(problem.output().strides[kN]), int(problem.groups),
                          int(problem.w.strides[kN]),        problem.input_zero};
  arguments.row_pairs = Divisor(ceil_div(arguments.columns.patch(), 2));
  arguments.channel_tiles = Divisor(ceil_div(problem.groups, kBandChannels));
  arguments.tiles =
      int(problem.batch()) * arguments.depth.tiles.value * arguments.rows.tiles.value * arguments.columns.tiles.value;
  arguments.splits =
      std::clamp(kBandResident * request.device.multiprocessors / arguments.channel_tiles.value, 1, arguments.tiles);
  const Tensor& w = problem.w;
  const int64_t first_tap =
      problem.pass == Pass::kForward ? 0 : w.offset(0, 0, w.dims[kD] - 1, w.dims[kH] - 1, w.dims[kW] - 1);
  if (w.type == DataType::kFloat8) arguments.plain = PlainSum(problem);
  plans.push_back({"bands", microseconds(request, arguments), 0, 0,
                   [arguments, problem, first_tap](const Buffers& buffers, Context& context) {
                     BandArguments call = arguments;
                     call.input = static_cast<const uint8_t*>(buffers.input(problem.pass));
                     call.filter = static_cast<const uint8_t*>(buffers.w) + first_tap;
                     call.target = quantized::Target(problem, buffers);
                     if (problem.w.type == DataType::kFloat8) call.plain = arguments.plain.on(buffers);
                     launch_bands(context, call);
                   }});
}

}  // namespace convprim::depthwise_8bit
