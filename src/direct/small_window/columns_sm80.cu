// The gradient of a depthwise filter, a channel to a block and an element to a load. It asks nothing of the
// strides, and a small layer needs no second kernel.
//
// A thread stays in one column of dy, of which it takes a strip of kStrip rows at a time. So the taps that lie left or
// right of x are the same for all its strips: they read a column inside, and their sums are dropped in the end. Then
// the sums meet in shared memory, where a few threads add up each tap.
#include <array>

#include "direct/small_window/kernels.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "plain/mend.cuh"
#include "transform/pack.cuh"

namespace convprim::small_window {
namespace {

// The pointer in registers of its own, so that one instruction adds an offset to it.
template <class T>
DEVICE const T* fixed(const T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <class T, int kSpan, int kStride>
__global__ void __launch_bounds__(kFilterThreads, columns_residency(kSpan))
    columns_kernel(const __grid_constant__ ColumnArguments arguments, const T* x, const T* dy, void* target,
                   const __grid_constant__ Epilogue<float> epilogue, const __grid_constant__ PlainSum plain) {
  using Element = gpu::Pack<T, 1>;
  extern __shared__ float thread_sums[];
  int split = int(blockIdx.x), lane = int(threadIdx.x);
  const int channel = arguments.channels.peel(split), column = arguments.columns.peel(lane);
  const int first = split * arguments.split_strips;
  const int end = lane < arguments.strip_lanes ? min(first + arguments.split_strips, arguments.strips) : 0;
  const int left = column * kStride - arguments.left_pad;
  const T* columns[kSpan];
#pragma unroll
  for (int s = 0; s < kSpan; ++s)
    columns[s] = fixed(x + (channel * arguments.x.c + min(max(left + s, 0), arguments.x.width - 1) * arguments.x.w));
  dy = fixed(dy + (channel * arguments.dy.c + column * arguments.dy.w));
  follow_previous_kernel();

  float sums[kSpan][kSpan] = {};
#pragma unroll 1
  for (int strip = first + lane; strip < end; strip += arguments.strip_lanes) {
    int image = strip;
    const int row = arguments.down.peel(image) * kStrip, top = row * kStride - arguments.top_pad;
    // An offset wraps round only where no row exists.
    auto offset = [&](const Image& tensor, int at) { return image * uint32_t(tensor.n) + at * uint32_t(tensor.h); };
    Element own[kStrip];
#pragma unroll
    for (int i = 0; i < kStrip; ++i)
      own[i] = Element::load_if(row + i < arguments.dy.height, dy + offset(arguments.dy, row + i));
#pragma unroll
    for (int i = 0; i < (kStrip - 1) * kStride + kSpan; ++i)
#pragma unroll
      for (int s = 0; s < kSpan; ++s) {
        const Element value = Element::load_if(unsigned(top + i) < unsigned(arguments.x.height),
                                               columns[s] + offset(arguments.x, top + i));
#pragma unroll
        for (int output = 0; output < kStrip; ++output)
          if (const int r = i - output * kStride; r >= 0 && r < kSpan) sums[r][s] += value[0] * own[output][0];
      }
  }

#pragma unroll
  for (int tap = 0; tap < kSpan * kSpan; ++tap)
    thread_sums[tap * blockDim.x + threadIdx.x] =
        unsigned(left + tap % kSpan) < unsigned(arguments.x.width) ? sums[tap / kSpan][tap % kSpan] : 0;
  __syncthreads();
  const int sharers = arguments.tap_sharers;
  const int tap = int(threadIdx.x) >> (__ffs(sharers) - 1), sharer = int(threadIdx.x) & (sharers - 1);
  float total = 0;
  if (tap < kSpan * kSpan)  // each tap starts in another bank
    for (int i = sharer; i < int(blockDim.x); i += sharers)
      total += thread_sums[tap * blockDim.x + ((i + tap * sharers) & (blockDim.x - 1))];
  for (int distance = sharers / 2; distance > 0; distance /= 2) total += __shfl_xor_sync(~0U, total, distance);
  if (tap >= kSpan * kSpan || sharer > 0) return;
  const int offset = channel * kSpan * kSpan + tap;
  if (arguments.writes_partials) {
    static_cast<float*>(target)[int64_t(split) * arguments.channels.value * kSpan * kSpan + offset] = total;
  } else {
    static_cast<T*>(target)[offset] = epilogue.finish<T>(mended<T>(plain, offset, total), offset, 0);
  }
}

}  // namespace

void launch_columns(Context& context, DataType type, int square, const ColumnArguments& arguments,
                    const Buffers& buffers, const SumTarget& target) {
  const int blocks = ceil_div(arguments.strips, arguments.split_strips) * arguments.channels.value;
  with_operand(type, [&](auto element) {
    using T = decltype(element);
    with_index<std::size(kSquares)>(square, [&](auto index) {
      constexpr Square kSquare = kSquares[index];
      launch(
          context, columns_kernel<T, kSquare.taps, kSquare.stride>,
          overlapping(dim3(blocks), arguments.threads, kSquare.taps * kSquare.taps * arguments.threads * sizeof(float)),
          arguments, static_cast<const T*>(buffers.x), static_cast<const T*>(buffers.y), target.data,
          target.epilogue.as<float>(), target.plain);
    });
  });
}

}  // namespace convprim::small_window
