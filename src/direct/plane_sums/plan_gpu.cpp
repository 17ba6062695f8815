// direct.plane_sums: the filter gradient of small channels-first depthwise layers.
#include "core/error.h"
#include "core/solver.h"
#include "direct/plane_sums/kernel.h"
#include "gpu/cost.h"

namespace convprim::direct::plane_sums {
namespace {

Arguments arguments_of(const Problem& problem) {
  const Tensor &x = problem.x, &dy = problem.y, &dw = problem.w;
  auto side = [&](int dim) {
    const Axis& axis = problem.axes[dim - kD];
    return Side{Divisor(axis.output), int(axis.input),      int(axis.taps),
                int(axis.stride),     int(axis.dilation),   int(axis.pad),
                int(x.strides[dim]),  int(dy.strides[dim]), int(dw.strides[dim])};
  };
  return {side(kH),
          side(kW),
          int(problem.batch() * dy.pixels()),
          int(x.strides[kN]),
          int(x.strides[kC]),
          int(dy.strides[kN]),
          int(dy.strides[kC]),
          int(dw.strides[kN]),
          dw.type == DataType::kFloat};
}

// The constants are fitted together to timings on an H100.
double estimate(const Problem& problem, int threads, const DeviceFacts& device) {
  constexpr double kStartMicroseconds = 0.338, kBlockMicroseconds = 1.16, kRoundMicroseconds = 0.133;
  constexpr double kPixelCycles = 47.2, kStrideCycles = 5.85, kSumCycles = 37.1, kMemoryShare = 1.32, kOverlap = 0.122;
  constexpr int kResidentThreads = 768;  // as the registers allow
  const double blocks = waves_of(device, problem.channels());
  const auto rounds = double(ceil_div(problem.batch() * problem.y.pixels(), threads));
  const double cycles = blocks * threads / 32 *
                        (rounds * (kPixelCycles + kStrideCycles * double(problem.axes[2].stride - 1)) + kSumCycles);
  const double latency =
      std::ceil(blocks / floor_div(kResidentThreads, threads)) * (kBlockMicroseconds + rounds * kRoundMicroseconds);
  return kStartMicroseconds + std::hypot(latency, roofline(device, cycles, kMemoryShare * problem.bytes(), kOverlap));
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  constexpr int64_t kMostPixels = 1 << 14;    // which keeps a thread's sums short, and so accurate
  constexpr int64_t kMostDilation = 1 << 16;  // taps that the filter lacks have positions too
  const Problem& problem = request.problem;
  const Axis &rows = problem.axes[1], &columns = problem.axes[2];
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (problem.batch() * problem.y.pixels() > kMostPixels) return "is for layers with few pixels in a channel";
  if (problem.x.pixel_stride() > 1 || problem.y.pixel_stride() > 1) return "needs channels-first tensors";
  if (!problem.axes[0].is_absent() || std::max(rows.taps, columns.taps) > kSpan ||
      std::max(rows.dilation, columns.dilation) > kMostDilation)
    return "needs one or two axes, with at most 3 taps along each";
  for (int threads = 128; threads <= kMostThreads; threads *= 2) {
    const double microseconds = estimate(problem, threads, request.device);
    if (microseconds > request.microseconds_to_beat) continue;
    plans.push_back({text(threads), microseconds, 0, 0, [=](const Buffers& buffers, Context& context) {
                       Arguments arguments = arguments_of(problem);
                       arguments.x = buffers.x;
                       arguments.dy = buffers.y;
                       arguments.dw = buffers.w;
                       arguments.epilogue = buffers.epilogue.as<float>();
                       launch_kernel(context, problem.type(), int(problem.channels()), threads, arguments);
                     }});
  }
  return nullptr;
}

const Registration kSolver({"direct.plane_sums", Algorithm::kDirect, Processor::kGpu, plan,
                            kFilterPass | kSm80 | kNoDouble | kShortOffsets});

}  // namespace
}  // namespace convprim::direct::plane_sums
