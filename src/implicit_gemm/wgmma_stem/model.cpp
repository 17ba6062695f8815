// Both kernels are bound by one of three things: memory, a multiprocessor's units, or the waits of a warpgroup that has
// too few others beside it. Times are in cycles.
#include "implicit_gemm/wgmma_stem/model.h"

#include <algorithm>

#include "gpu/cost.h"

namespace convprim::wgmma_stem {
namespace {

constexpr double kStartMicroseconds = 3, kUnitOverlap = 0.3, kLatencyOverlap = 0.3, kMemoryOverlap = 0.2;

struct Time {
  double busy, waiting;
};

// A thread has loads from `rows` rows in flight.
Time patch_time(const Geometry& geometry, int threads, int rows) {
  constexpr double kElementCycles = 0.08, kPartnerCycles = 0.03, kTripLatency = 900;
  const double elements =
      double(geometry.depth.taps) * round_up(geometry.patch_rows, rows) * round_up(geometry.patch_run, 4 * threads);
  const double trips =
      double(geometry.depth.taps) * ceil_div(geometry.patch_rows, rows) * ceil_div(geometry.patch_run, 4 * threads);
  return {elements * (kElementCycles + (geometry.partner > 0 ? kPartnerCycles : 0)), trips * kTripLatency};
}

// Of one wgmma, with the reading of its operands.
double step_cycles(int filters) {
  constexpr double kTensorCycles = 0.5, kOperandCycles = 26, kFilterCycles = 0.25;
  return overlapped(filters * kTensorCycles, kOperandCycles + filters * kFilterCycles, kUnitOverlap);
}

}  // namespace

double microseconds(const Request& request, const DataArguments& arguments) {
  constexpr double kTableCycles = 4, kPieceCycles = 80, kStepLatency = 40, kPieceLatency = 400, kRoundLatency = 150;
  constexpr double kDirectCycles = 1, kVectorCycles = 1.5, kSingleCycles = 6, kScatteredCycles = 60;  // for each filter
  constexpr double kTermsCycles = 1.2, kResidualCycles = 12, kSmoothCycles = 30;
  constexpr double kFilterBytesPerCycle = 30, kMemoryShare = 1.08, kUnalignedShare = 0.15;
  const Geometry& geometry = arguments.geometry;
  const Problem& problem = request.problem;
  const EpilogueKind& epilogue = request.epilogue;
  const int run = arguments.store_bytes / element_bytes(problem.type());
  const double store = run == 0                           ? kDirectCycles
                       : geometry.columns.wide_stride > 1 ? kScatteredCycles
                                                          : kVectorCycles + kSingleCycles / run;
  const double finish = (epilogue.is_empty() ? 0 : kTermsCycles) + (epilogue.has_residual ? kResidualCycles : 0) +
                        (epilogue.is_smooth() ? kSmoothCycles : 0);
  const double piece = arguments.steps * (step_cycles(arguments.block_filters) + kTableCycles) + kPieceCycles +
                       arguments.block_filters * (store + finish);
  const double latency = piece + arguments.steps * kStepLatency + kPieceLatency +
                         (run > 0 ? kRoundLatency * arguments.block_filters / kRoundFilters : 0);
  const double pieces = ceil_div(geometry.tile_rows * geometry.tile_columns.value, kWgmmaRows);
  const Time patch = patch_time(geometry, kGroupThreads, 8);
  const double tiles = ceil_div(geometry.tiles, arguments.shares);
  const double cycles =
      overlapped(tiles * (patch.busy + pieces * piece),
                 std::ceil(tiles / arguments.groups) * (patch.waiting + pieces * latency), kLatencyOverlap) +
      arguments.filter_bytes() / kFilterBytesPerCycle;
  const double share =
      int(epilogue.has_residual) + (run > 0 && arguments.store_bytes < kVectorBytes ? kUnalignedShare : 0);
  return kStartMicroseconds +
         roofline(request.device, waves_of(request.device, int64_t(arguments.slices.value) * arguments.shares) * cycles,
                  kMemoryShare * problem.bytes() + share * double(problem.output().bytes()), kMemoryOverlap);
}

double microseconds(const Request& request, const FilterArguments& arguments, int resident) {
  constexpr double kStageCycles = 30, kStageLatency = 350, kBatchLatency = 150;
  constexpr double kCopyCycles = 1.5, kWordCopyCycles = 3, kRoundingCycles = 2;  // for each filter
  constexpr double kWideShare = 1.05, kRereadShare = 0.4;
  const Geometry& geometry = arguments.geometry;
  const Problem& problem = request.problem;
  const auto [parts, filters] = kGradientTiles[arguments.variant];
  const double copies = (arguments.copy_bytes == kVectorBytes ? kCopyCycles : kWordCopyCycles) +
                        (problem.type() == DataType::kFloat ? kRoundingCycles : 0);
  const double stage = arguments.groups * (4 * parts * step_cycles(filters) + kStageCycles) + filters * copies;
  const double latency = stage + kStageLatency + (parts == 1 ? 1 : 2) * kBatchLatency;
  const Time patch = patch_time(geometry, arguments.groups * kGroupThreads, 4);
  const int slices = arguments.window_slices.value * arguments.filter_slices.value;
  const double blocks = waves_of(request.device, int64_t(slices) * arguments.shares),
               tiles = ceil_div(geometry.tiles, arguments.shares);
  const double cycles =
      tiles * overlapped(blocks * (patch.busy + arguments.tile_stages * stage),
                         std::ceil(blocks / resident) * (patch.waiting + patch.busy + arguments.tile_stages * latency),
                         kLatencyOverlap);
  const double bytes = problem.bytes() * (kWideShare + kRereadShare * (arguments.window_slices.value - 1));
  return kStartMicroseconds + roofline(request.device, cycles, bytes, kMemoryOverlap);
}

}  // namespace convprim::wgmma_stem
