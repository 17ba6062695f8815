// The gradient of a depthwise filter on 16-bit channels-last data, straight from global memory. It needs no tiles and
// only pairs of channels, which suits small images and any even number of channels.
//
// A block has a few pairs of channels, and a split of the strips: runs of kStrip pixels in a row of dy. A thread keeps
// the sums of all the taps of one pair, and takes one strip at a time. In the end the threads of a pair add up their
// sums through shared memory.
#include <array>

#include "direct/small_window/kernels.h"
#include "gpu/overlap.cuh"
#include "transform/pack.cuh"

namespace convprim::small_window {
namespace {

template <class T, int kSpan, int kStride, int kResident>
__global__ void __launch_bounds__(kFilterThreads, kResident)
    filter_kernel(const __grid_constant__ FilterArguments arguments, const T* x, const T* dy, float* partials) {
  using Pair = gpu::Pack<T, 2>;
  constexpr int kInputs = (kStrip - 1) * kStride + kSpan;
  __shared__ float2 row_sums[kSpan][kFilterThreads];
  const int pairs = arguments.pairs.value;
  int split = int(blockIdx.x), lane = int(threadIdx.x);
  const int first_channel = arguments.channel_tiles.peel(split) * 2 * pairs;
  const int pair = arguments.pairs.peel(lane), channel = first_channel + 2 * pair;
  const bool works = lane < arguments.strip_lanes && channel < arguments.channels;
  const int first = split * arguments.split_strips, end = min(first + arguments.split_strips, arguments.strips);
  follow_previous_kernel();

  float2 sums[kSpan][kSpan] = {};
#pragma unroll 1
  for (int strip = first + lane; works && strip < end; strip += arguments.strip_lanes) {
    int image = strip;
    const int column = arguments.across.peel(image) * kStrip, row = arguments.down.peel(image);
    const int top = row * kStride - arguments.top_pad, left = column * kStride - arguments.left_pad;
    const T* const gradients = dy + (image * arguments.dy.n + row * arguments.dy.h + column * arguments.dy.w + channel);
    Pair own[kStrip];
#pragma unroll
    for (int i = 0; i < kStrip; ++i)
      own[i] = Pair::load_if(column + i < arguments.dy.width, gradients + int64_t(i) * arguments.dy.w);
    const T* inputs =
        x + (image * arguments.x.n + channel) + int64_t(top) * arguments.x.h + int64_t(left) * arguments.x.w;
#pragma unroll
    for (int r = 0; r < kSpan; ++r, inputs += arguments.x.h) {
      const int width = unsigned(top + r) < unsigned(arguments.x.height) ? arguments.x.width : 0;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        const Pair value = Pair::load_if(unsigned(left + i) < unsigned(width), inputs + int64_t(i) * arguments.x.w);
#pragma unroll
        for (int output = 0; output < kStrip; ++output) {
          const int s = i - output * kStride;
          if (s < 0 || s >= kSpan) continue;
          sums[r][s].x += value[0] * own[output][0];
          sums[r][s].y += value[1] * own[output][1];
        }
      }
    }
  }

  // For each row of the filter, the lane s of a pair adds up the tap s.
  partials += (int64_t(split) * kSpan * kSpan + lane) * arguments.channels + channel;
#pragma unroll
  for (int r = 0; r < kSpan; ++r, partials += kSpan * arguments.channels) {
    if (r > 0) __syncthreads();
#pragma unroll
    for (int s = 0; s < kSpan; ++s) row_sums[s][threadIdx.x] = sums[r][s];
    __syncthreads();
    if (!works || lane >= kSpan) continue;
    float2 total{};
#pragma unroll 4
    for (int other = 0; other < arguments.strip_lanes; ++other) {
      const float2 sum = row_sums[lane][other * pairs + pair];
      total = {total.x + sum.x, total.y + sum.y};
    }
    *reinterpret_cast<float2*>(partials) = total;
  }
}

template <class T>
void launch_square(Context& context, int square, const FilterArguments& arguments, const Buffers& buffers,
                   float* partials) {
  const int blocks = ceil_div(arguments.strips, arguments.split_strips) * arguments.channel_tiles.value;
  with_index<std::size(kSquares)>(square, [&](auto index) {
    constexpr Square kSquare = kSquares[index];
    launch(context, filter_kernel<T, kSquare.taps, kSquare.stride, filter_residency(kSquare.taps)>,
           overlapping(dim3(blocks), kFilterThreads), arguments, static_cast<const T*>(buffers.x),
           static_cast<const T*>(buffers.y), partials);
  });
}

}  // namespace

void launch_filter(Context& context, DataType type, int square, const FilterArguments& arguments,
                   const Buffers& buffers, float* partials) {
  (type == DataType::kHalf ? launch_square<Half> : launch_square<Bfloat16>)(context, square, arguments, buffers,
                                                                            partials);
}

}  // namespace convprim::small_window
