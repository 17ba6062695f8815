#include "implicit_gemm/mma_sync/arguments.h"

#include <algorithm>
#include <numeric>

#include "core/solver.h"

namespace convprim::mma_sync {
namespace {

constexpr int kMostPhases = 64;
constexpr int kPositionBits = 30;

// The width of an axis's field in the position word. No phase's positions reach further than the whole problem's.
int field_bits(const Axis& axis) {
  const int64_t furthest = std::max(axis.input, axis.output * axis.stride) + axis.reach() + axis.pad;
  int bits = 2;
  while ((int64_t(1) << (bits - 1)) <= furthest) ++bits;
  return bits;
}

Access access_of(const Matrix& matrix, int element_bytes, int most_bytes) {
  const int inner = matrix.inner();
  return {inner, element_bytes * matrix.vector_length(inner, most_bytes / element_bytes)};
}

int alignment_of(const void* pointer) {
  const uintptr_t bits = uintptr_t(pointer) | kVectorBytes;
  return int(bits & -bits);
}

PerTensor<Access> access_of(const Product& phase, int element_bytes, int output_bytes,
                            const PerTensor<int>& alignment) {
  const PerTensor<Matrix> matrices = phase.matrices();
  return {access_of(matrices.data, element_bytes, alignment.data),
          access_of(matrices.filter, element_bytes, alignment.filter),
          access_of(matrices.output, output_bytes, alignment.output)};
}

Loop steady_loop_of(const Product& phase, const PerTensor<Access>& access, int element_bytes) {
  if (access.data.bytes < kVectorBytes || access.filter.bytes < kVectorBytes) return Loop::kGeneral;
  if (access.data.inner == access.filter.inner) return access.data.inner == 1 ? Loop::kBothAlong : Loop::kNeitherAlong;
  const bool has_vectors_in_digit = phase.depth[0].size * element_bytes % kVectorBytes == 0;
  return access.data.inner == 1 && has_vectors_in_digit ? Loop::kDataAlong : Loop::kGeneral;
}

// Goes through all the taps of one line's worth of channels before the next, so that each tap finds in L1 what the one
// before it read. That takes a digit to spare, which a 3-D filter does not leave.
void put_taps_inside_lines(IndexMap& depth, int line) {
  auto& radices = depth.radices;
  const IndexMap::Radix channel = radices[0];
  auto* const spare =
      std::find_if(radices + 1, radices + kDigits, [](const IndexMap::Radix& radix) { return radix.size.value == 1; });
  if (spare == radices + kDigits || channel.size.value % line != 0) return;
  std::copy(spare + 1, radices + kDigits, spare);
  radices[0].size = Divisor(line);
  radices[kDigits - 1] = {Divisor(channel.size.value / line), channel.data_stride * line, channel.other_stride * line,
                          channel.position_step * line};
}

IndexMap map_of(const Digit (&digits)[kDigits], const uint32_t (&units)[kSpatialRank]) {
  IndexMap map{};
  map.size = 1;
  for (int i = 0; i < kDigits; ++i) {
    const Digit& digit = digits[i];
    const uint32_t unit = digit.axis == kNoAxis ? 0 : units[digit.axis];
    const auto first = uint32_t(digit.first), step = uint32_t(digit.step), stride = uint32_t(digit.data_stride);
    map.radices[i] = {Divisor(std::max<int64_t>(digit.size, 1)), step * stride, uint32_t(digit.other_stride),
                      step * unit};
    map.first.offset += first * stride;
    map.first.position += first * unit;
    map.other_first += uint32_t(digit.other_first);
    map.size *= int(digit.size);
  }
  return map;
}

PhaseMap map_of(const Product& phase) {
  PhaseMap map{};
  uint32_t units[kSpatialRank] = {};  // the lowest bit of each field
  map.bounds.guards = kLastGuards;
  for (int axis = 0, shift = 0; axis < kSpatialRank; ++axis) {
    if (!phase.meets_padding(axis)) continue;
    units[axis] = 1U << shift;
    shift += field_bits(phase.axes[axis]);
    map.bounds.guards |= 1U << (shift - 1);
    map.bounds.limit += uint32_t(phase.extents[axis] - 1) * units[axis];
  }
  map.bounds.limit += 2 * map.bounds.guards;
  map.rows = map_of(phase.rows, units);
  map.depth = map_of(phase.depth, units);
  map.rows.first.position += map.bounds.guards;
  return map;
}

PerTensor<int> narrow(const PerTensor<int64_t>& strides) {
  return {int(strides.data), int(strides.filter), int(strides.output)};
}

}  // namespace

Refusal examine(const Request& request, Shape& shape) {
  const Problem& problem = request.problem;
  const Product whole(problem), first = whole.in_phase(0);
  if (whole.phases() > kMostPhases) return "takes at most 64 stride phases";
  int bits = 0;
  for (int axis = 0; axis < kSpatialRank; ++axis) {
    const bool padded = whole.has_phases ? !whole.axes[axis].is_pointwise() : whole.meets_padding(axis);
    if (padded) bits += field_bits(whole.axes[axis]);
  }
  if (bits > kPositionBits) return "needs a padded image whose coordinates fit one word";
  int64_t deepest = whole.has_phases ? problem.group_filters() : whole.depth_count();
  if (whole.has_phases)
    for (const Axis& axis : problem.axes)
      deepest *= ceil_div(axis.taps, axis.stride / std::gcd(axis.stride, axis.dilation));
  const int bytes = element_bytes(problem.type());
  auto access_in = [&, alignment = by_role(problem.pass, request.alignment.x, request.alignment.w,
                                           request.alignment.y)](const Product& phase) {
    return access_of(phase, bytes, element_bytes(problem.output().type), alignment);
  };
  shape = {first.row_count(),
           whole.columns,
           ceil_div(whole.depth_count(), whole.phases()),
           whole.phases(),
           deepest,
           whole.groups * whole.phases(),
           int(ceil_div(whole.phases(), kPhasesPerLaunch)),
           access_in(first)};
  shape.steady_loop = steady_loop_of(first, shape.access, bytes);
  for (int64_t i = 1; i < whole.phases() && shape.steady_loop != Loop::kGeneral; ++i) {
    const Product phase = whole.in_phase(i);
    if (phase.depth_count() > 0 && steady_loop_of(phase, access_in(phase), bytes) != shape.steady_loop)
      shape.steady_loop = Loop::kGeneral;
  }
  return nullptr;
}

Arguments make_arguments(const Problem& problem, const Division& division, const PerTensor<void*>& tensors,
                         const Epilogue<double>& epilogue, int first_phase, unsigned& blocks) {
  const int line = kLineBytes / element_bytes(problem.type());
  const int split_multiple = division.loop == Loop::kGeneral ? 8 : line;  // a split starts on a whole vector
  const Product whole(division.splits > 1 ? with_partial_output(problem) : problem);
  Arguments arguments{tensors, narrow(whole.column_strides), narrow(whole.group_strides), int(whole.columns)};
  arguments.writes_floats = division.splits > 1 || problem.output().type == DataType::kFloat;
  arguments.epilogue = epilogue.as<float>();
  arguments.loop = division.loop;
  if (problem.pass != Pass::kBackwardFilter && first_phase == 0)
    arguments.lookahead = Lookahead(problem.w, tensors.filter, problem.output(), epilogue);
  arguments.split_stride = int(problem.output().elements());
  const int output_bytes = arguments.writes_floats ? 4 : 2;
  const PerTensor<int> alignment{alignment_of(tensors.data), alignment_of(tensors.filter),
                                 std::min(alignment_of(tensors.output), alignment_of(epilogue.residual))};
  const int phases = int(std::min<int64_t>(whole.phases() - first_phase, kPhasesPerLaunch));
  int rows = 0;
  for (int i = 0; i < phases; ++i) {
    const Product phase = whole.in_phase(first_phase + i);
    PhaseMap& map = arguments.phases[i] = map_of(phase);
    map.access = access_of(phase, element_bytes(problem.type()), output_bytes, alignment);
    if (division.loop != Loop::kGeneral) {  // a phase with no taps has no access of its own
      map.access.data = {int(division.loop != Loop::kNeitherAlong), kVectorBytes};
      map.access.filter = {int(division.loop == Loop::kBothAlong), kVectorBytes};
      if (map.access.data.inner == 1) put_taps_inside_lines(map.depth, line);
    }
    const bool whole_runs = division.splits == 1 || arguments.split_stride % kOutputRun == 0;
    if (!epilogue.activation.is_inline(output_bytes) || !whole_runs) map.access.output.bytes = output_bytes;
    map.split_depth = round_up(ceil_div(map.depth.size, division.cluster * division.splits), split_multiple);
    rows = std::max(rows, map.rows.size);
  }
  arguments.cluster = Divisor(division.cluster);
  arguments.splits = Divisor(division.splits);
  arguments.column_tiles = Divisor(ceil_div(whole.columns, division.columns));
  arguments.phase_count = Divisor(phases);
  arguments.row_tiles = Divisor(ceil_div(rows, division.rows));
  arguments.share = Divisor(ceil_div(division.rows * division.columns / kOutputRun, division.cluster));
  blocks = unsigned(whole.groups * division.splits * arguments.row_tiles.value * phases * arguments.column_tiles.value *
                    division.cluster);
  return arguments;
}

}  // namespace convprim::mma_sync
