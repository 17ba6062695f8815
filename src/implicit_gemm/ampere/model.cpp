#include "implicit_gemm/ampere/model.h"

#include <cmath>

namespace convprim::ampere {
namespace {

// Cycles of a multiprocessor, fitted to timings on an H100. It is busy for each of these:
constexpr double kProductCycles = 0.000479, kSplitProductCycles = 0.00112;  // a byte of depth of one sum
constexpr double kCopyCycles = 0.13, kPlainCopyCycles = 0.159, kAcrossCycles = 0.014, kByteCycles = 0.00478;
constexpr double kStoreCycles = 0.137, kScatterCycles = 0.224, kBlockCycles = 720, kStepCycles = 135,
                 kSendCycles = 0.25;
// A phase's taps and outputs lie apart, and each takes a sector of its own where channels are not the innermost.
constexpr double kPhaseCopyCycles = 0.0502, kPhaseScatterCycles = 0.55;
// A block that is alone also waits:
constexpr double kStepLatency = 259, kPlainCopyLatency = 624, kBlockLatency = 1590, kClusterLatency = 159;
constexpr double kRankLatency = 24.3, kAloneShare = 1.02;
constexpr double kMemoryShare = 1.15, kWaveShare = 1.29, kStartMicroseconds = 0.738;

constexpr int kH100Operations = 4096;  // of its tensor cores, for each multiprocessor and cycle

double cube(double value) { return value * value * value; }

}  // namespace

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel) {
  const DeviceFacts& device = request.device;
  const int size = element_bytes(request.problem.type());
  const int64_t parts = int64_t(division.cluster) * division.splits;
  auto steps_of = [&](int64_t depth) { return double(ceil_div(ceil_div(depth, parts) * size, kernel.step_bytes)); };
  const double sums = double(division.rows) * division.columns;
  const double slowness = kH100Operations * device.multiprocessors * device.cycles_per_us / device.tensor_rate;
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
  const double step = multiply + copy(access.data, division.rows, shape.rows) +
                      copy(access.filter, division.columns, shape.columns) +
                      apart * division.columns * kernel.step_bytes / size + kStepCycles;
  const double stored = division.rows * double(std::min<int64_t>(division.columns, shape.columns)) / division.cluster;
  const double store = stored * (access.output.bytes > size ? kStoreCycles
                                 : shape.phases > 1         ? kPhaseScatterCycles
                                 : division.splits > 1      ? kStoreCycles
                                                            : kScatterCycles);
  const double ends = store + kBlockCycles + (division.cluster > 1 ? sums * kSendCycles : 0);
  const double busy = steps_of(shape.depth) * step + ends;
  const double latency = std::min(access.data.bytes, access.filter.bytes) < 4 ? kPlainCopyLatency : kStepLatency;
  auto alone = [&](int64_t depth) {
    return steps_of(depth) * (kAloneShare * step + latency) + kAloneShare * ends + kBlockLatency +
           (division.cluster > 1 ? kClusterLatency + kRankLatency * division.cluster : 0);
  };

  // Clusters of more than two blocks leave some multiprocessors of each group without one.
  const double usable = device.multiprocessors * (division.cluster > 2 ? 0.9 : 1);
  const double queued = std::ceil(double(shape.tiles(division) * parts) / usable);
  const double waves = std::ceil(queued / kernel.resident);
  const double memory = kMemoryShare * request.problem.bytes() / device.bytes_per_us * device.cycles_per_us;
  const double cycles = std::cbrt(
      cube(queued * busy) + cube(alone(shape.deepest) + kWaveShare * (waves - 1) * alone(shape.depth)) + cube(memory));
  return shape.launches * kStartMicroseconds + cycles / device.cycles_per_us;
}

}  // namespace convprim::ampere
