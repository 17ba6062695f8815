// A block owns a tile of two axes: the one along which the partial results are contiguous, and the output's nearest
// other. A thread adds four neighbours over every slices-th split. The slices meet in shared memory, from where the
// tile is written in the output's own order, so that both sides are coalesced even when their layouts differ.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "gpu/overlap.cuh"
#include "gpu/partial_sums.h"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim {
namespace {

constexpr int kThreads = 256, kRun = 4, kLoadsInFlight = 4;
constexpr int kMostSlices = 32;  // leaves eight threads to a slice, which read 128 bytes together
constexpr int kLineBytes = 128;
constexpr int kSide = 32;  // of a tile that is transposed

struct SumAxis {
  int64_t size = 1, from_stride = 0, to_stride = 0;
  int is_channel = 0;
  int tile = 1;
  Divisor tiles;
};

struct Sum {
  SumAxis axes[kRank];  // the tile's two come first
  int64_t elements;
  int splits, slices;
  Divisor lanes, runs;  // threads to a slice, and to a row of the tile
  Divisor written_side;
  bool transposes, reads_vectors, writes_vectors;
  bool discards;  // only where each line of the partial results is read by the lanes of one warp
  int blocks;
};

template <class T>
struct Job {
  Sum sum;
  const Accumulator<T>* from;
  T* to;
  Epilogue<Accumulator<T>> epilogue;
};

// The second one's blocks follow the first one's. It may have none.
template <class T>
struct Jobs {
  Job<T> both[2];
};

template <class T>
struct alignas(kRun * sizeof(T) < 16 ? kRun * sizeof(T) : 16) Run {
  T values[kRun];
};

// Nobody reads a partial result again, so L2 need not write it to memory.
DEVICE void discard_line([[maybe_unused]] const void* line) {
#if __CUDA_ARCH__ >= 900
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

// Adds `count` runs, of which load(address) gives one. The wait is in the loop, since the assembler would move it to
// the start of the kernel's first basic block, ahead of all the arithmetic that it can hide.
template <class Real, class Load>
DEVICE Run<Real> add_runs(const Real* from, int64_t step, int count, Load load) {
  Run<Real> total{};
#pragma unroll 1
  for (; count > 0; count -= kLoadsInFlight) {
    wait_for_previous_kernel();
    Run<Real> runs[kLoadsInFlight] = {};
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j, from += step) load(runs[j], from, j < count);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kRun; ++i) total.values[i % kRun] += runs[i / kRun].values[i % kRun];
  }
  return total;
}

// A warp takes each sum of the tile that is not finite. The tile starts at the output's `offset`.
DEVICE void mend_tile(const Sum& sum, const PlainSum& plain, int64_t offset, int rows, int columns, float* sums) {
  const SumAxis &inner = sum.axes[0], &outer = sum.axes[1];
#pragma unroll 1
  for (int index = int(threadIdx.x / 32); index < rows * inner.tile; index += kThreads / 32) {
    const int row = index / inner.tile, column = index % inner.tile;
    if (column >= columns || isfinite(sums[index])) continue;
    const float value = sum_again_in_warp<float, Half, Bfloat16>(
        plain, offset + row * outer.to_stride + column * inner.to_stride, sums[index]);
    __syncwarp();
    if (threadIdx.x % 32 == 0) sums[index] = value;
  }
}

// With so few registers a multiprocessor is nearly full of threads. What spills is for the mending, which is a call.
template <class T, bool kMends, class Real = Accumulator<T>>
__global__ void __maxnreg__(sizeof(Real) == 4 ? 40 : 80)
    add_partial_sums_kernel(const __grid_constant__ Jobs<T> jobs, const __grid_constant__ PlainSum plain) {
  __shared__ Run<Real> sums[kThreads];
  int64_t offset = 0, channel = 0, left[2];
  const bool is_first = int(blockIdx.x) < jobs.both[0].sum.blocks;
  int block = int(blockIdx.x) - (is_first ? 0 : jobs.both[0].sum.blocks);
  const auto& [sum, partials, to, epilogue] = jobs.both[is_first ? 0 : 1];
  const Real* from = partials;
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const SumAxis& axis = sum.axes[i];
    const int64_t first = int64_t(axis.tiles.peel(block)) * axis.tile;
    from += first * axis.from_stride;
    offset += first * axis.to_stride;
    channel += first * axis.is_channel;
    if (i < 2) left[i] = axis.size - first;
  }
  const SumAxis &inner = sum.axes[0], &outer = sum.axes[1];
  const int columns = int(min(left[0], int64_t(inner.tile))), rows = int(min(left[1], int64_t(outer.tile)));
  int slice = int(threadIdx.x), row = sum.lanes.peel(slice);
  const int column = sum.runs.peel(row) * kRun;
  const bool inside = row < rows && column < columns;
  from += settled(row * outer.from_stride + column);
  const int own_splits = settled(inside ? (sum.splits - slice + sum.slices - 1) >> (__ffs(sum.slices) - 1) : 0);
  allow_next_kernel();  // this one is shorter than a launch

  auto load_vector = [](Run<Real>& run, const Real* source, bool exists) {
    if (exists) run = *reinterpret_cast<const Run<Real>*>(source);
  };
  auto load_elements = [&](Run<Real>& run, const Real* source, bool exists) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      if (exists && column + i < columns) run.values[i] = source[i];
  };
  const Real* const first = from + slice * sum.elements;
  const int64_t step = sum.slices * sum.elements;
  Run<Real> total = sum.reads_vectors ? add_runs(first, step, own_splits, load_vector)
                                      : add_runs(first, step, own_splits, load_elements);
  wait_for_previous_kernel();
  sums[threadIdx.x] = total;
  __syncwarp();
  if (sum.discards && inside) {  // the lanes of a line share out its splits
    constexpr int kLineLanes = kLineBytes / sizeof(Run<Real>);
    const int lane = column / kRun % kLineLanes;
#pragma unroll 1
    for (int split = slice + lane * sum.slices; split < sum.splits; split += kLineLanes * sum.slices)
      discard_line(from - lane * kRun + split * sum.elements);
  }
  for (int half = sum.slices / 2; half > 0; half /= 2) {
    __syncthreads();
    if (slice >= half) continue;
    const Run<Real> other = sums[threadIdx.x + half * sum.lanes.value];
    for (int i = 0; i < kRun; ++i) total.values[i] += other.values[i];
    sums[threadIdx.x] = total;
  }
  if constexpr (kMends) {
    const float all = total.values[0] + total.values[1] + total.values[2] + total.values[3];
    if (__syncthreads_or(is_first && !isfinite(all))) {
      mend_tile(sum, plain, offset, rows, columns, reinterpret_cast<float*>(sums));
      __syncthreads();
      total = sums[threadIdx.x];
    }
  }

  if (sum.writes_vectors) {
    Run<T> run;
    for (int i = 0; i < kRun; ++i) run.values[i] = T(epilogue.alpha * total.values[i]);
    if (inside && slice == 0) *reinterpret_cast<Run<T>*>(to + offset + row * outer.to_stride + column) = run;
    return;
  }
  __syncthreads();
#pragma unroll 1
  for (int index = int(threadIdx.x); index < inner.tile * outer.tile; index += kThreads) {
    int slow = index;
    const int fast = sum.written_side.peel(slow);
    const int i = sum.transposes ? slow : fast, j = sum.transposes ? fast : slow;
    if (i >= columns || j >= rows) continue;
    const int64_t at = offset + i * inner.to_stride + j * outer.to_stride;
    const Real value = reinterpret_cast<const Real*>(sums)[j * inner.tile + i];
    to[at] = epilogue.template finish<T>(value, at, channel + i * inner.is_channel + j * outer.is_channel);
  }
}

// Lists the axes in the order of the partial results, and joins neighbours that the output too walks as one.
void merge_axes(Sum& sum, const Tensor& partial, const Tensor& output, bool keeps_channel) {
  int order[kRank] = {kN, kC, kD, kH, kW}, count = 0;
  std::sort(order, order + kRank, [&](int a, int b) { return partial.strides[a] < partial.strides[b]; });
  for (const int dim : order) {
    if (output.dims[dim] == 1) continue;
    const SumAxis axis{output.dims[dim], partial.strides[dim], output.strides[dim], keeps_channel && dim == kC, 1, {}};
    SumAxis& last = sum.axes[std::max(count - 1, 0)];
    if (count > 0 && last.is_channel + axis.is_channel == 0 && axis.to_stride == last.to_stride * last.size) {
      last.size *= axis.size;
    } else {
      sum.axes[count++] = axis;
    }
  }
  if (count < 2) return;
  auto nearer = [](const SumAxis& a, const SumAxis& b) { return std::abs(a.to_stride) < std::abs(b.to_stride); };
  std::swap(sum.axes[1], *std::min_element(sum.axes + 1, sum.axes + count, nearer));
  sum.transposes = nearer(sum.axes[1], sum.axes[0]);
}

Sum sum_of(const DeviceFacts& device, const PartialSums& sums) {
  const auto& [partial, partials, splits, output, to, epilogue, discards] = sums;
  Sum sum{};
  merge_axes(sum, partial, output, epilogue.depends_on_channel());
  sum.elements = output.elements();
  sum.splits = splits;
  sum.slices = 1;
  // Slice until the card is a quarter full of threads, which leaves room for the next kernel to start, and while each
  // still has two splits to add.
  const int64_t wanted_threads = int64_t(device.multiprocessors) * 512;
  while (sum.slices < kMostSlices && 4 * sum.slices <= splits && sum.elements / kRun * sum.slices < wanted_threads)
    sum.slices *= 2;

  SumAxis &inner = sum.axes[0], &outer = sum.axes[1];
  const int lanes = kThreads / sum.slices;
  const int64_t wanted_rows = sum.transposes ? std::min<int64_t>(outer.size, lanes * kRun / kSide) : 1;
  const int64_t runs = ceil_div(inner.size, kRun);
  sum.lanes = Divisor(lanes);
  sum.runs = Divisor(ceil_div(runs, ceil_div(runs, lanes / wanted_rows)));
  inner.tile = sum.runs.value * kRun;
  outer.tile = int(std::min<int64_t>(lanes / sum.runs.value, outer.size));
  sum.written_side = Divisor(sum.transposes ? outer.tile : inner.tile);
  sum.reads_vectors = inner.size % kRun == 0;
  sum.writes_vectors = sum.reads_vectors && epilogue.only_scales() && inner.to_stride == 1 && uintptr_t(to) % 16 == 0;
  const int line = kLineBytes / (output.type == DataType::kDouble ? 8 : 4);
  sum.discards = discards && (inner.size | inner.tile) % line == 0 && uintptr_t(partials) % kLineBytes == 0;
  sum.blocks = 1;
  for (SumAxis& axis : sum.axes) {
    axis.tiles = Divisor(ceil_div(axis.size, axis.tile));
    sum.blocks *= axis.tiles.value;
    if (&axis != &inner && axis.to_stride % kRun != 0) sum.writes_vectors = false;
  }
  return sum;
}

}  // namespace

void add_partial_sums(Context& context, const PartialSums& sums, const PlainSum& plain,
                      const std::optional<PartialSums>& others) {
  const bool shares = others && others->output.type == sums.output.type;
  with_type(sums.output.type, [&](auto zero) {
    using T = decltype(zero);
    using Real = Accumulator<T>;
    auto job_of = [&](const PartialSums& given) -> Job<T> {
      return {sum_of(context.facts, given), static_cast<const Real*>(given.partials), static_cast<T*>(given.to),
              given.epilogue.as<Real>()};
    };
    const Jobs<T> jobs{{job_of(sums), shares ? job_of(*others) : Job<T>{}}};
    launch(context, plain ? add_partial_sums_kernel<T, std::is_same_v<Real, float>> : add_partial_sums_kernel<T, false>,
           overlapping(unsigned(jobs.both[0].sum.blocks + jobs.both[1].sum.blocks), kThreads), jobs, plain);
  });
  if (others && !shares) add_partial_sums(context, *others);
}

}  // namespace convprim
