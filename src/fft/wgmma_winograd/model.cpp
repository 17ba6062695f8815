#include "fft/wgmma_winograd/model.h"

#include "gpu/cost.h"
#include "gpu/derived_filter.h"

namespace convprim::fft::wgmma_winograd {
namespace {

// Fitted on an H100. A step takes the splitting of its inputs, and the share of its products that does not hide behind
// that. The share grows as the card fills up.
constexpr double kStepCycles = 1070, kProductShare = 0.506, kFullCardShare = 0.163;
constexpr double kLineCycles = 1.3, kBoxCycles = 7.64;  // for each 128 bytes of a patch, and for each of its boxes
constexpr double kShortRingSlowness = 1.02;             // where the ring of stages cannot reach into the next step
// For each filter of a tile: to stash a part, to guard and store, and more to store singly or in parts of sectors.
constexpr double kPartCycles = 35.5, kStoreCycles = 77.4, kSingleCycles = 86.5, kRaggedRowCycles = 98.6;
constexpr double kStartMicroseconds = 9.45, kTransformShare = 1.03, kMemoryOverlap = 0.217;

constexpr int kLineBytes = 128, kSectorFloats = 8;

double step_cycles(const DeviceFacts& device, const Geometry& geometry, double boxes) {
  const Tiling& tiling = geometry.tiling;
  // In 16-bit operations, a multiply-add of split floats is eight.
  const double operations = 8.0 * kTaps * kPoints * 2 * kTileSquares * geometry.filter.tile_filters * kStepChannels;
  const double fullness = geometry.tiles / (waves_of(device, geometry.tiles) * device.multiprocessors);
  const double lines = double(tiling.box_bytes) / kLineBytes + double(tiling.box_bytes) / tiling.channel_bytes();
  const double cycles = kStepCycles + (kProductShare + kFullCardShare * fullness) * tensor_cycles(device, operations) +
                        boxes * (kBoxCycles + lines * kLineCycles);
  return geometry.filter_slots > kTaps ? cycles : cycles * kShortRingSlowness;
}

}  // namespace

double estimate(const Request& request, const Geometry& geometry, double boxes) {
  const DeviceFacts& device = request.device;
  const PackedFilter& filter = geometry.filter;
  const double filter_cycles = (ceil_div(filter.steps, geometry.part_steps) - 1) * kPartCycles + kStoreCycles +
                               (geometry.stores_pairs ? 0 : kSingleCycles) +
                               (geometry.output.dims[kW] % kSectorFloats == 0 ? 0 : kRaggedRowCycles);
  const double tile = filter.steps * step_cycles(device, geometry, boxes) + filter.tile_filters * filter_cycles;
  const size_t transformed = DerivedFilter::can_prepare(request) ? 0 : request.problem.w.bytes() + filter.bytes();
  const size_t traffic =
      geometry.input.bytes() + filter.bytes() + geometry.output.bytes() * (request.epilogue.has_residual ? 2 : 1);
  return kStartMicroseconds + kTransformShare * double(transformed) / device.bytes_per_us +
         roofline(device, waves_of(device, geometry.tiles) * tile, double(traffic), kMemoryOverlap);
}

double least_microseconds(const Request& request) {
  const auto steps = double(ceil_div(request.problem.input().dims[kC], kStepChannels));
  return kStartMicroseconds + steps * kStepCycles / request.device.cycles_per_us;
}

}  // namespace convprim::fft::wgmma_winograd
