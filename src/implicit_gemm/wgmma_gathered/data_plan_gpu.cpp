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
#include "implicit_gemm/wgmma_gathered/data_kernel.h"
#include "implicit_gemm/wgmma_gathered/solvers.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kLeastSlots = 3, kWantedSlots = 5;  // of the filter ring
constexpr int kStagesAhead = 4;                   // that the rings get before the store buffers get more than one round
constexpr double kStartMicroseconds = 3.75;

// Either pass as forward convolutions of one input, one for each phase.
struct Forward {
  Tensor input, output;
  int input_alignment, output_alignment;
  Axis axes[kSpatialRank];  // with the most outputs and taps of any phase
  DataGeometry geometry{};  // its taps and phases
  PhaseLayout apart{};      // with no elements if the phases are written in place
  double mean_taps = 1;
  int phases = 1;
  bool pools = false;  // the output is then the pooled tensor

  bool interleaves() const { return apart.elements > 0; }
};

// By phase, then channel, then pixel through all images, so that a tile's rows are always neighbours.
void lay_phases_apart(Forward& forward) {
  PhaseLayout& apart = forward.apart;
  int64_t stride = 1;
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    apart.strides[kD + a] = int(stride);
    stride *= forward.axes[a].output;
  }
  apart.strides[kN] = int(stride);
  stride = round_up(stride * forward.output.dims[kN], kLineFloats);
  apart.strides[kC] = int(stride);
  stride *= forward.output.dims[kC];
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    std::fill_n(apart.residue_offsets[a], kMostPhases, PhaseLayout::kZeros);
    for (int phase = 0; phase < forward.geometry.phases[a].value; ++phase)
      apart.residue_offsets[a][forward.geometry.residues[a][phase]] = int(phase * stride);
    stride *= forward.geometry.phases[a].value;
  }
  apart.elements = stride;
}

// Phases that are to be interleaved afterwards need no tiles if they have no taps.
Forward as_forward(const Request& request) {
  const Problem problem = request.pooling != nullptr ? request.pooling->covered(request.problem) : request.problem;
  const bool backward = problem.pass == Pass::kBackwardData;
  const bool interleaves =
      backward && !problem.is_unit_stride() && problem.x.nearest_layout() == Layout::kChannelsFirst;
  const Alignment alignment = request.alignment;
  Forward forward{backward ? problem.y : problem.x,
                  problem.output(),
                  backward ? alignment.y : alignment.x,
                  backward ? alignment.x : alignment.y,
                  {}};
  forward.pools = request.pooling != nullptr;
  DataGeometry& geometry = forward.geometry;
  int tap_stride = 1;
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    const int period = backward ? int(phase_count(axis)) : 1;
    int phases = 0, taps = 0;
    for (int residue = 0; residue < period; ++residue) {
      const Phase phase = backward ? phase_of(axis, residue) : Phase{axis, 0, 1};
      if (residue == 0) forward.axes[a] = phase.axis;
      if (interleaves && phase.axis.taps == 0 && (phases > 0 || residue + 1 < period)) continue;
      forward.axes[a].taps = std::max(forward.axes[a].taps, phase.axis.taps);
      geometry.taps[a][phases] = {int(phase.axis.taps), int(phase.axis.pad), int(phase.first_tap), int(phase.tap_step)};
      geometry.output_sizes[a][phases] = int(interleaves ? forward.axes[a].output : phase.axis.output);
      geometry.residues[a][phases++] = residue;
      taps += int(phase.axis.taps);
    }
    geometry.periods[a] = period;
    forward.apart.periods[a] = Divisor(period);
    geometry.phases[a] = Divisor(phases);
    geometry.tap_strides[a] = tap_stride;
    tap_stride *= int(axis.taps);
    forward.phases *= phases;
    forward.mean_taps *= double(taps) / phases;
  }
  if (interleaves) lay_phases_apart(forward);
  return forward;
}

// Says where the kernel writes: to the phases apart, to partial results, or to the output.
void set_destination(DataGeometry& geometry, const Forward& forward) {
  const bool is_direct = geometry.splits.value == 1;
  const Tensor written = is_direct ? forward.output : forward.output.packed(forward.output.nearest_layout());
  for (int dim = 0; dim < kRank; ++dim)
    geometry.output_strides[dim] = forward.interleaves() ? forward.apart.strides[dim] : int(written.strides[dim]);
  geometry.split_stride = int(written.elements());
  geometry.store.column_stride = geometry.output_strides[kC];
  for (int a = 0; a < kSpatialRank; ++a) {
    int& stride = geometry.output_strides[kD + a];
    for (int phase = 0; phase < geometry.phases[a].value; ++phase)
      geometry.output_offsets[a][phase] = forward.interleaves()
                                              ? forward.apart.residue_offsets[a][forward.geometry.residues[a][phase]]
                                              : phase * stride;
    if (!forward.interleaves() && forward.axes[a].output > 1) stride *= geometry.phases[a].value;
  }
  const int alignment = is_direct ? forward.output_alignment : kVectorBytes;
  if (forward.interleaves()) {
    geometry.store.order = StoreOrder::kRowVectors;
  } else if (written.nearest_layout() == Layout::kChannelsLast) {
    geometry.store.order = alignment == kVectorBytes && has_vectors(written, kC, geometry.columns)
                               ? StoreOrder::kColumnVectors
                               : StoreOrder::kColumns;
  } else {
    const bool vectors = written.pixels() % kVectorFloats == 0 && lies_in_planes(written, alignment);
    geometry.store.order = vectors ? StoreOrder::kRowVectors : StoreOrder::kRows;
  }
}

// Numbers the input's positions, where it lies or in a copy. Homes never fall from one image to the next.
DataPlan place_input(Forward forward, int64_t groups, bool copies) {
  if (copies) subsample(forward.input, forward.axes);
  DataPlan plan{0, forward.geometry, {forward.input, groups}, {}, 0, 0};
  DataGeometry& geometry = plan.geometry;
  if (Axis& rows = forward.axes[1]; forward.pools) {
    geometry.pair_step = int(rows.stride);
    rows.stride *= 2;
    rows.output /= 2;
  }
  PixelMap& map = geometry.map = PixelMap(forward.axes, forward.input.dims[kN]);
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

// Chooses the patch that moves the fewest bytes, and shares out the memory. Returns segments per stage, if any fits.
std::optional<double> fit_patch(DataPlan& plan, const Forward& forward, const DeviceFacts& device) {
  const TileShape& shape = kDataShapes[plan.shape];
  DataGeometry& geometry = plan.geometry;
  const int segment_bytes = shape.depth * kRowBytes,
            stage_bytes = shape.columns * shape.depth * shape.products() * int(sizeof(float));
  const int header = kDataHeaderBytes + segment_bytes;  // one segment holds zeros
  const int room = device.shared_bytes - header - shape.round_bytes();
  int64_t span = geometry.map.span(geometry.tile_pixels(shape.rows()), forward.input.dims[kN] > 1) +
                 2 * int64_t(geometry.slack) + geometry.pair_distance();
  int64_t taps = 1;
  std::optional<double> best;
  for (int axes = 0; axes < kSpatialRank; ++axes) {
    const int64_t segments = ceil_div(span, kSegment) + 1, bytes = segments * segment_bytes;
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
  plan.shared_bytes = shape.place_store(
      geometry.store,
      header + geometry.patch_slots * geometry.patch_segments * segment_bytes + geometry.filter_slots * stage_bytes,
      device.shared_bytes);
  return best;
}

PackedFilter packed_filter(const Problem& problem, const TileShape& shape) {
  const Tensor& w = problem.w;
  const bool backward = problem.pass == Pass::kBackwardData;
  const int columns = int(backward ? problem.group_channels() : problem.group_filters());
  const int channels = int(backward ? problem.group_filters() : problem.group_channels());
  return {int(problem.groups),
          columns,
          channels,
          int(problem.taps()),
          problem.group_filters() * w.strides[kN],
          w.strides[backward ? kC : kN],
          w.strides[backward ? kN : kC],
          w.pixel_stride(),
          shape.columns,
          ceil_div(columns, shape.columns),
          ceil_div(channels, shape.depth),
          shape.depth,
          shape.depth * shape.products()};
}

struct Candidate {
  DataPlan plan;
  PhaseLayout apart;
  DerivedFilter packed;
  size_t partials_offset = 0, workspace = 0, least_workspace = 0;
  double microseconds = std::numeric_limits<double>::infinity();
};

// Chooses the split of the reduction and the order of the tiles.
Candidate schedule(DataPlan plan, double segments, const Forward& forward, const Request& request) {
  const DeviceFacts& device = request.device;
  constexpr double kInterleaveShare = 1, kMemoryOverlap = 0.247, kPackShare = 1.11;
  constexpr double kSingleChannelCycles = 2.34;  // more for each sum that a channels-last output cannot take in fours
  const TileShape& shape = kDataShapes[plan.shape];
  const PackedFilter& filter = plan.filter = packed_filter(request.problem, shape);
  DataGeometry& geometry = plan.geometry;
  WorkspaceLayout layout;
  const DerivedFilter packed(request, filter.bytes(), layout);
  plan.input.offset = layout.add(plan.input.copy_bytes());

  const double requests = segments * shape.depth * lines_of(kSegment, plan.input.granule()) +
                          double(shape.columns * filter.row_floats) / kLineFloats;
  const double stage_cycles = shape.stage_cycles(requests, std::min(geometry.map.axes[2].stride, 4));
  const size_t apart_bytes = size_t(forward.apart.elements) * sizeof(float);
  const double finish =
      forward.interleaves()
          ? kLaunchMicroseconds + kInterleaveShare * double(apart_bytes + forward.output.bytes()) / device.bytes_per_us
          : 0;
  const double pack =
      kLaunchMicroseconds + kPackShare * double(request.problem.w.bytes() + filter.bytes()) / device.bytes_per_us;
  const double around =
      finish + kStartMicroseconds + plan.input.copy_microseconds(device) + (packed.is_prepared() ? 0 : pack);
  const auto traffic =
      double(plan.input.tensor.bytes() + (forward.interleaves() ? apart_bytes : forward.output.bytes()));
  const bool stores_singly = !forward.pools && forward.output.nearest_layout() == Layout::kChannelsLast &&
                             !has_vectors(forward.output, kC, filter.columns);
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
  const int64_t most_splits = std::min<int64_t>({forward.interleaves() || forward.pools ? 1 : filter.chunks,
                                                 std::max<int64_t>(filling_splits, least_splits),
                                                 std::numeric_limits<int>::max() / forward.output.elements()});
  for (int splits = least_splits; splits <= most_splits; splits += 1 + splits / 8) {
    const size_t workspace = workspace_of(splits);
    if (splits > least_splits && workspace > request.workspace_limit) break;
    const double per_tap = ceil_div(filter.chunks, splits) * stage_cycles;
    const double store =
        shape.store_cycles() +
        (stores_singly ? kSingleChannelCycles * shape.rows() * std::min(shape.columns, filter.columns) : 0);
    const double mean = forward.mean_taps * per_tap + store;
    const double longest = double(taps) * per_tap + store;
    const double together = waves_of(device, sets * splits) * forward.phases * mean;
    const double apart =
        double(ceil_div(sets * splits * forward.phases, device.multiprocessors - 1) - 1) * mean + longest;
    const double microseconds = around +
                                roofline(device, std::min(together, apart) / kSustainedClock, traffic, kMemoryOverlap) +
                                (splits > 1 ? partial_sums_microseconds(device, forward.output, splits) : 0);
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
double least_microseconds(const TileShape& shape, const Forward& forward, const DeviceFacts& device) {
  const double cycles = forward.mean_taps * shape.stage_cycles(0, 1) + shape.store_cycles();
  return kStartMicroseconds + cycles / (kSustainedClock * device.cycles_per_us);
}

void run(const Candidate& candidate, const Problem& problem, const Tensor& output, const Buffers& buffers,
         const char* packed, Context& context) {
  const Pass pass = problem.pass;
  const PlainSum plain =
      problem.merged_groups > 1 || problem.math == Math::kDefault ? PlainSum(problem).on(buffers) : PlainSum{};
  const DataPlan& plan = candidate.plan;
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
  const Forward forward = as_forward(request);
  if (forward.mean_taps == 0) return "needs a tap that meets the input";
  if (forward.apart.elements > std::numeric_limits<int>::max()) return "needs 32-bit offsets";
  if (forward.axes[0].taps + forward.axes[1].taps + forward.axes[2].taps > kMostDataTaps)
    return "needs filter sides that add up to at most 30";

  const DataPlan inputs[] = {place_input(forward, problem.groups, true), place_input(forward, problem.groups, false)};
  const int input_count = lies_in_planes(forward.input, forward.input_alignment) ? 2 : 1;
  const size_t offered = plans.size();
  for (int shape = 0; shape < int(std::size(kDataShapes)); ++shape) {
    if (kDataShapes[shape].is_split != (problem.math == Math::kDefault)) continue;
    if (least_microseconds(kDataShapes[shape], forward, request.device) > request.microseconds_to_beat) continue;
    std::optional<Candidate> best;
    for (int i = 0; i < input_count; ++i) {
      DataPlan plan = inputs[i];
      plan.shape = shape;
      const std::optional<double> segments = fit_patch(plan, forward, request.device);
      if (!segments) continue;
      keep_better(best, schedule(plan, *segments, forward, request), request.workspace_limit);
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
