// Depthwise 3x3 layers straight from global memory: forward at strides 1 and 2, and backward-data at stride 1. They
// have so few products that tiles in shared memory cost more than they save.
//
// A thread owns a strip of outputs below each other, in one channel or, where channels lie last, in a pack of them. All
// its loads are independent, and neighbouring threads share theirs through the first cache.
#include "core/solver.h"
#include "gpu/overlap.cuh"
#include "runtime/launch.h"
#include "transform/pack.cuh"

namespace convprim {
namespace {

using gpu::Pack;

constexpr int kThreads = 128, kResident = 4;
constexpr int kSide = 3, kTaps = kSide * kSide, kStrip = 7, kPackChannels = 4;

struct Image {
  int height, width;
  int n, c, h, w;  // strides

  explicit Image(const Tensor& tensor)
      : height(int(tensor.dims[kH])),
        width(int(tensor.dims[kW])),
        n(int(tensor.strides[kN])),
        c(int(tensor.strides[kC])),
        h(int(tensor.strides[kH])),
        w(int(tensor.strides[kW])) {}
};

struct Arguments {
  Image in, out;
  Divisor packs, columns, strips;
  int threads, top_pad, left_pad;
  bool reversed, is_plain;
};

__device__ __attribute__((noinline)) float smooth(Activation<float> activation, float value) {
  return activation.smooth(value);
}

// `offset` is that of the strip's first output, and `rows` of them exist.
template <class T, int kLanes>
DEVICE void apply_epilogue(const Arguments& arguments, const Epilogue<float>& epilogue, int channel, int offset,
                           int rows, float (&sums)[kStrip][kLanes]) {
  Pack<T, kLanes> residuals[kStrip] = {};
#pragma unroll
  for (int row = 0; row < kStrip; ++row)
    if (epilogue.residual != nullptr && row < rows)
      residuals[row] = residuals[0].load(static_cast<const T*>(epilogue.residual) + offset + row * arguments.out.h);
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const float scale = epilogue.scale_of<T>(channel + lane), bias = epilogue.bias_of<T>(channel + lane);
#pragma unroll
    for (int row = 0; row < kStrip; ++row)
      sums[row][lane] = scale * sums[row][lane] + epilogue.beta * residuals[row][lane] + bias;
  }
  const Activation<float> activation = epilogue.activation;
  if (activation.is_piecewise_linear()) {
#pragma unroll
    for (int i = 0; i < kStrip * kLanes; ++i)
      sums[i / kLanes][i % kLanes] = activation.piecewise_linear(sums[i / kLanes][i % kLanes]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kStrip * kLanes; ++i)
    sums[i / kLanes][i % kLanes] = smooth(activation, sums[i / kLanes][i % kLanes]);
}

template <class T, int kLanes, int kStride>
__global__ void __launch_bounds__(kThreads, kResident)
    small_window_kernel(const __grid_constant__ Arguments arguments, const T* in, const T* filter, T* out,
                        const __grid_constant__ Epilogue<float> epilogue) {
  using Lanes = Pack<T, kLanes>;
  int image = int(blockIdx.x * kThreads + threadIdx.x), channel = 0;
  const bool exists = image < arguments.threads;
  if (kLanes > 1) channel = arguments.packs.peel(image) * kLanes;
  const int column = arguments.columns.peel(image), first_row = arguments.strips.peel(image) * kStrip;
  if (kLanes == 1) channel = arguments.packs.peel(image);
  follow_previous_kernel();
  if (!exists) return;

  Lanes packed[kTaps];  // the lanes' filters, one after the other
#pragma unroll
  for (int i = 0; i < kTaps; ++i) packed[i] = Lanes::load(filter + channel * kTaps + i * kLanes);
  float weights[kLanes][kTaps];
#pragma unroll
  for (int i = 0; i < kLanes * kTaps; ++i) {
    const int mirror = i + kTaps - 1 - 2 * (i % kTaps);
    weights[i / kTaps][i % kTaps] =
        kStride == 1 && arguments.reversed ? packed[mirror / kLanes][mirror % kLanes] : packed[i / kLanes][i % kLanes];
  }

  const int top = first_row * kStride - arguments.top_pad, left = column * kStride - arguments.left_pad;
  in += image * arguments.in.n + channel * arguments.in.c + int64_t(top) * arguments.in.h +
        int64_t(left) * arguments.in.w;
  float sums[kStrip][kLanes] = {};
#pragma unroll
  for (int i = 0; i < (kStrip - 1) * kStride + kSide; ++i, in += arguments.in.h)
#pragma unroll
    for (int s = 0; s < kSide; ++s) {
      const bool inside =
          unsigned(top + i) < unsigned(arguments.in.height) && unsigned(left + s) < unsigned(arguments.in.width);
      const Lanes value = Lanes::load_if(inside, in + int64_t(s) * arguments.in.w);
#pragma unroll
      for (int item = 0; item < kStrip * kLanes; ++item) {
        const int row = item / kLanes, lane = item % kLanes, r = i - row * kStride;
        if (r >= 0 && r < kSide) sums[row][lane] += value[lane] * weights[lane][r * kSide + s];
      }
    }

  const int offset =
      image * arguments.out.n + channel * arguments.out.c + first_row * arguments.out.h + column * arguments.out.w;
  const int rows = arguments.out.height - first_row;
  if (!arguments.is_plain) apply_epilogue<T>(arguments, epilogue, channel, offset, rows, sums);
#pragma unroll
  for (int row = 0; row < kStrip; ++row)
    if (row < rows) Lanes::rounded(sums[row]).store(out + offset + row * arguments.out.h);
}

template <class T>
auto kernel_for(int lanes, int stride) {
  if (lanes == 1) return stride == 1 ? small_window_kernel<T, 1, 1> : small_window_kernel<T, 1, 2>;
  return stride == 1 ? small_window_kernel<T, kPackChannels, 1> : small_window_kernel<T, kPackChannels, 2>;
}

bool has_packs(const Tensor& tensor, int alignment) {
  const int64_t* strides = tensor.strides;
  return strides[kC] == 1 && alignment >= kPackChannels * element_bytes(tensor.type) &&
         (tensor.dims[kC] | strides[kN] | strides[kH] | strides[kW]) % kPackChannels == 0;
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments, int lanes, int stride) {
  // Cycles of a multiprocessor for a warp: to start, for each load, for each 16-bit element that it widens, and for
  // each product.
  constexpr double kWarpCycles = 40, kLoadCycles = 1.5, kWidenCycles = 2.5, kProductCycles = 0.5;
  constexpr double kMemoryShare = 1.08, kOverlap = 0.15, kStartMicroseconds = 2.5;
  const int loads = ((kStrip - 1) * stride + kSide) * kSide;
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
  if (problem.pass == Pass::kBackwardFilter) return "does not do backward-filter";
  if (depth.input != 1 || !depth.is_pointwise() || rows.taps != kSide || columns.taps != kSide || rows.dilation != 1 ||
      columns.dilation != 1 || !problem.w.is_packed(Layout::kChannelsFirst))
    return "needs a packed 3x3 filter with no dilation";
  if (rows.stride != columns.stride || rows.stride > (backward ? 1 : 2)) return "needs a stride of 1, or of 2 forward";
  if (request.device.capability < 80) return "needs compute capability 8.0 or later";
  if (problem.type() == DataType::kDouble || problem.math == Math::kStrict)
    return "does not take double or STRICT math";
  if (!problem.fits_32_bits()) return "needs offsets below 2^31";

  const Tensor &in = backward ? problem.y : problem.x, &out = problem.output();
  const Alignment& alignment = request.alignment;
  const bool packs = has_packs(problem.x, alignment.x) && has_packs(problem.y, alignment.y) &&
                     alignment.w >= kPackChannels * element_bytes(problem.type());
  if (!packs && !(in.has_unit_stride(kW) && out.has_unit_stride(kW)))
    return "needs contiguous rows, or aligned channels in multiples of 4";
  const int lanes = packs ? kPackChannels : 1, stride = int(rows.stride);
  const int64_t strips = ceil_div(out.dims[kH], kStrip), threads = out.elements() / out.dims[kH] / lanes * strips;
  if (threads > INT32_MAX - kThreads) return "needs offsets below 2^31";
  auto pad = [&](const Axis& axis) { return int(backward ? kSide - 1 - axis.pad : axis.pad); };
  const Arguments arguments{Image(in),
                            Image(out),
                            Divisor(problem.groups / lanes),
                            Divisor(out.dims[kW]),
                            Divisor(strips),
                            int(threads),
                            pad(rows),
                            pad(columns),
                            backward};

  auto run = [arguments, lanes, stride, type = problem.type(), pass = problem.pass](const Buffers& buffers,
                                                                                    Context& context) {
    Arguments call = arguments;
    call.is_plain = buffers.epilogue.only_scales() && buffers.epilogue.alpha == 1;
    with_type(type, [&](auto element) {
      using T = decltype(element);
      if constexpr (!std::is_same_v<T, double>) {
        launch(context, kernel_for<T>(lanes, stride),
               overlapping(dim3(ceil_div(arguments.threads, kThreads)), kThreads), call,
               static_cast<const T*>(pass == Pass::kForward ? buffers.x : buffers.y), static_cast<const T*>(buffers.w),
               static_cast<T*>(buffers.output(pass)), buffers.epilogue.as<float>());
      }
    });
  };
  plans.push_back({"", estimate(problem, request.device, arguments, lanes, stride), 0, 0, run});
  return nullptr;
}

const Registration kRegistration({"direct.small_window", Algorithm::kDirect, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim
