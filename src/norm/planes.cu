// Layer and RMS norm with the channels first, in one kernel each way. A block takes tiles of neighbouring pixels with
// all their channels. A row of threads lies along the pixels, four to a thread where they are aligned, and the rows
// share out the channels. Each pass over a tile but the first finds it in the caches.
#include "norm/gpu.h"
#include "norm/sweep.cuh"

namespace convprim::gpu {
namespace {

constexpr int kWarps = kSweepThreads / kWarp, kQuad = 4;

struct Arguments {
  NormPass pass;
  Output dz;
  int width;                                // the threads of a row: 8, 16 or 32
  int packs;                                // of all images
  Divisor per_image;                        // packs
  Pair<float>*parameter_sums, *input_sums;  // [block][channel], or null
};

// Out of line, since these norms seldom have an activation.
__device__ __attribute__((noinline)) float activate(const NormPass& pass, float x) {
  return Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}(x);
}
__device__ __attribute__((noinline)) float differentiate(const NormPass& pass, float dy, float x) {
  return gradient(Activation<float>{pass.norm.activation.mode, float(pass.norm.activation.parameter)}, dy, x);
}

// A thread's pixels in one tile. Those past the end repeat the first pack, and are not written.
template <class T, int kLanes>
struct Pixels {
  using Values = float[kLanes];
  const Arguments& arguments;
  int image, first;
  bool exist;

  DEVICE Pixels(const Arguments& given, int tile) : arguments(given) {
    image = tile * arguments.width + int(threadIdx.x) % arguments.width;
    exist = image < arguments.packs;
    if (!exist) image = 0;
    first = arguments.per_image.peel(image) * kLanes;
  }
  DEVICE int64_t set(int lane) const { return image * arguments.pass.sets.per_image + first + lane; }
  DEVICE int64_t offset(const Tensor& tensor, int channel) const {
    return image * tensor.strides[kN] + channel * tensor.strides[kC] + first;
  }
  DEVICE Pack<T, kLanes> read(const Input& input, int channel) const {
    return Pack<T, kLanes>::load_if(input.data != nullptr,
                                    static_cast<const T*>(input.data) + offset(input.tensor, channel));
  }
  DEVICE void write(const Output& output, int channel, const Values& values) const {
    if (exist) Pack<T, kLanes>::rounded(values).store(static_cast<T*>(output.data) + offset(output.tensor, channel));
  }

  // Calls use(channel, load(channel)) for this thread's channels, with several loads in flight. A warp's lanes call it
  // together, and the last argument says whether the channel exists.
  template <class Load, class Use>
  DEVICE void for_each_channel(const Load& load, const Use& use) const {
    constexpr int kInFlight = 4;
    const int rows = kSweepThreads / arguments.width, channels = int(arguments.pass.channels());
    const int row = int(threadIdx.x) / arguments.width;
#pragma unroll 1
    for (int start = 0; start < channels; start += kInFlight * rows) {
      decltype(load(0)) loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = load(min(start + i * rows + row, channels - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) use(start + i * rows + row, loaded[i], start + i * rows + row < channels);
    }
  }

  // Turns each thread's sums into the means over all channels.
  template <int kCount>
  DEVICE void average(float (&sums)[kCount]) const {
    __shared__ float of_warps[kCount][kWarps][kWarp];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      for (int distance = arguments.width; distance < kWarp; distance *= 2)
        sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
      of_warps[i][threadIdx.x / kWarp][threadIdx.x % kWarp] = sums[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float sum = 0;
#pragma unroll
      for (const auto& warp : of_warps[i]) sum += warp[threadIdx.x % kWarp];
      sums[i] = sum / float(arguments.pass.channels());
    }
  }

  DEVICE float sum_along_row(float value) const {
    value = exist ? value : 0;
    for (int distance = 1; distance < arguments.width; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }
};

template <class T, int kLanes>
__global__ void __launch_bounds__(kSweepThreads, 4) planes_forward_kernel(const __grid_constant__ Arguments arguments) {
  const NormPass& pass = arguments.pass;
  const Pixels<T, kLanes> pixels(arguments, int(blockIdx.x));
  const bool is_centred = pass.norm.mode != NormMode::kRms;
  auto load_x = [&](int channel) { return pixels.read(pass.x, channel); };
  follow_previous_kernel();

  // The first mean is rough where it is large. The second pass finds what it lacks, with the squares.
  float means[kLanes] = {}, moments[2 * kLanes] = {}, inverse_deviations[kLanes];
  if (is_centred) {
    pixels.for_each_channel(load_x, [&](int, auto x, bool exists) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) means[i] += exists ? x[i] : 0;
    });
    pixels.average(means);
  }
  pixels.for_each_channel(load_x, [&](int, auto x, bool exists) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float distance = exists ? x[i] - means[i] : 0;
      moments[i] += distance;
      moments[kLanes + i] += distance * distance;
    }
  });
  pixels.average(moments);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    const float rest = is_centred ? moments[i] : 0, spread = moments[kLanes + i] - rest * rest;
    const float variance = spread < 0 ? 0 : spread;
    means[i] += rest;
    inverse_deviations[i] = rsqrtf(variance + float(pass.norm.epsilon));
    if (pixels.exist && threadIdx.x < arguments.width) pass.statistics.write(pixels.set(i), means[i], variance);
  }

  struct Loaded {
    Pack<T, kLanes> x, z;
    NormTerms<float> terms;
  };
  pixels.for_each_channel(
      [&](int channel) {
        Loaded loaded{pixels.read(pass.x, channel), pixels.read(pass.z, channel)};
        pass.load_channel(loaded.terms, channel);
        return loaded;
      },
      [&](int channel, const Loaded& loaded, bool exists) {
        float y[kLanes];
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          y[i] =
              (loaded.x[i] - means[i]) * inverse_deviations[i] * loaded.terms.weight + loaded.terms.bias + loaded.z[i];
        if (pass.norm.activation.mode != ActivationMode::kIdentity) {
#pragma unroll
          for (float& value : y) value = activate(pass, value);
        }
        if (exists) pixels.write(pass.output, channel, y);
      });
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kSweepThreads, kPlanesResident)
    planes_backward_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ float3 channel_sums[];  // of dz, of dz times the normalised x, and of dx
  const NormPass& pass = arguments.pass;
  const int channels = int(pass.channels());
  const bool leads_row = threadIdx.x % arguments.width == 0;
  for (int channel = int(threadIdx.x); channel < channels; channel += kSweepThreads) channel_sums[channel] = {};
  __syncthreads();
  follow_previous_kernel();

  struct Loaded {
    Pack<T, kLanes> x, dy;
    float weight;
  };
  for (int tile = int(blockIdx.x); tile < ceil_div(arguments.packs, arguments.width); tile += int(gridDim.x)) {
    const Pixels<T, kLanes> pixels(arguments, tile);
    NormTerms<float> terms[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) pass.load_statistics(terms[i], pixels.set(i));
    auto load = [&](int channel) {
      return Loaded{pixels.read(pass.x, channel), pixels.read(pass.dy, channel), pass.weight<float>(channel)};
    };
    auto find_dz = [&](int channel, const Loaded& loaded, float(&x)[kLanes], float(&dz)[kLanes]) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        x[i] = terms[i].normalised(loaded.x[i]);
        dz[i] = loaded.dy[i];
      }
      if (pass.norm.activation.mode == ActivationMode::kIdentity) return;
      const auto z = pixels.read(pass.z, channel);
      const auto bias = read_or<float>(pass.parameters.bias, pass.norm.parameter_type, channel, 0);
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        dz[i] = differentiate(pass, dz[i], pass.z_is_output ? z[i] : x[i] * loaded.weight + bias + z[i]);
    };

    float means[2 * kLanes] = {};
    pixels.for_each_channel(load, [&](int channel, const Loaded& loaded, bool exists) {
      float x[kLanes], dz[kLanes], sum = 0, product = 0;
      find_dz(min(channel, channels - 1), loaded, x, dz);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        sum += dz[i];
        product += dz[i] * x[i];
        means[i] += exists ? dz[i] * loaded.weight : 0;
        means[kLanes + i] += exists ? dz[i] * loaded.weight * x[i] : 0;
      }
      if (arguments.parameter_sums == nullptr) return;
      sum = pixels.sum_along_row(sum);
      product = pixels.sum_along_row(product);
      if (exists && leads_row) {
        channel_sums[channel].x += sum;
        channel_sums[channel].y += product;
      }
    });
    pixels.average(means);

    pixels.for_each_channel(load, [&](int channel, const Loaded& loaded, bool exists) {
      float x[kLanes], dz[kLanes], dx[kLanes], sum = 0;
      find_dz(min(channel, channels - 1), loaded, x, dz);
      const auto skip = pixels.read(pass.skip, min(channel, channels - 1));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const float correction = x[i] * means[kLanes + i] + (pass.norm.mode != NormMode::kRms ? means[i] : 0);
        dx[i] = (dz[i] * loaded.weight - correction) * terms[i].inverse_deviation + skip[i];
        sum += dx[i];
      }
      if (exists && arguments.dz.data != nullptr) pixels.write(arguments.dz, channel, dz);
      if (exists) pixels.write(pass.output, channel, dx);
      if (arguments.input_sums == nullptr) return;
      sum = pixels.sum_along_row(sum);
      if (exists && leads_row) channel_sums[channel].z += sum;
    });
  }
  __syncthreads();
  for (int channel = int(threadIdx.x); channel < channels; channel += kSweepThreads) {
    const float3 sums = channel_sums[channel];
    const int at = int(blockIdx.x) * channels + channel;
    if (arguments.parameter_sums != nullptr) arguments.parameter_sums[at] = {sums.x, sums.y};
    if (arguments.input_sums != nullptr) arguments.input_sums[at] = {sums.z, 0};
  }
}

// The pixels of a thread, or 0 if these kernels do not take the pass.
int lanes_of(const NormPass& pass, const Output& dz) {
  const Tensor& x = pass.x.tensor;
  if (!suits_planes(pass.norm, x)) return 0;
  int lanes = x.pixels() % kQuad == 0 ? kQuad : 1;
  for (const Input& input :
       {pass.x, pass.dy, pass.z, pass.skip, Input{pass.output.tensor, pass.output.data}, Input{dz.tensor, dz.data}}) {
    const Tensor& tensor = input.tensor;
    if (input.data == nullptr) continue;
    if (tensor.pixel_stride() != 1 || !tensor.is_flat_from(kD)) return 0;
    if ((tensor.strides[kN] | tensor.strides[kC]) % kQuad != 0 ||
        !is_aligned(input.data, kQuad * element_bytes(x.type)))
      lanes = 1;
  }
  return lanes;
}

// The more channels, the narrower a tile, so that the caches hold those of all blocks.
Arguments arguments_of(const NormPass& pass, const Output& dz, int lanes) {
  const Tensor& x = pass.x.tensor;
  const int width = lanes == 1 || pass.channels() <= 128 ? kWarp : pass.channels() <= 256 ? kWarp / 2 : kWarp / 4;
  return {pass, dz, width, int(x.dims[kN] * x.pixels() / lanes), Divisor(x.pixels() / lanes)};
}

template <class Choose>
void launch_for_type(Context& context, const Arguments& arguments, const Grid& grid, const Choose& choose) {
  with_type(arguments.pass.x.tensor.type, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), double>) launch(context, choose(zero), grid, arguments);
  });
}

}  // namespace

bool GpuNormPasses::forward_on_planes(Context& context, const NormPass& pass) {
  const int lanes = lanes_of(pass, {});
  if (lanes == 0) return false;
  const Arguments arguments = arguments_of(pass, {}, lanes);
  launch_for_type(context, arguments, overlapping(ceil_div(arguments.packs, arguments.width), kSweepThreads),
                  [&](auto zero) {
                    using T = decltype(zero);
                    return lanes == 1 ? planes_forward_kernel<T, 1> : planes_forward_kernel<T, kQuad>;
                  });
  return true;
}

bool GpuNormPasses::backward_on_planes(Context& context, const NormPass& pass, const Output& dz, char* partials) {
  const int lanes = lanes_of(pass, dz);
  if (lanes == 0) return false;
  Arguments arguments = arguments_of(pass, dz, lanes);
  const int64_t channels = pass.channels();
  const int blocks =
      std::min(ceil_div(arguments.packs, arguments.width), kPlanesResident * context.facts.multiprocessors);
  const NormGradients& gradients = pass.gradients;
  auto* const pairs = reinterpret_cast<Pair<float>*>(partials);
  if (gradients.weight != nullptr || gradients.bias != nullptr) arguments.parameter_sums = pairs;
  if (gradients.input_sum != nullptr) arguments.input_sums = pairs + blocks * channels;
  launch_for_type(context, arguments, overlapping(blocks, kSweepThreads, int(channels * sizeof(float3))),
                  [&](auto zero) {
                    using T = decltype(zero);
                    return lanes == 1 ? planes_backward_kernel<T, 1> : planes_backward_kernel<T, kQuad>;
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
