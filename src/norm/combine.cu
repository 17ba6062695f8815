// The second step of a reduction over pixels: combines the parts that blocks have written, in a fixed order.
//
// A block owns a few neighbouring results of one image. Each result takes `span` neighbouring columns of every part.
// A thread keeps one result and some of its columns, and strides over the parts. The threads' values meet through
// shuffles, then shared memory, and on Hopper, where the parts are many, through a cluster of blocks.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "norm/combine.h"
#include "norm/reduction.cuh"
#include "runtime/shared_library.h"

namespace convprim {
namespace gpu {
namespace {

constexpr int kMostThreads = 512, kLoadsInFlight = 8, kMostCluster = 8;
constexpr int kSectorColumns = 4;  // pairs of floats in 32 bytes

struct Arguments {
  Combination combination;
  int lane_bits, width_bits;  // the threads along one result's columns, and along all the block's columns
  Divisor blocks_per_image, cluster;
  bool has_parts_inside;  // the inner loop, whose loads are in flight together, walks the parts, and else the columns
};

// One of a thread's two loops. It ends at `count`, and each turn moves on by `step`, which is `stride` pairs.
struct Walk {
  int count, step;
  int64_t stride;
};

template <class Value>
__global__ void __launch_bounds__(kMostThreads) combine_kernel(const __grid_constant__ Arguments arguments) {
  using Real = typename Value::Real;
  __shared__ Value values[kMostThreads];
  const Combination& combination = arguments.combination;
  const int lanes = 1 << arguments.lane_bits, width = 1 << arguments.width_bits;
  int image = int(blockIdx.x);
  const int thread = int(threadIdx.x), rank = arguments.cluster.peel(image);

  const int result = arguments.blocks_per_image.peel(image) * (width >> arguments.lane_bits) +
                     ((thread & (width - 1)) >> arguments.lane_bits);
  const int first_column = thread & (lanes - 1), first_part = (rank * int(blockDim.x) + thread) >> arguments.width_bits;
  const int step = (int(blockDim.x) * arguments.cluster.value) >> arguments.width_bits;
  const int64_t columns = combination.results * combination.span, start = image * combination.parts + first_part;
  const auto* pairs = static_cast<const Pair<Real>*>(combination.pairs) +
                      settled(start * columns + result * combination.span + first_column);
  const Real* const counts = static_cast<const Real*>(combination.counts) + settled(start);
  const int64_t index = settled(image * combination.results + result);
  const bool exists = result < combination.results, has_parts_inside = arguments.has_parts_inside;
  const Walk parts{exists ? int(combination.parts) - first_part : 0, step, step * columns};
  const Walk span{int(combination.span) - first_column, lanes, lanes};
  auto settle = [](Walk walk) { return Walk{settled(walk.count), settled(walk.step), settled(walk.stride)}; };
  const Walk inner = settle(has_parts_inside ? parts : span), outer = settle(has_parts_inside ? span : parts);
  const bool writes = rank == 0 && thread < width && first_column == 0 && exists;

#if __CUDA_ARCH__ >= 900
  if (arguments.cluster.value > 1) {  // the first block's shared memory exists only once it has started
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }
#endif

  follow_previous_kernel();

  Value value{};
#pragma unroll 1
  for (int line = 0; line < outer.count; line += outer.step, pairs += outer.stride) {
    const Pair<Real>* from = pairs;
#pragma unroll 1
    for (int first = 0; first < inner.count; first += kLoadsInFlight * inner.step) {
      Value terms[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, from += inner.stride) {
        const int at = first + i * inner.step;
        if (at < inner.count) terms[i] = Value::of(*from, counts + (has_parts_inside ? at : line));
      }
#pragma unroll
      for (int half = kLoadsInFlight / 2; half > 0; half /= 2)
#pragma unroll
        for (int i = 0; i < half; ++i) terms[i].add(terms[i + half]);
      value.add(terms[0]);
    }
  }

#pragma unroll 1
  for (int distance = 1; distance < kWarp; distance *= 2)
    if (distance < lanes || distance >= width) value.add(shuffled_down(value, distance));
  values[thread] = value;
  __syncthreads();
  if (thread < kWarp) {
    // The first warp's lanes share out the warps, and then meet again.
    value = {};
#pragma unroll 1
    for (int warp = thread >> arguments.width_bits; warp < blockDim.x / kWarp; warp += kWarp >> arguments.width_bits)
      value.add(values[warp * kWarp + (thread & (width - 1))]);

#pragma unroll 1
    for (int distance = width; distance < kWarp; distance *= 2) value.add(shuffled_down(value, distance));
  }
#if __CUDA_ARCH__ >= 900
  if (arguments.cluster.value > 1) {
    __shared__ Value gathered[kMostCluster][kWarp];

    if (thread < width) *static_cast<Value*>(__cluster_map_shared_rank(&gathered[rank][thread], 0)) = value;
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#pragma unroll 1
    for (int other = 1; writes && other < arguments.cluster.value; ++other) value.add(gathered[other][thread]);
  }
#endif
  if (!writes) return;
  const Pair<Real> pair = value.result();
  combination.to.write(index, pair.first, pair.second);
}

int bits_for(int64_t count, int most) {
  int bits = 0;
  while ((int64_t(1) << bits) < std::min<int64_t>(count, most)) ++bits;
  return bits;
}

}  // namespace

void combine(Context& context, const Combination& combination) {
  Arguments arguments{combination, bits_for(combination.span, kWarp)};
  // A block reads whole sectors, and more where that still leaves a block for every multiprocessor.
  const int64_t lanes = 1 << arguments.lane_bits,
                spare = combination.images * combination.results / context.facts.multiprocessors;
  arguments.width_bits = bits_for(std::max<int64_t>(kSectorColumns, lanes * std::max<int64_t>(1, spare / 2)), kWarp);
  const int width = 1 << arguments.width_bits;
  arguments.blocks_per_image = Divisor(ceil_div(combination.results, width / lanes));
  const int64_t blocks = combination.images * arguments.blocks_per_image.value;
  const int64_t wanted =
      width *
      std::min(combination.parts, ceil_div(combination.parts * ceil_div(combination.span, lanes), kLoadsInFlight));
  const int threads = std::max(kWarp, 1 << bits_for(wanted, kMostThreads));
  const bool of_moments = combination.counts != nullptr;
  auto* kernel = of_moments ? combine_kernel<MomentsValue<float>> : combine_kernel<SumsValue<float>>;
  if (combination.to.type == DataType::kDouble)
    kernel = of_moments ? combine_kernel<MomentsValue<double>> : combine_kernel<SumsValue<double>>;
  // A cluster's barrier costs about as much as a second round of loads.
  const int64_t room =
      context.facts.is_hopper() && wanted > 2 * threads ? ceil_div(context.facts.multiprocessors, blocks) : 1;
  // A refused cluster must not have the call planned again, since the kernel before this one has written its output.
  for (int cluster = 1 << bits_for(std::min(room, ceil_div(wanted, threads)), kMostCluster);; cluster /= 2) {
    if (cluster > context.facts.most_cluster) continue;
    arguments.cluster = Divisor(cluster);
    arguments.has_parts_inside =
        ceil_div(combination.parts, threads * cluster / width) >= ceil_div(combination.span, lanes);
    const Grid grid = overlapping(unsigned(blocks * cluster), threads, 0, cluster);
    try {
      return launch(context, kernel, grid, arguments);
    } catch (const MissingLibrary&) {
      if (cluster == 1) throw;
    }
  }
}

}  // namespace gpu

void combine_statistics(Context& context, const Norm& norm, const PartialReduction& partial, float* mean,
                        float* variance) {
  const int64_t images = norm.is_per_image() ? partial.images : 1;
  const int64_t results = norm.mode == NormMode::kGroup ? norm.groups : partial.channels;
  gpu::combine(context, {images,
                         partial.parts / images,
                         results,
                         partial.channels / results,
                         partial.pairs,
                         partial.counts,
                         {DataType::kFloat, mean, variance}});
}

void combine_backward_sums(Context& context, const Norm& norm, const PartialReduction& partial, float* sums) {
  const int64_t images = norm.is_per_image() ? partial.images : 1;
  gpu::combine(context, {images,
                         partial.parts / images,
                         partial.channels,
                         1,
                         partial.pairs,
                         nullptr,
                         {DataType::kFloat, sums, sums + images * partial.channels}});
}

}  // namespace convprim
