// What runs ahead of a product: the packing of the filter, and the copy of a tensor that does not lie in planes.
#include "gpu/sm90/tensor_map.h"
#include "implicit_gemm/wgmma_gathered/data_kernel.h"
#include "implicit_gemm/wgmma_gathered/products.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kThreads = 256;

// A block packs a brick of 32 channels by some columns and taps. It reads them in the order of their addresses.
constexpr int kBrickRows = 72;  // columns times taps: 8 columns of a 3x3 filter
constexpr int kBrickPitch = kRowFloats + 1;
enum BrickAxis { kChannel, kColumn, kTap };

struct Brick {
  struct Side {
    Divisor size;
    int axis, extent, stride, shared_stride;
  };
  Side sides[3];  // by stride
  int columns;
  Divisor taps, counts[3];  // bricks along each BrickAxis
};

__global__ void __launch_bounds__(kThreads)
    pack_filter_kernel(const PackedFilter layout, const Brick brick, const float* filter, uint32_t* packed) {
  __shared__ float values[kBrickRows * kBrickPitch];
  allow_next_kernel();
  int group = int(blockIdx.x);
  const int first_tap = brick.counts[kTap].peel(group) * brick.taps.value;
  const int first_channel = brick.counts[kChannel].peel(group) * kRowFloats;
  const int first_column = brick.counts[kColumn].peel(group) * brick.columns, rows = brick.columns * brick.taps.value;
  filter += group * layout.group_stride;
  wait_for_previous_kernel();
  float loaded[kBrickRows * kRowFloats / kThreads];
  int places[std::size(loaded)];
#pragma unroll
  for (int i = 0; i < int(std::size(loaded)); ++i) {
    int index = int(threadIdx.x) + i * kThreads, offset = 0;
    bool exists = index < rows * kRowFloats;
    places[i] = exists ? 0 : -kBrickRows * kBrickPitch;
#pragma unroll
    for (const Brick::Side& side : brick.sides) {
      const int digit = side.size.peel(index);
      const int at = digit + (side.axis == kChannel ? first_channel : side.axis == kColumn ? first_column : first_tap);
      offset += at * side.stride;
      places[i] += digit * side.shared_stride;
      exists &= at < side.extent;
    }
    loaded[i] = exists ? filter[offset] : 0;
  }
#pragma unroll
  for (int i = 0; i < int(std::size(loaded)); ++i)
    if (places[i] >= 0) values[places[i]] = loaded[i];
  __syncthreads();

  // Word j of a step holds channel 2 (j % 4) + j / 4, as the gather takes them.
  const int lane = int(threadIdx.x % 32), channel = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
  const int chunk = (first_channel + lane) / layout.depth, word = lane % layout.depth;
  const int column_tile = first_column / layout.tile_columns;
  if (chunk >= layout.chunks) return;
  packed += (size_t((group * layout.column_tiles + column_tile) * layout.chunks + chunk) * layout.taps + first_tap) *
            layout.tile_columns * layout.row_floats;
  for (int row = int(threadIdx.x / 32); row < rows; row += kThreads / 32) {
    int column = row;
    const int tap = brick.taps.peel(column);
    if (first_tap + tap >= layout.taps) continue;
    column += first_column - column_tile * layout.tile_columns;
    const float value = values[row * kBrickPitch + channel], head = round_to_tf32(value);
    int place = (tap * layout.tile_columns + column) * layout.row_floats + word;
    place ^= place / kRowFloats * kVectorFloats & (layout.row_floats - 1);  // the swizzle
    packed[place] = __float_as_uint(head);
    if (layout.row_floats > layout.depth) packed[place ^ layout.depth] = correction_of_b(value, head);
  }
}

// A thread copies one pixel of several channels, so that lanes write neighbouring words whatever the source's layout.
constexpr int kCopyChannels = 16;

struct Copy {
  Divisor sizes[kSpatialRank], channel_blocks;
  int strides[kRank], channels, pixels, image_pitch;
  int64_t channel_pitch;
  bool reads_vectors;
};

__global__ void __launch_bounds__(kThreads) copy_planes_kernel(const Copy copy, const float* from, float* to) {
  allow_next_kernel();
  int block = int(blockIdx.x);
  const int channel = copy.channel_blocks.peel(block) * kCopyChannels, index = block * kThreads + int(threadIdx.x);
  int image = index, plane = 1;
#pragma unroll
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    from += copy.sizes[a].peel(image) * copy.strides[kD + a];
    plane *= copy.sizes[a].value;
  }
  from += image * copy.strides[kN] + channel * copy.strides[kC];
  to += channel * copy.channel_pitch + index + image * (copy.image_pitch - plane);
  const int channels = index < copy.pixels ? copy.channels - channel : 0;
  wait_for_previous_kernel();
  float values[kCopyChannels];
  if (copy.reads_vectors) {
#pragma unroll
    for (int i = 0; i < kCopyChannels; i += kVectorFloats) {
      const float4 vector = i < channels ? *reinterpret_cast<const float4*>(from + i) : float4{};
      values[i] = vector.x;
      values[i + 1] = vector.y;
      values[i + 2] = vector.z;
      values[i + 3] = vector.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCopyChannels; ++i) values[i] = i < channels ? from[i * copy.strides[kC]] : 0;
  }
#pragma unroll
  for (int i = 0; i < kCopyChannels; ++i)
    if (i < channels) to[i * copy.channel_pitch] = values[i];
}

}  // namespace

void pack_filter(Context& context, const PackedFilter& layout, const void* filter, void* packed) {
  const int taps = ceil_div(layout.taps, ceil_div(layout.taps, kBrickRows / 2));
  int columns = 32;  // divides every tile
  while (columns * taps > kBrickRows) columns /= 2;
  Brick brick{{{Divisor(kRowFloats), kChannel, layout.channels, int(layout.channel_stride), 1},
               {Divisor(columns), kColumn, layout.columns, int(layout.column_stride), taps * kBrickPitch},
               {Divisor(taps), kTap, layout.taps, int(layout.tap_stride), kBrickPitch}},
              columns,
              Divisor(taps),
              {Divisor(ceil_div(layout.channels, kRowFloats)),
               Divisor(layout.column_tiles * layout.tile_columns / columns), Divisor(ceil_div(layout.taps, taps))}};
  std::sort(brick.sides, brick.sides + 3,
            [](const auto& a, const auto& b) { return std::abs(a.stride) < std::abs(b.stride); });
  const unsigned blocks = layout.groups * brick.counts[0].value * brick.counts[1].value * brick.counts[2].value;
  launch(context, pack_filter_kernel, overlapping(blocks, kThreads), layout, brick, static_cast<const float*>(filter),
         static_cast<uint32_t*>(packed));
}

const float* prepare_planes(Context& context, const Planes& planes, const void* data, char* workspace) {
  if (!planes.is_copied()) return static_cast<const float*>(data);
  const Tensor& tensor = planes.tensor;
  Copy copy{};
  copy.channels = int(tensor.dims[kC]);
  copy.pixels = int(tensor.dims[kN] * tensor.pixels());
  copy.channel_blocks = Divisor(ceil_div(copy.channels, kCopyChannels));
  copy.image_pitch = int(planes.image_pitch);
  copy.channel_pitch = planes.channel_pitch();
  copy.reads_vectors = has_vectors(tensor, kC, copy.channels) && uintptr_t(data) % kVectorBytes == 0;
  for (int dim = 0; dim < kRank; ++dim) {
    copy.strides[dim] = int(tensor.strides[dim]);
    if (dim >= kD) copy.sizes[dim - kD] = Divisor(tensor.dims[dim]);
  }
  auto* const to = reinterpret_cast<float*>(workspace + planes.offset);
  const unsigned blocks = copy.channel_blocks.value * ceil_div(copy.pixels, kThreads);
  launch(context, copy_planes_kernel, overlapping(blocks, kThreads), copy, static_cast<const float*>(data), to);
  return to;
}

TensorView view_of(const Planes& planes, int swizzle_bytes, bool rounds_to_tf32) {
  const Tensor& tensor = planes.tensor;
  const int64_t channels = tensor.dims[kC] / planes.groups, images = planes.joins_images ? 1 : tensor.dims[kN];
  const int64_t length = planes.joins_images ? tensor.dims[kN] * planes.image_pitch : tensor.pixels();
  const int64_t channel_pitch = planes.is_copied() ? planes.channel_pitch() : tensor.strides[kC];
  const int64_t image_pitch = images == 1          ? kVectorFloats
                              : planes.is_copied() ? planes.image_pitch
                                                   : tensor.strides[kN];
  return {DataType::kFloat,
          4,
          {length, channels, planes.groups, images},
          {1, channel_pitch, channels * channel_pitch, image_pitch},
          swizzle_bytes,
          rounds_to_tf32};
}

}  // namespace convprim::wgmma_gathered
