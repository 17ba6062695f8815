// 8-bit depthwise layers, straight from global memory.
//
// A block keeps some channels and walks through the pixels. A thread takes 16 channels of 4 pixels at a time, and
// shares its loads with its neighbours through the first cache. An integer weight lies in its own channel's byte of a
// word of zeros, so dp4a multiplies that channel alone, and nothing is unpacked.
#include "direct/depthwise_8bit/kernels.h"
#include "gpu/overlap.cuh"
#include "quantized/fragment.cuh"

namespace convprim::depthwise_8bit {
namespace {

using quantized::Gather;
using Words = quantized::Lanes<uint32_t, 4>;

template <class T>
using Sum = std::conditional_t<std::is_same_v<T, Float8>, float, int>;

// Four channels.
template <class T>
DEVICE void multiply(Sum<T>* sums, uint32_t bytes, const Words& weights) {
  [[maybe_unused]] float values[4];
  if constexpr (std::is_same_v<T, Float8>) quantized::widen_float8(bytes, values);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, Float8>) {
      sums[i] += values[i] * __uint_as_float(weights.at[i]);
    } else if constexpr (std::is_signed_v<T>) {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sums[i]) : "r"(bytes), "r"(weights.at[i]));
    } else {
      asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sums[i]) : "r"(bytes), "r"(weights.at[i]));
    }
  }
}

// The weights lie as [tap][word of a pack][pack][byte], and the terms as [lane][pack].
template <class T>
DEVICE void fill_tables(const Arguments& arguments, uint8_t* shared, int first_channel) {
  const Gather& gather = arguments.gather;
  const int packs = arguments.packs.value, channels = packs * kLanes;
  auto* const weights = reinterpret_cast<uint32_t*>(shared + arguments.weights_start());
  auto* const taps = reinterpret_cast<Gather::Tap*>(shared + arguments.taps_start());
  for (int tap = int(threadIdx.x); tap < gather.taps; tap += int(blockDim.x)) taps[tap] = gather.tap(tap);
  __syncthreads();
  for (int i = int(threadIdx.x); i < channels; i += int(blockDim.x)) {
    const int channel = min(first_channel + i, arguments.channels - 1), pack = i / kLanes, lane = i % kLanes;
    const uint8_t* const filter = arguments.filter + channel * arguments.filter_stride;
    int sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < gather.taps; ++tap) {
      const uint8_t byte = filter[taps[tap].filter * arguments.tap_stride];
      sum += int8_t(byte);
      weights[((tap * 4 + lane / 4) * packs + pack) * 4 + lane % 4] =
          std::is_same_v<T, Float8> ? __float_as_uint(float(bit_cast<Float8>(byte))) : uint32_t(byte) << lane % 4 * 8;
    }
    reinterpret_cast<quantized::ChannelTerms*>(shared)[lane * packs + pack] = {arguments.target.terms(channel),
                                                                               -arguments.input_zero * sum};
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, kResident) data_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Gather& gather = arguments.gather;
  int split = int(blockIdx.x), pixel_lane = int(threadIdx.x);
  const int packs = arguments.packs.value, first_channel = arguments.channel_tiles.peel(split) * packs * kLanes;
  const int pack = arguments.packs.peel(pixel_lane), channel = first_channel + pack * kLanes;
  const int step = arguments.pixel_lanes, tile_pixels = kPixels * step;
  const bool works = pixel_lane < step && channel < arguments.channels;
  const uint32_t padding = uint8_t(arguments.input_zero) * 0x01010101U;
  const auto* const taps = reinterpret_cast<const Gather::Tap*>(shared + arguments.taps_start());
  follow_previous_kernel();
  fill_tables<T>(arguments, shared, first_channel);

  float largest = 0;
#pragma unroll 1
  for (int first = split * tile_pixels + pixel_lane; works && first < gather.pixels;
       first += arguments.splits * tile_pixels) {
    Gather::Pixel pixels[kPixels];
    uint32_t offsets[kPixels];
    int present = 0;
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      pixels[i] = gather.pixel(first + i * step);
      offsets[i] = pixels[i].output;
      present += int(first + i * step < gather.pixels);
    }
    Sum<T> sums[kPixels][kLanes] = {};
    const Words* weights = reinterpret_cast<const Words*>(shared + arguments.weights_start()) + pack;
#pragma unroll 1
    for (int index = 0; index < gather.taps; ++index, weights += 4 * packs) {
      const Gather::Tap tap = taps[index];
      Words bytes[kPixels];
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        bytes[i] = {padding, padding, padding, padding};
        if (tap.meets(pixels[i]))
          bytes[i] = *reinterpret_cast<const Words*>(arguments.input + (pixels[i].input + tap.input + channel));
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Words own = weights[word * packs];
#pragma unroll
        for (int i = 0; i < kPixels; ++i) multiply<T>(&sums[i][4 * word], bytes[i].at[word], own);
      }
    }
    quantized::PixelFragment<kPixels, kLanes> fragment{
        arguments.target, reinterpret_cast<const quantized::ChannelTerms*>(shared) + pack, packs, offsets, channel,
        present};
    fragment.finish([&](int i, int lane) { return sums[i][lane]; }, kLanes, largest);
  }
  quantized::raise_largest(arguments.target.largest, arguments.target.real_magnitude(largest));
}

}  // namespace

void launch_phase(Context& context, const Arguments& arguments) {
  const DataType type = arguments.target.input_type;
  launch(context,
         type == DataType::kFloat8 ? data_kernel<Float8>
         : type == DataType::kInt8 ? data_kernel<int8_t>
                                   : data_kernel<uint8_t>,
         overlapping(dim3(arguments.splits * arguments.channel_tiles.value),
                     round_up(arguments.packs.value * arguments.pixel_lanes, 32), arguments.shared_bytes()),
         arguments);
}

}  // namespace convprim::depthwise_8bit
