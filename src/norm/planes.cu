// Layer and RMS norm with the channels first, in one kernel each way. A block stays on its multiprocessor and takes
// tiles of neighbouring pixels with all their channels, which it holds in registers as planes.h describes. While it
// works on one tile, the next comes into shared memory, where each thread has places of its own.
#include "gpu/residency.h"
#include "norm/gpu.h"
#include "norm/planes.cuh"

namespace convprim::gpu {
namespace {

using namespace planes;  // NOLINT(google-build-using-namespace)

// Out of line, since these norms seldom have an activation.
__device__ __attribute__((noinline)) float activate(const NormPass& pass, float x) {
  return Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}(x);
}
__device__ __attribute__((noinline)) float differentiate(const NormPass& pass, float dy, float x) {
  return gradient(Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}, dy, x);
}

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
  if (arguments.next_at > 0) Quad<T, kAligned>(arguments, seat, int(blockIdx.x)).fetch(pass.x, 0);
  for (int channel = int(threadIdx.x); channel < int(pass.channels()); channel += int(blockDim.x))
    terms[channel] = {pass.weight<float>(channel),
                      read_or<float>(pass.parameters.bias, pass.norm.parameter_type, channel, 0)};

#pragma unroll 1
  for (int tile = int(blockIdx.x); tile < arguments.tiles.count; tile += int(gridDim.x)) {
    const Quad<T, kAligned> quad(arguments, seat, tile), next(arguments, seat, tile + int(gridDim.x));
    Pack<T, kQuad> x[kHeld];
    quad.take(pass.x, 0, x);
    quad.prefetch(pass.z);
    if (arguments.next_at > 0 && tile + int(gridDim.x) < arguments.tiles.count) next.fetch(pass.x, 0);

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
  auto fetch = [&](const Quad<T, kAligned>& quad) {
    if (arguments.next_at == 0) return;
    quad.fetch(pass.x, 0);
    quad.fetch(pass.dy, 1);
  };
  fetch({arguments, seat, int(blockIdx.x)});
  float weights[kHeld];
  seat.load_parameters(weights, pass.parameters.weight, 1);
  float dz_sums[kHeld] = {}, product_sums[kHeld] = {}, dx_sums[kHeld] = {};

#pragma unroll 1
  for (int tile = int(blockIdx.x); tile < arguments.tiles.count; tile += int(gridDim.x)) {
    const Quad<T, kAligned> quad(arguments, seat, tile), next(arguments, seat, tile + int(gridDim.x));
    Pack<T, kQuad> x[kHeld], dy[kHeld];
    quad.take(pass.x, 0, x);
    quad.take(pass.dy, 1, dy);
    NormTerms<float> terms[kQuad];
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) pass.load_statistics(terms[lane], quad.set(lane));
    quad.prefetch(pass.skip);
    if (tile + int(gridDim.x) < arguments.tiles.count) fetch(next);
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
void launch_for_type(Context& context, Arguments arguments, Fit fit, int blocks, const Choose& choose) {
  const NormPass& pass = arguments.pass;
  const int threads = arguments.tiles.threads();
  int shared_bytes =
      int(round_up(2 * kMostSums * threads * sizeof(float4) + pass.channels() * sizeof(float2), sizeof(float4)));
  const int next_bytes =
      (pass.dy.data != nullptr ? 2 : 1) * threads * kHeld * kQuad * element_bytes(pass.x.tensor.type);
  if (fit == Fit::kAligned && context.facts.capability >= 80 &&
      shared_bytes + next_bytes <= shared_share(context.facts, arguments.tiles.resident_blocks)) {
    arguments.next_at = shared_bytes;
    shared_bytes += next_bytes;
  }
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
  launch_for_type(context, arguments, fit, arguments.tiles.blocks(context.facts), [&](auto zero) {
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
  launch_for_type(context, arguments, fit, blocks, [&](auto zero) {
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
