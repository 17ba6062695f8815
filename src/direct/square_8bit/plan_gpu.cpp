// direct.square_8bit
#include <algorithm>
#include <tuple>

#include "direct/square_8bit/kernels.h"
#include "gpu/cost.h"
#include "quantized/operands.h"
#include "quantized/quantized.h"

namespace convprim::square_8bit {
namespace {

// The index of the problem's filter among those that are compiled, or -1.
int square_of(const Problem& problem) {
  const auto& [depth, rows, columns] = problem.axes;
  if (!depth.is_absent() || rows.dilation > 1 || columns.dilation > 1) return -1;
  const int count = problem.w.type == DataType::kFloat8 ? kFloat8Squares : int(std::size(kSquares));
  for (int index = 0; index < count; ++index) {
    const Square& square = kSquares[index];
    auto fits = [&](const Axis& axis) {
      return axis.taps == square.taps && axis.stride == square.stride && axis.pad < axis.taps;
    };
    if (fits(rows) && fits(columns) && (problem.pass == Pass::kForward || square.stride == 1)) return index;
  }
  return -1;
}

Arguments arguments_for(const Problem& problem, int square) {
  const Tensor &in = problem.input(), &out = problem.output();
  const bool forward = problem.pass == Pass::kForward;
  const int last_tap = kSquares[square].taps - 1;
  auto axis = [&](int dim) {
    const int pad = int(problem.axes[dim - kD].pad), stride = int(problem.w.strides[dim]);
    return RowAxis{int(in.dims[dim]),    int(out.dims[dim]),    forward ? pad : last_tap - pad,
                   int(in.strides[dim]), int(out.strides[dim]), forward ? stride : -stride};
  };
  return {axis(kH),
          axis(kW),
          int(in.strides[kN]),
          int(out.strides[kN]),
          int(first_tap_offset(problem.w) + (forward ? 0 : problem.w.offset(0, 0, 0, last_tap, last_tap))),
          square,
          problem.input_zero,
          Divisor(problem.groups / kChannels),
          Divisor(ceil_div(out.dims[kW], kPixels))};
}

double microseconds(const Request& request, const Arguments& arguments) {
  // Cycles of a multiprocessor for a warp: for each of its products and loads, and for the rest of a row.
  constexpr double kProductCycles = 0.6, kLoadCycles = 3.5, kRowCycles = 50, kWeightCycles = 3;
  constexpr double kRowLatency = 700, kStartMicroseconds = 4, kOverlap = 0.3;
  const auto [taps, stride, resident] = kSquares[arguments.square];
  const int products = taps * (request.problem.w.type == DataType::kFloat8 ? taps : ceil_div(taps, 4));
  const double row = kProductCycles * kPixels * kChannels * products +
                     kLoadCycles * stride * ((kPixels - 1) * stride + taps) + kRowCycles;
  const double rows = arguments.thread_rows + ceil_div(taps, stride) - 1;
  const double blocks = waves_of(request.device, ceil_div(arguments.threads, kThreads));
  const double busy = blocks * kThreads / 32 * (rows * row + kWeightCycles * kChannels * taps * taps);
  const double cycles = overlapped(busy, std::ceil(blocks / resident) * rows * kRowLatency, kOverlap);
  return kStartMicroseconds + roofline(request.device, cycles, request.problem.bytes(), kOverlap);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const int square = square_of(problem);
  if (problem.channels() != problem.groups || problem.filters() != problem.groups || square < 0)
    return "needs a 2-D depthwise layer with a small square filter";
  if (element_bytes(problem.output().type) != 1 || !quantized::has_vectors(problem.x, request.alignment.x, kChannels) ||
      !quantized::has_vectors(problem.y, request.alignment.y, kChannels))
    return "needs aligned channels-last 8-bit tensors in multiples of 4 channels";
  if (problem.w.span() != problem.w.elements() || problem.w.strides[kN] != problem.taps() ||
      request.alignment.w < kChannels)
    return "needs an aligned, packed filter";
  if (const Refusal refusal = quantized::refuse_operands(problem)) return refusal;

  Arguments arguments = arguments_for(problem, square), best = arguments;
  double time = INFINITY;
  for (int down = 1; down <= arguments.rows.output; down += ceil_div(down, 4)) {
    arguments.thread_rows = ceil_div(arguments.rows.output, down);
    arguments.down = Divisor(ceil_div(arguments.rows.output, arguments.thread_rows));
    arguments.threads = int(problem.batch()) * arguments.down.value * arguments.across.value * arguments.words.value;
    if (const double own = microseconds(request, arguments); own < time)
      std::tie(time, best) = std::pair(own, arguments);
  }
  plans.push_back({"", time, 0, 0, [best, problem](const Buffers& buffers, Context& context) {
                     Arguments call = best;
                     call.input = static_cast<const uint8_t*>(buffers.input(problem.pass));
                     call.filter = reinterpret_cast<const uint32_t*>(static_cast<const char*>(buffers.w) -
                                                                     first_tap_offset(problem.w));
                     call.target = quantized::Target(problem, buffers);
                     launch_data(context, call);
                   }});
  return nullptr;
}

const Registration kSolver({"direct.square_8bit", Algorithm::kDirect, Processor::kGpu, plan,
                            kEightBitData | kSm80 | kShortOffsets});

}  // namespace
}  // namespace convprim::square_8bit
