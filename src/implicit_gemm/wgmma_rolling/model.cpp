// A warp has few others beside it, so its waits add to the time for which the multiprocessor's units are busy.
#include "implicit_gemm/wgmma_rolling/model.h"

#include <algorithm>

#include "core/solver.h"
#include "gpu/cost.h"

namespace convprim::wgmma_rolling {

double microseconds(const Request& request, const Arguments& arguments, int resident) {
  // Cycles of a multiprocessor for what one warp does.
  constexpr double kStepCycles = 6.12, kColumnCycles = 0.121, kMoveCycles = 2.25, kVectorStageCycles = 12.5,
                   kElementCycles = 2.19, kSectorCycles = 25;
  constexpr double kScatteredStoreCycles = 4.16, kPartSectorCycles = 2.5, kVectorSectorCycles = 1, kResidualCycles = 12,
                   kSmoothCycles = 25;
  // Cycles that a warp waits, however idle the multiprocessor is.
  constexpr double kStageLatency = 640, kStepLatency = 34.7, kPackLatency = 401, kSectionLatency = 580;
  // A stage also waits for the block's other warps, for rows that start within a sector, and, if no other block reads
  // the same rows, for memory.
  constexpr double kWarpLatency = 16, kRaggedLatency = 155, kMemoryLatency = 507;
  constexpr double kRereadShare = 0.108, kMemoryOverlap = 0.521;

  const Problem& problem = request.problem;
  const EpilogueKind& epilogue = request.epilogue;
  const double stages = double(arguments.depth.taps) * ceil_div(arguments.steps, kPixelBytes / kStepBytes);
  const double steps = double(arguments.depth.taps) * arguments.steps * arguments.columns.jumps;
  const double packs = double(arguments.rows.stride) * arguments.columns.stride * arguments.packs();
  const double elements = double(arguments.depth.taps) * arguments.bundle_inputs();
  const double loads = arguments.loads_vectors
                           ? stages * kVectorStageCycles
                           : elements * (arguments.columns.in_stride > 1 ? kSectorCycles : kElementCycles);
  // A lane has a pixel, so where channels are last each store of a warp writes parts of many sectors.
  constexpr int kSectorBytes = 32, kFreeSectors = 8;
  const int lane_bytes = std::min(arguments.columns.out_stride, kSectorBytes) * element_bytes(problem.type());
  const double sectors = std::max(std::min(lane_bytes, kSectorBytes) - kFreeSectors, 0);
  const double stores =
      sectors * (arguments.stores_vectors ? packs * kVectorSectorCycles : arguments.finished * kPartSectorCycles) +
      (arguments.columns.out_stride > 1 ? arguments.finished * kScatteredStoreCycles : 0) +
      packs * ((epilogue.has_residual ? kResidualCycles : 0) + (epilogue.is_smooth() ? kSmoothCycles : 0));
  const double busy = steps * (kStepCycles + arguments.width * kColumnCycles) +
                      kMoveCycles * arguments.staging_floats() / kStagingPitch + loads + stores;
  const bool is_ragged = !arguments.loads_vectors && arguments.columns.input % kOctet != 0;
  const double stage_latency = kStageLatency + (is_ragged ? kRaggedLatency : 0) +
                               kWarpLatency * arguments.threads / kWarpPixels +
                               (arguments.rows.jumps == 1 ? kMemoryLatency : 0);
  const double waiting = stages * stage_latency + steps * kStepLatency + packs * kPackLatency;

  const double sections = 1 + double(arguments.block_rows - 1) / arguments.rows.positions;
  const double rows = arguments.block_rows + arguments.rows.jumps - 1;
  const double blocks = waves_of(request.device, int64_t(arguments.slices.value) * arguments.shares);
  const double cycles = blocks * rows * busy * arguments.threads / kWarpPixels +
                        std::ceil(blocks / resident) * (rows * waiting + sections * kSectionLatency);
  const double rereads = arguments.bundle_slices.value * arguments.depth.taps * rows / arguments.block_rows - 1;
  const double bytes = problem.bytes() + kRereadShare * rereads * double(problem.input().bytes()) +
                       (epilogue.has_residual ? double(problem.output().bytes()) : 0);
  // Memory serves blocks less well where each touches only a small part of a tensor's rows, or of its channels.
  constexpr double kWholeShare = 0.86, kEdgePixels = 8, kSlicedShare = 1.38;
  const double locality =
      (kWholeShare + kEdgePixels / arguments.threads) * (arguments.slices.value > 1 ? kSlicedShare : 1);
  return locality * roofline(request.device, cycles, bytes, kMemoryOverlap);
}

}  // namespace convprim::wgmma_rolling
