// What runs ahead of a product: the packing of the filter, and the copy of a tensor that does not lie in planes.
#include "gpu/sm90/tensor_map.h"
#include "gpu/spread.h"
#include "implicit_gemm/wgmma_gathered/data_kernel.h"
#include "implicit_gemm/wgmma_gathered/products.cuh"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kThreads = 256;

// A block packs a brick of 32 channels by some columns and taps. Its threads lie along the brick's sides in the order
// of their addresses, and each reads several values along the outer one of the channels and the columns.
constexpr int kBrickTaps = 16, kBrickRows = 128;  // at most; a row is one column and one tap
constexpr int kBrickPitch = kRowFloats + 1, kBrickLoads = 8;
enum BrickAxis { kChannel, kColumn, kTap };

struct Brick {
  struct Side {
    Divisor threads;
    int axis;
  };
  Side sides[3];
  bool by_channel;  // or else by column, is how a thread's values follow each other
  int columns;
  Divisor taps, counts[3];  // bricks along each BrickAxis
  Divisor padded_taps;      // of a row of paired taps, with its zeros
  Divisor tile_columns;
};

// A vector of the packed filter is what the four lanes of a quad gather together: see LaneChannels.
struct PackedVector {
  int channel, channel_step;  // in the brick
  int chunk, word;

  DEVICE PackedVector(const PackedFilter& layout, int brick, int index) {
    const int vectors = layout.depth / kVectorFloats, shift = __ffs(layout.depth) - 1;
    const bool combs = layout.form == ChunkForm::kCombs;
    const int place = combs ? brick * kStep + index % 2 * kVectorFloats : brick * kRowFloats + index * kVectorFloats;
    word = place & (layout.depth - 1);
    chunk = combs ? (place >> shift) * 4 + index / 2 : place >> shift;
    if (layout.form == ChunkForm::kImages) {
      channel = (index & -vectors) * kVectorFloats + (index & (vectors - 1));
      channel_step = vectors;
    } else {
      channel = combs ? index % 2 * 4 + index / 2 : index / 2 * kStep + index % 2;
      channel_step = combs ? 8 : 2;
    }
  }
};

__global__ void __launch_bounds__(kRowFloats / kBrickLoads * kBrickRows)
    pack_filter_kernel(const PackedFilter layout, const Brick brick, const float* filter, uint32_t* packed) {
  __shared__ float values[kBrickRows * kBrickPitch];
  allow_next_kernel();
  int group = int(blockIdx.x);
  const int first_tap = brick.counts[kTap].peel(group) * brick.taps.value;
  const int channel_brick = brick.counts[kChannel].peel(group);
  const int first_column = brick.counts[kColumn].peel(group) * brick.columns;
  const int pairs = int(layout.paired_taps > 0), taps = layout.taps << pairs;

  int index = int(threadIdx.x), channel = 0, column = 0, tap = 0;
#pragma unroll
  for (const Brick::Side& side : brick.sides) {
    const int digit = side.threads.peel(index);
    channel += side.axis == kChannel ? digit : 0;
    column += side.axis == kColumn ? digit : 0;
    tap += side.axis == kTap ? digit : 0;
  }
  const bool by_channel = brick.by_channel;
  const int step = (by_channel ? kRowFloats : brick.columns) / kBrickLoads;
  float* const own = values + (column * brick.taps.value + tap) * kBrickPitch + channel;
  const int own_step = by_channel ? step : step * brick.taps.value * kBrickPitch;
  channel += channel_brick * kRowFloats;
  column += first_column;
  tap += first_tap;
  bool exists = tap < taps && channel < layout.channels && column < layout.columns >> pairs;
  if (pairs) {
    const int along = brick.padded_taps.peel(tap) - layout.leading_zeros;
    exists &= along >= 0 && along < layout.paired_taps;
    tap = tap * layout.paired_taps + along;
  }
  const int left = !exists ? 0 : by_channel ? layout.channels - channel : (layout.columns >> pairs) - column;
  const int stride = step * int(by_channel ? layout.channel_stride : layout.column_stride);
  filter += group * layout.group_stride + channel * layout.channel_stride + column * layout.column_stride +
            tap * layout.tap_stride;
  const PackedVector vector(layout, channel_brick, int(threadIdx.x % 8));
  wait_for_previous_kernel();
  float loaded[kBrickLoads];
#pragma unroll
  for (int i = 0; i < kBrickLoads; ++i) loaded[i] = i * step < left ? filter[i * stride] : 0;
#pragma unroll
  for (int i = 0; i < kBrickLoads; ++i) own[i * own_step] = loaded[i];
  __syncthreads();

  if (vector.chunk >= layout.chunks) return;
#pragma unroll
  for (int turn = 0; turn < kBrickLoads / kVectorFloats; ++turn) {
    const int row = int(threadIdx.x + turn * blockDim.x) / 8;
    int column_tile = row;
    tap = first_tap + brick.taps.peel(column_tile);
    column_tile = ((first_column + column_tile) << pairs) + (tap & pairs);
    column = brick.tile_columns.peel(column_tile);
    if (tap >= taps || column_tile >= layout.column_tiles) continue;
    uint32_t heads[kVectorFloats], corrections[kVectorFloats];
#pragma unroll
    for (int i = 0; i < kVectorFloats; ++i) {
      const float value = values[row * kBrickPitch + vector.channel + i * vector.channel_step];
      heads[i] = __float_as_uint(round_to_tf32(value));
      if (layout.row_floats > layout.depth) corrections[i] = correction_of_b(value, __uint_as_float(heads[i]));
    }
    const int stage =
        ((group * layout.column_tiles + column_tile) * layout.chunks + vector.chunk) * layout.taps + (tap >> pairs);
    uint32_t* const to = packed + size_t(stage) * (layout.tile_columns * layout.row_floats);
    int place = column * layout.row_floats + vector.word;
    place ^= place / kRowFloats * kVectorFloats & (layout.row_floats - 1);  // the swizzle
    *reinterpret_cast<uint4*>(to + place) = {heads[0], heads[1], heads[2], heads[3]};
    if (layout.row_floats > layout.depth)
      *reinterpret_cast<uint4*>(to + (place ^ layout.depth)) = {corrections[0], corrections[1], corrections[2],
                                                                corrections[3]};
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
  const int pairs = int(layout.paired_taps > 0), all_taps = layout.taps << pairs;
  const int taps = ceil_div(all_taps, ceil_div(all_taps, kBrickTaps));
  int columns = 32;
  while (columns * taps > kBrickRows) columns /= 2;
  const int64_t strides[] = {layout.channel_stride, layout.column_stride, layout.tap_stride};
  const bool by_channel = strides[kChannel] > strides[kColumn];
  Brick brick{{{Divisor(by_channel ? kRowFloats / kBrickLoads : kRowFloats), kChannel},
               {Divisor(by_channel ? columns : columns / kBrickLoads), kColumn},
               {Divisor(taps), kTap}},
              by_channel,
              columns,
              Divisor(taps),
              {Divisor(ceil_div(layout.chunks * layout.depth, kRowFloats)),
               Divisor(ceil_div(layout.column_tiles * layout.tile_columns >> pairs, columns)),
               Divisor(ceil_div(all_taps, taps))},
              Divisor(std::max(round_up(layout.leading_zeros + layout.paired_taps, 2), 1)),
              Divisor(layout.tile_columns)};
  std::sort(brick.sides, brick.sides + 3,
            [&](const auto& a, const auto& b) { return std::abs(strides[a.axis]) < std::abs(strides[b.axis]); });
  const unsigned blocks = layout.groups * brick.counts[0].value * brick.counts[1].value * brick.counts[2].value;
  const Grid grid = overlapping(blocks, columns * taps * kRowFloats / kBrickLoads);
  launch(context, pack_filter_kernel, spread(context.facts, grid, kBrickRows * kBrickPitch * sizeof(float)), layout,
         brick, static_cast<const float*>(filter), static_cast<uint32_t*>(packed));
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
  launch(context, copy_planes_kernel, spread(context.facts, overlapping(blocks, kThreads)), copy,
         static_cast<const float*>(data), to);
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
