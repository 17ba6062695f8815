// The gradient of a depthwise filter in one launch, for layers so small that a second one would double their time.
//
// A block owns a channel. A thread keeps the sums of all its taps, and reads one pixel of dy at a time, with the window
// of x under it, straight from global memory. The warps then add their sums by shuffles, and meet in shared memory.
#include "direct/plane_sums/kernel.h"
#include "gpu/overlap.cuh"

namespace convprim::direct::plane_sums {
namespace {

template <class Output>
DEVICE void store(const Arguments& arguments, int offset, float sum) {
  const Epilogue<float>& epilogue = arguments.epilogue;
  sum *= epilogue.alpha;
  if (epilogue.residual != nullptr) sum += epilogue.beta * float(static_cast<const Output*>(epilogue.residual)[offset]);
  static_cast<Output*>(arguments.dw)[offset] = Output(sum);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) plane_sums_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ float warp_sums[kMostThreads / 32][kSpan * kSpan];
  const Side &rows = arguments.rows, &columns = arguments.columns;
  const int channel = int(blockIdx.x), thread = int(threadIdx.x);
  const T* const x = static_cast<const T*>(arguments.x) + channel * arguments.x_channel;
  const T* const dy = static_cast<const T*>(arguments.dy) + channel * arguments.dy_channel;
  follow_previous_kernel();

  float sums[kSpan * kSpan] = {};
#pragma unroll 2
  for (int pixel = thread; pixel < arguments.pixels; pixel += int(blockDim.x)) {
    int image = pixel;
    const int column = columns.outputs.peel(image), row = rows.outputs.peel(image);
    const float gradient = float(dy[image * arguments.dy_image + row * rows.dy_stride + column * columns.dy_stride]);
#pragma unroll
    for (int tap = 0; tap < kSpan * kSpan; ++tap) {
      const int h = row * rows.stride - rows.pad + tap / kSpan * rows.dilation;
      const int w = column * columns.stride - columns.pad + tap % kSpan * columns.dilation;
      T input{};
      if (unsigned(h) < unsigned(rows.inputs) && unsigned(w) < unsigned(columns.inputs))
        input = x[image * arguments.x_image + h * rows.x_stride + w * columns.x_stride];
      sums[tap] += gradient * float(input);
    }
  }

#pragma unroll
  for (int tap = 0; tap < kSpan * kSpan; ++tap) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sums[tap] += __shfl_xor_sync(~0U, sums[tap], distance);
    if (thread % 32 == 0) warp_sums[thread / 32][tap] = sums[tap];
  }
  __syncthreads();
  if (thread / kSpan >= rows.taps || thread % kSpan >= columns.taps) return;
  float total = 0;
  for (int warp = 0; warp < int(blockDim.x / 32); ++warp) total += warp_sums[warp][thread];
  const int offset =
      channel * arguments.dw_channel + thread / kSpan * rows.dw_stride + thread % kSpan * columns.dw_stride;
  arguments.writes_floats ? store<float>(arguments, offset, total) : store<T>(arguments, offset, total);
}

}  // namespace

void launch_kernel(Context& context, DataType type, int channels, int threads, const Arguments& arguments) {
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_same_v<T, double>)
      launch(context, plane_sums_kernel<T>, overlapping(dim3(channels), threads), arguments);
  });
}

}  // namespace convprim::direct::plane_sums
