#include "direct/depthwise/model.h"

#include <algorithm>
#include <cmath>

namespace convprim::depthwise {

namespace {

// Fitted to timings on an H100. The instructions of a warp, for each of these:
constexpr float kItemInstructions = 315, kOutputInstructions = 139, kSegmentInstructions = 238,
                kProductInstructions = 4.95, kCopyInstructions = 30.1, kFoldInstructions = 121, kTileInstructions = 460;
constexpr float kWarpInstructions = 105, kPlaceInstructions = 599, kWeightInstructions = 608, kSumInstructions = 0.218;
// Cycles for which the schedulers, the tensor cores and the banks of shared memory are busy:
constexpr float kIssueCycles = 0.463, kProductCycles = 1.45, kScalarBanks = 0.16, kMatrixBanks = 1.5, kCopyBanks = 10.1,
                kLineBanks = 3.41;
// Memory: a halo is mostly in L2, and each contiguous run wastes some bytes.
constexpr float kMemoryCycles = 1.18, kHaloShare = 0.0731, kReadRunBytes = 15.3, kWrittenRunBytes = 22.7,
                kPartialTraffic = 5.44;
// Cycles for which a block that is alone waits:
constexpr float kInstructionLatency = 0.909, kCopyLatency = 2.72, kSetUpLatency = 1.13, kTileLatency = 515,
                kLoadLatency = 1090, kRingLatency = 4530, kBlockLatency = 4940, kTailShare = 0.253;
constexpr float kStartMicroseconds = 1.68, kSumMicroseconds = 0.731;

}  // namespace

Model::Model(const Shape& shape, const DeviceFacts& device, float shared_overhead)
    : shape_(shape), device_(device), shared_overhead_(shared_overhead) {
  const bool reduces = shape.is_backward_filter();
  const AxisTerms& list = shape.axes[shape.slide - kD];
  const auto segments = float(shape.segment_count()), strip = float(shape.strip), phases = float(shape.phase_count());
  float taps = 0;
  for (int i = 0; i < list.count(); ++i) taps += float(list.terms[i].taps);
  taps *= segments / float(list.count());
  if (reduces && shape.core == Core::kScalar) taps = segments * float(std::max(shape.longest_segment() | 1, 3));
  const float rows = taps + segments * (strip - 1);
  if (shape.core == Core::kScalar) {
    item_ = {kItemInstructions + phases * 2 * strip + segments * kSegmentInstructions +
                 rows * (shape.bytes == 2 ? 2 : 1) + taps * strip,
             (rows + segments * 2 + phases * strip) * kScalarBanks, 0};
  } else {
    const bool is_diagonal = shape.core == Core::kDiagonal;
    const float products = strip * (is_diagonal ? (taps + segments) / 2 : taps);
    const float outputs = reduces ? segments : phases;
    item_ = {
        kItemInstructions + outputs * kOutputInstructions * (reduces ? 1 : 2) + segments * kSegmentInstructions +
            2 * taps + rows + products * kProductInstructions,
        (rows * (is_diagonal ? 2 : 4) + outputs * 2 * strip + (is_diagonal ? 4 * segments : 2 * taps)) * kMatrixBanks,
        products * kProductCycles};
  }
  weight_pitch_ = reduces ? 0 : weight_pitch(shape);
  most_warps_ = shape.core == Core::kScalar     ? (!reduces                                           ? 32
                                                   : shape.bytes == 4 && shape.longest_segment() <= 5 ? 28
                                                                                                      : 20)
                : !reduces                      ? 24
                : shape.core == Core::kDiagonal ? 20
                                                : 16;
  bytes_per_cycle_ = float(device.bytes_per_us / device.cycles_per_us / device.multiprocessors);
  least_bytes_ = float(shape.problem.bytes());
}

TileCost Model::cost(const Tiling& tiling) const {
  const Shape& shape = shape_;
  const bool reduces = shape.is_backward_filter(), is_scalar = shape.core == Core::kScalar;
  const auto bytes = float(shape.bytes);
  float tiles = 1, in_shared = bytes, out_shared = bytes, in_bytes = bytes, out_bytes = bytes, in_run = 0, out_run = 0;
  float reach = 0;
  bool runs_on = true;
  for (const int dim : shape.order) {
    const Extent& extent = shape.extents[dim];
    const int units = tiling.units[dim], in = extent.in_extent(units), out = units * extent.out_unit;
    const bool is_whole = units == extent.units;
    tiles *= std::ceil(float(extent.units) / float(units));
    in_shared *= float(is_whole ? std::min(in, std::max(in - extent.lead, extent.in_size + extent.lead)) : in),
        out_shared *= float(out);
    in_bytes *= float(std::min(in, extent.in_size)), out_bytes *= float(std::min(out, extent.out_size));
    reach += float(in - 1) * float(shape.in.strides[dim]) + float(out - 1) * float(shape.out.strides[dim]);
    if (runs_on) {
      in_run = in_bytes;
      out_run = out_bytes;
    }
    runs_on = runs_on && is_whole;
  }
  if (shape.core == Core::kDiagonal) {
    const float padding = float(tiling.units[kC] | 1) / float(tiling.units[kC]);
    in_shared *= padding;
    out_shared *= padding;
  }
  if (in_shared + out_shared > float(device_.shared_bytes) / 2 || tiles > 1e9F || reach * bytes > 1e9F) return {};
  Crew crew;
  crew.threads = tiling.threads;
  if (reduces) crew = crew_of(shape, tiling);
  if (crew.sharers == 0) return {};

  TileCost cost;
  cost.fits = true;
  cost.channel_tiles = ceil_div(shape.extents[kC].units, tiling.units[kC]);
  cost.pixel_tiles = 1;
  for (const int dim : {kN, kD, kH, kW}) cost.pixel_tiles *= ceil_div(shape.extents[dim].units, tiling.units[dim]);
  cost.batches = crew.batches;
  cost.warps = crew.threads / kWarp;
  const auto warps = float(cost.warps), units = float(unit_count(shape, tiling)),
             strips = float(strip_count(shape, tiling));
  const float places = is_scalar && !reduces ? units * strips : units + strips;
  const float weight_bytes = units * float(weight_pitch_);
  cost.stage_bytes = int(in_shared + (reduces ? out_shared : 0));
  cost.other_bytes = int((reduces ? 0 : out_shared) + weight_bytes + places * kPlaceBytes) +
                     2 * crew.threads * kStartBytes + (shape.core == Core::kDiagonal ? crew.sums_bytes : 0);
  cost.final_bytes = crew.sums_bytes;

  // The items of work for the warps, and how many the busiest takes.
  float items = is_scalar ? std::ceil(units * strips / kWarp) : units * std::ceil(strips / kGroupStrips);
  float rounds = std::ceil(items / warps);
  if (reduces && is_scalar) {
    rounds = std::ceil(strips / float(crew.sharers));
    items = rounds * std::ceil(units * float(crew.sharers) / kWarp);
  } else if (reduces) {
    const auto segments = float(crew.batch_segments);
    const float groups = std::ceil(strips / kGroupStrips);
    rounds = (shape.core == Core::kDiagonal ? std::ceil(units * segments / warps) * groups
                                            : std::ceil(groups / float(crew.sharers))) /
             segments;
  }
  const float share = 1 / float(crew.batches);
  const float folds =
      reduces && !is_scalar
          ? kFoldInstructions * (shape.core == Core::kDiagonal ? units * float(crew.batch_segments) : warps)
          : 0;
  const float in_copies = in_bytes / (float(shape.in_chunk) * bytes * kWarp),
              out_copies = out_bytes / (float(shape.pools ? 4 : shape.out_chunk) * bytes * kWarp);
  const float copies = (in_copies + out_copies) * kCopyInstructions;
  const float work = items * share;
  cost.issue = (work * item_.issue + folds + copies + warps * kTileInstructions) / 4 * kIssueCycles;
  cost.banks = work * item_.banks + (in_copies + out_copies) * kCopyBanks + (in_bytes + out_bytes) / 128 * kLineBanks;
  cost.tensor = work * item_.tensor;
  const float requested = in_bytes * (1 + kReadRunBytes / in_run) + out_bytes * (1 + kWrittenRunBytes / out_run),
              unique = least_bytes_ / tiles;
  cost.memory = kMemoryCycles *
                (unique * share + kHaloShare * std::max(in_bytes + out_bytes - unique * share, 0.F) +
                 (requested - in_bytes - out_bytes)) /
                bytes_per_cycle_;
  cost.chain =
      kInstructionLatency * rounds * share * item_.issue + kCopyLatency * (folds + copies) / warps + kTileLatency;
  cost.setup = warps * kWarpInstructions +
               (weight_bytes / 16 * kWeightInstructions + places * kPlaceInstructions) / kWarp +
               float(crew.sums_bytes) * kSumInstructions / 16;
  return cost;
}

int Model::resident(const TileCost& cost, int stages) const {
  const float bytes = std::ceil(shared_overhead_ * float(cost.shared_bytes(stages)));
  if (bytes > float(device_.shared_bytes) * 3 / 4) return 0;
  return std::min(room_for_blocks(device_, round_up(int(bytes), kSharedGrain)), most_warps_ / cost.warps);
}

float Model::microseconds(const TileCost& cost, int stages, int splits) const {
  const float blocks = float(cost.channel_tiles) * float(cost.batches) * float(splits),
              tiles = float(cost.pixel_tiles) / float(splits);
  const float mean = blocks / float(device_.multiprocessors), most = std::ceil(mean),
              waves = std::ceil(most / float(resident(cost, stages)));
  const float wait =
      stages == 1 ? kLoadLatency : std::max(kRingLatency - cost.chain * float(stages - 1), 0.F) / float(stages);
  const float alone =
      std::ceil(tiles) * (cost.chain + wait) + kBlockLatency + kSetUpLatency * cost.setup / float(cost.warps);
  const float limits[] = {most * (tiles * cost.issue + cost.setup / 4), most * tiles * cost.banks,
                          most * tiles * cost.tensor, mean * tiles * cost.memory, waves * alone};
  float sum = 0;
  for (const float limit : limits) sum += (limit * limit) * (limit * limit);
  const float cycles = std::sqrt(std::sqrt(sum)) + kTailShare * cost.chain;
  const float partial = shape_.is_backward_filter() && splits > 1
                            ? kSumMicroseconds + kPartialTraffic * 8 * float(splits) *
                                                     float(shape_.problem.w.elements()) / float(device_.bytes_per_us)
                            : 0;
  return cycles / float(device_.cycles_per_us) + kStartMicroseconds + partial;
}

}  // namespace convprim::depthwise
