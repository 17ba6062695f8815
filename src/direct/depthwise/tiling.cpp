#include "direct/depthwise/tiling.h"

#include <algorithm>
#include <cmath>

namespace convprim::depthwise {

Choice assess(const Shape& shape, const Tiling& tiling, const DeviceFacts& device, int most_splits) {
  double tiles = 1, in_shared = shape.bytes, in_bytes = shape.bytes, out_bytes = shape.bytes;
  double in_run = shape.bytes, out_run = shape.bytes;
  bool runs_on = true;
  for (const int dim : shape.order) {
    const Extent& extent = shape.extents[dim];
    const int units = tiling.units[dim], in = std::min(extent.in_extent(units), extent.in_size);
    tiles *= ceil_div(extent.units, units);
    in_shared *= extent.in_extent(units), in_bytes *= in, out_bytes *= units * extent.out_unit;
    if (runs_on) in_run *= in, out_run *= std::min(units * extent.out_unit, extent.out_size);
    runs_on = runs_on && units == extent.units;
  }
  const double units = unit_count(shape, tiling), strips = double(strip_count(shape, tiling));
  const double w_bytes = units * (shape.core == Core::kDiagonal ? kOctet : 1) * shape.multiplier *
                         double(shape.problem.taps()) * shape.bytes;
  double shared = (in_shared + out_bytes) * (shape.core == Core::kScalar ? 1 : 1.2) + w_bytes;
  if (shared > device.shared_bytes * 0.6 || tiles > INT32_MAX) return {};
  Crew crew;
  crew.threads = tiling.threads;
  if (shape.is_backward_filter()) crew = crew_of(shape, tiling);
  if (crew.sharers == 0 || crew.sums_bytes > device.shared_bytes * 0.3) return {};
  shared = std::max<double>(shared, crew.sums_bytes);
  const double warps = crew.threads / kWarp;
  const double most_warps = shape.is_backward_filter() ? (shape.core == Core::kScalar ? 24 : 16)
                            : shape.bytes == 4         ? 40
                                                       : 24;
  const double resident = std::floor(std::min(device.shared_bytes / (shared + 1024), most_warps / warps));
  const double items =
      shape.core == Core::kScalar ? std::ceil(units * strips / kWarp) : units * std::ceil(strips / kGroupStrips);
  const double products =
      double(shape.problem.taps()) / (shape.core == Core::kBanded ? shape.band.taps : 1) * shape.band.windows;
  const double per_item = 40 + shape.phase_count() * 40 + shape.segment_count() * (20 + 2 * shape.strip) +
                          products * (shape.strip * (shape.core == Core::kScalar ? 1 : 3) + 3);
  const double copies =
      (in_bytes / (shape.in_chunk * shape.bytes) + out_bytes / (shape.out_chunk * shape.bytes)) / kWarp * 10;
  const double issue = (items * per_item + copies + warps * 300) / 4;
  const double per_cycle = device.bytes_per_us / device.cycles_per_us / device.multiprocessors;
  const double unique = shape.problem.bytes() / tiles;
  const double memory =
      (0.6 * unique + 0.4 * (in_bytes * (1 + 32 / in_run) + out_bytes * (1 + 32 / out_run) + w_bytes)) / per_cycle;
  const double life = 2500 + (std::ceil(items / warps) * per_item + copies / warps + 300) * 3;
  const double per_tile = std::cbrt(std::pow(issue, 3) + std::pow(memory, 3) + std::pow(life / resident, 3));
  Choice choice{tiling};
  double cycles = tiles * crew.batches / device.multiprocessors * per_tile + life;
  if (shape.is_backward_filter()) {
    const double channel_tiles = ceil_div(shape.extents[kC].units, tiling.units[kC]), each = tiles / channel_tiles;
    const double slots = resident * device.multiprocessors, blocks = channel_tiles * crew.batches;
    const double splits = std::clamp(std::floor(slots / blocks), 1.0, std::min<double>(each, most_splits));
    const double rounds = std::ceil(each / splits);
    choice.tiling.splits = int(std::ceil(each / rounds));
    const double waves = std::ceil(blocks * choice.tiling.splits / slots);
    cycles = std::max(cycles, waves * (rounds * life + 3000)) + (choice.tiling.splits > 1 ? 4000 : 0);
  }
  choice.microseconds = kLaunchMicroseconds + cycles / device.cycles_per_us;
  return choice;
}

namespace {

// The next larger tile along an axis that divides it about evenly.
int grow(const Extent& extent, int units) {
  const int tiles = std::max(1, std::min(ceil_div(extent.units, units) - 1, ceil_div(extent.units, 2 * units)));
  return std::min(round_up(ceil_div(extent.units, tiles), extent.grain), extent.units);
}

}  // namespace

Choice choose_tiling(const Shape& shape, const DeviceFacts& device, int most_splits) {
  Tiling tiling;
  tiling.threads = shape.core == Core::kBanded && shape.is_backward_filter() ? kMostThreads : kMostThreads / 2;
  for (int dim = 0; dim < kRank; ++dim)
    tiling.units[dim] = std::min(shape.extents[dim].grain, shape.extents[dim].units);
  Choice best = assess(shape, tiling, device, most_splits);
  for (bool fits = best.microseconds > 0; fits;) {
    Choice step;
    for (const int dim : shape.order) {
      if (tiling.units[dim] == shape.extents[dim].units) continue;
      Tiling larger = tiling;
      larger.units[dim] = grow(shape.extents[dim], tiling.units[dim]);
      const Choice choice = assess(shape, larger, device, most_splits);
      if (choice.microseconds > 0 && (step.microseconds == 0 || choice.microseconds < step.microseconds)) step = choice;
    }
    fits = step.microseconds > 0;
    tiling = step.tiling;
    if (fits && step.microseconds < best.microseconds) best = step;
  }
  return best;
}

}  // namespace convprim::depthwise
