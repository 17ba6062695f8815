// Copies two 16-bit tensors of any strides into channels-last ones, in one launch.
//
// A thread moves 4 pixels of 8 channels: it loads along the pixels and stores along the channels, so the transposition
// happens in its registers. A warp covers 32 pixels of 32 channels, and a block 128 of 64.
#include "gpu/hopper/barriers.cuh"
#include "implicit_gemm/hopper/operand.h"
#include "runtime/launch.h"

namespace convprim::hopper {
namespace {

constexpr int kThreads = 256, kBlockPixels = 128, kThreadPixels = 4;

struct Copy {
  const uint16_t* from = nullptr;
  uint16_t* to = nullptr;
  SmallTensor source;
  PixelTiles tiles;
  Divisor channel_blocks;
  int blocks = 0, pixel_stride = 0;
  bool vectors = false;  // a thread's pixels are neighbours, else they lie 8 apart
};

DEVICE void copy_block(const Copy& copy, int block) {
  const int lane = int(threadIdx.x % 32), warp = int(threadIdx.x / 32);
  const int channel = copy.channel_blocks.peel(block) * kBlock + (warp % 2 * 4 + lane / 8) * kChannelAlignment;
  const int channels = copy.source.dims[kC] - channel, channel_stride = copy.source.strides[kC];
  const int first = warp / 2 * 32 + lane % 8 * (copy.vectors ? kThreadPixels : 1), step = copy.vectors ? 1 : 8;
  if (channels <= 0) return;
  const uint16_t* const from = copy.from + channel * channel_stride;

  uint32_t words[kThreadPixels][kChannelAlignment / 2];
  bool inside[kThreadPixels];
  if (copy.vectors) {
    const Pixel pixel = copy.tiles.pixel(block, first);
    if (!copy.source.contains(pixel)) return;
    const uint16_t* const start = from + copy.source.offset(pixel);
    uint2 rows[kChannelAlignment];
#pragma unroll
    for (int c = 0; c < kChannelAlignment; ++c)
      rows[c] = c < channels ? __ldcs(reinterpret_cast<const uint2*>(start + c * channel_stride)) : uint2{};
#pragma unroll
    for (int p = 0; p < kThreadPixels; ++p) {
      inside[p] = true;
#pragma unroll
      for (int c = 0; c < kChannelAlignment; c += 2) {
        const uint32_t low = p < 2 ? rows[c].x : rows[c].y, high = p < 2 ? rows[c + 1].x : rows[c + 1].y;
        words[p][c / 2] = __byte_perm(low, high, p % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  } else {
#pragma unroll
    for (int p = 0; p < kThreadPixels; ++p) {
      const Pixel pixel = copy.tiles.pixel(block, first + p * step);
      inside[p] = copy.source.contains(pixel);
      const uint16_t* const start = from + copy.source.offset(pixel);
      auto load = [&](int c) -> uint32_t { return inside[p] && c < channels ? start[c * channel_stride] : 0; };
#pragma unroll
      for (int c = 0; c < kChannelAlignment; c += 2) words[p][c / 2] = load(c) | load(c + 1) << 16;
    }
  }
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    uint16_t* const to = copy.to + int64_t(block * kBlockPixels + first + p * step) * copy.pixel_stride + channel;
    if (inside[p]) *reinterpret_cast<uint4*>(to) = {words[p][0], words[p][1], words[p][2], words[p][3]};
  }
}

struct Copies {
  Copy parts[2];
};

__global__ void __launch_bounds__(kThreads) copy_to_channels_last(const __grid_constant__ Copies copies) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int later = int(blockIdx.x) - copies.parts[0].blocks;
  if (later < 0) {
    copy_block(copies.parts[0], int(blockIdx.x));
  } else {
    copy_block(copies.parts[1], later);
  }
}

Copy describe(const Operand& operand, const void* data, char* workspace) {
  if (!operand.staged) return {};
  const Tensor& given = operand.given;
  const PixelTiles tiles(TileShape::kRun, kBlockPixels, given.dims[kN], given.dims + kD);
  const int64_t channel_blocks = ceil_div(given.dims[kC], kBlock);
  const int alignment = reinterpret_cast<uintptr_t>(data) % 8 == 0 ? 8 : 2;
  return {static_cast<const uint16_t*>(data),
          reinterpret_cast<uint16_t*>(workspace + operand.offset),
          SmallTensor(given),
          tiles,
          Divisor(channel_blocks),
          int(tiles.count * channel_blocks),
          int(round_up(given.dims[kC], kChannelAlignment)),
          pixel_vector(given, alignment, TileShape::kRun) > 0};
}

}  // namespace

void stage(Context& context, const Operand& a, const void* a_data, const Operand& b, const void* b_data,
           char* workspace) {
  if (!a.staged && !b.staged) return;
  const Copies copies{{describe(a, a_data, workspace), describe(b, b_data, workspace)}};
  const Grid grid{dim3(copies.parts[0].blocks + copies.parts[1].blocks), kThreads, 0, 1, true};
  launch(context, copy_to_channels_last, grid, copies);
}

}  // namespace convprim::hopper
