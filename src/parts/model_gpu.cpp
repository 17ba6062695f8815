#include <algorithm>

#include "core/solver.h"
#include "gpu/cost.h"
#include "parts/model.h"

namespace convprim::parts {

// The constants are fitted together to timings on an H200, which has an H100's multiprocessors.
double microseconds(const Request& request, const Work& work) {
  constexpr double kIssueCycles = 0.51, kLatencyCycles = 6.4, kTileCycles = 1160, kCopyCycles = 0.87;
  constexpr double kTensorShare = 0.44, kSharedOverlap = 0.79;
  constexpr double kMemoryCost = 1.08, kRereadCost = 0.066, kOverlap = 0.28, kStartMicroseconds = 3.1;
  const DeviceFacts& device = request.device;
  const int64_t slots = int64_t(work.resident) * device.multiprocessors;
  const double blocks = double(std::min<int64_t>(work.resident, ceil_div(work.walk.blocks(), device.multiprocessors)));
  const double products = tensor_cycles(device, work.operations) / kTensorShare;
  const double busy =
      blocks * overlapped(kIssueCycles * work.instructions,
                          std::max(work.shared_cycles + work.walk.stage_bytes / 128.0, products), kSharedOverlap);
  const double alone = kTileCycles + kLatencyCycles * work.instructions / work.warps;
  const double setup = kCopyCycles * work.setup_copies * blocks * double(ceil_div(work.walk.blocks(), slots));
  const double compute = double(work.walk.rounds(slots)) * std::max(busy, alone) / device.cycles_per_us;

  // Too few blocks cannot keep the memory busy.
  const double used = std::min(1.0, 1.25 * double(work.walk.blocks()) / device.multiprocessors);
  const double copied =
      double(work.walk.stage_bytes) * work.walk.tiles * work.walk.sets * work.walk.channel_tiles.value;
  const double residual = request.epilogue.has_residual ? double(request.problem.output().bytes()) : 0;
  const double memory = (kMemoryCost * (work.bytes + residual) + kRereadCost * copied) / (used * device.bytes_per_us);
  // select adds the residual's time to every plan.
  return kStartMicroseconds + setup / device.cycles_per_us + overlapped(compute, memory, kOverlap) -
         residual / device.bytes_per_us;
}

}  // namespace convprim::parts
