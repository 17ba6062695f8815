// A warpgroup has few others beside it, so its waits add to the time for which the multiprocessor's units are busy.
// Times are in cycles.
#include "implicit_gemm/wgmma_stem/model.h"

#include <algorithm>

#include "core/solver.h"
#include "gpu/cost.h"

namespace convprim::wgmma_stem {
namespace {

constexpr double kMemoryOverlap = 0.318;

struct Time {
  double busy, waiting;
};

// A thread has loads from `rows` rows in flight.
Time patch_time(const Geometry& geometry, int threads, int rows, double trip_latency) {
  constexpr double kElementCycles = 0.149, kPartnerCycles = 0.00391, kVectorCycles = 0.3;
  if (geometry.copies_vectors)
    return {kVectorCycles * geometry.depth.taps * geometry.patch_rows * geometry.row_vectors.value, 2 * trip_latency};
  const double trips =
      double(geometry.depth.taps) * ceil_div(geometry.patch_rows, rows) * ceil_div(geometry.patch_run, 4 * threads);
  return {trips * rows * 4 * threads * (kElementCycles + (geometry.partner > 0 ? kPartnerCycles : 0)),
          trips * trip_latency};
}

// Of one wgmma, with the reading of its operands.
double step_cycles(int filters) {
  constexpr double kOperandCycles = 1.27, kFilterCycles = 0.293;
  return kOperandCycles + filters * kFilterCycles;
}

}  // namespace

double moved_bytes(const Request& request) {
  const Problem& problem = request.problem;
  if (request.pooling == nullptr) return problem.bytes();
  return problem.bytes() - double(problem.y.bytes()) + double(request.pooling->pooled.bytes());
}

double microseconds(const Request& request, const DataArguments& arguments) {
  constexpr double kTripLatency = 808, kStepLatency = 166, kPieceLatency = 96.7, kRoundLatency = 473;
  constexpr double kDirectCycles = 2.49, kVectorCycles = 1.72, kSingleCycles = 5.44,
                   kScatteredCycles = 8;  // for each filter
  constexpr double kTermsCycles = 1.2, kResidualCycles = 12, kSmoothCycles = 30, kQuickCycles = 6;
  constexpr double kStartMicroseconds = 1.45, kUnalignedShare = 0.118, kOddShare = 1.66;
  const Geometry& geometry = arguments.geometry;
  const Problem& problem = request.problem;
  const EpilogueKind& epilogue = request.epilogue;
  const int run = arguments.store_bytes / operand_bytes(problem);
  const double store = run == 0                           ? kDirectCycles
                       : geometry.columns.wide_stride > 1 ? kScatteredCycles
                                                          : kVectorCycles + kSingleCycles / run;
  const bool is_quick = epilogue.activation().is_inline(operand_bytes(problem));
  const double finish = (epilogue.is_empty() ? 0 : kTermsCycles) + (epilogue.has_residual ? kResidualCycles : 0) +
                        (epilogue.is_smooth() ? (is_quick ? kQuickCycles : kSmoothCycles) : 0);
  const Time piece{arguments.steps * step_cycles(arguments.block_filters) + arguments.block_filters * (store + finish),
                   arguments.steps * kStepLatency + kPieceLatency +
                       (run > 0 ? kRoundLatency * arguments.block_filters / kRoundFilters : 0)};
  const double pieces = request.pooling != nullptr
                            ? geometry.tile_rows
                            : ceil_div(geometry.tile_rows * geometry.tile_columns.value, kWgmmaRows);
  const Time patch = patch_time(geometry, kGroupThreads, 8, kTripLatency);
  const double tiles = ceil_div(geometry.tiles, arguments.shares);
  const double cycles = tiles * (patch.busy + pieces * piece.busy) +
                        std::ceil(tiles / arguments.groups) * (patch.waiting + pieces * piece.waiting);
  // Planes that start anywhere in a sector are written in parts of sectors.
  const double partial = run == 0 || arguments.store_bytes == kVectorBytes ? 0
                         : geometry.wide_channel % 2 == 0                  ? kUnalignedShare
                                                                           : kOddShare * 2 / operand_bytes(problem);
  // Slices write their parts of the output at different times.
  constexpr double kSlicedShare = 1.15;
  return (arguments.slices.value > 1 ? kSlicedShare : 1) *
         (kStartMicroseconds +
          roofline(request.device,
                   waves_of(request.device, int64_t(arguments.slices.value) * arguments.shares) * cycles,
                   moved_bytes(request) + (int(epilogue.has_residual) + partial) * double(problem.output().bytes()),
                   kMemoryOverlap));
}

double microseconds(const Request& request, const FilterArguments& arguments, int resident) {
  constexpr double kTripLatency = 918, kStageLatency = 455, kPartLatency = 323;
  constexpr double kCopyCycles = 0.0715, kWordCopyCycles = 2.93, kRoundingCycles = 1.51;  // for each filter
  constexpr double kStartMicroseconds = 0.967, kSumCycles = 0.732, kOddShare = 1.44, kRereadShare = 0.363;
  const Geometry& geometry = arguments.geometry;
  const Problem& problem = request.problem;
  const auto [parts, filters] = kGradientTiles[arguments.variant];
  const double copies = (arguments.copy_bytes == kVectorBytes ? kCopyCycles : kWordCopyCycles) +
                        (problem.type() == DataType::kFloat ? kRoundingCycles : 0);
  const Time stage{arguments.groups * 4 * parts * step_cycles(filters) + filters * copies,
                   kStageLatency + parts * kPartLatency};
  const Time patch = patch_time(geometry, arguments.groups * kGroupThreads, 4, kTripLatency);
  const int slices = arguments.window_slices.value * arguments.filter_slices.value;
  const double blocks = waves_of(request.device, int64_t(slices) * arguments.shares),
               tiles = ceil_div(geometry.tiles, arguments.shares);
  const double cycles =
      tiles * (blocks * (patch.busy + arguments.tile_stages * stage.busy) +
               std::ceil(blocks / resident) * (patch.waiting + arguments.tile_stages * stage.waiting)) +
      blocks * arguments.groups * parts * kWgmmaRows * filters * kSumCycles;
  const bool is_odd = arguments.has_planes && geometry.wide_channel % 2 != 0;
  const double bytes =
      problem.bytes() * (1 + (is_odd ? kOddShare : 0) + kRereadShare * (arguments.window_slices.value - 1));
  return kStartMicroseconds + roofline(request.device, cycles, bytes, kMemoryOverlap);
}

}  // namespace convprim::wgmma_stem
