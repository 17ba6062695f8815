// Runs the passes of passes.h on the GPU, with a thread for each index.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "quantized/largest.cuh"
#include "quantized/passes.h"

namespace convprim::quantized::gpu {
namespace {

constexpr int kThreads = 256, kWaves = 32;

template <class Pass>
__global__ void __launch_bounds__(kThreads) run_pass(int64_t count, const __grid_constant__ Pass pass, float* largest) {
  follow_previous_kernel();
  float own = 0;
  for (int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads)
    own = greater(own, pass(index));
  raise_largest(largest, own);
}

__global__ void clear_kernel(float* largest) {
  follow_previous_kernel();
  *largest = 0;
}

// A warp takes a row.
__global__ void __launch_bounds__(kThreads)
    sum_rows_kernel(const int4* rows, int count, int vectors, int factor, int32_t* corrections) {
  constexpr int kOnes = 0x01010101;
  follow_previous_kernel();
  const int row = int(blockIdx.x * (kThreads / 32) + threadIdx.x / 32);
  if (row >= count) return;
  int sum = 0;
  for (int i = int(threadIdx.x % 32); i < vectors; i += 32) {
    const int4 words = rows[int64_t(row) * vectors + i];
    sum = __dp4a(words.x, kOnes, __dp4a(words.y, kOnes, __dp4a(words.z, kOnes, __dp4a(words.w, kOnes, sum))));
  }
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x % 32 == 0) corrections[row] = factor * sum;
}

}  // namespace

template <class Pass>
void run(Context& context, int64_t count, const Pass& pass, float* largest) {
  const int64_t blocks = std::min<int64_t>(ceil_div(count, kThreads), int64_t(kWaves) * context.facts.multiprocessors);
  launch(context, run_pass<Pass>, overlapping(dim3(blocks), kThreads), count, pass, largest);
}

template void run(Context&, int64_t, const Convert<float, 1>&, float*);
template void run(Context&, int64_t, const Convert<float, kWideLanes>&, float*);
template void run(Context&, int64_t, const Convert<double, 1>&, float*);
template void run(Context&, int64_t, const Pool<1>&, float*);
template void run(Context&, int64_t, const Pool<kWideLanes>&, float*);
template void run(Context&, int64_t, const Finish&, float*);
template void run(Context&, int64_t, const CopyInput&, float*);
template void run(Context&, int64_t, const CopyFilter&, float*);
template void run(Context&, int64_t, const PairFilter&, float*);
template void run(Context&, int64_t, const ResizeRows&, float*);

void clear(Context& context, float* largest) { launch(context, clear_kernel, overlapping(1, 1), largest); }

void sum_rows(Context& context, const void* rows, int count, int vectors, int factor, int32_t* corrections) {
  launch(context, sum_rows_kernel, overlapping(dim3(ceil_div(count, kThreads / 32)), kThreads),
         static_cast<const int4*>(rows), count, vectors, factor, corrections);
}

}  // namespace convprim::quantized::gpu
