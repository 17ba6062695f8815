// Layer and RMS norm with the channels last, in one pass each way. A row of threads owns a pixel, and each thread one
// to three packs of its channels. The row is a power of two of a warp's lanes, or whole warps, and its last threads may
// be idle.
#include "norm/gpu.h"
#include "norm/sweep.cuh"

namespace convprim::gpu {
namespace {

constexpr int kWarps = kSweepThreads / kWarp;

// Means over a row of threads, which each of them gets. The whole block must take part.
class RowMeans {
 public:
  DEVICE RowMeans(const SweepArguments& arguments, int row)
      : width_(arguments.sweep.width),
        first_warp_(row * (width_ / kWarp)),
        count_(float(arguments.pass.channels())),
        share_(1 / count_) {}

  template <int kCount>
  DEVICE void operator()(float (&sums)[kCount]) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : sums)
        if (distance < width_) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (width_ > kWarp) {
      // Two buffers take turns, so that one barrier is enough.
      __shared__ float of_warps[2][kCount][kWarps];
      turn_ ^= 1;
#pragma unroll
      for (int i = 0; i < kCount; ++i) of_warps[turn_][i][threadIdx.x / kWarp] = sums[i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = of_warps[turn_][i][first_warp_] + of_warps[turn_][i][first_warp_ + 1];
#pragma unroll 1
      for (int warp = 2; warp * kWarp < width_; ++warp) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] += of_warps[turn_][i][first_warp_ + warp];
      }
    }
#pragma unroll
    for (float& sum : sums) {
      // The correction makes the quotient exact where it can be, as for a constant.
      const float quotient = sum * share_;
      sum = fmaf(fmaf(-quotient, count_, sum), share_, quotient);
    }
  }

  // The mean of term(lane) over the threads that have a pixel.
  template <int kLanes, class Term>
  DEVICE float of(bool is_live, const Term& term) {
    float halves[2] = {term(0), term(1)};  // two chains, which do not wait for each other
#pragma unroll
    for (int lane = 2; lane < kLanes; ++lane) halves[lane % 2] += term(lane);
    float sums[1] = {is_live ? halves[0] + halves[1] : 0};
    (*this)(sums);
    return sums[0];
  }

 private:
  int width_, first_warp_, turn_ = 0;
  float count_, share_;
};

template <class T, int kLanes>
DEVICE void load_parameters(const SweepArguments& arguments, const void* array, int64_t slot, float absent,
                            float (&values)[kLanes]) {
  constexpr int kPackSize = kPackLanes<T>;
  auto channel_of = [&](int lane) {
    return (slot + lane / kPackSize * arguments.sweep.width) * kPackSize + lane % kPackSize;
  };
  auto load_packs = [&](const auto* from) {
    using Element = std::decay_t<decltype(*from)>;
#pragma unroll
    for (int first = 0; first < kLanes; first += kPackLanes<Element>) {
      const auto pack = Pack<Element>::load(from + channel_of(first));
#pragma unroll
      for (int lane = 0; lane < kPackLanes<Element>; ++lane) values[first + lane] = pack[lane];
    }
  };
  const DataType type = arguments.pass.norm.parameter_type;
  if (array == nullptr || slot >= arguments.sweep.slots) {
#pragma unroll
    for (float& value : values) value = absent;
  } else if (reinterpret_cast<uintptr_t>(array) % kPackBytes != 0) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = read_as<float>(array, type, channel_of(lane));
  } else if (type == DataType::kFloat) {
    load_packs(static_cast<const float*>(array));
  } else {
    load_packs(static_cast<const T*>(array));
  }
}

// An array of statistics, which is float or T.
template <class T>
struct Statistics {
  void* data;
  bool is_float;

  DEVICE float read(int64_t set) const {
    return is_float ? static_cast<const float*>(data)[set] : float(static_cast<const T*>(data)[set]);
  }
  DEVICE void write(int64_t set, float value) const {
    if (data != nullptr && is_float) static_cast<float*>(data)[set] = value;
    if (data != nullptr && !is_float) static_cast<T*>(data)[set] = T(value);
  }
};

template <class T>
DEVICE Statistics<T> statistics_in(const Norm& norm, const void* data) {
  return {const_cast<void*>(data), sizeof(T) == 4 || !norm.has_narrow_statistics};
}

template <class T, int kPacks, int kLanes = kPacks* kPackLanes<T>>
__global__ void __launch_bounds__(kSweepThreads, resident_blocks(kPixelSweep, kPacks))
    forward_kernel(const __grid_constant__ SweepArguments arguments) {
  const NormPass& pass = arguments.pass;
  if (threadIdx.x < kWarp) prefetch(arguments.lookahead);
  Sweeper<T, kLanes, kForwardInputs> walk(arguments);
  float weights[kLanes], biases[kLanes];
  load_parameters<T>(arguments, pass.parameters.weight, walk.slot, 1, weights);
  load_parameters<T>(arguments, pass.parameters.bias, walk.slot, 0, biases);
  RowMeans means(arguments, walk.row);
  const auto epsilon = float(pass.norm.epsilon);
  const int64_t first_set = walk.image * pass.sets.per_image;
#pragma unroll 1
  for (int step = 0; step < walk.block_steps; ++step) {
    const bool is_live = walk.steps > 0;
    float x[kLanes], mean = 0;
    walk.read(kSweptX, x);
    if (pass.norm.mode != NormMode::kRms) {
      mean = means.of<kLanes>(is_live, [&](int lane) { return x[lane]; });
      // A sum of floats is rounded where their mean is large, and a sum of 16-bit numbers is not.
      if (sizeof(T) == 4) mean += means.of<kLanes>(is_live, [&](int lane) { return x[lane] - mean; });
    }
#pragma unroll
    for (float& value : x) value -= mean;
    const float variance = means.of<kLanes>(is_live, [&](int lane) { return x[lane] * x[lane]; });
    const float inverse_deviation = rsqrtf(variance + epsilon);
    if (is_live) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = x[lane] * inverse_deviation * weights[lane] + biases[lane];
      walk.finish_forward(x);
      if (walk.column == 0) {
        statistics_in<T>(pass.norm, pass.statistics.first).write(first_set + walk.position, mean);
        statistics_in<T>(pass.norm, pass.statistics.second)
            .write(first_set + walk.position, pass.norm.has_inverted_variance ? inverse_deviation : variance);
      }
    }
    walk.advance();
  }
}

template <class T, int kPacks, int kLanes = kPacks* kPackLanes<T>>
__global__ void __launch_bounds__(kSweepThreads, resident_blocks(kPixelBackwardSweep, kPacks))
    backward_kernel(const __grid_constant__ SweepArguments arguments) {
  const NormPass& pass = arguments.pass;
  Sweeper<T, kLanes, kBackwardInputs> walk(arguments);
  const bool is_centred = pass.norm.mode != NormMode::kRms;
  // Each pixel's statistics are loaded a step ahead.
  float next_mean = 0, next_variance = 0;
  auto load_statistics = [&, first_set = walk.image * pass.sets.per_image](int64_t position) {
    if (is_centred) next_mean = statistics_in<T>(pass.norm, pass.parameters.mean).read(first_set + position);
    next_variance = statistics_in<T>(pass.norm, pass.parameters.variance).read(first_set + position);
  };
  if (walk.steps > 0) load_statistics(walk.position);
  float weights[kLanes], biases[kLanes];
  load_parameters<T>(arguments, pass.parameters.weight, walk.slot, 1, weights);
  load_parameters<T>(arguments, pass.parameters.bias, walk.slot, 0, biases);
  RowMeans means(arguments, walk.row);
  const auto epsilon = float(pass.norm.epsilon);
  SumsValue<float> parameter_sums[kLanes] = {}, input_sums[kLanes] = {};
#pragma unroll 1
  for (int step = 0; step < walk.block_steps; ++step) {
    const bool is_live = walk.steps > 0;
    const float mean = next_mean;
    const float inverse_deviation = pass.norm.has_inverted_variance ? next_variance : rsqrtf(next_variance + epsilon);
    if (walk.steps > 1) load_statistics(walk.next_position());
    float x[kLanes], dx[kLanes], sums[2] = {};
    walk.read(kSweptX, x);
    if (is_live) {
#pragma unroll
      for (float& value : x) value = (value - mean) * inverse_deviation;
      walk.read_dz(dx, [&](int lane) { return x[lane] * weights[lane] + biases[lane]; });
      if (walk.has(kSweptDz)) walk.write(kSweptDz, dx);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        parameter_sums[lane].add({{dx[lane], dx[lane] * x[lane]}});
        dx[lane] *= weights[lane];
        sums[0] += dx[lane];
        sums[1] += dx[lane] * x[lane];
      }
    }
    means(sums);
    if (is_live) {
      const float mean_gradient = is_centred ? sums[0] : 0;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane)
        dx[lane] = (dx[lane] - (x[lane] * sums[1] + mean_gradient)) * inverse_deviation;
      walk.add_if_there(kSweptSkip, dx);
      walk.write(kSweptOutput, dx);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) input_sums[lane].sums.first += dx[lane];
    }
    walk.advance();
  }
  if (pass.gradients.weight != nullptr || pass.gradients.bias != nullptr)
    walk.write_part(parameter_sums, arguments.pairs);
  if (pass.gradients.input_sum != nullptr) walk.write_part(input_sums, arguments.after_pairs);
}

// Calls function(T{}, packs) for a sweep that has packs.
template <class Function>
void with_packs_per_thread(const SweepArguments& arguments, const Function& function) {
  with_packs(arguments, [&](auto zero, auto lanes) {
    if constexpr (lanes() > 1) {
      if (arguments.sweep.packs == 1) function(zero, std::integral_constant<int, 1>{});
      if (arguments.sweep.packs == 2) function(zero, std::integral_constant<int, 2>{});
      if (arguments.sweep.packs == 3) function(zero, std::integral_constant<int, 3>{});
    }
  });
}

}  // namespace

bool GpuNormPasses::forward_at_once(Context& context, const NormPass& pass) const {
  if (!pass.norm.is_per_pixel()) return false;
  const SweepArguments arguments = sweep_arguments(context, kPixelSweep, pass, nullptr);
  if (arguments.sweep.width == 0) return forward_on_planes(context, pass);
  with_packs_per_thread(arguments, [&](auto zero, auto packs) {
    launch(context, forward_kernel<decltype(zero), packs()>, arguments.grid(false), arguments);
  });
  return true;
}

bool GpuNormPasses::backward_at_once(Context& context, const NormPass& pass, const Output& dz, char* partials) const {
  if (!pass.norm.is_per_pixel()) return false;
  SweepArguments arguments = sweep_arguments(context, kPixelBackwardSweep, pass, partials, dz);
  if (arguments.sweep.width == 0) return backward_on_planes(context, pass, dz, partials);
  with_packs_per_thread(arguments, [&](auto zero, auto packs) {
    launch(context, backward_kernel<decltype(zero), packs()>, arguments.grid(true), arguments);
  });
  const NormGradients& gradients = pass.gradients;
  if (gradients.weight != nullptr || gradients.bias != nullptr)
    combine(context, arguments.combination(1, 1, {pass.norm.parameter_type, gradients.bias, gradients.weight}));
  arguments.pairs = arguments.after_pairs;
  if (gradients.input_sum != nullptr)
    combine(context, arguments.combination(1, 1, {pass.norm.parameter_type, gradients.input_sum}));
  return true;
}

}  // namespace convprim::gpu
