// Plans the forward and backward-data passes on float data: one plan per tile shape.
#include <cmath>
#include <limits>
#include <optional>

#include "core/keep_better.h"
#include "core/phases.h"
#include "core/subsample.h"
#include "gpu/cost.h"
#include "gpu/derived_filter.h"
#include "gpu/split_k.h"
#include "implicit_gemm/wgmma_gathered/forward.h"
#include "implicit_gemm/wgmma_gathered/solvers.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kLeastSlots = 3, kWantedSlots = 5;  // of the filter ring
constexpr int kStagesAhead = 4;                   // that the rings get before the store buffers get more than one round

// Measured on an H100. A request is TMA's for a line of a patch, or any part of one.
constexpr double kStartMicroseconds = 1.42, kTileCycles = 1400, kSumCycles = 0.15, kStageCycles = 65.3;
constexpr double kRequestCycles = 2.55, kFilterLineCycles = 0.15, kConflictCycles = 0.0574;
constexpr double kRequestOverlap = 0.339, kMemoryOverlap = 0.24, kStallShare = 0.1;
constexpr double kShallowRequests = 1.34;  // where a TF32 stage has half the depth, and so hides less of their latency
constexpr double kSplitMicroseconds = 1.28, kInterleaveMicroseconds = 0.349;
// Of the time that the bytes take.
constexpr double kTrafficShare = 0.924, kInterleaveShare = 1.28, kPackShare = 1.03, kPartialShare = 1.12;

// Numbers the input's positions, where it lies or in a copy. Homes never fall from one image to the next.
DataPlan place_input(Forward forward, int64_t groups, ChunkForm form, bool copies) {
  if (copies) subsample(forward.input, forward.axes);
  DataPlan plan{
      0, forward.geometry, {form == ChunkForm::kPlanes ? forward.input : in_fours(forward.input), groups}, {}, 0, 0};
  DataGeometry& geometry = plan.geometry;
  if (Axis& rows = forward.axes[1]; forward.pools) {
    geometry.pair_step = int(rows.stride);
    rows.stride *= 2;
    rows.output /= 2;
  }
  PixelMap& map = geometry.map = PixelMap(forward.axes, forward.input.dims[kN]);
  geometry.form = form;
  geometry.plane = map.image_pitch;
  if (form == ChunkForm::kCombs) map.image_pitch += kVectorFloats - 1;
  if (forward.input.dims[kN] > 1) map.image_pitch = int(std::max<int64_t>(map.image_pitch, map.image_span()));
  if (copies) {
    plan.input.image_pitch = map.image_pitch;
    plan.input.joins_images = true;
  } else {
    map.image_pitch = round_up(map.image_pitch, kSegment);
  }
  geometry.image_segments = Divisor(copies ? std::numeric_limits<int>::max() : map.image_pitch / kSegment);
  geometry.slack = int(map.slack(false));
  return plan;
}

// Sizes the segments for a tile's shape. Says whether all homes lie within whole images, if that is what they are.
bool size_segments(DataPlan& plan) {
  const int depth = kDataShapes[plan.shape].depth;
  DataGeometry& geometry = plan.geometry;
  geometry.segment = Divisor(kSegment);
  geometry.segment_bytes = geometry.loaded_bytes = depth * kRowBytes;
  if (geometry.form != ChunkForm::kImages) return true;
  // Padding reads a row of the zeros from where any plane would start.
  const int positions = round_up((depth - 1) * geometry.plane + std::max(geometry.plane, kRowFloats), kRowFloats);
  geometry.segment = Divisor(geometry.map.image_pitch = positions);
  geometry.image_segments = Divisor(1);
  geometry.slack = 0;
  geometry.segment_bytes = positions * int(sizeof(float));
  geometry.loaded_bytes = depth * geometry.plane * int(sizeof(float));
  return geometry.map.image_span() < positions && plan.input.tensor.dims[kN] * positions < 1 << 28;
}

// Chooses the patch that moves the fewest bytes, and shares out the memory. Returns segments per stage, if any fits.
std::optional<double> fit_patch(DataPlan& plan, const Forward& forward, const DeviceFacts& device) {
  const TileShape& shape = kDataShapes[plan.shape];
  DataGeometry& geometry = plan.geometry;
  if (!size_segments(plan)) return {};
  const bool whole = geometry.form == ChunkForm::kImages;
  const int segment_bytes = geometry.segment_bytes,
            stage_bytes = shape.columns * shape.depth * shape.products() * int(sizeof(float));
  const int header = data_header_bytes(shape.rows()) + segment_bytes;  // one segment holds zeros
  const int room = device.shared_bytes - header - shape.round_bytes() - (whole ? kSwizzleBytes : 0);
  const int64_t images = ceil_div(shape.rows() - 1, geometry.map.pixels / forward.input.dims[kN]) + 1;
  int64_t span = geometry.map.span(geometry.tile_pixels(shape.rows()), forward.input.dims[kN] > 1) +
                 2 * int64_t(geometry.slack) + geometry.pair_distance();
  int64_t taps = 1;
  std::optional<double> best;
  for (int axes = 0; axes < kSpatialRank; ++axes) {
    const int64_t segments = whole ? images : ceil_div(span, kSegment) + 1, bytes = segments * segment_bytes;
    const double traffic = double(segments) / double(taps);
    if (2 * bytes + int64_t(best ? kLeastSlots + 1 : kLeastSlots) * stage_bytes <= room && (!best || traffic < *best)) {
      best = traffic;
      geometry.patch_axes = axes;
      geometry.patch_segments = int(segments);
      // What the rings can spare goes to the store buffers.
      const int least = std::max(2, ceil_div(kStagesAhead, int(taps))) * int(bytes) + kStagesAhead * stage_bytes;
      const int spare_rounds = std::clamp((room - least) / shape.round_bytes(), 0, shape.columns / kRoundColumns - 1);
      const int rings = room - spare_rounds * shape.round_bytes();
      // The two rings should reach equally many stages ahead.
      const int64_t balanced = rings / (bytes + std::min<int64_t>(taps, kWantedSlots) * stage_bytes);
      geometry.patch_slots = int(std::clamp<int64_t>(balanced, 2, kMostSlots));
      geometry.filter_slots = int(std::min<int64_t>((rings - geometry.patch_slots * bytes) / stage_bytes, kMostSlots));
    }
    const int a = kSpatialRank - 1 - axes;
    span += (forward.axes[a].taps - 1) * geometry.map.axes[a].tap_pitch();
    taps *= forward.axes[a].taps;
  }
  geometry.filter_offset =
      round_up(header + geometry.patch_slots * geometry.patch_segments * segment_bytes, kSwizzleBytes);
  plan.shared_bytes = shape.place_store(geometry.store, geometry.filter_offset + geometry.filter_slots * stage_bytes,
                                        device.shared_bytes);
  return best;
}

PackedFilter packed_filter(const Problem& problem, const Forward& forward, const TileShape& shape, ChunkForm form) {
  const Tensor& w = problem.w;
  const bool backward = problem.pass == Pass::kBackwardData, pairs = forward.phasing == Phasing::kPaired;
  const Axis& width = problem.axes[2];
  const int columns = int(backward ? problem.group_channels() : problem.group_filters()) * (pairs ? 2 : 1);
  const int channels = int(backward ? problem.group_filters() : problem.group_channels());
  return {int(problem.groups),
          columns,
          channels,
          int(pairs ? problem.taps() / width.taps * forward.axes[2].taps : problem.taps()),
          problem.group_filters() * w.strides[kN],
          w.strides[backward ? kC : kN],
          w.strides[backward ? kN : kC],
          w.pixel_stride(),
          shape.columns,
          ceil_div(columns, shape.columns),
          form == ChunkForm::kCombs ? 4 * ceil_div(channels, 4 * shape.depth) : ceil_div(channels, shape.depth),
          shape.depth,
          shape.depth * shape.products(),
          form,
          pairs ? int(width.taps) : 0,
          pairs ? int(width.pad % 2) : 0};
}

struct Candidate {
  DataPlan plan;
  PhaseLayout apart;
  DerivedFilter packed;
  size_t partials_offset = 0, workspace = 0, least_workspace = 0;
  double microseconds = std::numeric_limits<double>::infinity();
};

double stage_cycles(const DataPlan& plan, double segments) {
  const TileShape& shape = kDataShapes[plan.shape];
  const DataGeometry& geometry = plan.geometry;
  const bool whole = geometry.form == ChunkForm::kImages;
  const double requests = whole ? double(shape.depth) / 4 * lines_of(int64_t(4) * geometry.plane, kVectorFloats)
                                : shape.depth * lines_of(kSegment, plan.input.granule());
  // The quarters of a whole image's chunk share banks unless they are an odd multiple of eight words.
  const int ways = std::min(geometry.map.axes[2].stride + int(whole && shape.depth / 4 * geometry.plane % 16 != 8), 4);
  const double request_cycles = kRequestCycles * (shape.depth * shape.products() < kRowFloats ? kShallowRequests : 1);
  return overlapped(
      shape.product_cycles(kConflictCycles * (ways - 1)) + kStageCycles,
      segments * requests * request_cycles + kFilterLineCycles * shape.columns * plan.filter.row_floats / kLineFloats,
      kRequestOverlap);
}

double store_cycles(const DataPlan& plan, const Forward& forward, const EpilogueKind& epilogue) {
  // More for each sum that goes alone into a plane or into a pixel, and for each row of dx that spreading it writes.
  constexpr double kSinglePixelCycles = 0.0887, kSingleChannelCycles = 2.5, kSpreadCycles = 0.0674, kLateCycles = 4;
  constexpr double kSmoothCycles = 2.2;        // of one warpgroup, which waits for each value in turn
  constexpr double kSplitSectorCycles = 0.08;  // where the rows of dx, which are written apart, share sectors
  const TileShape& shape = kDataShapes[plan.shape];
  const Tensor& output = forward.output;
  const int rows = forward.spreads_rows ? 2 : 1;
  const double split_sectors = output.dims[kW] % 8 != 0 ? kSplitSectorCycles : 0;
  double more = 0;
  if (forward.phasing == Phasing::kSpread) {
    more = rows * (kSpreadCycles + 2 * split_sectors + (epilogue.is_empty() ? 0 : kLateCycles));
  } else if (forward.phasing == Phasing::kPaired) {
    more = split_sectors;
  } else if (output.nearest_layout() == Layout::kChannelsFirst) {
    more = output.pixels() % kVectorFloats != 0 && !forward.interleaves() ? kSinglePixelCycles : 0;
  } else if (!forward.pools && !has_vectors(output, kC, plan.filter.columns)) {
    more = kSingleChannelCycles * std::min(1.0, double(plan.filter.columns) / shape.columns);
  }
  if (epilogue.is_smooth()) more += kSmoothCycles / shape.consumers;
  return kTileCycles + shape.rows() * shape.columns * (kSumCycles + more);
}

// Chooses the split of the reduction and the order of the tiles.
Candidate schedule(DataPlan plan, double segments, const Forward& forward, const Request& request) {
  const DeviceFacts& device = request.device;
  const TileShape& shape = kDataShapes[plan.shape];
  const PackedFilter& filter = plan.filter = packed_filter(request.problem, forward, shape, plan.geometry.form);
  DataGeometry& geometry = plan.geometry;
  WorkspaceLayout layout;
  const DerivedFilter packed(request, filter.bytes(), layout);
  plan.input.offset = layout.add(plan.input.copy_bytes());

  const double stage = stage_cycles(plan, segments), store = store_cycles(plan, forward, request.epilogue);
  const size_t apart_bytes = size_t(forward.apart.elements) * sizeof(float);
  const double finish = forward.interleaves()
                            ? kInterleaveMicroseconds +
                                  kInterleaveShare * double(apart_bytes + forward.output.bytes()) / device.bytes_per_us
                            : 0;
  const double pack =
      kLaunchMicroseconds + kPackShare * double(request.problem.w.bytes() + filter.bytes()) / device.bytes_per_us;
  const double around = finish + kStartMicroseconds + (shape.is_split ? kSplitMicroseconds : 0) +
                        plan.input.copy_microseconds(device) + (packed.is_prepared() ? 0 : pack);
  const auto read = double(plan.input.tensor.bytes()),
             written = double(forward.interleaves() ? apart_bytes : forward.output.bytes());
  // Loads stall while a tile stores what it cannot defer, and memory is idle while the last tiles pass through the
  // buffers.
  const double deferred = double(geometry.store.rounds * kRoundColumns) / (shape.blocks * shape.columns);
  const double traffic = kTrafficShare * (read + written) + kStallShare * (1 - deferred) * std::min(read, written) +
                         store / device.cycles_per_us * device.bytes_per_us;
  const int row_tiles = ceil_div(geometry.map.pixels, geometry.tile_pixels(shape.rows()));
  const int64_t sets = int64_t(row_tiles) * filter.column_tiles * filter.groups;  // of all phases

  const int64_t taps = forward.axes[0].taps * forward.axes[1].taps * forward.axes[2].taps;
  const int least_splits = int(shape.least_splits(taps * filter.channels));
  const auto workspace_of = [&](int splits) {
    return layout.bytes() + (splits > 1 ? partial_sums_bytes(forward.output, splits) : apart_bytes);
  };
  Candidate best{plan, forward.apart, packed, layout.bytes(), 0, workspace_of(least_splits)};
  int best_splits = 1, best_run = 1;
  const int64_t filling_splits = ceil_div(3 * device.multiprocessors, sets * forward.phases);
  const int64_t most_splits = std::min<int64_t>(
      {forward.phasing != Phasing::kInPlace || forward.pools ? 1 : filter.chunks,
       std::max<int64_t>(filling_splits, least_splits), std::numeric_limits<int>::max() / forward.output.elements()});
  for (int splits = least_splits; splits <= most_splits; splits += 1 + splits / 8) {
    const size_t workspace = workspace_of(splits);
    if (splits > least_splits && workspace > request.workspace_limit) break;
    const double per_tap = ceil_div(filter.chunks, splits) * stage;
    const double mean = forward.mean_taps * per_tap + store;
    const double longest = double(taps) * per_tap + store;
    const double together = waves_of(device, sets * splits) * forward.phases * mean;
    const double apart =
        double(ceil_div(sets * splits * forward.phases, device.multiprocessors - 1) - 1) * mean + longest;
    const double microseconds =
        around + roofline(device, std::min(together, apart), traffic, kMemoryOverlap) +
        (splits > 1 ? kPartialShare * partial_sums_microseconds(device, forward.output, splits) : 0);
    if (microseconds >= best.microseconds) continue;
    best.microseconds = microseconds;
    best.workspace = workspace;
    best_splits = splits;
    best_run = together <= apart ? forward.phases : 1;
  }

  geometry.column_tiles = Divisor(filter.column_tiles);
  geometry.splits = Divisor(best_splits);
  geometry.row_tiles = Divisor(row_tiles);
  geometry.run = Divisor(best_run);
  geometry.tiles = int(sets * best_splits * forward.phases);
  geometry.chunks = filter.chunks;
  geometry.filter_taps = filter.taps;
  geometry.columns = filter.columns;
  set_destination(geometry, forward);
  geometry.drained_runs =
      int(std::ceil(2 * geometry.store.rounds * best_splits / std::max(1.0, forward.mean_taps * filter.chunks)));
  plan.blocks = std::min(geometry.tiles / best_run, device.multiprocessors);
  // A block that takes single phases should meet each in turn.
  while (plan.blocks < geometry.tiles && std::gcd(plan.blocks, forward.phases / best_run) > 1) --plan.blocks;
  best.plan = plan;
  return best;
}

// For one tile of one chunk of channels.
double least_microseconds(const TileShape& shape, double taps, const DeviceFacts& device) {
  const double store = kTileCycles + shape.rows() * shape.columns * kSumCycles;
  return kStartMicroseconds + (taps * (shape.product_cycles(0) + kStageCycles) + store) / device.cycles_per_us;
}

void run(const Candidate& candidate, const Problem& problem, const Tensor& output, const Buffers& buffers,
         const char* packed, Context& context) {
  const Pass pass = problem.pass;
  const DataPlan& plan = candidate.plan;
  const bool mends = problem.merged_groups > 1 || problem.math == Math::kDefault || plan.geometry.store.has_pairs();
  const PlainSum plain = mends ? PlainSum(problem).on(buffers) : PlainSum{};
  const float* planes =
      prepare_planes(context, plan.input, pass == Pass::kForward ? buffers.x : buffers.y, buffers.workspace);
  auto* const to = static_cast<float*>(buffers.output(pass));
  auto* const partials = reinterpret_cast<float*>(buffers.workspace + candidate.partials_offset);
  auto multiply = [&](const SumTarget& target) {
    multiply_data(context, plan, planes, packed, static_cast<float*>(target.data), target.epilogue.as<float>(),
                  target.plain);
  };
  const SplitK split(output, output.nearest_layout(), plan.geometry.splits.value);
  if (candidate.apart.elements == 0) return split.run(context, {to, buffers.epilogue, plain}, partials, multiply);
  multiply({partials, {}, plain});
  interleave_phases(context, candidate.apart, partials, output, to, buffers.epilogue.as<float>());
}

Refusal plan_data_pass(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (const Refusal refusal = refuse_float_gemm(request)) return refusal;
  if (const Refusal refusal = refuse_other_pooling(request)) return refusal;
  for (const Axis& axis : problem.axes)
    if (problem.pass == Pass::kBackwardData && phase_count(axis) > kMostPhases) return "needs strides of at most 4";
  const std::vector<Forward> forwards = forwards_of(request);
  const Forward& forward = forwards.front();
  if (forward.mean_taps == 0) return "needs a tap that meets the input";
  if (forward.apart.elements > std::numeric_limits<int>::max()) return "needs 32-bit offsets";
  if (forward.axes[0].taps + forward.axes[1].taps + forwards.back().axes[2].taps > kMostDataTaps)
    return "needs filter sides that add up to at most 30";

  std::vector<std::pair<const Forward*, DataPlan>> ways;
  for (const Forward& one : forwards) {
    const auto add = [&](ChunkForm form, bool copies) {
      ways.emplace_back(&one, place_input(one, problem.groups, form, copies));
    };
    add(ChunkForm::kPlanes, true);
    if (lies_in_planes(one.input, one.input_alignment)) add(ChunkForm::kPlanes, false);
    if (!lies_in_fours(one.input, problem.groups, one.input_alignment)) continue;
    add(ChunkForm::kCombs, false);
    if (4 * one.input.pixels() <= kMostBoxSide && !one.pools) add(ChunkForm::kImages, false);
  }
  const double taps = std::min(forward.mean_taps, forwards.back().mean_taps);
  const size_t offered = plans.size();
  for (int shape = 0; shape < int(std::size(kDataShapes)); ++shape) {
    if (kDataShapes[shape].is_split != (problem.math == Math::kDefault)) continue;
    if (least_microseconds(kDataShapes[shape], taps, request.device) > request.microseconds_to_beat) continue;
    std::optional<Candidate> best;
    for (auto [one, plan] : ways) {
      plan.shape = shape;
      const std::optional<double> segments = fit_patch(plan, *one, request.device);
      if (segments) keep_better(best, schedule(plan, *segments, *one, request), request.workspace_limit);
    }
    if (!best) continue;
    plans.push_back({(forward.pools ? "pooled_" : "") + name_of(kDataShapes[shape]), best->microseconds,
                     best->workspace, best->least_workspace});
    best->packed.attach(
        plans.back(),
        [filter = best->plan.filter](const Buffers& buffers, char* to, Context& context) {
          pack_filter(context, filter, buffers.w, to);
        },
        [candidate = *best, problem, output = forward.output](const Buffers& buffers, const char* packed,
                                                              Context& context) {
          run(candidate, problem, output, buffers, packed, context);
        });
  }
  return plans.size() > offered ? nullptr : "needs a tile's input to fit in shared memory, and shorter sums";
}

const Registration kRegistration({"implicit_gemm.float_data", Algorithm::kImplicitGemm, Processor::kGpu, plan_data_pass,
                                  kDataPass | kNeeds, kPooling});

}  // namespace
}  // namespace convprim::wgmma_gathered
