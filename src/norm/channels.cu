// The four passes of a norm whose sets are whole channels: batch, group and instance norm. They also apply the
// statistics of any other norm, an element at a time. A thread keeps the terms and the sums of its channels in
// registers, and norm/sweep.h says which elements it owns.
#include <algorithm>

#include "norm/gpu.h"
#include "norm/sweep.cuh"

namespace convprim::gpu {
namespace {

// The terms of a thread's lanes. Each thread works out one column's, and they are shared through shared memory.
template <class Real, int kLanes>
class Terms {
 public:
  template <class Walk>
  DEVICE Terms(const SweepArguments& arguments, const Walk& walk) : pass_(arguments.pass) {
    __shared__ NormTerms<Real> all[kSweepThreads];  // [lane][column of threads]
    const Sweep& sweep = arguments.sweep;
    const int own = sweep.slot_columns(), lane = threadIdx.x / sweep.width;
    const int64_t column = (walk.slab * sweep.width + threadIdx.x % sweep.width) * own + lane;
    if (lane < own && column < sweep.columns()) {
      const int64_t channel = column / sweep.repeat;
      NormTerms<Real> terms;
      const int64_t set = pass_.set_of(walk.image, channel, 0);
      pass_.load_channel(terms, channel);
      pass_.load_set(terms, set);
      all[threadIdx.x] = terms;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) lanes_[i] = all[(sweep.along_pixels ? 0 : i * sweep.width) + walk.column];
  }

  template <class Walk>
  DEVICE void move_to(const Walk& walk) {
    if (kLanes == 1 && pass_.norm.is_per_pixel()) pass_.load_set(lanes_[0], pass_.set_of(walk.image, 0, walk.position));
  }

  DEVICE const NormTerms<Real>& operator[](int lane) const { return lanes_[lane]; }

 private:
  const NormPass& pass_;
  NormTerms<Real> lanes_[kLanes];
};

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kSweepThreads, kStatisticsSweep.resident_blocks)
    statistics_kernel(const __grid_constant__ SweepArguments arguments) {
  Sweeper<T, kLanes, kStatisticsInputs> walk(arguments);
  MomentsValue<Real> values[kLanes] = {};
  // Welford's update, with one division for all the lanes.
#pragma unroll 1
  for (int count = 1; walk.steps > 0; ++count) {
    Real x[kLanes];
    walk.read(kSweptX, x);
    walk.advance();
    const Real share = kLanes > 1 ? Real(__fdividef(1, float(count))) : 1 / Real(count);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      Moments<Real>& moments = values[lane].moments;
      const Real step = x[lane] - moments.mean;
      moments = {Real(count), moments.mean + step * share, moments.squares + step * (step * (1 - share))};
    }
  }
  walk.write_part(values, arguments.pairs, arguments.after_pairs);
}

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kSweepThreads, kApplySweep.resident_blocks)
    apply_kernel(const __grid_constant__ SweepArguments arguments) {
  Sweeper<T, kLanes, kForwardInputs> walk(arguments);
  Terms<Real, kLanes> terms(arguments, walk);
#pragma unroll 1
  for (; walk.steps > 0; walk.advance()) {
    Real values[kLanes];
    walk.read(kSweptX, values);
    terms.move_to(walk);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = terms[lane].affine(values[lane]);
    walk.finish_forward(values);
  }
}

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kSweepThreads, kSumsSweep.resident_blocks)
    sums_kernel(const __grid_constant__ SweepArguments arguments) {
  Sweeper<T, kLanes, kSumsInputs> walk(arguments);
  Terms<Real, kLanes> terms(arguments, walk);
  SumsValue<Real> values[kLanes] = {};
#pragma unroll 1
  for (; walk.steps > 0; walk.advance()) {
    Real x[kLanes], dz[kLanes];
    walk.read(kSweptX, x);
    terms.move_to(walk);
    walk.read_dz(dz, [&](int lane) { return terms[lane].affine(x[lane]); });
    if (walk.has(kSweptOutput)) walk.write(kSweptOutput, dz);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      values[lane].add({{dz[lane], dz[lane] * terms[lane].normalised(x[lane])}});
  }
  walk.write_part(values, arguments.pairs);
}

template <class T, int kLanes, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kSweepThreads, kBackwardSweep.resident_blocks)
    backward_kernel(const __grid_constant__ SweepArguments arguments) {
  const NormPass& pass = arguments.pass;
  Sweeper<T, kLanes, kBackwardInputs> walk(arguments);
  // The last blocks have the fewest steps.
  const int64_t thread = int64_t(gridDim.x - 1 - blockIdx.x) * kSweepThreads + threadIdx.x;
  for (int64_t channel = thread; channel < pass.channels(); channel += int64_t(gridDim.x) * kSweepThreads)
    pass.write_parameter_gradients<Real>(channel);
  Terms<Real, kLanes> terms(arguments, walk);
  const bool is_fixed = pass.inverse_count == 0;
  SumsValue<Real> values[kLanes] = {};
#pragma unroll 1
  for (; walk.steps > 0; walk.advance()) {
    Real x[kLanes], dx[kLanes];
    walk.read(kSweptX, x);
    terms.move_to(walk);
    walk.read_dz(dx, [&](int lane) { return terms[lane].affine(x[lane]); });
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) dx[lane] = terms[lane].input_gradient(dx[lane], x[lane], is_fixed);
    walk.add_if_there(kSweptSkip, dx);
    walk.write(kSweptOutput, dx);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane].sums.first += dx[lane];
  }
  if (pass.gradients.input_sum != nullptr) walk.write_part(values, arguments.pairs);
}

}  // namespace

Grid SweepArguments::grid(bool reduces) const {
  const int ring = sweep.lanes > 1 ? rings_bytes : 0;
  const int value_bytes = 3 * element_bytes(sum_type(pass.x.tensor.type));
  const int threads = round_up(sweep.width * sweep.height, kWarp);
  return overlapping(unsigned(sweep.blocks()), threads,
                     std::max(ring, reduces ? threads * sweep.packs * sweep.lanes * value_bytes : 0));
}

SweepArguments sweep_arguments(const Context& context, const SweepKernel& kernel, const NormPass& pass, char* partials,
                               const Output& dz) {
  SweepArguments arguments{pass};
  arguments.activation = {pass.norm.activation.mode, float(pass.norm.activation.parameter)};
  const void* const data[kSweptTensors] = {pass.x.data,    pass.dy.data,     pass.z.data,
                                           pass.skip.data, pass.output.data, dz.data};
  const Tensor* tensors[kSweptTensors] = {};
  for (int i = 0; i < kSweptTensors; ++i)
    if (data[i] != nullptr) tensors[i] = i == kSweptDz ? &dz.tensor : &arguments.tensor(i);
  const bool aligned =
      std::all_of(data, data + kSweptTensors, [](const void* at) { return is_aligned(at, kPackBytes); });
  const Sweep& sweep = arguments.sweep = plan_sweep(context.facts, kernel, pass.norm, tensors, aligned);
  for (int i = 0; i < kSweptTensors; ++i) {
    arguments.data[i] = const_cast<void*>(data[i]);
    arguments.steps[i] = (pass.reversed ? -1 : 1) * sweep.parts * sweep.height * sweep.strides[i].position;
    if (i >= kSweptInputs || data[i] == nullptr) continue;
    arguments.ring_offsets[i] = arguments.rings_bytes;
    arguments.rings_bytes += sweep.packs * kSweepRingBytes;
  }
  const int64_t parameter_bytes = pass.channels() * element_bytes(pass.norm.parameter_type);
  arguments.lookahead.set(0, pass.parameters.weight, parameter_bytes);
  arguments.lookahead.set(1, pass.parameters.bias, parameter_bytes);
  arguments.pairs = partials;
  arguments.after_pairs = partials != nullptr ? partials + sweep.pairs_bytes(pass.x.tensor.type) : nullptr;
  return arguments;
}

void GpuNormPasses::find_statistics(Context& context, const NormPass& pass, char* partials) const {
  if (pass.norm.is_per_pixel()) return find_pixel_statistics(context, pass);
  const SweepArguments arguments = sweep_arguments(context, kStatisticsSweep, pass, partials);
  with_packs(arguments, [&](auto zero, auto lanes) {
    launch(context, statistics_kernel<decltype(zero), lanes()>, arguments.grid(true), arguments);
  });
  Combination combination = arguments.combination(pass.sets.images, pass.sets.channels, pass.statistics);
  combination.counts = arguments.after_pairs;
  combine(context, combination);
}

void GpuNormPasses::apply(Context& context, const NormPass& pass) const {
  const SweepArguments arguments = sweep_arguments(context, kApplySweep, pass, nullptr);
  with_packs(arguments, [&](auto zero, auto lanes) {
    launch(context, apply_kernel<decltype(zero), lanes()>, arguments.grid(false), arguments);
  });
}

void GpuNormPasses::sum_channels(Context& context, const NormPass& pass, char* partials, void* sums) const {
  const SweepArguments arguments = sweep_arguments(context, kSumsSweep, pass, partials);
  with_packs(arguments, [&](auto zero, auto lanes) {
    launch(context, sums_kernel<decltype(zero), lanes()>, arguments.grid(true), arguments);
  });
  const DataType type = sum_type(pass.x.tensor.type);
  char* products = static_cast<char*>(sums) + pass.sets.images * pass.channels() * element_bytes(type);
  combine(context, arguments.combination(pass.sets.images, 1, {type, sums, products}));
}

void GpuNormPasses::apply_backward(Context& context, const NormPass& pass, char* partials) const {
  const SweepArguments arguments = sweep_arguments(context, kBackwardSweep, pass, partials);
  void* input_sum = pass.gradients.input_sum;
  with_packs(arguments, [&](auto zero, auto lanes) {
    launch(context, backward_kernel<decltype(zero), lanes()>, arguments.grid(input_sum != nullptr), arguments);
  });
  if (input_sum != nullptr) combine(context, arguments.combination(1, 1, {pass.norm.parameter_type, input_sum}));
}

}  // namespace convprim::gpu

const convprim::NormPasses& convprim::gpu_norm_passes() {
  static const gpu::GpuNormPasses passes;
  return passes;
}
