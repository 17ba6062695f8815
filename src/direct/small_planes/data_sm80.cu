// Depthwise forward and backward-data on channels-first planes of at most 64 pixels. Most taps of a large filter meet
// only padding there, so a channel is better seen as one dense matrix from its input pixels to its output pixels.
//
// A block owns 8 neighbouring channels of 32 images, which are whole vectors of each image, and a warp owns a channel.
// Shared memory holds the planes, their sums, and each channel's weights by the distance between two pixels, from which
// a warp gathers its matrix. TF32 holds 16-bit data exactly, and float takes three products, with
// the gain that split_float.cuh explains.
#include "direct/small_planes/kernels.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/split_float.cuh"
#include "plain/mend.cuh"

namespace convprim::small_planes {
namespace {

constexpr int kThreads = 32 * kChannels, kPixelTiles = kMostPixels / 8;

template <class T>
DEVICE float weight_at(const Arguments& arguments, const T* filter, int index) {
  bool is_tap = true;
  int offset = 0;
#pragma unroll
  for (int axis = kSpatialRank - 1; axis >= 0; --axis) {
    const int distance = arguments.spans[axis].peel(index) + arguments.first_distance[axis];
    int tap = max(distance, 0);
    const int rest = arguments.dilations[axis].peel(tap);
    is_tap = is_tap && distance >= 0 && rest == 0 && tap < arguments.taps[axis];
    offset += min(tap, arguments.taps[axis] - 1) * arguments.tap_strides[axis];
  }
  const auto weight = float(filter[offset]);
  return is_tap ? weight : 0;
}

DEVICE uint32_t beyond_tf32(uint32_t word) {
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(word & 0xffffe000));
}
DEVICE uint32_t raised_rest(uint32_t word) { return __float_as_uint(__uint_as_float(beyond_tf32(word)) * kSplitGain); }

// `planes` and `sums` are this warp's channel of the first image, which starts at the output's `offset`. So many
// `images` exist.
template <class T>
DEVICE void multiply(const Arguments& arguments, const PlainSum& plain, int offset, int images, const T* planes,
                     const float* weights, float* sums) {
  constexpr float kGain = std::is_same_v<T, float> ? kSplitGain : 1;
  const int lane = int(threadIdx.x % 32), row = lane / 4, word = lane % 4;
  const int in_pitch = arguments.in.pitch / int(sizeof(T)), out_pitch = arguments.out.pitch / int(sizeof(float));
  const float* columns[kPixelTiles];
#pragma unroll
  for (int tile = 0; tile < kPixelTiles; ++tile) columns[tile] = weights + arguments.out.places[8 * tile + row];
  float d[kPixelTiles][kImageTiles][4] = {};
  for (int pixel = word; pixel - word < arguments.in.pixels; pixel += 8) {
    uint32_t whole[kImageTiles][4], a[kImageTiles][4], a_rest[kImageTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kImageTiles; ++i) {
      const int image = i / 4 * 16 + i % 2 * 8 + row, at = pixel + i % 4 / 2 * 4;
      const float value = at < arguments.in.pixels ? float(planes[image * in_pitch + at]) : 0;
      whole[i / 4][i % 4] = __float_as_uint(value);
      a[i / 4][i % 4] = __float_as_uint(value * kGain);
      a_rest[i / 4][i % 4] = beyond_tf32(a[i / 4][i % 4]);
    }
    const int first = arguments.in.places[pixel], second = arguments.in.places[pixel + 4];
#pragma unroll
    for (int tile = 0; tile < kPixelTiles; ++tile) {
      if (8 * tile >= arguments.out.pixels) break;
      const uint32_t b0 = __float_as_uint(columns[tile][first]), b1 = __float_as_uint(columns[tile][second]);
#pragma unroll
      for (int part = 0; part < kImageTiles; ++part) {
        if constexpr (std::is_same_v<T, float>) {
          mma<float>(d[tile][part], a_rest[part], b0, b1);
          mma<float>(d[tile][part], whole[part], raised_rest(b0), raised_rest(b1));
        }
        mma<float>(d[tile][part], a[part], b0, b1);
      }
    }
  }
  float all = 0;
#pragma unroll
  for (int tile = 0; tile < kPixelTiles; ++tile)
#pragma unroll
    for (int i = 0; i < 4 * kImageTiles; ++i) {
      const int image = i / 4 * 16 + i % 4 / 2 * 8 + row, pixel = 8 * tile + 2 * word + i % 2;
      if (pixel >= arguments.out.pixels) continue;
      sums[image * out_pitch + pixel] = d[tile][i / 4][i % 4] * (1 / kGain);
      all += d[tile][i / 4][i % 4];
    }
  if (__all_sync(~0U, isfinite(all))) return;
  __syncwarp();
#pragma unroll 1
  for (int image = 0; image < images; ++image)
#pragma unroll 1
    for (int pixel = lane; pixel < arguments.out.pixels; pixel += 32) {
      float& sum = sums[image * out_pitch + pixel];
      sum = mended<T>(plain, offset + image * arguments.out.image_stride + pixel, sum);
    }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    small_planes_kernel(const __grid_constant__ Arguments arguments, const T* input, const T* filter, T* output,
                        const Epilogue<float> epilogue, const __grid_constant__ PlainSum plain) {
  follow_previous_kernel();
  constexpr int kVector = kVectorBytes / sizeof(T);
  extern __shared__ float4 shared_vectors[];
  char* shared = reinterpret_cast<char*>(shared_vectors);
  const int warp = int(threadIdx.x / 32), lane = int(threadIdx.x % 32);
  int first_image = int(blockIdx.x);
  const int first_channel = arguments.channel_blocks.peel(first_image) * kChannels;
  first_image *= kImages;
  const int channels = min(kChannels, arguments.channels - first_channel),
            images = min(kImages, arguments.batch - first_image);

  for (int image = warp; image < images; image += kChannels) {
    const T* from = input + (first_image + image) * arguments.in.image_stride + first_channel * arguments.in.pixels;
    for (int at = lane * kVector; at < channels * arguments.in.pixels; at += 32 * kVector)
      copy_async<kVectorBytes>(shared_address(shared + image * arguments.in.pitch + at * sizeof(T)), from + at);
  }
  commit_copies();
  float* weights = reinterpret_cast<float*>(shared + arguments.weights_start()) + warp * arguments.distances;
  filter += (first_channel + min(warp, channels - 1)) * arguments.filter_stride;
  constexpr int kInFlight = 8;
  for (int first = lane; first < arguments.distances; first += 32 * kInFlight) {
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = weight_at(arguments, filter, first + 32 * i);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (first + 32 * i < arguments.distances) weights[first + 32 * i] = loaded[i];
  }
  wait_for_copies<0>();
  __syncthreads();

  // Images and channels past the last hold anything, and so do their sums, which are not stored.
  multiply(arguments, plain,
           first_image * arguments.out.image_stride + (first_channel + min(warp, channels - 1)) * arguments.out.pixels,
           warp < channels ? images : 0, reinterpret_cast<const T*>(shared) + warp * arguments.in.pixels, weights,
           reinterpret_cast<float*>(shared + arguments.sums_start()) + warp * arguments.out.pixels);
  __syncthreads();

  for (int image = warp; image < images; image += kChannels) {
    const auto* sums = reinterpret_cast<const float*>(shared + arguments.sums_start() + image * arguments.out.pitch);
    const int start = (first_image + image) * arguments.out.image_stride + first_channel * arguments.out.pixels;
    if (!epilogue.only_scales()) {
#pragma unroll 1
      for (int at = lane; at < channels * arguments.out.pixels; at += 32)
        output[start + at] = epilogue.finish<T>(sums[at], start + at, first_channel + at / arguments.out.pixels);
      continue;
    }
    for (int at = lane * kVector; at < channels * arguments.out.pixels; at += 32 * kVector) {
      struct alignas(kVectorBytes) Sums {
        float values[kVector];
      };
      const Sums from = *reinterpret_cast<const Sums*>(sums + at);
      T to[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) to[i] = T(epilogue.alpha * from.values[i]);
      *reinterpret_cast<uint4*>(output + start + at) = bit_cast<uint4>(to);
    }
  }
}

}  // namespace

void launch_data(Context& context, DataType type, const Arguments& arguments, const void* in, const void* filter,
                 const SumTarget& target) {
  with_type(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      launch(context, small_planes_kernel<T>, overlapping(dim3(arguments.blocks()), kThreads, arguments.shared_bytes()),
             arguments, static_cast<const T*>(in), static_cast<const T*>(filter), static_cast<T*>(target.data),
             target.epilogue.as<float>(), target.plain);
    }
  });
}

}  // namespace convprim::small_planes
