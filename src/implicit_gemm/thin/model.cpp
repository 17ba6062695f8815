#include "implicit_gemm/thin/model.h"

#include <algorithm>
#include <cmath>

#include "gpu/cost.h"
#include "gpu/residency.h"

namespace convprim::thin {
namespace {

// Cycles of a multiprocessor, fitted to timings on an H100.
constexpr double kInstructionCycles = 0.396;
constexpr double kWavefrontCycles = 1.67;
constexpr double kProductCycles = 0.655;
constexpr double kSectorCycles = 1.04;
constexpr double kPartialStoreCycles = 3.09;
constexpr double kMemoryCycles = 1.37;
// Cycles of a block that has the multiprocessor to itself.
constexpr double kRoundTripCycles = 637;
constexpr double kStepCycles = 175;
constexpr double kWarpInstructionCycles = 3.7;
constexpr double kBlockCycles = 1230;
constexpr double kAloneShare = 0.213;
constexpr double kFoldedItem = 90.5;
constexpr double kFoldedUnit = 96;
constexpr double kChannelsItem = 230;
constexpr double kRunItem = 246;
constexpr double kRunLoad = 0.265;
constexpr double kRunWavefronts = 0.731;
constexpr double kFoldedWavefronts = 0.204;

constexpr int kSectorBytes = 32;

double cube(double value) { return value * value * value; }
}  // namespace

void BlockCost::add_loads(const View& view, const PatchShape& patch, int units, int warps, double times) {
  const Window& width = view.axes[kWidth];
  const double points = double(patch.lines()) * patch.points[kWidth], stores = points * units / 8;
  const int lanes = 1 << patch.lane_bits;
  const bool channels_last = view.input.channel == 1;
  double items = double(patch.lines()) * patch.runs, item_instructions = 0, batch = 1, reads = 0;
  if (patch.loader == Loader::kFolded) {
    item_instructions = kFoldedItem + kFoldedUnit * units * view.unit_elements() / 8;
    const double lane_bytes = double(width.pitch) * view.input.pixel[kWidth] * view.element_bytes;
    reads =
        kFoldedWavefronts * items / kWarpLanes * units * view.unit_elements() * std::min(0.5 + lane_bytes / 4, 32.0);
    batch = 4 / (0.7 + 0.3 * units);
  } else if (patch.loader == Loader::kChannels) {
    items *= round_up(units * kUnitBytes / patch.vector, lanes);
    item_instructions = kChannelsItem;
    reads = stores * 8 / std::min(units, 8);
    batch = view.element_bytes == 2 ? 16 : 1;
  } else {
    const int row_items = round_up(units, lanes * kItemSlots / patch.vector) * patch.vector / kItemSlots;
    items *= row_items;
    const int loads = kItemSlots / patch.vector * view.unit_elements();
    item_instructions = kRunItem + kRunLoad * loads;
    const double lane_bytes = double(width.pitch) * view.input.pixel[kWidth] * view.element_bytes;
    reads = kRunWavefronts * items / kWarpLanes * loads * std::max<double>(lanes, std::min(lane_bytes / 4, 16.0));
    batch = loads == 32 ? 1 : 2;
  }
  instructions += times * std::ceil(items / kWarpLanes) * item_instructions;
  wavefronts += times * (stores + reads);
  round_trips += times * std::ceil(items / (warps * kWarpLanes) / batch);

  // Each contiguous stretch wastes the ends of its sectors, and memory moves two sectors at once.
  const double channels = patch.loader == Loader::kFolded ? view.bundle_inputs() : units * view.unit_elements();
  const double pixels = patch.points[kWidth] * std::min(width.pitch, std::max(width.fold, 8));
  const bool whole_pixels = channels >= view.input.pixel[kWidth];
  const double stretch = view.element_bytes * (!channels_last ? pixels
                                               : whole_pixels ? pixels * view.input.pixel[kWidth]
                                                              : channels);
  const double stretches = patch.lines() * view.axes[kHeight].fold *
                           (!channels_last ? std::min<double>(channels, view.groups * view.group_inputs)
                            : whole_pixels ? 1
                                           : patch.points[kWidth]);
  sectors += times * stretches * std::max(stretch / kSectorBytes + (channels_last && !whole_pixels ? 0 : 1), 2.0);
}

int resident_blocks(const DeviceFacts& device, int warps, int shared_bytes) {
  return std::min(kResidentWarps / warps, room_for_blocks(device, shared_bytes));
}

// The units work side by side, though never perfectly: the norm of their times is a little over the longest.
double kernel_microseconds(const DeviceFacts& device, const BlockCost& cost, double blocks, int warps, int shared_bytes,
                           double bytes) {
  const double share = std::ceil(blocks / device.multiprocessors);
  const double resident = resident_blocks(device, warps, shared_bytes);
  const double product_cycles = kProductCycles * 2 * tensor_slowness(device);
  const double busy = cube(kInstructionCycles * cost.instructions) + cube(kWavefrontCycles * cost.wavefronts) +
                      cube(product_cycles * cost.products);
  const double traffic = kSectorCycles * cost.sectors + kPartialStoreCycles * cost.stores;
  const double alone = kBlockCycles + kRoundTripCycles * cost.round_trips + kStepCycles * cost.steps +
                       kWarpInstructionCycles * cost.instructions / warps + kAloneShare * (std::cbrt(busy) + traffic);
  const double memory = memory_cycles(device, kMemoryCycles * bytes);
  const double cycles =
      std::cbrt(cube(share) * (busy + cube(traffic)) + cube(std::ceil(share / resident) * alone) + cube(memory));
  return cycles / device.cycles_per_us;
}

}  // namespace convprim::thin
