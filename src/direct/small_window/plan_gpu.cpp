// direct.small_window: depthwise 3x3 layers, forward at strides 1 and 2, and backward-data at stride 1.
#include "direct/small_window/kernels.h"

namespace convprim::small_window {
namespace {

bool has_packs(const Tensor& tensor, int alignment) {
  const int64_t* strides = tensor.strides;
  return strides[kC] == 1 && alignment >= kPackChannels * element_bytes(tensor.type) &&
         (tensor.dims[kC] | strides[kN] | strides[kH] | strides[kW]) % kPackChannels == 0;
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments) {
  // Cycles of a multiprocessor for a warp: to start, for each load, for each 16-bit element that it widens, and for
  // each product.
  constexpr double kWarpCycles = 40, kLoadCycles = 1.5, kWidenCycles = 2.5, kProductCycles = 0.5;
  constexpr double kMemoryShare = 1.08, kOverlap = 0.15, kStartMicroseconds = 2.5;
  const int lanes = arguments.lanes, loads = ((kStrip - 1) * arguments.stride + kSide) * kSide;
  const double widening = element_bytes(problem.type()) == 2 ? lanes * kWidenCycles : 0;
  const double warp = kWarpCycles + loads * (kLoadCycles + widening) + kStrip * kTaps * lanes * kProductCycles;
  const double blocks = ceil_div(ceil_div(arguments.threads, kThreads), device.multiprocessors);
  return kStartMicroseconds + overlapped(blocks * kThreads / 32 * warp / device.cycles_per_us,
                                         kMemoryShare * problem.bytes() / device.bytes_per_us, kOverlap);
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  const auto& [depth, rows, columns] = problem.axes;
  const bool backward = problem.pass == Pass::kBackwardData;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (depth.input != 1 || !depth.is_pointwise() || rows.taps != kSide || columns.taps != kSide || rows.dilation != 1 ||
      columns.dilation != 1 || !problem.w.is_packed(Layout::kChannelsFirst))
    return "needs a packed 3x3 filter with no dilation";
  if (rows.stride != columns.stride || rows.stride > (backward ? 1 : 2)) return "needs a stride of 1, or of 2 forward";

  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  const Alignment& alignment = request.alignment;
  const bool packs = has_packs(problem.x, alignment.x) && has_packs(problem.y, alignment.y) &&
                     alignment.w >= kPackChannels * element_bytes(problem.type());
  if (!packs && !(in.has_unit_stride(kW) && out.has_unit_stride(kW)))
    return "needs contiguous rows, or aligned channels in multiples of 4";
  const int lanes = packs ? kPackChannels : 1, stride = int(rows.stride);
  const int64_t strips = ceil_div(out.dims[kH], kStrip), threads = out.elements() / out.dims[kH] / lanes * strips;
  if (threads > INT32_MAX - kThreads) return "needs 32-bit offsets";
  auto pad = [&](const Axis& axis) { return int(backward ? kSide - 1 - axis.pad : axis.pad); };
  const Arguments arguments{Image(in),
                            Image(out),
                            Divisor(problem.groups / lanes),
                            Divisor(out.dims[kW]),
                            Divisor(strips),
                            int(threads),
                            pad(rows),
                            pad(columns),
                            lanes,
                            stride,
                            backward};

  auto run = [arguments, type = problem.type(), pass = problem.pass](const Buffers& buffers, Context& context) {
    launch_data(context, type, arguments, pass == Pass::kForward ? buffers.x : buffers.y, buffers.w,
                buffers.output(pass), buffers.epilogue.as<float>());
  };
  plans.push_back({"", estimate(problem, request.device, arguments), 0, 0, run});
  return nullptr;
}

const Registration kRegistration({"direct.small_window", Algorithm::kDirect, Processor::kGpu, plan,
                                  kDataPass | kSm80 | kNoDouble | kNoStrictMath | kShortOffsets});

}  // namespace
}  // namespace convprim::small_window
