#include "fft/tile_program.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/solver.h"
#include "fft/chunks.h"
#include "gpu/residency.h"

namespace convprim::fft {
namespace {

constexpr int kLongestAxis = 1 << 15;  // more than any shared memory holds
constexpr int kPointBytes = 8;
constexpr int kBankPoints = 16;  // the banks serve this many points at once

// The stages along one axis, the outermost first.
struct Radices {
  int count = 0, values[kMostAxisStages] = {};

  Radices then(int radix) const {
    Radices longer = *this;
    longer.values[longer.count++] = radix;
    return longer;
  }
  // Fewer stages are better, and then more even ones, since a small butterfly has as much to set up as a large one.
  double cost() const {
    double cost = count;
    for (int index = 0; index < count; ++index) cost += 2.0 / values[index];
    return cost;
  }
};

// The lengths of one kind of axis that are worth transforming, in order.
class LengthTable {
 public:
  LengthTable(bool has_outer, bool has_inner) {
    Ways ways{{1, {}}};
    if (has_outer) ways = extended(ways, OuterRadices{});
    for (int stage = int(has_outer) + int(has_inner); stage < kMostAxisStages; ++stage)
      for (const auto& [length, radices] : extended(ways, MiddleRadices{})) keep(ways, length, radices);
    if (has_inner) ways = extended(ways, InnerRadices{});
    // A length is of no use if a longer one costs less.
    constexpr double kOtherStages = 3;  // the rest of the work on a point, in stages
    double cheapest = HUGE_VAL;
    for (auto way = ways.rbegin(); way != ways.rend(); ++way) {
      const double cost = way->first * (way->second.cost() + kOtherStages);
      if (cost >= cheapest) continue;
      cheapest = cost;
      lengths.insert(lengths.begin(), way->first);
      radices_.insert(radices_.begin(), way->second);
    }
  }

  const Radices& radices_of(int length) const {
    return radices_[std::lower_bound(lengths.begin(), lengths.end(), length) - lengths.begin()];
  }

  std::vector<int> lengths;

 private:
  using Ways = std::map<int, Radices>;

  static void keep(Ways& ways, int length, const Radices& radices) {
    Radices& kept = ways.try_emplace(length, radices).first->second;
    if (radices.cost() < kept.cost()) kept = radices;
  }
  // Of equal ways, the one with the largest first radix comes first and is kept.
  template <int... kRadix>
  static Ways extended(const Ways& ways, std::integer_sequence<int, kRadix...> /*radices*/) {
    Ways longer;
    for (auto way = ways.rbegin(); way != ways.rend(); ++way)
      for (const int radix : {kRadix...})
        if (way->first * radix <= kLongestAxis) keep(longer, way->first * radix, way->second.then(radix));
    return longer;
  }

  std::vector<Radices> radices_;
};

const LengthTable& fold_table(bool alone) {
  static const LengthTable with_cross(true, false), without(true, true);
  return alone ? without : with_cross;
}
const LengthTable& cross_table() {
  static const LengthTable table(false, true);
  return table;
}

TileProgram program_of(const TileShape& shape, bool by_frequency) {
  TileProgram program;
  program.shape = shape;
  program.rows = Divisor(shape.rows);
  program.planes = Divisor(shape.planes);
  program.outer_radix = shape.order[0].radix;
  program.outer_growth = std::sqrt(float(program.outer_radix));
  program.outer_steps = shape.rows / program.outer_radix;
  program.outer_gap = Divisor(shape.order[0].steps);
  program.middle_count = shape.stages - 2;
  program.inner_planes_first = by_frequency;
  int twiddles = program.outer_steps > 1 ? shape.rows : 0;
  for (int index = 1; index < shape.stages; ++index) {
    const auto [radix, steps, down] = shape.order[index];
    const bool is_inner = index == shape.stages - 1;
    Stage& stage = is_inner ? program.inner : program.middle[index - 1];
    stage.radix = radix;
    stage.steps = Divisor(steps);
    stage.step_stride = down ? shape.row_pitch : 1;
    stage.apart = steps * stage.step_stride;
    stage.segment_stride = radix * stage.apart;
    stage.butterflies = shape.planes * shape.rows * shape.columns / radix;
    stage.first = Divisor(down ? shape.columns : shape.rows);
    stage.first_stride = down ? 1 : shape.row_pitch;
    stage.second = program.planes;
    stage.second_stride = shape.plane_pitch;
    if (by_frequency && (is_inner || !down)) {
      std::swap(stage.first, stage.second);
      std::swap(stage.first_stride, stage.second_stride);
    }
    stage.twiddles = twiddles;
    if (steps > 1) twiddles += radix * steps;
  }
  return program;
}

Port tensor_port(const TileProgram& program, const ViewedData& tensor, const Spectrum& numbering) {
  const TileShape& shape = program.shape;
  const View& view = tensor.view;
  Port port{numbering, tensor};
  port.fold_stride = view.strides[shape.fold];
  port.cross_stride = shape.cross < 0 ? 0 : view.strides[shape.cross];
  port.columns = shape.cross < 0 ? shape.columns : view.axes[shape.cross].count;
  port.butterflies = shape.planes * port.columns * program.outer_steps;
  const int64_t plane_stride = view.column_role == Role::kChannel  ? view.channel_stride
                               : view.column_role == Role::kFilter ? view.filter_stride
                                                                   : 0;
  port.planes_first =
      plane_stride != 0 && plane_stride < std::abs(shape.cross < 0 ? port.fold_stride : port.cross_stride);
  port.first = port.planes_first ? program.planes : Divisor(port.columns);
  port.second = Divisor(port.planes_first ? port.columns : program.outer_steps);
  return port;
}

}  // namespace

Refusal refuse_tiles(const Request& request, const Lowering& lowering) {
  if (lowering.rank() > 2) return "needs a filter that extends along one or two axes";
  return request.problem.filters() > kMostPlanes ? "needs fewer than 2^30 filters" : nullptr;
}

std::vector<Tiling> shared_tilings(const Request& request, const Lowering& lowering) {
  return tilings(lowering, fold_table(lowering.rank() == 1).lengths, cross_table().lengths,
                 request.device.shared_bytes / kPointBytes);
}

TileShape::TileShape(const Lowering& lowering, const Tiling& tiling, const DeviceFacts& device, bool by_frequency,
                     int unit)
    : fold(lowering.fold) {
  for (int axis = fold + 1; axis < kSpatialRank; ++axis)
    if (lowering.is_transformed(axis)) cross = axis;
  auto add_stages = [&](const LengthTable& table, int length, bool down) {
    const Radices& radices = table.radices_of(length);
    for (int index = 0; index < radices.count; ++index) {
      const int radix = radices.values[index];
      if (length > radix && (stages > 0 || cross >= 0)) twiddles += length;
      length /= radix;
      order[stages++] = {radix, length, down};
    }
  };
  add_stages(fold_table(cross < 0), tiling.lengths[fold], cross >= 0);
  if (cross >= 0) add_stages(cross_table(), tiling.lengths[cross], false);
  rows = cross < 0 ? order[0].radix : tiling.lengths[fold];
  columns = tiling.points() / rows;
  row_pitch = columns | 1;

  // Several blocks to a multiprocessor let one compute while another waits for memory.
  const int usual_points = 5400;
  planes = std::max(usual_points / (tiling.points() * unit), 1) * unit;
  if (by_frequency) {
    const int wide_points = 10400;
    planes = Spectrum::kPitchMultiple;
    while (2 * planes * tiling.points() <= (planes < kBankPoints ? wide_points : usual_points)) planes *= 2;
  }
  // By frequency, a warp takes the same point of all the planes, and then that of the next row.
  plane_pitch = rows * row_pitch;
  if (by_frequency)
    plane_pitch +=
        planes >= kBankPoints ? 1 - plane_pitch % 2 : (kBankPoints / planes - plane_pitch) & (kBankPoints - 1);
  places_start = round_up(twiddles, 2) * kPointBytes;
  planes_start = places_start + 2 * planes * int(sizeof(Place));
  ledger_start = planes_start + planes * plane_pitch * kPointBytes;
  shared_bytes = ledger_start + int(Ledger::bytes(*this));
  constexpr int kMostResident = 4;
  resident_blocks = std::min(room_for_blocks(device, shared_bytes), kMostResident);
  if (resident_blocks == 0) planes = 0;
  while (planes > 0 && planes << (team_bits + 1) <= threads()) ++team_bits;
  if (planes == 0) return;
  const int more = std::clamp((shared_share(device, resident_blocks) - shared_bytes) / int(sizeof(Suspect)), 0,
                              threads() - queue_entries);
  queue_entries += more;
  shared_bytes += more * int(sizeof(Suspect));
}

TileProgram forward_program(const TileShape& shape, const ViewedData& from, const Spectrum& to) {
  TileProgram program = program_of(shape, to.by_frequency);
  program.in = tensor_port(program, from, to);
  program.out.spectrum = to;
  return program;
}

TileProgram inverse_program(const TileShape& shape, const Spectrum& from, const Operands& operands, float noise) {
  TileProgram program = program_of(shape, from.by_frequency);
  program.in.spectrum = from;
  program.out = tensor_port(program, operands.result, from);
  program.destination = operands.destination<float>();
  program.noise = noise;
  return program;
}

TileProgram fused_program(const TileShape& shape, const Operands& operands, int first_group, const Extent& size,
                          const Spectrum& kernel) {
  // A tile's results take the place of its signals, so both have rows of the same pitch.
  Spectrum results(nullptr, {first_group, 0, 0, int(size.groups), int(size.m), int(std::max(size.n, size.k))},
                   kernel.points, false);
  Spectrum signals = results;
  signals.range.columns = int(size.k);
  results.range.columns = int(size.n);
  TileProgram program = inverse_program(shape, results, operands, 1);
  program.in = tensor_port(program, operands.signal, signals);
  program.kernel = kernel;
  return program;
}

int blocks_of(const TileProgram& program, const DeviceFacts& device) {
  const int batches = ceil_div(program.in.spectrum.planes(), program.shape.planes);
  if (program.out.tensor.data == nullptr) return batches;
  return std::min(batches, program.shape.resident_blocks * device.multiprocessors);
}

double least_tile_microseconds(const DeviceFacts& device) {
  constexpr double kBlockCycles = 10400;
  return kBlockCycles / device.cycles_per_us;
}

double tile_microseconds(const TileShape& shape, const DeviceFacts& device, double planes, int stages, double bytes) {
  // Cycles of a multiprocessor for each point.
  constexpr double kStageCycles = 0.311, kPortCycles = 0.571;
  constexpr double kMemoryEfficiency = 0.792;
  const double blocks = std::ceil(planes / shape.planes), each = std::ceil(blocks / device.multiprocessors);
  const double cycles = each * shape.planes * shape.rows * shape.columns * (stages * kStageCycles + kPortCycles);
  const double compute = cycles / device.cycles_per_us, memory = bytes / (device.bytes_per_us * kMemoryEfficiency);
  // The fewer blocks share a multiprocessor, the less the two overlap.
  return least_tile_microseconds(device) + std::max(compute, memory) +
         std::min(compute, memory) / shape.resident_blocks;
}

}  // namespace convprim::fft
