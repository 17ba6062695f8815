#include "implicit_gemm/wgmma_rolling/model.h"

#include <algorithm>

#include "gpu/cost.h"

namespace convprim::wgmma_rolling {

double microseconds(const Request& request, const Arguments& arguments, int resident) {
  // Cycles of a multiprocessor for what one warp does: at its tensor cores, and at its shared memory and L1.
  constexpr double kStepCycles = 10, kColumnCycles = 0.2, kMoveCycles = 2, kVectorStageCycles = 40,
                   kElementCycles = 2.0, kSectorCycles = 12;
  constexpr double kPackCycles = 12, kElementStoreCycles = 2.0, kSectorStoreCycles = 8, kRowCycles = 25;
  constexpr double kResidualCycles = 12, kSmoothCycles = 25;
  // Cycles that a warp waits, however idle the multiprocessor is.
  constexpr double kStageLatency = 600, kStepLatency = 20, kPackLatency = 120, kStripLatency = 1500;
  constexpr double kStartMicroseconds = 2.5, kFilterBytesPerCycle = 30, kMemoryShare = 1.05, kRereadShare = 0.3;
  constexpr double kUnitOverlap = 0.6, kLatencyOverlap = 0.3, kMemoryOverlap = 0.2;

  const Problem& problem = request.problem;
  const DeviceFacts& device = request.device;
  const double stages = double(arguments.depth.taps) * ceil_div(arguments.steps, kChunkBytes / kStepBytes);
  const double steps = double(arguments.depth.taps) * arguments.steps * arguments.columns.jumps;
  const double packs = double(arguments.rows.stride) * arguments.columns.stride * arguments.packs();
  const double elements = double(arguments.depth.taps) * arguments.bundle_inputs();
  const double loads = arguments.loads_vectors
                           ? stages * kVectorStageCycles
                           : elements * (arguments.columns.in_stride > 1 ? kSectorCycles : kElementCycles);
  const double pack_cycles = kPackCycles + (request.epilogue.has_residual ? kResidualCycles : 0) +
                             (request.epilogue.is_smooth() ? kSmoothCycles : 0);
  const double stores =
      packs * pack_cycles +
      (arguments.stores_vectors
           ? 0
           : arguments.finished * (arguments.columns.out_stride > 1 ? kSectorStoreCycles : kElementStoreCycles));
  const double tensor = steps * (kStepCycles + arguments.width * kColumnCycles);
  const double busy = overlapped(
      tensor, kMoveCycles * arguments.staging_floats() / kStagingPitch + loads + stores + kRowCycles, kUnitOverlap);
  const double waiting = stages * kStageLatency + steps * kStepLatency + packs * kPackLatency;

  const double strips = 1 + double(arguments.block_rows - 1) / arguments.rows.positions;
  const double rows = arguments.block_rows + std::min(strips, 1.0) * (arguments.rows.jumps - 1);
  const double blocks = waves_of(device, int64_t(arguments.slices.value) * arguments.shares);
  const double cycles =
      overlapped(blocks * rows * busy * arguments.threads / 32,
                 std::ceil(blocks / resident) * (rows * waiting + strips * kStripLatency), kLatencyOverlap) +
      blocks * arguments.filter_bytes() / kFilterBytesPerCycle;
  const double rereads = arguments.bundle_slices.value * arguments.depth.taps * rows / arguments.block_rows - 1;
  const double bytes = kMemoryShare * problem.bytes() + kRereadShare * rereads * double(problem.input().bytes()) +
                       (request.epilogue.has_residual ? double(problem.output().bytes()) : 0);
  return kStartMicroseconds + roofline(device, cycles, bytes, kMemoryOverlap);
}

}  // namespace convprim::wgmma_rolling
