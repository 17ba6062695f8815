// Depthwise layers straight from global memory: forward at strides 1 and 2, and backward-data at stride 1. With 3x3
// filters, and in small layers with 5x5 or 7x7 ones, there are so few products that tiles in shared memory cost more
// than they save.
//
// A thread owns a strip of outputs below each other, in one channel or, where channels lie last, in a pack of them. All
// its loads are independent, and neighbouring threads share theirs through the first cache.
#include "direct/small_window/strip.cuh"
#include "gpu/overlap.cuh"

namespace convprim::small_window {
namespace {

template <class T, int kSpan, int kLanes, int kStride>
__global__ void __launch_bounds__(kThreads, kSpan < kWidestSide ? 4 : 3)
    small_window_kernel(const __grid_constant__ Arguments arguments, const T* in, const T* filter, T* out,
                        const __grid_constant__ Epilogue<float> epilogue) {
  using Lanes = Pack<T, kLanes>;
  constexpr int kTaps = kSpan * kSpan;
  int image = int((arguments.call.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * kThreads + threadIdx.x),
      channel = 0;
  const bool exists = image < arguments.threads;
  if (kLanes > 1) channel = arguments.packs.peel(image) * kLanes;
  const int column = arguments.columns.peel(image), first_row = arguments.strips.peel(image) * kStrip;
  if (kLanes == 1) channel = arguments.packs.peel(image);
  if (threadIdx.x < 32) prefetch(arguments.call.lookahead);
  follow_previous_kernel();
  if (!exists) return;

  float sums[kStrip][kLanes] = {};
  Terms<T, kLanes> terms{};
  if (!arguments.call.is_plain) terms.load(epilogue, arguments.call.has_packed_terms, channel);

  Lanes packed[kTaps];  // the lanes' filters, one after the other
#pragma unroll
  for (int i = 0; i < kTaps; ++i) packed[i] = Lanes::load(filter + channel * kTaps + i * kLanes);
  float weights[kLanes][kTaps];
#pragma unroll
  for (int i = 0; i < kLanes * kTaps; ++i) {
    const int mirror = i + kTaps - 1 - 2 * (i % kTaps);
    weights[i / kTaps][i % kTaps] = kStride == 1 && arguments.is_backward ? packed[mirror / kLanes][mirror % kLanes]
                                                                          : packed[i / kLanes][i % kLanes];
  }

  const int top = first_row * kStride - arguments.top_pad, left = column * kStride - arguments.left_pad;
  in += image * arguments.in.n + channel * arguments.in.c + int64_t(top) * arguments.in.h +
        int64_t(left) * arguments.in.w;
#pragma unroll
  for (int i = 0; i < (kStrip - 1) * kStride + kSpan; ++i, in += arguments.in.h)
#pragma unroll
    for (int s = 0; s < kSpan; ++s) {
      const bool inside =
          unsigned(top + i) < unsigned(arguments.in.height) && unsigned(left + s) < unsigned(arguments.in.width);
      const Lanes value = Lanes::load_if(inside, in + int64_t(s) * arguments.in.w);
#pragma unroll
      for (int item = 0; item < kStrip * kLanes; ++item) {
        const int row = item / kLanes, lane = item % kLanes, r = i - row * kStride;
        if (r >= 0 && r < kSpan) sums[row][lane] += value[lane] * weights[lane][r * kSpan + s];
      }
    }

  const int offset =
      image * arguments.out.n + channel * arguments.out.c + first_row * arguments.out.h + column * arguments.out.w;
  Strip<T, kLanes> strip{sums, terms, offset, arguments.out.h, arguments.out.height - first_row};
  if (!arguments.call.is_plain) apply_epilogue(epilogue, strip);
  strip.store(out);
}

template <class T, int kSpan, int kLanes>
auto kernel_with(int stride) {
  return stride == 1 ? small_window_kernel<T, kSpan, kLanes, 1> : small_window_kernel<T, kSpan, kLanes, 2>;
}

template <class T>
auto kernel_for(const Arguments& arguments) {
  const int lanes = arguments.lanes, stride = arguments.stride;
  if (arguments.side == kWidestSide) return small_window_kernel<T, kWidestSide, 1, 1>;
  if (arguments.side == kWideSide)
    return lanes == 1 ? kernel_with<T, kWideSide, 1>(stride)
                      : kernel_with<T, kWideSide, most_strip_lanes(kWideSide, sizeof(T))>(stride);
  return lanes == 1   ? kernel_with<T, kSide, 1>(stride)
         : lanes == 2 ? kernel_with<T, kSide, 2>(stride)
                      : kernel_with<T, kSide, kPackChannels>(stride);
}

}  // namespace

void launch_data(Context& context, const Problem& problem, Arguments arguments, const Buffers& buffers) {
  arguments.call = Call(context, problem, buffers);
  const void* const in = arguments.is_backward ? buffers.y : buffers.x;
  with_type(problem.type(), [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      launch(context, kernel_for<T>(arguments), overlapping(dim3(ceil_div(arguments.threads, kThreads)), kThreads),
             arguments, static_cast<const T*>(in), static_cast<const T*>(buffers.w),
             static_cast<T*>(buffers.output(problem.pass)), buffers.epilogue.as<float>());
    }
  });
}

}  // namespace convprim::small_window
