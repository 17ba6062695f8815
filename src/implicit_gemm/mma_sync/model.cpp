// The blocks of a multiprocessor share its units, and each also has waits that only the others can hide. The constants
// are fitted together to timings on an H100, so none alone is a measurement of the card.
#include "implicit_gemm/mma_sync/model.h"

#include <cmath>
#include <numeric>

#include "core/solver.h"
#include "gpu/cost.h"

namespace convprim::mma_sync {
namespace {

constexpr int kSectorBytes = 32;

// The cycles for which some work keeps a multiprocessor busy, and those that it takes a block which is alone there.
struct Cycles {
  double busy = 0, alone = 0;
};

// For each byte of the data that is copied. Single elements at a stride waste their sectors, and runs the ends of their
// lines, the more so if the next pixel's run is not in the same line. Other taps find what one has wasted in L1.
double wasted_cycles(const Problem& problem, const Access& data) {
  constexpr double kStrideCycles = 0.0052, kSkipCycles = 0.0436, kRaggedPlaneCycles = 0.0138;
  constexpr double kRaggedCycles = 0.00271, kGroupCycles = 0.00982, kApartCycles = 0.0104;
  const bool backward = problem.pass == Pass::kBackwardData;
  const int size = element_bytes(problem.type());
  const Axis& width = problem.axes[2];
  const double skipped = backward ? 0 : double(std::min<int64_t>(width.stride, kOctet) - 1);
  if (const Tensor& input = problem.input(); !input.has_unit_stride(kC)) {
    if (skipped > 0 && data.bytes == size) return (width.taps == 1 ? kSkipCycles : kStrideCycles) * skipped;
    return input.pixels() * size % kSectorBytes != 0 && width.taps * problem.axes[1].taps == 1 ? kRaggedPlaneCycles : 0;
  }
  const int64_t run = (backward ? problem.group_filters() : problem.group_channels()) * size;
  const double cycles = kRaggedCycles + (problem.groups > 1 ? kGroupCycles + kApartCycles * skipped : 0);
  return data.bytes == size ? 0 : cycles * std::log2(kLineBytes / std::gcd(run, kLineBytes));
}

Cycles step_cycles(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel) {
  constexpr double kProductCycles = 0.000216, kSplitProductCycles = 0.000922;  // a byte of depth of one sum
  constexpr double kSmallTileShare = 1.11, kSteadyShare = 0.941;
  // For a copy of a vector, of less, and of two bytes, which cannot be asynchronous. Then for each of its bytes.
  constexpr double kCopyCycles = 0.0422, kNarrowCopyCycles = 0.131, kPlainCopyCycles = 0.141;
  constexpr double kByteCycles = 0.0203, kPlainByteCycles = 0.00471;
  // Backward-data finds the elements of a channels-first filter a window apart, and each phase uses only some.
  constexpr double kTapCycles = 0.0311, kPhaseTapCycles = 0.11;
  // A step waits so long, and for each of a thread's copies.
  constexpr double kStepLatency = 560, kSmallTileLatency = 732, kNarrowCopyLatency = 6.43, kPlainCopyLatency = 51.9;
  constexpr double kSplittingLatency = 455;  // of split floats, where no other warp shares a scheduler
  const Problem& problem = request.problem;
  const Tile& tile = kernel.tile;
  const int size = element_bytes(problem.type());
  const double products = double(tile.rows) * tile.columns * tile.step_bytes * tensor_slowness(request.device) *
                          (kernel.products > 1 ? kSplitProductCycles : kProductCycles);
  // Without cp.async a step waits for one operand after the other.
  Cycles cycles{
      (tile.is_for_clusters() ? kSmallTileShare : 1) * products,
      products + (tile.is_for_clusters() ? kSmallTileLatency : kStepLatency * (tile.is_for_turing() ? 2 : 1))};
  if (kernel.products > 1 && !tile.is_for_clusters()) cycles.alone += kSplittingLatency;
  auto copy = [&](int width, int lines, int64_t existing, double wasted) {
    const Cycles each = width < 4              ? Cycles{kPlainCopyCycles, kPlainCopyLatency}
                        : width < kVectorBytes ? Cycles{kNarrowCopyCycles, kNarrowCopyLatency}
                                               : Cycles{kCopyCycles};
    const double count = double(lines) * tile.step_bytes / width;
    const double bytes = double(std::min<int64_t>(lines, existing)) * tile.step_bytes;
    cycles.busy += count * each.busy + bytes * ((width < 4 ? kPlainByteCycles : kByteCycles) + wasted);
    cycles.alone += count / tile.threads() * each.alone;
  };
  const PerTensor<Access>& access = shape.access;
  const bool walks_taps = problem.pass == Pass::kBackwardData && access.filter.bytes == size && problem.taps() > 1;
  const double apart = !walks_taps ? 0 : shape.phases > 1 ? kPhaseTapCycles * double(shape.phases) : kTapCycles;
  copy(access.data.bytes, tile.rows, shape.rows, wasted_cycles(problem, access.data));
  copy(access.filter.bytes, tile.columns, shape.columns, apart / size);
  if (division.loop != Loop::kGeneral) cycles.busy *= kSteadyShare;
  return cycles;
}

// Whether the store goes element by element.
bool scatters(const Problem& problem, const Shape& shape) {
  return shape.access.output.bytes < kOutputRun * element_bytes(problem.output().type);
}

// Of all that a block does beside its steps.
Cycles end_cycles(const Request& request, const Shape& shape, const Division& division, const Tile& tile) {
  constexpr double kBlockCycles = 566, kBlockLatency = 1550, kSmallBlockLatency = 3150;
  // For each sum that is stored from a rounded tile, in a run, alone, or alone among those of other phases.
  constexpr double kRoundedLatency = 26, kRunLatency = 43, kScatterLatency = 49.3, kPhaseLatency = 74.2;
  constexpr double kScatterCycles = 0.0473, kPhaseCycles = 0.255;
  // An epilogue adds these to each store, and more to a single element than to one of a run.
  constexpr double kTermCycles = 0.109, kSmoothCycles = 0.134, kResidualCycles = 0.00765, kScatterEpilogue = 6.76;
  constexpr double kAloneEpilogue = 0.433;
  constexpr double kSendCycles = 0.4, kSendLatency = 0.0427, kRankLatency = 93.4;  // in a cluster
  const double sums = double(tile.rows) * tile.columns;
  const double stored = tile.rows * double(std::min<int64_t>(tile.columns, shape.columns)) / division.cluster;
  const bool is_scattered = scatters(request.problem, shape);
  const bool rounds = element_bytes(request.problem.output().type) == 2 && tile.has_steady_loop(1) &&
                      shape.access.output.bytes == kVectorBytes && division.splits == 1;
  const Cycles store = !is_scattered      ? Cycles{0, rounds ? kRoundedLatency : kRunLatency}
                       : shape.phases > 1 ? Cycles{kPhaseCycles, kPhaseLatency}
                                          : Cycles{kScatterCycles, kScatterLatency};
  const EpilogueKind& kind = request.epilogue;
  const double epilogue =
      kind.is_empty() || division.splits > 1
          ? 0
          : (kTermCycles + (kind.is_smooth() ? kSmoothCycles : 0) + (kind.has_residual ? kResidualCycles : 0)) *
                (is_scattered ? kScatterEpilogue : 1) * stored;
  const Cycles sending = division.cluster > 1
                             ? Cycles{kSendCycles * sums, kSendLatency * sums + kRankLatency * division.cluster}
                             : Cycles{};
  return {kBlockCycles + stored * store.busy + epilogue + sending.busy,
          (tile.is_for_clusters() ? kSmallBlockLatency : kBlockLatency) +
              sums / division.cluster / tile.threads() * store.alone + kAloneEpilogue * epilogue + sending.alone};
}

}  // namespace

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel) {
  constexpr double kWaveShare = 1.47, kHotLineCycles = 8.05, kUnevenShare = 0.0671, kUnevenPlanes = 0.221;
  // Of the time that bytes take in memory. The first wave's reads and the last one's writes hide behind nothing.
  constexpr double kMemoryShare = 0.573, kScatterWrites = 0.0984, kPhaseWrites = 0.18, kFirstReads = 0.291,
                   kLastWrites = 0.539;
  // What L2 cannot hold costs more if a step reads half lines, or single lines of many planes, as in backward-filter.
  constexpr double kHalfLineReads = 0.5, kPlaneReads = 0.157;
  const DeviceFacts& device = request.device;
  const Problem& problem = request.problem;
  const int size = element_bytes(problem.type());
  const int64_t parts = int64_t(division.cluster) * division.splits;
  const Cycles step = step_cycles(request, shape, division, kernel);
  const Cycles ends = end_cycles(request, shape, division, kernel.tile);
  auto block = [&](int64_t depth) {
    const auto steps = double(ceil_div(ceil_div(depth, parts) * size, kernel.tile.step_bytes));
    return Cycles{steps * step.busy + ends.busy, steps * step.alone + ends.alone};
  };
  const Cycles mean = block(shape.depth);
  const auto queued = double(ceil_div(shape.tiles(division) * parts, usable_multiprocessors(device, division.cluster)));
  const double waves = std::ceil(queued / kernel.resident);
  const double alone = block(shape.deepest).alone + kWaveShare * (waves - 1) * mean.alone;

  const bool is_scattered = scatters(problem, shape);
  const auto output = double(problem.output().bytes());
  const double scatter_share = shape.phases > 1 ? kPhaseWrites * double(shape.phases) : kScatterWrites;
  const double rewritten = is_scattered && division.splits == 1 ? scatter_share * output : 0;
  const bool sums_planes = problem.pass == Pass::kBackwardFilter && shape.access.data.inner == 1;
  const double uncached = std::max(problem.bytes() - device.l2_bytes / 2, 0.0) *
                          ((kernel.tile.step_bytes < kLineBytes ? kHalfLineReads : 0) +
                           (sums_planes ? kPlaneReads * double(problem.axes[0].taps) : 0));
  const double memory = memory_cycles(device, kMemoryShare * problem.bytes() + uncached + rewritten);
  const double exposed =
      memory_cycles(device, kFirstReads * (problem.bytes() - output) + kLastWrites * (output + rewritten)) / waves;
  // Every tile of rows asks L2 for the same filter, and requests for parts of a line are not joined.
  const bool splits_lines = problem.pass != Pass::kBackwardFilter && problem.group_channels() * size % kLineBytes != 0;
  const double hot = splits_lines ? kHotLineCycles * double(ceil_div(shape.rows, division.rows)) : 0;
  const double busy = queued * mean.busy;
  const double cycles = exposed + std::sqrt(busy * busy + alone * alone + memory * memory + hot * hot);
  // Phases differ in depth, and the deep ones may meet on a multiprocessor.
  const double uneven = 1 + (is_scattered ? kUnevenPlanes : kUnevenShare) *
                                (double(shape.deepest) / double(std::max<int64_t>(shape.depth, 1)) - 1) *
                                std::min(queued - 1, 1.0) / queued;
  return (shape.launches - 1) * kLaunchMicroseconds + uneven * cycles / device.cycles_per_us;
}

}  // namespace convprim::mma_sync
