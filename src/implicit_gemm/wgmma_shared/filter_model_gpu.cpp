// What a tiling of the backward-filter pass costs. The constants are fitted together to timings on an H100, so none
// alone is a measurement of the card.
#include <algorithm>

#include "gpu/cost.h"
#include "gpu/partial_sums.h"
#include "implicit_gemm/wgmma_shared/box_model.h"
#include "implicit_gemm/wgmma_shared/filter_tiling.h"

namespace convprim::wgmma_shared {
namespace {

// The bytes of a tile that come from L2 into one multiprocessor in a cycle, when all are loading: by 16 or 8 bytes of a
// plane, or else by TMA. That leaves out what a narrow group lacks, and is slower where rows start off a sector.
double load_rate(int vector, int64_t channels, int64_t groups, double by_tma) {
  constexpr double kOctetBytesPerCycle = 46.8, kQuadBytesPerCycle = 34;
  constexpr double kLeastBox = 0.4, kOverhang = 0.4, kSplitLines = 0.05, kUnalignedRows = 0.15, kSplitSectors = 0.25;
  if (vector > 0) return vector == 8 ? kOctetBytesPerCycle : kQuadBytesPerCycle;
  return by_tma / box_share(channels, kOctet, kLeastBox, kOverhang) /
         (1 + misalignment(round_up(channels * groups, kOctet), kSplitLines, kUnalignedRows, kSplitSectors));
}

// For one step.
double load_cycles(const FilterTiling& tiling, const Problem& problem) {
  constexpr double kBytesPerCycle = 72.8, kTapBytesPerCycle = 42.7, kStripPlanes = 5.63;
  constexpr double kSharedDy = 0.913, kSharedX = 0.899, kAddedLoads = 1.1;  // what a pair makes of the loads
  constexpr double kIssueCycles = 318, kBoxIssueCycles = 160;  // of a loader, for a step and for each of its boxes
  const FilterTile& tile = kFilterTiles[tiling.size];
  const int filters = tiling.dy_vector > 0
                          ? tile.filters()
                          : int(std::min<int64_t>(tile.filters(), round_up(problem.group_filters(), kBlock)));
  double dy =
      filters * tile.pixels * 2 / load_rate(tiling.dy_vector, problem.group_filters(), problem.groups, kBytesPerCycle);
  double x = (tile.square ? tiling.patch_bytes() : tile.units * kBoxBytes) /
             load_rate(tiling.x_vector, problem.group_channels(), problem.groups,
                       tile.square ? kBytesPerCycle : kTapBytesPerCycle);
  if (tile.square && tiling.dy_vector > 0) dy *= kStripPlanes;
  constexpr double kQuadsBesideTaps = 1.5;  // copies of 8 bytes are slower while TMA loads x for several taps
  if (tiling.dy_vector == 4 && problem.taps() > 1) dy *= kQuadsBesideTaps;
  if (tiling.pairing == Pairing::kSharesDy) dy *= kSharedDy;
  if (tiling.pairing == Pairing::kSharesX) x *= kSharedX;
  int boxes = tiling.dy_vector > 0 ? 0 : filters / kBlock;
  if (tiling.x_vector == 0) boxes += tile.square ? 1 : tile.units;
  return std::max((tiling.pairing == Pairing::kAdds ? kAddedLoads : 1) * (dy + x),
                  (kIssueCycles + kBoxIssueCycles * boxes) / tiling.loaders);
}

// Of the kernel that follows the product.
double finish_microseconds(int results, Route route, const Tensor& w, const DeviceFacts& device) {
  constexpr double kTurnShare = 0.898, kSumShare = 1.51, kTransposeShare = 2.16;
  if (route == Route::kDirect) return 0;
  if (route == Route::kTransposed)
    return kTurnShare * (kLaunchMicroseconds + 2 * double(w.bytes()) / device.bytes_per_us);
  return partial_sums_microseconds(device, w, results) * (w.has_unit_stride(kC) ? kSumShare : kTransposeShare);
}

}  // namespace

double estimate(const FilterTiling& tiling, int splits, Route route, const Problem& problem,
                const DeviceFacts& device) {
  constexpr double kStepCycles = 8.95, kPairStepCycles = 9.16, kItemCycles = 309, kLoadOverlap = 0.171;
  constexpr double kStoreCycles = 0.0872, kPartialCycles = 0.0796, kScatterCycles = 1.5,
                   kAddCycles = 0.223;  // for a sum
  constexpr double kMemoryShare = 0.902, kOverlap = 0.397;
  constexpr double kStartMicroseconds = 1.51, kPairMicroseconds = 0.0979, kAddMicroseconds = 0.84;
  const FilterTile& tile = kFilterTiles[tiling.size];
  const bool adds = tiling.pairing == Pairing::kAdds, shares = !adds && tiling.pairing != Pairing::kNone;
  const int sums = tile.consumers * kBlock * tile.units * kBlock;
  const double products = sums * tile.pixels / 2048.0 + kStepCycles + (shares ? kPairStepCycles : 0);
  // Two slots are being multiplied, and the others must cover the latency of a copy by 8 bytes.
  constexpr double kQuadLatency = 2000, kCopiedSquares = 1.06;
  const double waits = tiling.quad_bytes() > 0 ? kQuadLatency / (tiling.slots - 2) : 0;
  const double step = (tile.square && tiling.x.is_transposed() ? kCopiedSquares : 1) *
                      overlapped(std::max(products, waits), load_cycles(tiling, problem), kLoadOverlap);
  double store = route == Route::kDirect && !problem.w.has_unit_stride(kC) ? kScatterCycles : kStoreCycles;
  if (route == Route::kPartials) store = kPartialCycles;
  if (adds) store = store / 2 + kAddCycles;
  const double waves = double(ceil_div(tiling.tiles * splits, tiling.blocks(device)));
  const double cycles = waves * (double(ceil_div(tiling.steps.count, splits)) * step + sums * store + kItemCycles);
  constexpr double kStreamedGroups = 1.25;  // groups that share the boxes of a stream
  const bool shares_boxes = tiling.x.streamed() && problem.groups > 1 && problem.group_channels() % kBlock != 0;
  const double kernel =
      roofline(device, (shares_boxes ? kStreamedGroups : 1) * cycles, kMemoryShare * problem.bytes(), kOverlap);
  return kStartMicroseconds + (adds ? kAddMicroseconds : 0) + (shares ? kPairMicroseconds : 0) +
         with_staging(device, tiling.x, tiling.dy, kernel, double(problem.w.bytes()),
                      double(ceil_div(tiling.steps.count, splits))) +
         finish_microseconds(tiling.results(splits), route, problem.w, device);
}

}  // namespace convprim::wgmma_shared
