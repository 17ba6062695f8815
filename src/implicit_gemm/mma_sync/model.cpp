#include "implicit_gemm/mma_sync/model.h"

#include <cmath>
#include <numeric>

#include "core/solver.h"
#include "gpu/cost.h"
#include "implicit_gemm/mma_sync/kernels.h"

namespace convprim::mma_sync {
namespace {

// Cycles of a multiprocessor, fitted to timings on an H100. It is busy for each of these:
constexpr double kProductCycles = 0.000385, kSplitProductCycles = 0.00144;  // a byte of depth of one sum
constexpr double kCopyCycles = 0.156, kPlainCopyCycles = 0.107, kAcrossCycles = 0.00189, kByteCycles = 0.00837;
constexpr double kStoreCycles = 0.00147, kScatterCycles = 0.161, kBlockCycles = 871, kStepCycles = 8.98,
                 kSendCycles = 0.135;
// An epilogue adds these to each store, and more to a single element than to one of a run.
constexpr double kTermCycles = 0.109, kSmoothCycles = 0.134, kResidualCycles = 0.00765, kScatterEpilogue = 6.76;
// A phase's taps and outputs lie apart, and each takes a sector of its own where channels are not the innermost.
constexpr double kPhaseCopyCycles = 0.0579, kPhaseScatterCycles = 0.256;
constexpr double kStrideCycles = 0.00218, kRaggedCycles = 0.005, kApartCycles = 0.005;  // see wasted_cycles
// A block that is alone also waits:
constexpr double kStepLatency = 631, kPlainCopyLatency = 628, kBlockLatency = 65.8, kClusterLatency = 349;
constexpr double kRankLatency = 70.8, kAloneShare = 0.433, kPlainLineLatency = 22.9, kStoreLatency = 0.25;
constexpr double kSteadyShare = 0.977, kMixedShare = 1.06, kSteadyLatency = 501;
constexpr double kHotLineCycles = 16;
constexpr double kNarrowShare = 1.45;  // of backward-filter, where it copies the pixels of planes in small pieces
constexpr double kMemoryShare = 1.21, kWaveShare = 1.63, kUnevenShare = 0.132, kUnevenPlanes = 0.3,
                 kStartMicroseconds = 1.38;

double cube(double value) { return value * value * value; }

// For each byte of the data that is copied. Single elements at a stride waste their sectors, and runs of channels the
// ends of their lines, the more so if the next pixel's run is not in the same line.
double wasted_cycles(const Problem& problem, const Access& data) {
  const bool backward = problem.pass == Pass::kBackwardData;
  const int size = element_bytes(problem.type());
  if (!backward && data.bytes == size) return kStrideCycles * double(std::min<int64_t>(problem.axes[2].stride, 8) - 1);
  const int64_t run = (backward ? problem.group_filters() : problem.group_channels()) * size;
  const double cycles =
      kRaggedCycles + (problem.groups > 1 ? kApartCycles * double(backward ? 1 : problem.axes[2].stride) : 0);
  return problem.x.has_unit_stride(kC) ? cycles * std::log2(kLineBytes / std::gcd(run, kLineBytes)) : 0;
}

}  // namespace

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel) {
  const DeviceFacts& device = request.device;
  const int size = element_bytes(request.problem.type());
  const int64_t parts = int64_t(division.cluster) * division.splits;
  auto steps_of = [&](int64_t depth) { return double(ceil_div(ceil_div(depth, parts) * size, kernel.step_bytes)); };
  const double sums = double(division.rows) * division.columns;
  const double slowness = tensor_slowness(device);
  const double multiply =
      sums * kernel.step_bytes * slowness * (kernel.products > 1 ? kSplitProductCycles : kProductCycles);
  // Two bytes cannot be copied asynchronously.
  auto copy = [&](const Access& access, int lines, int64_t existing) {
    const double cycles = (access.bytes < 4 ? kPlainCopyCycles : kCopyCycles) + (access.inner == 0 ? kAcrossCycles : 0);
    return kernel.step_bytes *
           (lines * cycles / access.bytes + double(std::min<int64_t>(lines, existing)) * kByteCycles);
  };
  const PerTensor<Access>& access = shape.access;
  const double apart = shape.phases > 1 && access.filter.bytes == size ? kPhaseCopyCycles * double(shape.phases) : 0;
  const double waste = wasted_cycles(request.problem, access.data);
  const bool is_steady = division.loop != Loop::kGeneral;
  const double step =
      (!is_steady                          ? 1
       : division.loop == Loop::kDataAlong ? kMixedShare
                                           : kSteadyShare) *
      (multiply + waste * division.rows * kernel.step_bytes + copy(access.data, division.rows, shape.rows) +
       copy(access.filter, division.columns, shape.columns) + apart * division.columns * kernel.step_bytes / size +
       kStepCycles);
  const double stored = division.rows * double(std::min<int64_t>(division.columns, shape.columns)) / division.cluster;
  const double store = stored * (access.output.bytes > size ? kStoreCycles
                                 : shape.phases > 1         ? kPhaseScatterCycles
                                 : division.splits > 1      ? kStoreCycles
                                                            : kScatterCycles);
  const EpilogueKind& kind = request.epilogue;
  const double epilogue =
      kind.is_empty() || division.splits > 1
          ? 0
          : (kTermCycles + (kind.is_smooth() ? kSmoothCycles : 0) + (kind.has_residual ? kResidualCycles : 0)) *
                (access.output.bytes > size ? 1 : kScatterEpilogue);
  const double ends = store + stored * epilogue + kBlockCycles + (division.cluster > 1 ? sums * kSendCycles : 0);
  const bool has_narrow_copies = request.problem.pass == Pass::kBackwardFilter && access.data.inner == 1 &&
                                 access.data.bytes < kVectorBytes &&
                                 (size == 2 || (!request.problem.is_unit_stride() && request.problem.taps() == 1));
  const double busy = steps_of(shape.depth) * step * (has_narrow_copies ? kNarrowShare : 1) + ends;
  const int plain_lines =
      (access.data.bytes < 4 ? division.rows : 0) + (access.filter.bytes < 4 ? division.columns : 0);
  // Without cp.async a step waits for one operand after the other.
  const double latency = is_steady         ? kSteadyLatency
                         : plain_lines > 0 ? kPlainCopyLatency + kPlainLineLatency * plain_lines
                                           : kStepLatency * (kernel.is_asynchronous ? 1 : 2);
  auto alone = [&](int64_t depth) {
    return steps_of(depth) * (kAloneShare * step + latency) + kAloneShare * ends + kBlockLatency +
           kStoreLatency * sums + (division.cluster > 1 ? kClusterLatency + kRankLatency * division.cluster : 0);
  };

  const auto queued = double(ceil_div(shape.tiles(division) * parts, usable_multiprocessors(device, division.cluster)));
  const double waves = std::ceil(queued / kernel.resident);
  const double memory = memory_cycles(device, kMemoryShare * request.problem.bytes());
  // Every tile of rows asks L2 for the same filter, and requests for parts of a line are not joined.
  const bool splits_lines =
      request.problem.pass != Pass::kBackwardFilter && request.problem.group_channels() * size % 128 != 0;
  const double hot = splits_lines ? kHotLineCycles * double(ceil_div(shape.rows, division.rows)) : 0;
  const double cycles =
      std::cbrt(cube(hot) + cube(queued * busy) +
                cube(alone(shape.deepest) + kWaveShare * (waves - 1) * alone(shape.depth)) + cube(memory));
  // Phases differ in depth, and the deep ones may meet on a multiprocessor.
  const double uneven = 1 + (access.output.bytes > size ? kUnevenShare : kUnevenPlanes) *
                                (double(shape.deepest) / double(std::max<int64_t>(shape.depth, 1)) - 1) *
                                std::min(queued - 1, 1.0) / queued;
  return shape.launches * kStartMicroseconds + uneven * cycles / device.cycles_per_us;
}

}  // namespace convprim::mma_sync
