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
    sum_kernel(const __grid_constant__ Reduction arguments, const T* from, Real alpha, Real beta) {
  __shared__ Real shared[kLanes][kThreads];
  follow_previous_kernel();
  const int thread = int(threadIdx.x), owned = arguments.sums_innermost ? kLanes : 1;
  int slow = thread;
  const int fast = arguments.fastest.peel(slow);
  const int row = arguments.sums_innermost ? slow : fast, column = arguments.sums_innermost ? fast : slow;
  const int64_t index = int64_t(blockIdx.x) * arguments.columns + column;
  const bool active = row < arguments.rows && column < arguments.columns && index < arguments.sums.elements;
  const int64_t end = active ? min((blockIdx.y + 1) * arguments.share, arguments.terms.elements) : 0;
  const Walk::Place place = arguments.sums.locate(index);
  from += place.offsets[0];

  Real sums[kLanes] = {};
  auto add_terms = [&](auto term, const auto& offset_of) {
    for (const auto stop = decltype(term)(end); term < stop;) {
      Pack<T, kLanes> packs[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, term += arguments.rows)
        packs[i] = Pack<T, kLanes>::load_if(term < stop, from + offset_of(term));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        auto four = [&](int j) { return (packs[j][i] + packs[j + 1][i]) + (packs[j + 2][i] + packs[j + 3][i]); };
        sums[i] += four(0) + four(4);
      }
    }
  };
  const int64_t first = blockIdx.y * arguments.share + row;
  if (arguments.is_short) {
    add_terms(int(first), [&](int term) {
      const auto inner = uint32_t(arguments.inner_terms.peel(term));
      return inner * uint32_t(arguments.terms.axes[0].strides[0]) + term * uint32_t(arguments.terms.axes[1].strides[0]);
    });
  } else {
    add_terms(first, [&](int64_t term) { return arguments.terms.locate(term).offsets[0]; });
  }
#pragma unroll
  for (int i = 1; i < kLanes; ++i) sums[0] += arguments.sums_innermost ? 0 : sums[i];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) shared[i][thread] = sums[i];
  for (int rows = arguments.rows; rows > 1; rows = (rows + 1) / 2) {
    __syncthreads();
    const int partner = thread + (rows + 1) / 2 * (arguments.sums_innermost ? arguments.columns : 1);
    for (int i = 0; active && row < rows / 2 && i < owned; ++i) shared[i][thread] += shared[i][partner];
  }
  if (!active || row != 0) return;
#pragma unroll 1
  for (int i = 0; i < owned; ++i) {
    auto blend = [&](auto* output) {
      auto& element = output[place.offsets[1] + i * (arguments.sums.axes[0].strides[1] / kLanes)];
      element = std::decay_t<decltype(element)>(alpha * shared[i][thread] + (beta != 0 ? beta * Real(element) : 0));
    };
    if (arguments.split_sums != nullptr) {
      const int64_t offset = place.offsets[2] + i * (arguments.sums.axes[0].strides[2] / kLanes);
      static_cast<Real*>(arguments.split_sums)[blockIdx.y * arguments.sums_in_all + offset] = shared[i][thread];
    } else {
      arguments.output_is_float ? blend(static_cast<float*>(arguments.output))
                                : blend(static_cast<T*>(arguments.output));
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
bool find_packs(Reduction& arguments, const Input& from, int lanes) {
  Walk &inner = arguments.sums_innermost ? arguments.sums : arguments.terms,
       &outer = arguments.sums_innermost ? arguments.terms : arguments.sums;
  auto is_whole = [&](const Walk::Axis& axis) { return axis.strides[0] % lanes == 0; };
  if (lanes > 1 && !(is_aligned(from.data, size_t(lanes) * element_bytes(from.tensor.type)) &&
                     inner.has_runs(0, lanes) && std::all_of(outer.axes, outer.axes + kRank, is_whole)))
    return false;
  inner = inner.in_tiles(lanes, 1, 1);
  return true;
}

// Sets the columns, the rows and the share.
void divide_work(Reduction& arguments, int64_t wanted_blocks, int64_t most_splits) {
  // As few rows as fill the card, because their sums must meet; where the terms are innermost, enough to coalesce.
  const int64_t most_rows =
      arguments.sums_innermost ? kThreads / std::min<int64_t>(arguments.sums.elements, kLeastColumns) : kThreads;
  const int64_t turns = ceil_div(arguments.terms.elements, kLoadsInFlight);
  const int64_t filling = wanted_blocks * kThreads / arguments.sums.elements;
  const int64_t wanted_rows = std::min(turns, arguments.sums_innermost ? filling : std::max<int64_t>(filling, 32));
  for (arguments.rows = 1; 2 * arguments.rows <= std::min(wanted_rows, most_rows);) arguments.rows *= 2;
  const int64_t blocks = ceil_div(arguments.sums.elements, kThreads / arguments.rows);
  arguments.columns = int(ceil_div(arguments.sums.elements, blocks));
  if (arguments.sums_innermost) arguments.rows = kThreads / arguments.columns;
  arguments.fastest = Divisor(arguments.sums_innermost ? arguments.columns : arguments.rows);
  const int64_t splits = std::min({wanted_blocks / blocks, turns / arguments.rows, most_splits});
  arguments.share = round_up(ceil_div(arguments.terms.elements, std::max<int64_t>(splits, 1)), arguments.rows);
}

template <class T, int kLanes>
void reduce(Context& context, Reduction arguments, const Input& from, const Output& to) {
  using Real = Accumulator<T>;
  if (!find_packs(arguments, from, kLanes)) {
    if constexpr (kLanes > 1) reduce<T, kLanes / 2>(context, arguments, from, to);
    return;
  }
  divide_work(arguments, int64_t(context.facts.multiprocessors) * kBlocksPerMultiprocessor,
              int64_t(kMostSplitBytes / sizeof(Real)) / arguments.sums_in_all);
  arguments.is_short =
      arguments.terms.rank <= 2 && std::max(from.tensor.span(), arguments.terms.elements) <= INT32_MAX / 2;
  if (arguments.is_short) arguments.inner_terms = Divisor(arguments.terms.size(0));
  const int splits = int(ceil_div(arguments.terms.elements, arguments.share));
  auto sum_splits = [&] {
    launch(context, sum_kernel<T, kLanes>,
           overlapping(dim3(unsigned(ceil_div(arguments.sums.elements, arguments.columns)), splits), kThreads),
           arguments, static_cast<const T*>(from.data), Real(to.alpha), Real(to.beta));
  };
  if (splits == 1) return sum_splits();
  const StreamScratch scratch(context, splits * arguments.sums_in_all * sizeof(Real));
  arguments.split_sums = scratch.data();
  sum_splits();
  add_partial_sums(context, {to.tensor.packed(Layout::kChannelsLast),
                             arguments.split_sums,
                             splits,
                             to.tensor,
                             to.data,
                             {to.alpha, to.beta, to.beta != 0 ? to.data : nullptr}});
}

}  // namespace

void sum(Context& context, const Input& from, const Output& to) {
  if (sum_planes(context, from, to)) return;
  Tensor kept = from.tensor, summed = from.tensor;
  for (int dim = 0; dim < kRank; ++dim) (to.tensor.dims[dim] == 1 ? kept : summed).dims[dim] = 1;
  Reduction arguments{{kept, to.tensor, to.tensor.packed(Layout::kChannelsLast)}, {summed}};
  arguments.sums_in_all = to.tensor.elements();
  arguments.sums_innermost = from.tensor.nearest_layout() == Layout::kChannelsLast;
  arguments.output = to.data;
  arguments.output_is_float = to.tensor.type == DataType::kFloat;
  with_type(from.tensor.type,
            [&](auto zero) { reduce<decltype(zero), kPackLanes<decltype(zero)>>(context, arguments, from, to); });
}

}  // namespace convprim::gpu
