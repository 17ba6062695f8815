#include <algorithm>

#include "gpu/overlap.cuh"
#include "plain/marks.h"

namespace convprim {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) clear_kernel(uint4* words, int64_t count) {
  follow_previous_kernel();
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < count; index += gridDim.x * kThreads)
    words[index] = {};
}

}  // namespace

void clear_marks(Context& context, const Marks& marks) {
  const auto count = int64_t(Marks::bytes(marks.numbering) / sizeof(uint4));
  const auto blocks = unsigned(std::min<int64_t>(ceil_div(count, kThreads), context.facts.multiprocessors));
  launch(context, clear_kernel, overlapping(blocks, kThreads), reinterpret_cast<uint4*>(marks.words), count);
}

}  // namespace convprim
