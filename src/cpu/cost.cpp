// What a schedule costs, in the cycles of a core.
#include <cmath>

#include "cpu/blocking.h"
#include "cpu/gemm.h"
#include "cpu/schedule.h"

namespace convprim::cpu {
namespace {

constexpr double kBlockCycles = 800, kProductCycles = 250, kTileCycles = 20, kBarrierCycles = 6000;
constexpr double kCopyCycles = 0.2, kTransposeCycles = 0.45, kGatherCycles = 1.5;  // to pack an element
// To wait for an element of the caller's, and for the start of a run of them. Multiplying hides most of it.
constexpr double kFetchCycles = 0.8, kRunCycles = 60, kHiddenShare = 0.75;

// To bring one block of an operand in, or to send it out.
struct Moving {
  double packing, waiting;
};
Moving moving(const Schedule& schedule, Role role) {
  const GivenTensor& operand = schedule.operands[role];
  const Sizes sizes = schedule.block(role);
  int64_t run = 1;
  for (const int dim : operand.order)
    if (std::abs(operand.strides[dim]) == run) run *= sizes[dim];
  const int inner = operand.packed_order[0];
  const double copying = std::min(run, sizes[inner]) < 4 && operand.order[0] != inner ? kGatherCycles
                         : operand.order[0] == inner                                  ? kCopyCycles
                                                                                      : kTransposeCycles;
  const double elements = product_of(sizes), floats = elements * element_bytes(schedule.real) / 4;
  const double narrowness = schedule.set == InstructionSet::kBaseline ? 1.6 : 1;
  return {operand.packed ? floats * copying * narrowness : 0,
          floats * kFetchCycles + elements * (run > 1 ? kRunCycles / double(run) : 1)};
}

// The matrix products of one block.
struct Multiplying {
  double steps, cycles;
};
Multiplying multiplying(const Schedule& schedule) {
  const int64_t* sizes = schedule.sizes;
  const bool writes_filter = schedule.c == kFilter, folds = schedule.lanes == Lanes::kTaps;
  double terms = double(sizes[kBatch]) * double(sizes[kGroup]) * double(sizes[kIn]) * double(sizes[kOut]);
  double products = 1, rows = double(writes_filter ? sizes[folds ? kOut : kIn] : sizes[kBatch]);
  auto lanes = double(sizes[schedule.lane_index]);
  double depth = double(sizes[writes_filter ? kBatch : kIn]);
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    const CutAxis& cut = schedule.axes[axis];
    const auto pixels = double(sizes[kPixelD + axis]), taps = double(sizes[kTapD + axis]);
    const double phases = cut.transposed ? std::min(pixels, double(cut.axis.stride)) : 1;
    const double borders = (schedule.span_count[axis] - phases) / double(schedule.pieces[kPixelD + axis]);
    const double spans = cut.cut == Cut::kByOutput ? phases + borders : cut.cut == Cut::kByTap ? taps : 1;
    const double pairs = pixels * taps * schedule.live_fraction[axis];
    const bool in_lanes =
        folds && axis == kLastAxis && (writes_filter ? cut.axis.dilation == 1 : cut.cut == Cut::kByInput);
    const double span_taps =
        cut.cut == Cut::kByTap ? 1 : std::max(1.0, cut.cut == Cut::kByInput ? taps : pairs / pixels);
    const double span_pixels = std::max(1.0, pairs / spans / span_taps);
    terms *= pairs;
    products *= spans;
    (writes_filter ? depth : rows) *= span_pixels;
    if (in_lanes) {
      lanes *= span_taps;
    } else if (!writes_filter || !folds) {
      (writes_filter ? rows : depth) *= span_taps;
    }
  }
  const double vectors = std::ceil(lanes / schedule.width()), panels = std::ceil(vectors / tile_vectors(schedule.set));
  const double tile_width = vectors / panels, tile_height = rows / std::ceil(rows / kTileRows);
  const double loads = tile_width + tile_height * (schedule.lanes == Lanes::kGroups ? tile_width : 1);
  const double multiplies = tile_width * tile_height * (schedule.set == InstructionSet::kBaseline ? 1.7 : 1);
  // Two loads and two multiply-adds a cycle; a multiply-add waits four for the one before; B comes from further away.
  const double step = std::max({multiplies / 2, loads / 2, 4.0, tile_width * vector_bytes(schedule.set) / 32});
  const double steps = terms / lanes * panels / tile_height;
  const double tile_cycles = kTileCycles + tile_width * tile_height;
  const double stretch =
      schedule.lanes == Lanes::kGroups || writes_filter ? depth : double(std::max(sizes[kIn], sizes[kTapW]));
  return {steps, steps * (step + 3 / stretch + tile_cycles / std::min<double>(depth, kLongestChain)) +
                     products * kProductCycles};
}

}  // namespace

double Schedule::cycles(int threads) const {
  const double shared = shares_splits ? double(splits) : 1;
  const double items = double(count_blocks(false)) * shared, own_items = std::ceil(items / threads);
  const double blocks = own_items * double(count_blocks(true)) / shared;
  double filter_uses = 1;
  if (keeps_filter()) filter_uses = std::min(own_items, items / shared / double(pieces[kGroup] * pieces[kOut]));
  const Moving left = moving(*this, a), right = moving(*this, b), sums = moving(*this, c);
  const double products = blocks * multiplying(*this).cycles;
  const double packing = blocks * (kBlockCycles + left.packing + right.packing / filter_uses) +
                         own_items * sums.packing * double(splits) / shared;
  // Nothing hides the wait for the first block.
  const double first_wait = left.waiting + right.waiting;
  const double waiting = blocks * (left.waiting + right.waiting / filter_uses) + own_items * sums.waiting - first_wait;
  const double sharing = shares_splits ? 2 * (kBarrierCycles + own_items * sums.waiting) : 0;
  const double joining = threads > 1 && items > 1 ? kBarrierCycles : 0;
  return first_wait + products + packing + waiting - kHiddenShare * std::min(waiting, products) + sharing + joining;
}

double Schedule::microseconds() const {
  constexpr double kFarFilterCycles = 1;
  double filter = 1;
  for (const Index index : kIndexOf[kFilter]) filter *= double(extents[index]);
  const double waiting = std::max(filter - kCachedFilterElements, 0.0) * kFarFilterCycles;
  return (cycles(1) + waiting) / kCyclesPerMicrosecond * (lanes == Lanes::kTaps ? 1.15 : 1);
}

double Schedule::steps() const { return multiplying(*this).steps; }

}  // namespace convprim::cpu
