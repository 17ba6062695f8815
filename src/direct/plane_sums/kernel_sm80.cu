// The gradient of a depthwise filter in one launch, for layers so small that a second one would double their time.
//
// A block owns a channel. A thread keeps the sums of all its taps, and reads a few pixels of dy at a time, with the
// windows of x under them, straight from global memory. The warps then add their sums by shuffles, and meet in shared
// memory.
#include "direct/plane_sums/kernel.h"
#include "gpu/overlap.cuh"
#include "gpu/strided.cuh"

namespace convprim::direct::plane_sums {
namespace {

constexpr int kTaps = kSpan * kSpan;

template <class T>
__global__ void __launch_bounds__(kMostThreads) plane_sums_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ float warp_sums[kMostThreads / 32][kTaps];
  const Side &rows = arguments.rows, &columns = arguments.columns;
  const int channel = int(blockIdx.x), thread = int(threadIdx.x);
  const T* const x = static_cast<const T*>(arguments.x) + channel * arguments.x_channel;
  const T* const dy = static_cast<const T*>(arguments.dy) + channel * arguments.dy_channel;
  follow_previous_kernel();

  float sums[kTaps] = {};
#pragma unroll 1
  for (int first = thread; first < arguments.pixels; first += kBatch * int(blockDim.x)) {
    T gradients[kBatch] = {}, inputs[kBatch][kTaps] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int image = first + i * int(blockDim.x);
      if (image >= arguments.pixels) break;
      const int column = columns.outputs.peel(image), row = rows.outputs.peel(image);
      gradients[i] = dy[image * arguments.dy_image + row * rows.dy_stride + column * columns.dy_stride];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const unsigned h = row * rows.stride - rows.pad + tap / kSpan * rows.dilation;
        const unsigned w = column * columns.stride - columns.pad + tap % kSpan * columns.dilation;
        const T* const input = strided(x, 1, image * arguments.x_image + h * rows.x_stride + w * columns.x_stride);
        if (h < unsigned(rows.inputs) && w < unsigned(columns.inputs)) inputs[i][tap] = *input;
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch * kTaps; ++i)
      sums[i % kTaps] += float(gradients[i / kTaps]) * float(inputs[i / kTaps][i % kTaps]);
  }

#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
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
  if (arguments.writes_floats) {
    static_cast<float*>(arguments.dw)[offset] = arguments.epilogue.finish<float>(total, offset, 0);
  } else {
    static_cast<T*>(arguments.dw)[offset] = arguments.epilogue.finish<T>(total, offset, 0);
  }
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
