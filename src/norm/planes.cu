// Layer and RMS norm with the channels first, in one kernel each way. A block stays on its multiprocessor and takes
// tiles of neighbouring pixels with all their channels, which it holds in registers as planes.h describes. While it
// works on one tile, the next comes into L2 if it has 16 bits.
#include "norm/gpu.h"
#include "norm/planes.h"
#include "norm/sweep.cuh"

namespace convprim::gpu {
namespace {

constexpr int kQuad = PlaneTiles::kQuad, kHeld = PlaneTiles::kHeldChannels, kMostThreads = PlaneTiles::kMostThreads;

constexpr int kMostSums = 2;  // that a block averages at once

// Two buffers of sums, and in the forward pass the weight and the bias of each channel.
extern __shared__ float4 shared[];

struct Arguments {
  NormPass pass;
  Output dz;
  PlaneTiles tiles;
  int width_bits;
  Pair<float>*parameter_sums, *input_sums;  // [block][channel], or null
};

// Out of line, since these norms seldom have an activation.
__device__ __attribute__((noinline)) float activate(const NormPass& pass, float x) {
  return Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}(x);
}
__device__ __attribute__((noinline)) float differentiate(const NormPass& pass, float dy, float x) {
  return gradient(Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}, dy, x);
}

// A thread's place in its block.
class Seat {
 public:
  DEVICE explicit Seat(const Arguments& arguments)
      : arguments_(arguments), row_(int(threadIdx.x) >> arguments.width_bits) {}

  DEVICE int column() const { return int(threadIdx.x) & (arguments_.tiles.width - 1); }
  DEVICE int channel(int held) const { return row_ + held * arguments_.tiles.rows; }
  DEVICE bool has_channel(int held) const { return channel(held) < int(arguments_.pass.channels()); }

  // Zero for a channel that does not exist.
  DEVICE void load_parameters(float (&values)[kHeld], const void* array, float absent) const {
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      values[held] = has_channel(held) ? read_or(array, arguments_.pass.norm.parameter_type, channel(held), absent) : 0;
  }

  // Turns each thread's sums into the means over all channels. The whole block takes part.
  template <int kCount>
  DEVICE void average(float (&sums)[kCount][kQuad]) {
    turn_ ^= 1;  // two buffers take turns, so that one barrier is enough
    float4* const of_warps = shared + turn_ * kMostSums * blockDim.x;
#pragma unroll 1
    for (int distance = arguments_.tiles.width; distance < kWarp; distance *= 2)
#pragma unroll
      for (int i = 0; i < kCount * kQuad; ++i)
        sums[i / kQuad][i % kQuad] += __shfl_xor_sync(kAllLanes, sums[i / kQuad][i % kQuad], distance);
#pragma unroll
    for (int i = 0; i < kCount; ++i) of_warps[i * blockDim.x + threadIdx.x] = bit_cast<float4>(sums[i]);
    __syncthreads();
    float totals[kCount][kQuad] = {};
#pragma unroll 2
    for (int thread = column(); thread < int(blockDim.x); thread += kWarp)
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto quad = bit_cast<Pack<float>>(of_warps[i * blockDim.x + thread]);
#pragma unroll
        for (int lane = 0; lane < kQuad; ++lane) totals[i][lane] += quad[lane];
      }
    const float count = float(int(arguments_.pass.channels())), share = 1 / count;
#pragma unroll
    for (int i = 0; i < kCount * kQuad; ++i) {
      // The correction makes the quotient exact where it can be, as for a constant.
      const float total = totals[i / kQuad][i % kQuad], quotient = total * share;
      sums[i / kQuad][i % kQuad] = fmaf(fmaf(-quotient, count, total), share, quotient);
    }
  }

  DEVICE float sum_along_row(float value) const {
    for (int distance = 1; distance < arguments_.tiles.width; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

 private:
  const Arguments& arguments_;
  int row_, turn_ = 0;
};

// A thread's pixels in one tile. What does not exist reads as zeros. With kAligned, a quad is one whole vector.
template <class T, bool kAligned>
class Quad {
 public:
  using Pixels = Pack<T, kQuad>;
  using Values = float[kQuad];

  DEVICE Quad(const Arguments& arguments, const Seat& seat, int tile)
      : arguments_(arguments), seat_(seat), image_(tile * arguments.tiles.width + seat.column()) {
    const bool exists = image_ < arguments.tiles.quads;
    if (!exists) image_ = 0;
    first_ = arguments.tiles.per_image.peel(image_) * kQuad;
    present_ = !exists ? 0 : kAligned ? kQuad : min(int(arguments.pass.sets.per_image) - first_, kQuad);
  }

  DEVICE bool has(int lane) const { return (kAligned ? 0 : lane) < present_; }
  DEVICE int64_t set(int lane) const {
    return image_ * arguments_.pass.sets.per_image + first_ + (has(lane) ? lane : 0);
  }

  DEVICE Pixels read(const Input& input, int held) const {
    const T* const from = static_cast<const T*>(input.data) + offset(input.tensor, held);
    if constexpr (kAligned) return Pixels::load_if(has(0) && seat_.has_channel(held), from);
    Pixels pixels{};
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane)
      if (has(lane) && seat_.has_channel(held)) pixels.lanes[lane] = from[lane];
    return pixels;
  }
  DEVICE void read(const Input& input, Pixels (&all)[kHeld]) const {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) all[held] = read(input, held);
  }
  DEVICE void prefetch(const Input& input) const {
    const bool pays = sizeof(T) == 2 && input.data != nullptr && has(0);  // floats have enough bytes in flight
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      if (pays && seat_.has_channel(held))
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(input.data) + offset(input.tensor, held)));
  }
  DEVICE void write(const Output& output, int held, const Values& values) const {
    T* const to = static_cast<T*>(output.data) + offset(output.tensor, held);
    const Pixels pixels = Pixels::rounded(values);
    if constexpr (kAligned) {
      if (has(0) && seat_.has_channel(held)) pixels.store(to);
    } else {
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane)
        if (has(lane) && seat_.has_channel(held)) to[lane] = pixels.lanes[lane];
    }
  }

 private:
  // An image's offsets have 32 bits.
  DEVICE int64_t offset(const Tensor& tensor, int held) const {
    return image_ * tensor.strides[kN] + first_ + int(seat_.channel(held) * uint32_t(tensor.strides[kC]));
  }

  const Arguments& arguments_;
  const Seat& seat_;
  int image_, first_, present_;
};

// Calls body(held, lane) for all of a thread's elements.
template <class Body>
DEVICE void for_each_element(Body body) {
#pragma unroll
  for (int i = 0; i < kHeld * kQuad; ++i) body(i / kQuad, i % kQuad);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, PlaneTiles::kForwardResident)
    planes_forward_kernel(const __grid_constant__ Arguments arguments) {
  auto* const terms = reinterpret_cast<float2*>(shared + 2 * kMostSums * blockDim.x);
  const NormPass& pass = arguments.pass;
  const bool is_centred = pass.norm.mode != NormMode::kRms;
  Seat seat(arguments);
  follow_previous_kernel();
  for (int channel = int(threadIdx.x); channel < int(pass.channels()); channel += int(blockDim.x))
    terms[channel] = {pass.weight<float>(channel),
                      read_or<float>(pass.parameters.bias, pass.norm.parameter_type, channel, 0)};

#pragma unroll 1
  for (int tile = int(blockIdx.x); tile < arguments.tiles.count; tile += int(gridDim.x)) {
    const Quad<T, kAligned> quad(arguments, seat, tile), next(arguments, seat, tile + int(gridDim.x));
    Pack<T, kQuad> x[kHeld];
    quad.read(pass.x, x);
    quad.prefetch(pass.z);
    next.prefetch(pass.x);

    // A sum of floats is rounded where their mean is large, so a second pass finds what that mean lacks.
    float means[kQuad] = {}, variances[1][kQuad] = {};
#pragma unroll
    for (int round = 0; round < (sizeof(T) == 4 ? 2 : 1) && is_centred; ++round) {
      float sums[1][kQuad] = {};
      for_each_element([&](int held, int lane) {
        if (round == 0 || seat.has_channel(held)) sums[0][lane] += x[held][lane] - means[lane];
      });
      seat.average(sums);
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane) means[lane] += sums[0][lane];
    }
    for_each_element([&](int held, int lane) {
      const float distance = x[held][lane] - means[lane];
      if (seat.has_channel(held)) variances[0][lane] += distance * distance;
    });
    seat.average(variances);
    float inverse_deviations[kQuad];
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) {
      inverse_deviations[lane] = rsqrtf(variances[0][lane] + float(pass.norm.epsilon));
      if (seat.channel(0) == 0 && quad.has(lane))
        pass.statistics.write(quad.set(lane), means[lane], variances[0][lane]);
    }

#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (!seat.has_channel(held)) break;
      const auto [weight, bias] = terms[seat.channel(held)];
      float y[kQuad];
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane)
        y[lane] = (x[held][lane] - means[lane]) * inverse_deviations[lane] * weight + bias;
      if (pass.z.data != nullptr || pass.norm.activation.mode != ActivationMode::kIdentity) {
        const auto z = pass.z.data != nullptr ? quad.read(pass.z, held) : Pack<T, kQuad>{};
#pragma unroll
        for (int lane = 0; lane < kQuad; ++lane) y[lane] = activate(pass, y[lane] + z[lane]);
      }
      quad.write(pass.output, held, y);
    }
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, PlaneTiles::kBackwardResident)
    planes_backward_kernel(const __grid_constant__ Arguments arguments) {
  const NormPass& pass = arguments.pass;
  Seat seat(arguments);
  follow_previous_kernel();
  float weights[kHeld];
  seat.load_parameters(weights, pass.parameters.weight, 1);
  float dz_sums[kHeld] = {}, product_sums[kHeld] = {}, dx_sums[kHeld] = {};

#pragma unroll 1
  for (int tile = int(blockIdx.x); tile < arguments.tiles.count; tile += int(gridDim.x)) {
    const Quad<T, kAligned> quad(arguments, seat, tile), next(arguments, seat, tile + int(gridDim.x));
    Pack<T, kQuad> x[kHeld], dy[kHeld];
    quad.read(pass.x, x);
    quad.read(pass.dy, dy);
    NormTerms<float> terms[kQuad];
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) pass.load_statistics(terms[lane], quad.set(lane));
    quad.prefetch(pass.skip);
    next.prefetch(pass.x);
    next.prefetch(pass.dy);
    auto normalised = [&](int held, int lane) { return quad.has(lane) ? terms[lane].normalised(x[held][lane]) : 0; };
    auto find_dz = [&](int held, float(&dz)[kQuad]) {
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane) dz[lane] = dy[held][lane];
      if (pass.norm.activation.mode == ActivationMode::kIdentity) return;
      const auto z = pass.z.data != nullptr ? quad.read(pass.z, held) : Pack<T, kQuad>{};
      const auto bias = read_or<float>(pass.parameters.bias, pass.norm.parameter_type, seat.channel(held), 0);
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane)
        dz[lane] = differentiate(pass, dz[lane],
                                 pass.z_is_output ? z[lane] : normalised(held, lane) * weights[held] + bias + z[lane]);
    };

    float means[2][kQuad] = {};  // of the weighted dz, and of that times the normalised x
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (!seat.has_channel(held)) break;
      float dz[kQuad];
      find_dz(held, dz);
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane) {
        const float product = dz[lane] * normalised(held, lane);
        dz_sums[held] += dz[lane];
        product_sums[held] += product;
        means[0][lane] += dz[lane] * weights[held];
        means[1][lane] += product * weights[held];
      }
    }
    seat.average(means);

#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (!seat.has_channel(held)) break;
      float dz[kQuad], dx[kQuad];
      find_dz(held, dz);
      const auto skip = pass.skip.data != nullptr ? quad.read(pass.skip, held) : Pack<T, kQuad>{};
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane) {
        const float correction =
            normalised(held, lane) * means[1][lane] + (pass.norm.mode != NormMode::kRms ? means[0][lane] : 0);
        dx[lane] = (dz[lane] * weights[held] - correction) * terms[lane].inverse_deviation + skip[lane];
        if (quad.has(lane)) dx_sums[held] += dx[lane];
      }
      if (arguments.dz.data != nullptr) quad.write(arguments.dz, held, dz);
      quad.write(pass.output, held, dx);
    }
  }
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const Pair<float> parameter_sums{seat.sum_along_row(dz_sums[held]), seat.sum_along_row(product_sums[held])};
    const Pair<float> input_sums{seat.sum_along_row(dx_sums[held]), 0};
    if (seat.column() > 0 || !seat.has_channel(held)) continue;
    const int64_t at = blockIdx.x * pass.channels() + seat.channel(held);
    if (arguments.parameter_sums != nullptr) arguments.parameter_sums[at] = parameter_sums;
    if (arguments.input_sums != nullptr) arguments.input_sums[at] = input_sums;
  }
}

enum class Fit { kNone, kUnaligned, kAligned };

Fit fit_of(const NormPass& pass, const Output& dz) {
  const Tensor& x = pass.x.tensor;
  if (!PlaneTiles::suit(pass.norm, x)) return Fit::kNone;
  bool are_aligned = x.pixels() % kQuad == 0;
  for (const Input& input :
       {pass.x, pass.dy, pass.z, pass.skip, Input{pass.output.tensor, pass.output.data}, Input{dz.tensor, dz.data}}) {
    const Tensor& tensor = input.tensor;
    if (input.data == nullptr) continue;
    if (tensor.pixel_stride() != 1 || !tensor.is_flat_from(kD) || tensor.dims[kC] * tensor.strides[kC] > INT32_MAX)
      return Fit::kNone;
    are_aligned &=
        (tensor.strides[kN] | tensor.strides[kC]) % kQuad == 0 && is_aligned(input.data, kQuad * element_bytes(x.type));
  }
  return are_aligned ? Fit::kAligned : Fit::kUnaligned;
}

Arguments arguments_of(const NormPass& pass, const Output& dz, int resident) {
  const PlaneTiles tiles(pass.x.tensor, resident);
  return {pass, dz, tiles, __builtin_ctz(tiles.width)};
}

template <class Choose>
void launch_for_type(Context& context, const Arguments& arguments, int blocks, const Choose& choose) {
  const int threads = arguments.tiles.threads();
  const int shared_bytes = int(2 * kMostSums * threads * sizeof(float4) + arguments.pass.channels() * sizeof(float2));
  with_type(arguments.pass.x.tensor.type, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), double>)
      launch(context, choose(zero), overlapping(blocks, threads, shared_bytes), arguments);
  });
}

}  // namespace

bool GpuNormPasses::forward_on_planes(Context& context, const NormPass& pass) {
  const Fit fit = fit_of(pass, {});
  if (fit == Fit::kNone) return false;
  const Arguments arguments = arguments_of(pass, {}, PlaneTiles::kForwardResident);
  launch_for_type(context, arguments, arguments.tiles.blocks(context.facts), [&](auto zero) {
    using T = decltype(zero);
    return fit == Fit::kAligned ? planes_forward_kernel<T, true> : planes_forward_kernel<T, false>;
  });
  return true;
}

bool GpuNormPasses::backward_on_planes(Context& context, const NormPass& pass, const Output& dz, char* partials) {
  const Fit fit = fit_of(pass, dz);
  if (fit == Fit::kNone) return false;
  Arguments arguments = arguments_of(pass, dz, PlaneTiles::kBackwardResident);
  const int64_t channels = pass.channels();
  const int blocks = arguments.tiles.blocks(context.facts);
  const NormGradients& gradients = pass.gradients;
  auto* const pairs = reinterpret_cast<Pair<float>*>(partials);
  if (gradients.weight != nullptr || gradients.bias != nullptr) arguments.parameter_sums = pairs;
  if (gradients.input_sum != nullptr) arguments.input_sums = pairs + blocks * channels;
  launch_for_type(context, arguments, blocks, [&](auto zero) {
    using T = decltype(zero);
    return fit == Fit::kAligned ? planes_backward_kernel<T, true> : planes_backward_kernel<T, false>;
  });
  auto add_up = [&](const Pair<float>* sums, void* first, void* second) {
    if (sums != nullptr)
      combine(context, {1, blocks, channels, 1, sums, nullptr, {pass.norm.parameter_type, first, second}});
  };
  add_up(arguments.parameter_sums, gradients.bias, gradients.weight);
  add_up(arguments.input_sums, gradients.input_sum, nullptr);
  return true;
}

}  // namespace convprim::gpu
