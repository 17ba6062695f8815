// What a tiling of the forward or backward-data pass costs.
#include <cmath>

#include "gpu/cost.h"
#include "implicit_gemm/wgmma_shared/box_model.h"
#include "implicit_gemm/wgmma_shared/data_tiling.h"

namespace convprim::wgmma_shared {
namespace {

// What the epilogue and the parts after it add to a consumer's store, in cycles.
struct Additions {
  double box = 0, tile = 0, start = 0;  // for 64 by 64 sums, for each tile, and once
};

Additions loop_cycles(const Tiling& tiling, const Convolution& convolution) {
  constexpr double kPlain = 255, kBase = 253, kOperand = 460, kSmooth = 1290, kRamp = 720, kNorm = 628;
  constexpr double kPreactivation = 100, kTile = 776, kNormTile = 268, kColdCode = 61.3;
  constexpr double kPieces = 980, kIm2col = 42;  // what the mover adds without plain boxes
  constexpr double kCrowded = 1.54;              // of an activation, where the sums leave it few registers
  const std::optional<Fusion>& fusion = convolution.fusion;
  const TileSize size = kDataTiles[tiling.size];
  EpilogueKind epilogue = convolution.epilogue;
  if (fusion) epilogue.mode = fusion->stored_activation().mode;
  const int operands = convolution.operand_count(epilogue.has_residual);
  const bool is_plain = !fusion && operands == 0 && !epilogue.is_smooth() && !epilogue.is_ramp();
  const bool reduces = fusion && fusion->norm;
  double box = (is_plain ? kPlain : kBase) + kOperand * operands + (reduces ? kNorm : 0);
  box += !can_store_by_tma(convolution, tiling.shape) ? kPieces : walks_rows(convolution, tiling.shape) ? kIm2col : 0;
  if (epilogue.is_smooth()) box += kSmooth * (can_differentiate(size.pixels, size.filters) ? 1 : kCrowded);
  if (epilogue.is_ramp()) box += kRamp;
  if (fusion && fusion->preactivation) box += kPreactivation;
  return {box, kTile + (reduces ? kNormTile : 0), is_plain ? 0 : kColdCode};
}

Additions unrolled_cycles(const EpilogueKind& epilogue, bool has_pixel_octets = false) {
  constexpr double kResidual = 1200, kOctetResidual = 300, kRamp = 947, kSmooth = 3000, kResidualTile = 253,
                   kColdCode = 3090;
  double box = !epilogue.has_residual ? 0 : has_pixel_octets ? kOctetResidual : kResidual;
  if (epilogue.is_smooth()) box += kSmooth;
  if (epilogue.is_ramp()) box += kRamp;
  return {box, epilogue.has_residual ? kResidualTile : 0, box > 0 ? kColdCode : 0};
}

Additions eight_bit_cycles(const Convolution& convolution) {
  constexpr double kConversion = 100, kBytes = 450, kResidual = 250, kSmooth = 3000, kSums = 1500, kTile = 400;
  const EpilogueKind& epilogue = convolution.epilogue;
  if (element_bytes(convolution.output.type) == 4) return {kSums};
  if (!convolution.stores_bytes()) return {kConversion + unrolled_cycles(epilogue).box};
  return {kBytes + (epilogue.has_residual ? kResidual : 0) + (epilogue.is_smooth() ? kSmooth : 0), kTile};
}

// What the store moves beside the output and the residual.
double operand_bytes(const Convolution& convolution) {
  const bool has_preactivation = convolution.fusion && convolution.fusion->preactivation;
  return (convolution.operand_count(false) + int(has_preactivation)) * double(convolution.output.bytes());
}

// A patch whose padding repeats the data must land and be filled in before the next one is asked for.
double padding_cycles(const Tiling& tiling, const Convolution& convolution) {
  constexpr double kEdgePatch = 3800;
  if (!convolution.repeats_padding()) return 0;
  auto inside = [&](int axis, int length) {
    return convolution.sizes[axis] > 1 ? std::max(0.0, 1 - 2.0 * length / double(convolution.sizes[axis])) : 1;
  };
  return kEdgePatch * (1 - inside(1, tiling.tiles.height) * inside(2, tiling.tiles.width));
}

// The warp that loads the filters pads each step's patch, and waits for its copies if the tap meets an edge.
double run_padding_cycles(const Tiling& tiling, const Convolution& convolution) {
  constexpr double kStep = 760, kWait = 980, kWarpOfPixels = 360;
  if (!convolution.repeats_padding()) return 0;
  double inner_taps = 1, inner_pixels = 1;  // the shares that meet no edge
  for (int i = 1; i < kSpatialRank; ++i) {
    const TapAxis& axis = convolution.tap_axes[i];
    auto inner_share = [&](int step, int64_t count) {
      const int outer = ceil_div(-axis.lower, step) + ceil_div(std::max(convolution.padding.after[i], 0), step);
      return std::max(0.0, 1 - outer / double(count));
    };
    inner_taps *= inner_share(axis.dilation, axis.taps[0].count);
    inner_pixels *= inner_share(axis.stride, convolution.sizes[i]);
  }
  return kStep + (1 - inner_taps) * (kWait + kWarpOfPixels * std::ceil((1 - inner_pixels) * tiling.tiles.pixels / 32));
}

// The cycles in which a consumer stores 64 by 64 sums.
double store_cycles(const Tiling& tiling, const Convolution& convolution, const Destination& destination) {
  constexpr double kByTma = 112, kPairs = 1600, kChannelVectors = 657, kChannels = 2660, kFloatPairs = 402;
  constexpr double kPixelOctets = 835, kPixelQuads = 1310, kPixels = 2280, kStrided = 3240, kStripShare = 1.19;
  constexpr double kSpread = 796;  // for each element of dx
  if (convolution.is_float) return kFloatPairs;
  if (convolution.is_8_bit && can_store_by_tma(convolution, tiling.shape)) return kByTma;
  if (destination.along_rows) return destination.vector > 1 ? kChannelVectors : kChannels;
  if (convolution.gaps.planes > 0) return kSpread * convolution.gaps.spread();
  const double cycles = can_store_pairs(tiling, convolution) ? kPairs
                        : convolution.strided                ? kStrided
                        : destination.vector == 8            ? kPixelOctets
                        : destination.vector == 4            ? kPixelQuads
                                                             : kPixels;
  return tiling.shape == TileShape::kStrip ? kStripShare * cycles : cycles;
}

// The cost in memory of a byte of planes. Where those share sectors, so do the ends of what a tile has of each.
double plane_write_cost(const Tiling& tiling, const Convolution& convolution, const Tensor& written) {
  constexpr double kPlaneWriteCost = 1.13, kStripWriteCost = 4.78, kStridedWriteCost = 4.07, kRaggedPixels = 54.5;
  if (convolution.strided) return can_store_pairs(tiling, convolution) ? kPlaneWriteCost : kStridedWriteCost;
  if (tiling.shape == TileShape::kStrip) return kStripWriteCost;
  if (written.pixels() * convolution.gaps.spread() % kSectorPixels == 0) return kPlaneWriteCost;
  return kPlaneWriteCost +
         kRaggedPixels / double(std::clamp<int64_t>(written.pixels(), kBlock / 2, tiling.tiles.pixels));
}

}  // namespace

// The constants are fitted together to timings on an H100, so none alone is a measurement of the card.
double estimate(const Tiling& tiling, const Convolution& convolution, const DeviceFacts& device) {
  constexpr double kCycleScale = 1.09;  // of the model's cycles to the card's
  // From L2 into one multiprocessor, when all are loading: by TMA, and by 16 or 8 bytes of a plane.
  constexpr double kBytesPerCycle = 49.1, kOctetBytesPerCycle = 38.4, kQuadBytesPerCycle = 24.5,
                   kFilterBytesPerCycle = 54.1;
  // A box whose rows end past the last channel or start off a sector loads more slowly.
  constexpr double kLeastBox = 0.25, kOverhang = 0.45, kUnalignedRows = 0.1, kSplitSectors = 0.3, kSplitLines = 0.03;
  constexpr double kUnalignedFilter = 1.3, kLastFilterTile = 0.3;
  constexpr double kStepCycles = 24.5, kPatchCycles = 207, kRunStepCycles = 148, kTileCycles = 170,
                   kLeastStepCycles = 304, kStoreShare = 0.265, kTailShare = 0.0369, kAddedTailShare = 0.854;
  // Few slots hold patches with a halo, which may not hide a load's latency.
  constexpr double kHaloLatency = 1030, kHaloMicroseconds = 0.463;
  // The same holds beside a large resident filter. A load takes longer if it is the first of its bytes, or for a pair.
  constexpr double kRunLatency = 900, kFirstLoadLatency = 700, kPairLatency = 400;
  // The costs in memory of a byte that is written with the rest of its sector, or apart from it.
  constexpr double kReadCost = 0.944, kWriteCost = 0.996, kSplitWriteCost = 1.2, kOperandCost = 0.999;
  constexpr double kOverlap = 0.292, kLoadOverlap = 0.243, kStartMicroseconds = 2.7, kTrimmedShare = 0.304;
  const TileSize size = kDataTiles[tiling.size];
  const int64_t channels = convolution.group_channels;
  const double channel_blocks = double(ceil_div(channels, kBlock));
  const double waves = double(ceil_div(tiling.items, tiling.blocks));
  const double kept = tiling.trims && waves > 1 ? 1 - kTrimmedShare * (1 - convolution.useful_taps) : 1;
  const double steps = double(convolution.taps) * channel_blocks * kept;
  const double patches = tiling.shape == TileShape::kRun
                             ? steps
                             : channel_blocks * convolution.phases * double(convolution.filter.dims[kD]);
  const int grain = channel_grain(tiling, convolution);
  const double depth_share = box_share(channels, grain, kLeastBox, kOverhang);
  auto slowness = [&](const Tensor& tensor, double weight) {
    return 1 + weight * misalignment(round_up(tensor.dims[kC], kOctet), kSplitLines, kUnalignedRows, kSplitSectors);
  };
  const double patch_rate = tiling.plane_vector == 8 ? kOctetBytesPerCycle
                            : tiling.plane_vector == 4
                                ? kQuadBytesPerCycle
                                : kBytesPerCycle / (depth_share * slowness(convolution.input, 1));
  const double filter_rate = kFilterBytesPerCycle / (depth_share * slowness(convolution.filter, kUnalignedFilter));
  // The last tile loads fewer filters, but the blocks that have the others finish no sooner.
  const double most_filters = double(std::min<int64_t>(size.filters, convolution.group_filters));
  const double filters =
      most_filters - kLastFilterTile * (most_filters - double(convolution.group_filters) / double(tiling.filter_tiles));
  // What is left of a load that a pair shares, and what it costs that each block waits for the other.
  constexpr double kSharedPatches = 0.709, kSharedFilters = 1.1, kSharedHaloFilters = 0.874;
  constexpr double kPairStepCycles = 0.343, kPairTileCycles = 3.99, kPairMicroseconds = 0.129, kFloatCycles = 0.942;
  const bool halo = tiling.shape != TileShape::kRun, is_pair = tiling.shared != Shared::kNothing;
  const bool shares_filters = tiling.shared == Shared::kFilters;
  // Where the filter is far the larger operand, its loads set the pace, unless its copy has just left it in L2.
  const bool gains_on_patches = is_pair && !shares_filters &&
                                (tiling.filter.staged || convolution.filter.bytes() < 4 * convolution.input.bytes());
  const double patch_share = gains_on_patches ? kSharedPatches : 1;
  const double filter_share = tiling.resident   ? 1 / waves
                              : !shares_filters ? 1
                              : halo            ? kSharedHaloFilters
                                                : kSharedFilters;
  // On floats, and behind a copy into channels last, a step of a run depends more on its patch. A stream slows all
  // loads.
  constexpr double kCopiedPatches = 1.45, kCopiedStepCycles = 25, kPlaneStepCycles = 718, kStreamedLoads = 1.21;
  constexpr double kFloatFilters = 0.882;
  const bool is_copied = tiling.input.is_transposed() && !tiling.input.streamed();
  const double load =
      (tiling.input.streamed() ? kStreamedLoads : 1) *
      ((is_copied || convolution.is_float ? kCopiedPatches : 1) * patch_share * patches * tiling.patch_bytes /
           patch_rate +
       (convolution.is_float ? kFloatFilters : 1) * filter_share * steps * filters * kRowBytes / filter_rate);
  const double filled = double(round_up(channels, grain)) / (kBlock * channel_blocks);
  constexpr double kTransformCycles = 3.94, kSmoothTransformCycles = 9, kGateCycles = 2;  // for each pixel of a patch
  const double transform = !convolution.input_parts                                          ? 0
                           : convolution.gates()                                             ? kGateCycles
                           : convolution.input_parts->input_activation.is_piecewise_linear() ? kTransformCycles
                                                                                             : kSmoothTransformCycles;
  constexpr double kCarryCycles = 25;  // what carrying fp8 sums adds to a step over a halo
  const double run_step_cycles = is_copied                 ? kCopiedStepCycles
                                 : tiling.plane_vector > 0 ? kPlaneStepCycles
                                 : convolution.is_float    ? 0
                                                           : kRunStepCycles;
  const double products = steps * ((filled * size.filters / 32.0 + transform) * size.pixels + kStepCycles) +
                          patches * (halo ? kPatchCycles : run_step_cycles) +
                          (halo && convolution.carries ? steps * kCarryCycles : 0);
  const double first_loads = 1 / std::sqrt(double(convolution.taps * tiling.filter_tiles));
  const double run_latency = kRunLatency + kFirstLoadLatency * first_loads + (is_pair ? kPairLatency : 0);
  const double waits =
      halo ? patches * std::max(kHaloLatency / (tiling.patch_slots - 1), padding_cycles(tiling, convolution))
           : steps * std::max(run_latency / (tiling.patch_slots - 1), run_padding_cycles(tiling, convolution));
  const double multiply = overlapped(std::max(products, waits), load, kLoadOverlap) + kTileCycles * convolution.phases +
                          (is_pair ? kPairStepCycles * steps + kPairTileCycles : 0);

  const Destination destination = destination_of(convolution, tiling.shape, convolution.pools);
  const int columns = convolution.pools ? size.pixels / 4 : size.pixels;
  const bool in_chunks = !convolution.is_8_bit && !convolution.is_float &&
                         stores_chunks(tiling, convolution, convolution.epilogue.activation());
  const Additions more =
      convolution.is_8_bit ? eight_bit_cycles(convolution)
      : in_chunks          ? loop_cycles(tiling, convolution)
                  : unrolled_cycles(convolution.epilogue, !destination.along_rows && destination.vector == kOctet);
  // The loop over chunks leaves out a block of filters that does not exist.
  const double blocks = in_chunks ? double(ceil_div(convolution.group_filters, kBlock)) / double(tiling.filter_tiles)
                                  : double(size.filters) / kBlock;
  const double added = more.box * columns / kBlock * blocks + more.tile;
  const double store =
      added +
      (in_chunks ? 0 : store_cycles(tiling, convolution, destination) * columns / kBlock * size.filters / kBlock);
  // Each consumer multiplies and stores in turn, and only one multiplies at a time.
  const double stores = store * convolution.phases, tiles = waves * convolution.phases;
  const bool into_planes = !destination.along_rows && !convolution.is_float && !convolution.is_8_bit;
  constexpr double kOnlyStoreShare = 0.742;  // what shows of a store into planes that is its block's only one
  const double tail_share = into_planes && tiles == 1 ? kOnlyStoreShare : kTailShare;
  const double cycles = waves * std::max({multiply, (multiply + stores) / 2, kLeastStepCycles * steps}) +
                        store * (tail_share + kStoreShare * (tiles - 1)) + kAddedTailShare * added + more.start;
  const Tensor& written = convolution.pools ? convolution.pooled : convolution.output;
  const bool splits_writes = convolution.group_filters % (kBlock / 2) != 0;
  const double write_cost = destination.along_rows ? (splits_writes ? kSplitWriteCost : kWriteCost)
                                                   : plane_write_cost(tiling, convolution, written);
  const double traffic = kReadCost * double(convolution.input.bytes() + convolution.filter.bytes()) +
                         write_cost * convolution.gaps.spread() * double(written.bytes()) +
                         kOperandCost * operand_bytes(convolution);
  // select adds the time of a residual's bytes, which hides behind a long reduction.
  const double residual = in_chunks && convolution.epilogue.has_residual ? double(convolution.output.bytes()) : 0;
  const bool combines = convolution.fusion && convolution.fusion->norm;
  const double combine =
      combines ? Partials::microseconds(device, part_count(tiling, convolution), convolution.output.dims[kC]) : 0;
  // Writes into planes hide well behind the products, but for those of the last wave.
  constexpr double kPlaneOverlap = 0.126, kLastWrites = 0.595;
  const double last_writes =
      into_planes ? kLastWrites * write_cost * double(written.bytes()) / waves / device.bytes_per_us : 0;
  // Backward-data into channels that fill no vectors takes longer than its terms say.
  constexpr double kRaggedGradient = 1.3;
  const bool is_ragged_gradient =
      convolution.backward && !halo && destination.along_rows && convolution.output.dims[kC] % kOctet != 0;
  const double cycle_share = convolution.is_float ? kFloatCycles : is_ragged_gradient ? kRaggedGradient : 1;
  return kStartMicroseconds + last_writes + combine + (halo ? kHaloMicroseconds : 0) +
         (is_pair ? kPairMicroseconds : 0) +
         with_staging(device, tiling.input, tiling.filter,
                      roofline(device, cycle_share * cycles / kCycleScale, traffic + kOperandCost * residual,
                               into_planes ? kPlaneOverlap : kOverlap) -
                          residual / device.bytes_per_us,
                      double(written.bytes()) * convolution.gaps.spread(), waves);
}

}  // namespace convprim::wgmma_shared
