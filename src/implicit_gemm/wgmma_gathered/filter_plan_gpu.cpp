// Plans the backward-filter pass on float data: one plan per tile shape.
#include <cmath>
#include <limits>
#include <optional>

#include "core/keep_better.h"
#include "core/subsample.h"
#include "gpu/cost.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_gathered/filter_kernel.h"
#include "implicit_gemm/wgmma_gathered/solvers.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kLeastSlots = 3, kMostWaves = 4;
constexpr double kScatterRate = 50000;          // lone floats that reach memory in a microsecond
constexpr size_t kMostPartialBytes = 60 << 20;  // unless one result is larger

// Measured on an H100. A request is TMA's for a line, or any part of one.
constexpr double kStartMicroseconds = 1.72, kTileCycles = 1880, kSumCycles = 0.199, kStageCycles = 31.3;
constexpr double kRequestCycles = 2.66, kRequestOverlap = 0.204, kMemoryOverlap = 0.314;
constexpr double kRaggedStages = 0.5;  // more for each image, whose last boxes reach past its end
constexpr double kConflictCycles = 0.147, kSingleChannelConflictCycles = 0.06;
constexpr double kTransposePasses = 3;  // over dw, that adding partial results of another layout takes more

struct Candidate {
  FilterPlan plan{};
  bool is_pointwise = false;
  bool is_swapped = false;  // dy gives the rows and x the columns, which a pointwise layer allows
  bool follows_dw = false;  // a unit is one channel, so that the rows lie as in a channels-first dw
  bool writes_partials = false;
  size_t partials_offset = 0, workspace = 0, least_workspace = 0;
  double microseconds = std::numeric_limits<double>::infinity();
};

Planes place(const Tensor& tensor, int64_t groups, bool in_place, bool joins_images) {
  if (joins_images) return {tensor, groups, tensor.pixels(), true};
  return {tensor, groups, in_place ? 0 : round_up(tensor.pixels(), kVectorFloats)};
}

// Says where the operands are read, and how pixels are cut into stages. Joined images leave no ragged stages.
Candidate place_operands(const Request& request, bool joins_images) {
  const Problem& problem = request.problem;
  Tensor x = problem.x;
  Axis axes[kSpatialRank] = {problem.axes[0], problem.axes[1], problem.axes[2]};
  const bool x_in_place = !subsample(x, axes) && lies_in_planes(x, request.alignment.x);
  Candidate candidate;
  FilterPlan& plan = candidate.plan;
  plan.gathered = place(x, problem.groups, x_in_place, joins_images);
  plan.streamed = place(problem.y, problem.groups, lies_in_planes(problem.y, request.alignment.y), joins_images);
  candidate.is_pointwise = axes[0].is_pointwise() && axes[1].is_pointwise() && axes[2].is_pointwise();
  // The columns pass through more shared memory than the rows, so they go to the narrower tensor.
  candidate.is_swapped = candidate.is_pointwise && problem.group_channels() < problem.group_filters();
  if (candidate.is_swapped) std::swap(plan.gathered, plan.streamed);
  WorkspaceLayout layout;
  for (Planes* planes : {&plan.gathered, &plan.streamed}) planes->offset = layout.add(planes->copy_bytes());
  candidate.partials_offset = candidate.least_workspace = layout.bytes();

  FilterGeometry& geometry = plan.geometry;
  geometry.map = PixelMap(axes, joins_images ? problem.batch() : 1);
  for (int a = 0; a < kSpatialRank; ++a) {
    geometry.taps[a] = {int(axes[a].taps), int(axes[a].pad)};
    geometry.tap_digits[a] = Divisor(axes[a].taps);
  }
  geometry.image_pixels = geometry.map.pixels;
  geometry.image_stages = Divisor(ceil_div(geometry.image_pixels, kStagePixels));
  geometry.stages = geometry.image_stages.value * int(joins_images ? 1 : problem.batch());
  geometry.channels = int(plan.gathered.tensor.dims[kC] / problem.groups);
  geometry.columns = int(plan.streamed.tensor.dims[kC] / problem.groups);
  return candidate;
}

// Chooses the patches that take the fewest requests, and sizes the ring. Returns a stage's requests, if any fit.
std::optional<double> fit_patches(Candidate& candidate, const Request& request) {
  FilterPlan& plan = candidate.plan;
  const TileShape& shape = kFilterShapes[plan.shape];
  FilterGeometry& geometry = plan.geometry;
  const PixelMap& map = geometry.map;
  const bool joined = plan.gathered.joins_images;
  int64_t span = map.span(kStagePixels, joined) + 2 * map.slack(joined);
  if (!joined) span = std::min(span, map.image_span());
  // A box starts on 16 bytes. The stage's lowest home and the tap's offset may each lie 3 positions beyond that.
  span += 2 * (kVectorFloats - 1);
  const int unit_channels = geometry.unit_channels = candidate.follows_dw ? 1 : 16 * shape.blocks;
  const int units = geometry.units = shape.rows() / unit_channels, header = kFilterHeaderBytes + shape.round_bytes();
  geometry.channel_blocks = Divisor(ceil_div(geometry.channels, unit_channels));
  std::optional<double> best;
  for (int a = kSpatialRank - 1, taps = 1; a >= 0 && span < kMostBoxSide - kVectorFloats; --a) {
    const int width = candidate.is_pointwise ? kRowFloats
                      : candidate.follows_dw ? round_up(int(span) + 1 + 8, kRowFloats) - 8
                                             : round_up(int(span) + 1 + 4, 8) - 4;
    const bool suits = !candidate.follows_dw || (taps == request.problem.taps() && width <= kMostBoxSide);
    const int patches = (units - 1 + taps - std::gcd(units, taps)) / taps + 1;
    const int slot_bytes = shape.products() * shape.columns * kRowBytes +
                           round_up(patches * unit_channels * width * int(sizeof(float)), kSwizzleBytes);
    const int slots = std::min((request.device.shared_bytes - header) / slot_bytes, kMostSlots);
    const double requests =
        patches * unit_channels * lines_of(width, candidate.is_pointwise ? plan.gathered.granule() : kVectorFloats) +
        std::min(shape.columns, geometry.columns) * lines_of(kStagePixels, plan.streamed.granule());
    if (suits && slots >= kLeastSlots && (!best || requests < *best)) {
      best = requests;
      geometry.patch_taps = Divisor(taps);
      geometry.patch_width = width;
      geometry.patches = patches;
      geometry.boxes = request.problem.taps() == 1 ? ceil_div(shape.rows(), kMostBoxSide)
                       : candidate.follows_dw      ? 1
                                                   : patches;
      geometry.slot_bytes = slot_bytes;
      geometry.slots = slots;
    }
    span += int64_t(geometry.taps[a].count - 1) * map.axes[a].tap_pitch();
    taps *= geometry.taps[a].count;
  }
  plan.shared_bytes = shape.place_store(geometry.store, kFilterHeaderBytes + geometry.slots * geometry.slot_bytes,
                                        request.device.shared_bytes);
  return best;
}

// Partial results keep a tile's rows contiguous.
Tensor partial_layout(const Tensor& w, const Candidate& candidate) {
  Tensor partial = w.packed(candidate.follows_dw ? Layout::kChannelsFirst : Layout::kChannelsLast);
  if (candidate.is_swapped) {
    partial.strides[kN] = 1;
    partial.strides[kC] = w.dims[kN];
  }
  return partial;
}

// Chooses the split of the reduction.
void schedule(Candidate& candidate, double requests, const Request& request) {
  const DeviceFacts& device = request.device;
  const Problem& problem = request.problem;
  FilterPlan& plan = candidate.plan;
  const TileShape& shape = kFilterShapes[plan.shape];
  FilterGeometry& geometry = plan.geometry;
  geometry.row_tiles = Divisor(ceil_div(geometry.channel_blocks.value * problem.taps(), geometry.units));
  geometry.column_tiles = Divisor(ceil_div(geometry.columns, shape.columns));
  const int64_t tiles = problem.groups * geometry.row_tiles.value * geometry.column_tiles.value;

  const int stride = std::min(geometry.map.axes[2].stride, 4);
  const double conflicts =
      candidate.follows_dw ? kSingleChannelConflictCycles * stride : kConflictCycles * (stride - 1);
  if (!plan.gathered.joins_images) requests *= 1 + kRaggedStages / geometry.image_stages.value;
  const double stage_cycles =
      overlapped(shape.product_cycles(conflicts) + kStageCycles, requests * kRequestCycles, kRequestOverlap);
  const double store_cycles = kTileCycles + shape.rows() * shape.columns * kSumCycles;
  const double prepare =
      kStartMicroseconds + plan.gathered.copy_microseconds(device) + plan.streamed.copy_microseconds(device);
  const auto traffic = double(plan.gathered.tensor.bytes() + plan.streamed.tensor.bytes());
  const int row_dim = candidate.is_swapped ? kN : kC, column_dim = candidate.is_swapped ? kC : kN;
  const bool scatters = !candidate.follows_dw && problem.w.strides[row_dim] != 1 && problem.w.strides[column_dim] != 1;
  const double transposing = scatters ? kTransposePasses * double(problem.w.bytes()) / device.bytes_per_us : 0;

  int best_splits = 1;
  const int64_t multiprocessors = device.multiprocessors;
  const size_t room = request.workspace_limit - std::min(request.workspace_limit, candidate.partials_offset);
  const size_t ample = std::max(kMostPartialBytes, problem.w.bytes());
  const int64_t least = shape.least_splits(int64_t(geometry.stages) * kStagePixels);
  if (least > int64_t(ample / problem.w.bytes())) return;
  const auto most = int64_t(std::min(room, ample) / problem.w.bytes());
  if (least > 1) candidate.least_workspace = candidate.partials_offset + partial_sums_bytes(problem.w, int(least));
  // With no waves, dw is written directly.
  for (int waves = least > 1 ? 1 : 0; waves <= (most > 0 || least > 1 ? kMostWaves : 0); ++waves) {
    const int splits =
        int(std::max(std::min({waves * multiprocessors / tiles, most, int64_t(geometry.stages)}), least));
    const double cycles = double(ceil_div(tiles * splits, multiprocessors)) *
                          (ceil_div(geometry.stages, splits) * stage_cycles + store_cycles);
    const double finish = waves > 0  ? partial_sums_microseconds(device, problem.w, splits) + transposing
                          : scatters ? double(problem.w.elements()) / kScatterRate
                                     : 0;
    const double microseconds = prepare + roofline(device, cycles, traffic, kMemoryOverlap) + finish;
    if (microseconds >= candidate.microseconds) continue;
    candidate.microseconds = microseconds;
    candidate.writes_partials = waves > 0;
    best_splits = splits;
  }
  candidate.workspace =
      candidate.partials_offset + (candidate.writes_partials ? partial_sums_bytes(problem.w, best_splits) : 0);
  geometry.splits = Divisor(best_splits);
  geometry.tiles = int(tiles * best_splits);
  plan.blocks = std::min(geometry.tiles, device.multiprocessors);
  const Tensor written = candidate.writes_partials ? partial_layout(problem.w, candidate) : problem.w;
  geometry.group_stride = int(problem.groups > 1 ? problem.group_filters() * written.strides[kN] : 0);
  geometry.channel_stride = int(written.strides[row_dim]);
  geometry.store.column_stride = int(written.strides[column_dim]);
  const bool aligned = candidate.writes_partials || request.alignment.w == kVectorBytes;
  if (geometry.store.column_stride == 1) {
    geometry.store.order = aligned && has_vectors(written, column_dim, geometry.columns) ? StoreOrder::kColumnVectors
                                                                                         : StoreOrder::kColumns;
  } else {
    const bool vectors = candidate.follows_dw
                             ? written.pixel_stride() == 1 && written.strides[kC] == problem.taps() &&
                                   (written.strides[kN] | geometry.channels * problem.taps()) % kVectorFloats == 0
                             : has_vectors(written, row_dim, geometry.channels);
    geometry.store.order = aligned && vectors ? StoreOrder::kRowVectors : StoreOrder::kRows;
  }
  geometry.tap_stride = int(written.pixel_stride());
  geometry.split_stride = int(written.elements());
}

void run(const Candidate& candidate, const Problem& problem, const Buffers& buffers, Context& context) {
  const Tensor& w = problem.w;
  const PlainSum plain = PlainSum(problem).on(buffers);
  const FilterPlan& plan = candidate.plan;
  const bool swapped = candidate.is_swapped;
  const float* gathered = prepare_planes(context, plan.gathered, swapped ? buffers.y : buffers.x, buffers.workspace);
  const float* streamed = prepare_planes(context, plan.streamed, swapped ? buffers.x : buffers.y, buffers.workspace);
  const SplitK split(w, partial_layout(w, candidate), plan.geometry.splits.value, candidate.writes_partials);
  split.run(context, {buffers.w, buffers.epilogue, plain}, buffers.workspace + candidate.partials_offset,
            [&](const SumTarget& target) {
              multiply_filter(context, plan, gathered, streamed, static_cast<float*>(target.data),
                              target.epilogue.as<float>(), target.plain);
            });
}

Refusal plan_filter_pass(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (const Refusal refusal = refuse_float_gemm(request)) return refusal;
  if (problem.axes[0].taps + problem.axes[1].taps + problem.axes[2].taps > kMostFilterTaps)
    return "needs filter sides that add up to at most 22";

  std::vector<Candidate> operands{place_operands(request, true), place_operands(request, false)};
  if (problem.taps() > 1 && problem.w.nearest_layout() == Layout::kChannelsFirst) {
    operands.insert(operands.end(), {operands[0], operands[1]});
    operands[2].follows_dw = operands[3].follows_dw = true;
  }
  const size_t offered = plans.size();
  for (int shape = 0; shape < int(std::size(kFilterShapes)); ++shape) {
    if (kFilterShapes[shape].is_split != (problem.math == Math::kDefault)) continue;
    std::optional<Candidate> best;
    for (Candidate candidate : operands) {
      if (candidate.follows_dw && kFilterShapes[shape].columns < kLeastColumnsForSingleChannels) continue;
      candidate.plan.shape = shape;
      const std::optional<double> requests = fit_patches(candidate, request);
      if (!requests) continue;
      schedule(candidate, *requests, request);
      keep_better(best, candidate, request.workspace_limit);
    }
    if (!best) continue;
    plans.push_back({name_of(kFilterShapes[shape]), best->microseconds, best->workspace, best->least_workspace,
                     [candidate = *best, problem](const Buffers& buffers, Context& context) {
                       run(candidate, problem, buffers, context);
                     }});
  }
  return plans.size() > offered ? nullptr : "needs a stage's input to fit in shared memory, and shorter sums";
}

const Registration kRegistration({"implicit_gemm.float_filter", Algorithm::kImplicitGemm, Processor::kGpu,
                                  plan_filter_pass, kFilterPass | kNeeds});

}  // namespace
}  // namespace convprim::wgmma_gathered
