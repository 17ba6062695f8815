#include "fft/tiling.h"

#include <algorithm>
#include <numeric>

namespace convprim::fft {
namespace {

// Counts stop growing here, which is beyond what any tiling accepts.
constexpr int64_t kTooMany = int64_t(1) << 31;

int64_t capped_product(int64_t a, int64_t b) {
  return std::min(std::min(a, kTooMany) * std::min(b, kTooMany), kTooMany);
}

int64_t ceil_div_signed(int64_t a, int64_t b) { return -floor_div(-a, b); }

LoweredAxis lower(const Axis& axis, Pass pass) {
  const bool backward_data = pass == Pass::kBackwardData;
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  const int64_t stride = axis.stride / common, dilation = axis.dilation / common;
  LoweredAxis lowered;
  if (capped_product(axis.stride, dilation) == kTooMany) {
    lowered.splits = kTooMany;
    return lowered;
  }
  lowered.taps = ceil_div(axis.taps, stride);
  lowered.outputs = ceil_div(axis.output, dilation);
  lowered.splits = backward_data ? dilation : std::min(dilation, axis.output);
  lowered.phases = backward_data ? stride : std::min(stride, axis.taps);
  lowered.gaps = backward_data ? common : 1;
  lowered.x = {-axis.pad, axis.stride * dilation, axis.stride, axis.dilation};
  lowered.y = {0, dilation, 1, 0};

  // The elements of x that lie inside the tensor for some split and phase.
  const int64_t spread = (lowered.splits - 1) * axis.stride + (lowered.phases - 1) * axis.dilation + lowered.gaps - 1;
  int64_t begin = ceil_div_signed(axis.pad - spread, lowered.x.step);
  int64_t end = (axis.input - 1 + axis.pad) / lowered.x.step + 1;
  if (backward_data) {
    // Those are the outputs, and the signal is dy.
    const int64_t lead = lowered.taps - 1 - begin, elements = lowered.outputs;
    lowered.x.origin += begin * lowered.x.step;
    lowered.y.origin = -lead * lowered.y.step;
    lowered.outputs = end - begin;
    begin = lead;
    end = lead + elements;
  }
  const int64_t read = lowered.outputs + lowered.taps - 1;
  lowered.whole = std::max({std::min(end, read), read - std::max<int64_t>(begin, 0), lowered.outputs, lowered.taps});
  return lowered;
}

// Cuts an axis into equal tiles of about `outputs`. False if no length is long enough.
bool cut_axis(const Lowering& lowering, int index, double outputs, const std::vector<int>& lengths, Tiling& tiling) {
  const LoweredAxis& axis = lowering.axes[index];
  int64_t valid = 1;
  if (lowering.is_transformed(index)) {
    const int64_t halves = index == lowering.fold ? 2 : 1;
    const int64_t tiles = ceil_div(axis.outputs, std::max<int64_t>(int64_t(outputs), 1));
    const int64_t least = std::min(axis.whole, ceil_div(axis.outputs, tiles) + axis.taps - 1);
    const auto length = std::lower_bound(lengths.begin(), lengths.end(), ceil_div(least, halves));
    if (length == lengths.end()) return false;
    tiling.lengths[index] = *length;
    valid = *length * halves >= axis.whole ? axis.outputs : *length * halves - axis.taps + 1;
  }
  tiling.valid[index] = int(valid);
  tiling.tiles[index] = int(std::min(ceil_div(axis.outputs, valid), kTooMany - 1));
  return true;
}

}  // namespace

Lowering::Lowering(const Problem& problem)
    : pass(problem.pass),
      batch(problem.batch()),
      groups(problem.groups),
      channels(problem.group_channels()),
      filters(problem.group_filters()) {
  // Backward-data works out a whole step of x along each axis, however little of that dx holds.
  constexpr double kMostWaste = 1 << 12;
  double waste = 1;
  for (int axis = kSpatialRank - 1; axis >= 0; --axis) {
    axes[axis] = lower(problem.axes[axis], pass);
    channels = capped_product(channels, capped_product(axes[axis].phases, axes[axis].gaps));
    if (axes[axis].taps > 1) fold = axis;
    waste *= std::max(1.0, double(axes[axis].x.step) / double(problem.axes[axis].input));
  }
  if (pass == Pass::kBackwardData && waste > kMostWaste) channels = kTooMany;
}

std::vector<int> smooth_lengths(std::initializer_list<int> factors, int most) {
  std::vector<int> lengths{1};
  for (const int factor : factors)
    for (size_t index = 0; index < lengths.size(); ++index)
      if (lengths[index] <= most / factor) lengths.push_back(lengths[index] * factor);
  std::sort(lengths.begin(), lengths.end());
  return lengths;
}

std::vector<Tiling> tilings(const Lowering& lowering, const std::vector<int>& fold_lengths,
                            const std::vector<int>& other_lengths, int most_points) {
  // A tile's outputs over its overlap. Past the last, a longer tile saves no work worth having.
  constexpr double kRatios[] = {0.5, 1, 2, 3, 4.5, 7, 10, 15, 32, 128};
  std::vector<Tiling> found;
  found.reserve(std::size(kRatios));
  for (const double ratio : kRatios) {
    Tiling tiling;
    int64_t tiles = lowering.batch, points = 1;
    for (int index = 0; index < kSpatialRank; ++index) {
      const LoweredAxis& axis = lowering.axes[index];
      const auto overlap = double(std::clamp<int64_t>(axis.taps - 1, 1, kTooMany));
      if (!cut_axis(lowering, index, ratio * overlap, index == lowering.fold ? fold_lengths : other_lengths, tiling))
        return found;
      tiles = capped_product(tiles, capped_product(axis.splits, tiling.tiles[index]));
      points = capped_product(points, tiling.lengths[index]);
    }
    if (points > most_points) break;
    if (std::max({tiles, lowering.channels, lowering.filters, lowering.groups}) >= kTooMany - 1) continue;
    if (!found.empty() && found.back().points() == points) continue;
    tiling.extent =
        lowering.pass == Pass::kForward        ? Extent{lowering.groups, tiles, lowering.filters, lowering.channels}
        : lowering.pass == Pass::kBackwardData ? Extent{lowering.groups, tiles, lowering.channels, lowering.filters}
                                               : Extent{lowering.groups, lowering.channels, lowering.filters, tiles};
    found.push_back(tiling);
  }
  return found;
}

}  // namespace convprim::fft
