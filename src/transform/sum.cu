// The sums behind the bias gradient and global average pooling. A block makes some of the sums over one split of their
// terms: its threads are columns, which own sums, by rows, which take turns at the terms and meet in shared memory.
// Threads and packs run along whichever of the two is contiguous. A second kernel adds the splits.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "gpu/partial_sums.h"
#include "runtime/scratch.h"
#include "transform/gpu.h"
#include "transform/pack.cuh"
#include "transform/walk.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 8;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLeastColumns = 16;              // where they are contiguous: 256 bytes of packs
constexpr size_t kMostSplitBytes = 512 << 10;  // of all the splits' sums

struct Reduction {
  Walk sums;   // through the input, the output and one split's sums
  Walk terms;  // through the input
  int64_t share, sums_in_all;
  int columns, rows;
  Divisor fastest;  // the columns if the sums are innermost, else the rows
  bool sums_innermost;
  bool is_short;  // the terms have at most two axes, and 32 bits reach them
  Divisor inner_terms;
  // Where a block's sums go: to the splits' sums, or else to the output.
  void *split_sums, *output;
  bool output_is_float;
};

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sum_kernel(const __grid_constant__ Reduction job, const T* from, Real alpha, Real beta) {
  __shared__ Real shared[kLanes][kThreads];
  follow_previous_kernel();
  const int thread = int(threadIdx.x), owned = job.sums_innermost ? kLanes : 1;
  int slow = thread;
  const int fast = job.fastest.peel(slow);
  const int row = job.sums_innermost ? slow : fast, column = job.sums_innermost ? fast : slow;
  const int64_t index = int64_t(blockIdx.x) * job.columns + column;
  const bool active = row < job.rows && column < job.columns && index < job.sums.elements;
  const int64_t end = active ? min((blockIdx.y + 1) * job.share, job.terms.elements) : 0;
  const Walk::Place place = job.sums.locate(index);
  from += place.offsets[0];

  Real sums[kLanes] = {};
  auto add_terms = [&](auto term, const auto& offset_of) {
    for (const auto stop = decltype(term)(end); term < stop;) {
      Pack<T, kLanes> packs[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, term += job.rows)
        packs[i] = Pack<T, kLanes>::load_if(term < stop, from + offset_of(term));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        auto four = [&](int j) { return (packs[j][i] + packs[j + 1][i]) + (packs[j + 2][i] + packs[j + 3][i]); };
        sums[i] += four(0) + four(4);
      }
    }
  };
  const int64_t first = blockIdx.y * job.share + row;
  if (job.is_short) {
    add_terms(int(first), [&](int term) {
      const auto inner = uint32_t(job.inner_terms.peel(term));
      return inner * uint32_t(job.terms.axes[0].strides[0]) + term * uint32_t(job.terms.axes[1].strides[0]);
    });
  } else {
    add_terms(first, [&](int64_t term) { return job.terms.locate(term).offsets[0]; });
  }
#pragma unroll
  for (int i = 1; i < kLanes; ++i) sums[0] += job.sums_innermost ? 0 : sums[i];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) shared[i][thread] = sums[i];
  for (int rows = job.rows; rows > 1; rows = (rows + 1) / 2) {
    __syncthreads();
    const int partner = thread + (rows + 1) / 2 * (job.sums_innermost ? job.columns : 1);
    for (int i = 0; active && row < rows / 2 && i < owned; ++i) shared[i][thread] += shared[i][partner];
  }
  if (!active || row != 0) return;
#pragma unroll 1
  for (int i = 0; i < owned; ++i) {
    auto blend = [&](auto* output) {
      auto& element = output[place.offsets[1] + i * (job.sums.axes[0].strides[1] / kLanes)];
      element = std::decay_t<decltype(element)>(alpha * shared[i][thread] + (beta != 0 ? beta * Real(element) : 0));
    };
    if (job.split_sums != nullptr) {
      const int64_t offset = place.offsets[2] + i * (job.sums.axes[0].strides[2] / kLanes);
      static_cast<Real*>(job.split_sums)[blockIdx.y * job.sums_in_all + offset] = shared[i][thread];
    } else {
      job.output_is_float ? blend(static_cast<float*>(job.output)) : blend(static_cast<T*>(job.output));
    }
  }
}

// The sums of packed planes of an odd size, which hold no aligned packs. A block copies its planes as one run.
constexpr int kBlockPlanes = 128, kMostPlaneBytes = 256;

template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kBlockPlanes)
    sum_planes_kernel(const T* from, T* to, int planes, int pixels, Real alpha, Real beta) {
  extern __shared__ uint4 packs[];
  follow_previous_kernel();
  const int first = int(blockIdx.x) * kBlockPlanes, thread = int(threadIdx.x);
  const int count = min(planes - first, kBlockPlanes) * pixels / kPackLanes<T>;
  const auto* const source = reinterpret_cast<const uint4*>(from + int64_t(first) * pixels);
  for (int start = thread; start < count; start += kLoadsInFlight * kBlockPlanes) {
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = source[min(start + i * kBlockPlanes, count - 1)];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (start + i * kBlockPlanes < count) packs[start + i * kBlockPlanes] = loaded[i];
  }
  __syncthreads();
  if (first + thread >= planes) return;
  const T* const own = reinterpret_cast<const T*>(packs) + thread * pixels;
  Real sums[2] = {Real(own[0])};
#pragma unroll 4
  for (int i = 1; i < pixels; i += 2) {
    sums[0] += Real(own[i]);
    sums[1] += Real(own[i + 1]);
  }
  T& element = to[first + thread];
  element = T(alpha * (sums[0] + sums[1]) + (beta != 0 ? beta * Real(element) : 0));
}

// False if the tensors do not suit.
bool sum_planes(Context& context, const Input& from, const Output& to) {
  const Tensor& x = from.tensor;
  const int64_t planes = x.dims[kN] * x.dims[kC], plane_bytes = x.pixels() * element_bytes(x.type);
  if (to.tensor.elements() != planes || to.tensor.type != x.type || !to.tensor.is_packed(Layout::kChannelsFirst) ||
      !x.is_packed(Layout::kChannelsFirst) || x.pixels() % 2 == 0 || plane_bytes > kMostPlaneBytes ||
      x.bytes() % kPackBytes != 0 || planes > INT32_MAX / 2 || !is_aligned(from.data, kPackBytes))
    return false;
  with_type(x.type, [&](auto zero) {
    using T = decltype(zero);
    launch(context, sum_planes_kernel<T>,
           overlapping(unsigned(ceil_div(planes, kBlockPlanes)), kBlockPlanes, int(kBlockPlanes * plane_bytes)),
           static_cast<const T*>(from.data), static_cast<T*>(to.data), int(planes), int(x.pixels()),
           Accumulator<T>(to.alpha), Accumulator<T>(to.beta));
  });
  return true;
}

// Turns the innermost axis into packs. False if the input has no such packs.
bool find_packs(Reduction& job, const Input& from, int lanes) {
  Walk &inner = job.sums_innermost ? job.sums : job.terms, &outer = job.sums_innermost ? job.terms : job.sums;
  auto is_whole = [&](const Walk::Axis& axis) { return axis.strides[0] % lanes == 0; };
  if (lanes > 1 && !(is_aligned(from.data, size_t(lanes) * element_bytes(from.tensor.type)) &&
                     inner.has_runs(0, lanes) && std::all_of(outer.axes, outer.axes + kRank, is_whole)))
    return false;
  inner = inner.in_tiles(lanes, 1, 1);
  return true;
}

// Sets the columns, the rows and the share.
void divide_work(Reduction& job, int64_t wanted_blocks, int64_t most_splits) {
  // As few rows as fill the card, because their sums must meet; where the terms are innermost, enough to coalesce.
  const int64_t most_rows =
      job.sums_innermost ? kThreads / std::min<int64_t>(job.sums.elements, kLeastColumns) : kThreads;
  const int64_t turns = ceil_div(job.terms.elements, kLoadsInFlight);
  const int64_t filling = wanted_blocks * kThreads / job.sums.elements;
  const int64_t wanted_rows = std::min(turns, job.sums_innermost ? filling : std::max<int64_t>(filling, 32));
  for (job.rows = 1; 2 * job.rows <= std::min(wanted_rows, most_rows);) job.rows *= 2;
  const int64_t blocks = ceil_div(job.sums.elements, kThreads / job.rows);
  job.columns = int(ceil_div(job.sums.elements, blocks));
  if (job.sums_innermost) job.rows = kThreads / job.columns;
  job.fastest = Divisor(job.sums_innermost ? job.columns : job.rows);
  const int64_t splits = std::min({wanted_blocks / blocks, turns / job.rows, most_splits});
  job.share = round_up(ceil_div(job.terms.elements, std::max<int64_t>(splits, 1)), job.rows);
}

template <class T, int kLanes>
void reduce(Context& context, Reduction job, const Input& from, const Output& to) {
  using Real = Accumulator<T>;
  if (!find_packs(job, from, kLanes)) {
    if constexpr (kLanes > 1) reduce<T, kLanes / 2>(context, job, from, to);
    return;
  }
  divide_work(job, int64_t(context.facts.multiprocessors) * kBlocksPerMultiprocessor,
              int64_t(kMostSplitBytes / sizeof(Real)) / job.sums_in_all);
  job.is_short = job.terms.rank <= 2 && std::max(from.tensor.span(), job.terms.elements) <= INT32_MAX / 2;
  if (job.is_short) job.inner_terms = Divisor(job.terms.size(0));
  const int splits = int(ceil_div(job.terms.elements, job.share));
  auto sum_splits = [&] {
    launch(context, sum_kernel<T, kLanes>,
           overlapping(dim3(unsigned(ceil_div(job.sums.elements, job.columns)), splits), kThreads), job,
           static_cast<const T*>(from.data), Real(to.alpha), Real(to.beta));
  };
  if (splits == 1) return sum_splits();
  const StreamScratch scratch(context, splits * job.sums_in_all * sizeof(Real));
  job.split_sums = scratch.data();
  sum_splits();
  add_partial_sums(context, to.tensor.packed(Layout::kChannelsLast), job.split_sums, splits, to.tensor, to.data,
                   {to.alpha, to.beta, to.beta != 0 ? to.data : nullptr});
}

}  // namespace

void sum(Context& context, const Input& from, const Output& to) {
  if (sum_planes(context, from, to)) return;
  Tensor kept = from.tensor, summed = from.tensor;
  for (int dim = 0; dim < kRank; ++dim) (to.tensor.dims[dim] == 1 ? kept : summed).dims[dim] = 1;
  Reduction job{{kept, to.tensor, to.tensor.packed(Layout::kChannelsLast)}, {summed}};
  job.sums_in_all = to.tensor.elements();
  job.sums_innermost = from.tensor.nearest_layout() == Layout::kChannelsLast;
  job.output = to.data;
  job.output_is_float = to.tensor.type == DataType::kFloat;
  with_type(from.tensor.type,
            [&](auto zero) { reduce<decltype(zero), kPackLanes<decltype(zero)>>(context, job, from, to); });
}

}  // namespace convprim::gpu
