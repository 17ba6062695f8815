// Depthwise forward and backward-data on channels-first planes of at most 64 pixels. Most taps of a large filter meet
// only padding there, so a channel is better seen as one dense matrix from its input pixels to its output pixels.
//
// A block owns 8 neighbouring channels of 32 images, which are whole vectors of each image, and a warp owns a channel.
// Shared memory holds the planes, their sums, and each channel's weights by the distance between two pixels, from which
// a warp gathers its matrix. TF32 holds 16-bit data exactly, and float takes three products, with
// the gain that split_float.cuh explains.
#include <algorithm>
#include <cmath>

#include "core/solver.h"
#include "gpu/ampere/async_copy.cuh"
#include "gpu/ampere/split_float.cuh"
#include "gpu/overlap.cuh"
#include "plain/mend.cuh"
#include "runtime/launch.h"

namespace convprim::direct {
namespace {

constexpr int kChannels = 8, kThreads = 32 * kChannels, kImageTiles = 2, kImages = 16 * kImageTiles;
constexpr int kMostPixels = 64, kPixelTiles = kMostPixels / 8;

// The planes that are read, or those that are written.
struct Side {
  int pixels, image_stride;
  int pitch;                    // between images in shared memory, in bytes
  int16_t places[kMostPixels];  // those of two pixels add up to the index of the weight between them
};

struct Arguments {
  Side in, out;
  int batch, channels, distances;
  Divisor channel_blocks, spans[kSpatialRank], dilations[kSpatialRank];
  int first_distance[kSpatialRank], taps[kSpatialRank], tap_strides[kSpatialRank], filter_stride;

  HOST_DEVICE int sums_start() const { return kImages * in.pitch; }
  HOST_DEVICE int weights_start() const { return sums_start() + kImages * out.pitch; }
  int shared_bytes() const { return weights_start() + kChannels * distances * int(sizeof(float)); }
};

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

// A step along an axis moves a pixel's place by that axis's step.
Side side_of(const Tensor& tensor, int element_size, const int64_t (&steps)[kSpatialRank], int64_t first_place) {
  // An odd number of vectors spreads the rows of a tile over the banks.
  const int pixels = int(tensor.pixels()), vectors = kChannels * pixels * element_size / kVectorBytes;
  Side side{pixels, int(tensor.strides[kN]), (vectors | 1) * kVectorBytes, {}};
  int16_t* place = side.places;
  for (int d = 0; d < tensor.dims[kD]; ++d)
    for (int h = 0; h < tensor.dims[kH]; ++h)
      for (int w = 0; w < tensor.dims[kW]; ++w)
        *place++ = int16_t(first_place + d * steps[0] + h * steps[1] + w * steps[2]);
  return side;
}

int64_t span_of(const Axis& axis) { return axis.input + (axis.output - 1) * axis.stride; }

Arguments arguments_of(const Problem& problem) {
  Arguments arguments{};
  int64_t x_steps[kSpatialRank], y_steps[kSpatialRank], first_y_place = 0, distances = 1;
  for (int index = kSpatialRank - 1; index >= 0; --index) {
    const Axis& axis = problem.axes[index];
    x_steps[index] = distances;
    y_steps[index] = -axis.stride * distances;
    first_y_place += (axis.output - 1) * axis.stride * distances;
    distances *= span_of(axis);
    arguments.spans[index] = Divisor(span_of(axis));
    arguments.dilations[index] = Divisor(axis.dilation);
    arguments.first_distance[index] = int(axis.pad - (axis.output - 1) * axis.stride);
    arguments.taps[index] = int(axis.taps);
    arguments.tap_strides[index] = int(problem.w.strides[kD + index]);
  }
  const bool forward = problem.pass == Pass::kForward;
  const int bytes = element_bytes(problem.type()), sum_bytes = sizeof(float);
  (forward ? arguments.in : arguments.out) = side_of(problem.x, forward ? bytes : sum_bytes, x_steps, 0);
  (forward ? arguments.out : arguments.in) = side_of(problem.y, forward ? sum_bytes : bytes, y_steps, first_y_place);
  arguments.batch = int(problem.batch());
  arguments.channels = int(problem.channels());
  arguments.distances = int(distances);
  arguments.channel_blocks = Divisor(ceil_div(arguments.channels, kChannels));
  arguments.filter_stride = int(problem.w.strides[kN]);
  return arguments;
}

bool has_whole_vectors(const Tensor& tensor, int alignment) {
  return tensor.is_packed(Layout::kChannelsFirst) && alignment == kVectorBytes &&
         tensor.dims[kC] * tensor.pixels() * element_bytes(tensor.type) % kVectorBytes == 0;
}

double estimate(const Problem& problem, const DeviceFacts& device, const Arguments& arguments, int blocks) {
  // Cycles of a multiprocessor: to start and to finish, for a block, and for its product of 8 by 8 pixels.
  constexpr double kLatencyCycles = 10100, kBlockCycles = 1110, kFloatTileCycles = 118, kTileCycles = 59.6;
  const double tile_cycles = problem.type() == DataType::kFloat ? kFloatTileCycles : kTileCycles;
  const double each = ceil_div(blocks, device.multiprocessors);
  const double tiles = ceil_div(arguments.in.pixels, 8) * ceil_div(arguments.out.pixels, 8);
  return (kLatencyCycles + each * (kBlockCycles + tiles * tile_cycles)) / device.cycles_per_us +
         problem.bytes() / device.bytes_per_us;
}

Refusal plan(const Request& request, std::vector<Plan>& plans) {
  const Problem& problem = request.problem;
  if (problem.channels() != problem.groups || problem.filters() != problem.groups)
    return "needs one filter and one channel in each group";
  if (std::max(problem.x.pixels(), problem.y.pixels()) > kMostPixels) return "needs planes of at most 64 pixels";
  if (problem.pass == Pass::kBackwardFilter) return "does not do backward-filter";
  if (request.device.capability < 80) return "needs compute capability 8.0 or later";
  if (problem.type() == DataType::kDouble || problem.math == Math::kStrict)
    return "does not take double or STRICT math";
  if (!has_whole_vectors(problem.x, request.alignment.x) || !has_whole_vectors(problem.y, request.alignment.y))
    return "needs packed channels-first images that start on 16 bytes";
  if (!problem.fits_32_bits()) return "needs offsets below 2^31";
  constexpr double kMostDistances = 1024;
  double distances = 1;
  for (const Axis& axis : problem.axes) distances *= double(span_of(axis));
  if (distances > kMostDistances) return "needs shorter strides";
  const Arguments arguments = arguments_of(problem);
  if (arguments.shared_bytes() > request.device.shared_bytes) return "needs more shared memory";

  const int blocks = arguments.channel_blocks.value * ceil_div(arguments.batch, kImages);
  auto run = [arguments, blocks, plain = PlainSum(problem), type = problem.type(), pass = problem.pass](
                 const Buffers& buffers, Context& context) {
    with_type(type, [&](auto element) {
      using T = decltype(element);
      if constexpr (!std::is_same_v<T, double>) {
        launch(context, small_planes_kernel<T>, overlapping(dim3(blocks), kThreads, arguments.shared_bytes()),
               arguments, static_cast<const T*>(pass == Pass::kForward ? buffers.x : buffers.y),
               static_cast<const T*>(buffers.w), static_cast<T*>(buffers.output(pass)), buffers.epilogue.as<float>(),
               plain.on(buffers));
      }
    });
  };
  plans.push_back({"", estimate(problem, request.device, arguments, blocks), 0, 0, run});
  return nullptr;
}

const Registration kRegistration({"direct.small_planes", Algorithm::kDirect, Processor::kGpu, plan});

}  // namespace
}  // namespace convprim::direct
