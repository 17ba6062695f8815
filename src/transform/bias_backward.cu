// The bias gradient. A block sums some channels over one split of the pixels: its threads are columns, which own
// channels, by rows, which take turns at the pixels and meet in shared memory. A thread's pack runs along whichever of
// the two is contiguous. A second kernel adds the splits.
#include <algorithm>
#include <vector>

#include "gpu/partial_sums.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"
#include "transform/gpu.h"
#include "transform/pack.cuh"
#include "transform/walk.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 4;
constexpr int kMostColumns = 32;
constexpr int kBlocksPerMultiprocessor = 4;

// The call has no workspace, so the handle keeps the splits' sums, apart for each stream. Memory comes several slots at
// a time, so that a call on a new stream, as in a graph's capture, does not allocate.
class SplitSums {
 public:
  static constexpr size_t kSlotBytes = 512 << 10, kSlotsAtATime = 16;

  void* of_stream(void* stream) {
    const size_t slot = std::find(streams_.begin(), streams_.end(), stream) - streams_.begin();
    if (slot == memory_.size() * kSlotsAtATime) memory_.emplace_back(allocate(kSlotBytes * kSlotsAtATime), cudaFree);
    if (slot == streams_.size()) streams_.push_back(stream);
    return static_cast<char*>(memory_[slot / kSlotsAtATime].get()) + slot % kSlotsAtATime * kSlotBytes;
  }

 private:
  std::vector<void*> streams_;
  std::vector<std::shared_ptr<void>> memory_;
};

struct Reduction {
  Walk pixels;  // in packs, if those run along them
  int64_t channels, channel_stride, share;
  Divisor columns;
  int rows;
  bool packs_channels;
  // Where a block's sums go: to the splits' sums, or else to dbias.
  void *split_sums, *dbias;
  int64_t dbias_stride;
  bool dbias_is_float;
};

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads)
    bias_backward_kernel(const __grid_constant__ Reduction job, const T* __restrict__ dy, Real alpha, Real beta) {
  __shared__ Real shared[kLanes][kThreads];
  const int thread = int(threadIdx.x), columns = job.columns.value, owned = job.packs_channels ? kLanes : 1;
  int row = thread;
  const int64_t channel = (int64_t(blockIdx.x) * columns + job.columns.peel(row)) * owned;
  const bool active = row < job.rows && channel < job.channels;
  const int64_t end = active ? min((blockIdx.y + 1) * job.share, job.pixels.elements) : 0;
  dy += channel * job.channel_stride;

  Real sums[kLanes] = {};
  for (int64_t pixel = blockIdx.y * job.share + row; pixel < end;) {
    Pack<T, kLanes> packs[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, pixel += job.rows)
      if (pixel < end) packs[i] = Pack<T, kLanes>::load(dy + job.pixels.locate(pixel).offsets[0]);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sums[i] += (packs[0][i] + packs[1][i]) + (packs[2][i] + packs[3][i]);
  }
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (i > 0 && !job.packs_channels) sums[0] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < kLanes; ++i) shared[i][thread] = sums[i];
  for (int rows = job.rows; rows > 1; rows = (rows + 1) / 2) {
    __syncthreads();
    for (int i = 0; row < rows / 2 && i < owned; ++i) shared[i][thread] += shared[i][thread + (rows + 1) / 2 * columns];
  }
  if (!active || row != 0) return;
#pragma unroll 1
  for (int i = 0; i < owned; ++i) {
    auto blend = [&](auto* dbias) {
      auto& element = dbias[(channel + i) * job.dbias_stride];
      element = std::decay_t<decltype(element)>(alpha * shared[i][thread] + (beta != 0 ? beta * Real(element) : 0));
    };
    if (job.split_sums != nullptr) {
      static_cast<Real*>(job.split_sums)[blockIdx.y * job.channels + channel + i] = shared[i][thread];
    } else {
      job.dbias_is_float ? blend(static_cast<float*>(job.dbias)) : blend(static_cast<T*>(job.dbias));
    }
  }
}

// Fills in the pixels and packs_channels. False if dy has no such packs.
bool find_packs(Reduction& job, const Input& dy, int lanes) {
  Tensor one_channel = dy.tensor;
  one_channel.dims[kC] = 1;
  const Walk pixels{one_channel};
  auto is_whole = [&](const Walk::Axis& axis) { return axis.strides[0] % lanes == 0; };
  job.packs_channels =
      job.channel_stride == 1 && job.channels % lanes == 0 && std::all_of(pixels.axes, pixels.axes + kRank, is_whole);
  job.pixels = job.packs_channels ? pixels : pixels.in_tiles(lanes, 1, 1);
  return lanes == 1 || (is_aligned(dy.data, size_t(lanes) * element_bytes(dy.tensor.type)) &&
                        (job.packs_channels || (pixels.has_runs(0, lanes) && job.channel_stride % lanes == 0)));
}

template <class T, int kLanes>
void reduce(Context& context, const Input& dy, const Output& dbias) {
  using Real = Accumulator<T>;
  Reduction job{};
  job.channels = dy.tensor.dims[kC], job.channel_stride = dy.tensor.strides[kC];
  if (!find_packs(job, dy, kLanes)) {
    if constexpr (kLanes > 1) reduce<T, kLanes / 2>(context, dy, dbias);
    return;
  }
  const int64_t all_columns = job.packs_channels ? job.channels / kLanes : job.channels;
  const bool channels_last = dy.tensor.nearest_layout() == Layout::kChannelsLast;
  const int64_t groups = channels_last ? ceil_div(all_columns, kMostColumns) : all_columns;
  job.columns = Divisor(ceil_div(all_columns, groups));
  job.rows = kThreads / job.columns.value;
  const int64_t wanted_splits = std::min({ceil_div(context.facts.multiprocessors * kBlocksPerMultiprocessor, groups),
                                          job.pixels.elements / (job.rows * kLoadsInFlight * 2),
                                          int64_t(SplitSums::kSlotBytes / sizeof(Real)) / job.channels});
  job.share = round_up(ceil_div(job.pixels.elements, std::max<int64_t>(wanted_splits, 1)), job.rows);
  const int splits = int(ceil_div(job.pixels.elements, job.share));
  job.split_sums = splits > 1 ? context.state<SplitSums>().of_stream(context.stream) : nullptr;
  job.dbias = dbias.data, job.dbias_stride = dbias.tensor.strides[kC];
  job.dbias_is_float = dbias.tensor.type == DataType::kFloat;
  launch(context, bias_backward_kernel<T, kLanes>, {dim3(unsigned(groups), splits), kThreads}, job,
         static_cast<const T*>(dy.data), Real(dbias.alpha), Real(dbias.beta));
  if (splits == 1) return;
  add_partial_sums(context, dbias.tensor.packed(Layout::kChannelsLast), job.split_sums, splits, dbias.tensor,
                   dbias.data, {dbias.alpha, dbias.beta, dbias.beta != 0 ? dbias.data : nullptr});
}

}  // namespace

void bias_backward(Context& context, const Input& dy, const Output& dbias) {
  with_type(dy.tensor.type, [&](auto zero) { reduce<decltype(zero), kPackLanes<decltype(zero)>>(context, dy, dbias); });
}

}  // namespace convprim::gpu
