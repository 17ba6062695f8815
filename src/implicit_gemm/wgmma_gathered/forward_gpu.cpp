#include "core/phases.h"
#include "implicit_gemm/wgmma_gathered/forward.h"

namespace convprim::wgmma_gathered {
namespace {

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

bool has_idle_second_phase(const Axis& axis) {
  return axis.stride == 2 && axis.input % 2 == 0 && phase_of(axis, 0).axis.taps > 0 && phase_of(axis, 1).axis.taps == 0;
}

// Both phases of an axis as one. Its tap j is the taps 2 j and 2 j + 1 of the filter, after one zero if the padding is
// odd.
Phase paired_phase(const Axis& axis) {
  const int64_t taps = ceil_div(axis.taps + axis.pad % 2, 2);
  return {{axis.output, axis.input / 2, taps, 1, 1, taps - 1 - ceil_div(axis.pad, 2)}, taps - 1, -1};
}

// Phases that are to be interleaved afterwards need no tiles if they have no taps.
Forward as_forward(const Request& request, Phasing phasing) {
  const Problem problem = request.pooling != nullptr ? request.pooling->covered(request.problem) : request.problem;
  const bool backward = problem.pass == Pass::kBackwardData, interleaves = phasing == Phasing::kApart;
  const Alignment alignment = request.alignment;
  Forward forward{backward ? problem.y : problem.x,
                  problem.output(),
                  backward ? alignment.y : alignment.x,
                  backward ? alignment.x : alignment.y,
                  {}};
  forward.pools = request.pooling != nullptr;
  forward.phasing = phasing;
  forward.spreads_rows = phasing == Phasing::kSpread && has_idle_second_phase(problem.axes[1]);
  DataGeometry& geometry = forward.geometry;
  int tap_stride = 1;
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    const Axis& axis = problem.axes[a];
    const int period = backward ? int(phase_count(axis)) : 1;
    const bool pairs = a == 2 && phasing == Phasing::kPaired;
    const bool in_tile = pairs || (a == 2 && phasing == Phasing::kSpread) || (a == 1 && forward.spreads_rows);
    int phases = 0, taps = 0;
    for (int residue = 0; residue < (in_tile ? 1 : period); ++residue) {
      const Phase phase = pairs ? paired_phase(axis) : backward ? phase_of(axis, residue) : Phase{axis, 0, 1};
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
    tap_stride *= int(pairs ? taps : axis.taps);
    forward.phases *= phases;
    forward.mean_taps *= double(taps) / phases;
  }
  if (interleaves) lay_phases_apart(forward);
  return forward;
}

}  // namespace

std::vector<Forward> forwards_of(const Request& request) {
  const Problem& problem = request.problem;
  const Axis& axis = problem.axes[2];
  if (problem.pass != Pass::kBackwardData || problem.is_unit_stride() ||
      problem.x.nearest_layout() != Layout::kChannelsFirst)
    return {as_forward(request, Phasing::kInPlace)};
  std::vector<Forward> forwards{as_forward(request, Phasing::kApart)};
  if (axis.stride != 2 || axis.input % kVectorFloats != 0 || !lies_in_planes(problem.x, request.alignment.x))
    return forwards;
  if (has_idle_second_phase(axis)) {
    forwards.push_back(as_forward(request, Phasing::kSpread));
  } else if (axis.taps > 1 && axis.dilation == 1 && axis.pad >= 0) {
    forwards.push_back(as_forward(request, Phasing::kPaired));
  }
  return forwards;
}

void set_destination(DataGeometry& geometry, const Forward& forward) {
  const bool is_direct = geometry.splits.value == 1;
  const Tensor written = is_direct ? forward.output : forward.output.packed(forward.output.nearest_layout());
  for (int dim = 0; dim < kRank; ++dim)
    geometry.output_strides[dim] = forward.interleaves() ? forward.apart.strides[dim] : int(written.strides[dim]);
  geometry.split_stride = int(written.elements());
  geometry.store.column_stride = geometry.output_strides[kC] / (forward.phasing == Phasing::kPaired ? 2 : 1);
  geometry.store.zeros_offset = forward.spreads_rows ? geometry.output_strides[kH] : 0;
  for (int a = 0; a < kSpatialRank; ++a) {
    int& stride = geometry.output_strides[kD + a];
    for (int phase = 0; phase < geometry.phases[a].value; ++phase)
      geometry.output_offsets[a][phase] = forward.interleaves()
                                              ? forward.apart.residue_offsets[a][forward.geometry.residues[a][phase]]
                                              : phase * stride;
    if (!forward.interleaves() && forward.axes[a].output > 1) stride *= geometry.periods[a];
  }
  const int alignment = is_direct ? forward.output_alignment : kVectorBytes;
  if (forward.interleaves()) {
    geometry.store.order = StoreOrder::kRowVectors;
  } else if (forward.phasing != Phasing::kInPlace) {
    geometry.store.order = forward.phasing == Phasing::kPaired ? StoreOrder::kPairs : StoreOrder::kSpread;
  } else if (written.nearest_layout() == Layout::kChannelsLast) {
    geometry.store.order = alignment == kVectorBytes && has_vectors(written, kC, geometry.columns)
                               ? StoreOrder::kColumnVectors
                               : StoreOrder::kColumns;
  } else {
    const bool vectors = written.pixels() % kVectorFloats == 0 && lies_in_planes(written, alignment);
    geometry.store.order = vectors ? StoreOrder::kRowVectors : StoreOrder::kRows;
  }
}

}  // namespace convprim::wgmma_gathered
