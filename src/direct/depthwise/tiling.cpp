#include "direct/depthwise/tiling.h"

#include <algorithm>

namespace convprim::depthwise {
namespace {

// The next larger tile along an axis that divides it about evenly.
int grow(const Extent& extent, int units) {
  const int tiles = std::max(1, std::min(ceil_div(extent.units, units) - 1, ceil_div(extent.units, 2 * units)));
  return std::min(round_up(ceil_div(extent.units, tiles), extent.grain), extent.units);
}

class Search {
 public:
  Search(const Shape& shape, const DeviceFacts& device, int most_splits, float shared_overhead)
      : model_(shape, device, shared_overhead), multiprocessors_(device.multiprocessors), most_splits_(most_splits) {}

  // With the splits that come nearest to `waves` waves of blocks.
  Choice assess(Tiling tiling, int waves) const {
    const TileCost cost = model_.cost(tiling);
    const int resident = cost.fits ? model_.resident(cost, tiling.stages) : 0;
    if (resident == 0) return {};
    const int64_t wanted = int64_t(waves) * resident * multiprocessors_ / (int64_t(cost.channel_tiles) * cost.batches);
    const int64_t least = ceil_div(cost.pixel_tiles, kMostBlockTiles);
    const int64_t splits = std::min<int64_t>(std::max(wanted, least), cost.pixel_tiles);
    tiling.splits = int(std::max(least, std::min<int64_t>(splits, most_splits_)));
    tiling.splits = ceil_div(cost.pixel_tiles, ceil_div(cost.pixel_tiles, tiling.splits));
    const int64_t blocks = int64_t(tiling.splits) * cost.channel_tiles * cost.batches;
    return {tiling, model_.microseconds(cost, tiling.stages, tiling.splits), cost.shared_bytes(tiling.stages),
            int(std::min<int64_t>(resident, ceil_div(blocks, multiprocessors_)))};
  }

 private:
  Model model_;
  int multiprocessors_, most_splits_;
};

}  // namespace

Choice choose_tiling(const Shape& shape, const DeviceFacts& device, int most_splits, float shared_overhead) {
  const Search search(shape, device, most_splits, shared_overhead);
  Tiling tiling;
  tiling.threads = kMostThreads;
  for (int dim = 0; dim < kRank; ++dim)
    tiling.units[dim] = std::min(shape.extents[dim].grain, shape.extents[dim].units);
  Choice best = search.assess(tiling, 1);
  for (bool fits = best.microseconds > 0; fits;) {
    Choice step;
    for (const int dim : shape.order) {
      if (tiling.units[dim] == shape.extents[dim].units) continue;
      Tiling larger = tiling;
      larger.units[dim] = grow(shape.extents[dim], tiling.units[dim]);
      const Choice choice = search.assess(larger, 1);
      if (choice.beats(step)) step = choice;
    }
    fits = step.microseconds > 0;
    tiling = step.tiling;
    for (const int threads : {128, 256})
      for (const int stages : {1, 2})
        for (const int waves : {1, 4}) {
          Tiling other = tiling;
          other.threads = threads;
          other.stages = stages;
          const Choice choice = fits ? search.assess(other, waves) : Choice{};
          if (choice.beats(best)) best = choice;
        }
  }
  return best;
}

}  // namespace convprim::depthwise
