// A row of blocks owns one batch norm, and a thread one channel. The norms travel in the launch's arguments.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "norm/batch_norms.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kMostBlocksPerNorm = 16;
constexpr int kMostArgumentBytes = 4096;

template <class Entry>
struct Entries {
  static constexpr int kMost = kMostArgumentBytes / sizeof(Entry);
  Entry norms[kMost];
};

template <class Entry>
__global__ void __launch_bounds__(kThreads) batch_norms_kernel(const __grid_constant__ Entries<Entry> entries) {
  follow_previous_kernel();
  const Entry& norm = entries.norms[blockIdx.y];
  for (int64_t channel = blockIdx.x * kThreads + threadIdx.x; channel < norm.channels; channel += gridDim.x * kThreads)
    process_channel(norm, channel);
}

// The same module may be called twice in a step, and then its updates must run in order.
bool conflict(const convprimRunningStatistics_t& a, const convprimRunningStatistics_t& b) {
  return a.runningMean == b.runningMean || a.runningVariance == b.runningVariance;
}
bool conflict(const convprimBatchNormFold_t& a, const convprimBatchNormFold_t& b) {
  return a.scale == b.scale || a.shift == b.shift;
}

}  // namespace

template <class Entry>
void process_batch_norms(Context& context, const Entry* norms, int count) {
  for (int next = 0; next < count;) {
    Entries<Entry> entries{};
    int taken = 0;
    int64_t channels = 0;
    auto meets_next = [&](const Entry& earlier) { return conflict(earlier, norms[next]); };
    for (; next < count && taken < entries.kMost && std::none_of(entries.norms, entries.norms + taken, meets_next);
         ++next) {
      entries.norms[taken++] = norms[next];
      channels = std::max(channels, norms[next].channels);
    }
    const auto blocks = unsigned(std::min<int64_t>(ceil_div(channels, kThreads), kMostBlocksPerNorm));
    launch(context, batch_norms_kernel<Entry>, overlapping(dim3(blocks, taken), kThreads), entries);
  }
}

template void process_batch_norms(Context&, const convprimRunningStatistics_t*, int);
template void process_batch_norms(Context&, const convprimBatchNormFold_t*, int);

}  // namespace convprim::gpu
