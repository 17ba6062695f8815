// Copies two 16-bit tensors of any strides into channels-last ones, in one launch.
//
// A block moves 128 pixels of 64 channels. A warp loads 8 of the channels, with its lanes along the pixels, so that
// each thread ends up with those channels of 4 pixels. They meet in shared memory, and leave as whole lines.
// Short planes go their own way, as does a source whose channels lie last already.
#include "gpu/sm90/barriers.cuh"
#include "gpu/spread.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"
#include "transform/short_planes.cuh"

namespace convprim::wgmma_shared {
namespace {

constexpr int kThreads = gpu::ShortPlanes::kThreads, kBlockPixels = 128, kThreadPixels = 4;

struct Copy {
  const uint16_t* from = nullptr;
  uint16_t* to = nullptr;
  SmallTensor source;
  PixelTiles tiles;
  Divisor channel_blocks;
  int blocks = 0, pixels = 0, pixel_stride = 0;
  bool vectors = false;     // a thread's pixels are neighbours, else they lie 32 apart
  gpu::ShortPlanes planes;  // used if it has bundles
};

using Lines = uint4[kBlockPixels][kBlock / kOctet];

// The swizzle spreads over the banks both 8 neighbouring pixels and 8 that lie 4 apart.
DEVICE uint4& cell(Lines& lines, int pixel, int octet) { return lines[pixel][octet ^ (pixel + pixel / 8) % 8]; }

DEVICE void load_vectors(Lines& lines, const Copy& copy, int tile, const uint16_t* from, int channels) {
  const int first = int(threadIdx.x % 32) * kThreadPixels;
  const Pixel pixel = copy.tiles.pixel(tile, first);
  if (!copy.source.contains(pixel)) return;
  from += copy.source.offset(pixel);
  uint2 rows[kOctet];
#pragma unroll
  for (int c = 0; c < kOctet; ++c, from += copy.source.strides[kC])
    rows[c] = c < channels ? __ldcs(reinterpret_cast<const uint2*>(from)) : uint2{};
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    auto pair = [&](int c) {
      return __byte_perm(p < 2 ? rows[c].x : rows[c].y, p < 2 ? rows[c + 1].x : rows[c + 1].y,
                         p % 2 == 0 ? 0x5410 : 0x7632);
    };
    cell(lines, first + p, int(threadIdx.x / 32)) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

DEVICE uint4 packed(const uint32_t (&values)[kOctet]) {
  auto pair = [&](int c) { return __byte_perm(values[c], values[c + 1], 0x5410); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

DEVICE void load_elements(Lines& lines, const Copy& copy, int tile, const uint16_t* from, int channels) {
  const int lane = int(threadIdx.x % 32);
  uint32_t values[kThreadPixels][kOctet];
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    const Pixel pixel = copy.tiles.pixel(tile, 32 * p + lane);
    const int present = copy.source.contains(pixel) ? channels : 0;
    const uint16_t* element = from + copy.source.offset(pixel);
#pragma unroll
    for (int c = 0; c < kOctet; ++c, element += copy.source.strides[kC])
      values[p][c] = c < present ? __ldca(element) : 0;
  }
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) cell(lines, 32 * p + lane, int(threadIdx.x / 32)) = packed(values[p]);
}

// With no transposition to make, a thread reads the channels that it stores.
DEVICE void copy_channels(const Copy& copy, int tile, int first_channel) {
  const int channel = first_channel + int(threadIdx.x % 8) * kOctet;
  if (channel >= copy.pixel_stride) return;
  uint32_t values[kThreadPixels][kOctet];
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    const Pixel pixel = copy.tiles.pixel(tile, 32 * p + int(threadIdx.x / 8));
    const int present = copy.source.contains(pixel) ? copy.source.dims[kC] - channel : 0;
    const uint16_t* const from = copy.from + copy.source.offset(pixel) + channel;
#pragma unroll
    for (int c = 0; c < kOctet; ++c) values[p][c] = c < present ? __ldca(from + c) : 0;
  }
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    const int pixel = tile * kBlockPixels + 32 * p + int(threadIdx.x / 8);
    if (pixel < copy.pixels)
      *reinterpret_cast<uint4*>(copy.to + int64_t(pixel) * copy.pixel_stride + channel) = packed(values[p]);
  }
}

DEVICE void copy_block(Lines& lines, const Copy& copy, int tile) {
  if (copy.planes.bundles > 0) return copy.planes.copy<uint16_t, true>(tile, copy.from, copy.to, lines);
  const int first_channel = copy.channel_blocks.peel(tile) * kBlock;
  if (copy.source.strides[kC] == 1) return copy_channels(copy, tile, first_channel);
  const int loaded = first_channel + int(threadIdx.x / 32) * kOctet;
  const uint16_t* const from = copy.from + int64_t(loaded) * copy.source.strides[kC];
  if (copy.vectors) {
    load_vectors(lines, copy, tile, from, copy.source.dims[kC] - loaded);
  } else {
    load_elements(lines, copy, tile, from, copy.source.dims[kC] - loaded);
  }
  __syncthreads();
  const int octet = int(threadIdx.x % 8), stored = first_channel + octet * kOctet;
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    const int line = 32 * i + int(threadIdx.x / 8), pixel = tile * kBlockPixels + line;
    if (pixel < copy.pixels && stored < copy.pixel_stride)
      *reinterpret_cast<uint4*>(copy.to + int64_t(pixel) * copy.pixel_stride + stored) = cell(lines, line, octet);
  }
}

struct Copies {
  Copy parts[2];
  int* counters;  // of the streams, which one more block sets
  int counter_count, first_ticket;
};

__global__ void __launch_bounds__(kThreads) copy_to_channels_last(const __grid_constant__ Copies copies) {
  extern __shared__ uint4 memory[];
  Lines& lines = *reinterpret_cast<Lines*>(memory);
  follow_previous_kernel();
  const int later = int(blockIdx.x) - copies.parts[0].blocks;
  if (later < 0) {
    copy_block(lines, copies.parts[0], int(blockIdx.x));
  } else if (later < copies.parts[1].blocks) {
    copy_block(lines, copies.parts[1], later);
  } else {
    for (int i = int(threadIdx.x); i < copies.counter_count; i += kThreads)
      copies.counters[i] = i == 0 ? copies.first_ticket : 0;
  }
}

// Of a stream, it has the pixels of the first boxes.
Copy describe(const StagedInput& input, int first_boxes, char* workspace) {
  const StagedTensor& operand = input.tensor;
  if (!operand.staged) return {};
  const Tensor& given = operand.given;
  const PixelTiles tiles(TileShape::kRun, kBlockPixels, given.dims[kN], given.dims + kD);
  const int64_t channel_blocks = ceil_div(given.dims[kC], kBlock);
  const int alignment = reinterpret_cast<uintptr_t>(input.data) % 8 == 0 ? 8 : 2;
  Copy copy{static_cast<const uint16_t*>(input.data),
            reinterpret_cast<uint16_t*>(workspace + operand.offset),
            SmallTensor(given),
            tiles,
            Divisor(channel_blocks),
            int(tiles.count * channel_blocks),
            int(given.dims[kN] * given.pixels()),
            int(round_up(given.dims[kC], kOctet)),
            pixel_vector(given, alignment, TileShape::kRun) > 0};
  if (operand.streamed()) {
    const int64_t boxes = ceil_div(first_boxes, channel_blocks), image_boxes = ceil_div(given.pixels(), kBlock);
    const int64_t pixels = boxes / image_boxes * given.pixels() + boxes % image_boxes * kBlock;
    copy.blocks = int(ceil_div(pixels, kBlockPixels) * channel_blocks);
    return copy;
  }
  // Planes of whole lines need no gathering from shared memory.
  if (copy.vectors && given.pixels() % kBlock == 0) return copy;
  copy.planes = {given, copy.from, operand.tensor, copy.to};
  if (copy.planes.bundles > 0) copy.blocks = copy.planes.blocks();
  return copy;
}

}  // namespace

void launch_copies(Context& context, const StagedInput& first, const StagedInput& second, const Streams& streams,
                   char* workspace) {
  const int early = streams.early_groups * kGroupTickets, firsts = streams.firsts_before(early);
  const Copies copies{{describe(second, early - firsts, workspace), describe(first, firsts, workspace)},
                      streams.ticket,
                      kCounterHead + ceil_div(streams.boxes, kGroupTickets) + kCounterTail,
                      early};
  const auto& [a, b] = copies.parts;
  const int shared_bytes = std::max({int(sizeof(Lines)), a.planes.shared_bytes(), b.planes.shared_bytes()});
  const Grid grid = overlapping(a.blocks + b.blocks + int(streams.boxes > 0), kThreads, shared_bytes);
  // Beside a quick copy, the product gains more from the room to start early and prefetch a large filter.
  const bool leaves_room = b.planes.bundles > 0 && b.planes.pixels.value <= kBlock && !second.tensor.staged &&
                           second.tensor.given.bytes() > first.tensor.given.bytes();
  launch(context, copy_to_channels_last, leaves_room ? grid : spread(context.facts, grid), copies);
}

}  // namespace convprim::wgmma_shared
