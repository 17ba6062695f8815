// The depthwise layer's results in shared memory, and their way to y: through the projection, or as they are.
//
// They lie as [line][slot][pixel], where the slots of each 32 channels are shuffled:
//
//   slot 16 s + 8 h + 2 t + e  is  channel 8 t + 4 s + 2 h + e
//
// Two transposing loads then give lane t of a quad the channels 8 t to 8 t + 7 of a pixel. That is one vector of y, and
// it meets one vector of the projection's filter, which therefore comes straight from global memory.
#pragma once
#include "chain/depthwise/kernel.h"
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm80/mma.cuh"
#include "transform/pack.cuh"

namespace convprim::chain::depthwise {

constexpr int kSlotBytes = kColumns * 2, kStepBytes = 2 * kGroup * kSlotBytes;

// Of 8 pixels, within a line. The swizzle spreads both the stores and the loads over the banks.
DEVICE int slot_offset(int slot, int half) {
  return (slot ^ (slot >> 2 & 2)) * kSlotBytes + (half ^ (slot >> 2 & 1)) * 16;
}
DEVICE int slot_of(int channel) { return (channel & ~31) | (channel & 6) << 2 | (channel >> 2 & 6) | (channel & 1); }

// The block's part of y.
struct Tile {
  int image, top, left, rows;

  DEVICE Tile(const Arguments& arguments, int width)
      : image(int(arguments.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x)) {
    left = arguments.across.peel(image) * width;
    top = arguments.down.peel(image) * arguments.rows;
    rows = min(arguments.rows, arguments.y.height - top);
  }
};

template <int kStride>
class Results {
 public:
  DEVICE Results(const Arguments& arguments, const Tile& tile, uint32_t address)
      : arguments_(arguments),
        tile_(tile),
        lines_(ceil_div(tile.rows, kStride)),
        address_(address + slot_offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2)) {}

  DEVICE void store() const {
#pragma unroll 1
    for (int line = 0; line < lines_; ++line) {
      // The warps go on where those of the line before have stopped.
#pragma unroll 1
      for (int step = (warp() + line) % warps(); step * 2 * kGroup < arguments_.channels; step += warps()) {
        uint32_t words[2][4];
        load(words, line, step);
        const int channel = step * 2 * kGroup + lane() % 4 * 8;
#pragma unroll
        for (int half = 0; half < 2; ++half)
          if (const int offset = offset_of(line, half, channel); offset >= 0)
            *reinterpret_cast<uint4*>(arguments_.output + offset) = {words[0][half], words[0][2 + half], words[1][half],
                                                                     words[1][2 + half]};
      }
    }
  }

  template <class T>
  DEVICE void project() const {
#pragma unroll 1
    for (int item = warp(); item < ceil_div(lines_, kLines) * arguments_.filter_groups.value; item += warps()) {
      int lines = item;
      const int group = arguments_.filter_groups.peel(lines);
      project<T>(lines * kLines, group * kGroup);
    }
  }

 private:
  static DEVICE int lane() { return int(threadIdx.x % 32); }
  static DEVICE int warp() { return __shfl_sync(~0U, int(threadIdx.x / 32), 0); }
  static DEVICE int warps() { return int(blockDim.x / 32); }

  // Two operands A of mma, with the line's pixels for their rows.
  DEVICE void load(uint32_t (&words)[2][4], int line, int step) const {
    const uint32_t address = address_ + line * arguments_.line_bytes() + step * kStepBytes;
    load_matrices<true>(words[0], address);
    load_matrices<true>(words[1], address + kStepBytes / 2);
  }

  // In y, for this quad's pixel in one half of a line. It is -1 if there is no such element.
  DEVICE int offset_of(int line, int half, int channel) const {
    const Image& y = arguments_.y;
    const int row = kStride == 1 ? line : 2 * line + half, column = (kStride == 1 ? 8 * half : 0) + lane() / 4;
    const bool exists =
        row < tile_.rows && column < min(tile_width(kStride), y.width - tile_.left) && channel < y.channels;
    return exists ? tile_.image * y.n + (tile_.top + row) * y.h + (tile_.left + column) * y.w + channel : -1;
  }

  // Column 2 t + e of product j is filter 4 t + 2 j + e, so a thread's four sums of a pixel are neighbours.
  template <class T>
  DEVICE void multiply(float (&d)[kLines][2][4], int first_line, int first_filter) const {
    using Octet = gpu::Pack<T, 8>;
    const Layer& layer = arguments_.projection;
    const int filter = first_filter + lane() / 8 * 4 + lane() / 4 % 2, channel = lane() % 4 * 8;
    const int left = filter < arguments_.y.channels ? arguments_.channels - channel : 0;
    const T* const weights = reinterpret_cast<const T*>(layer.filter) + filter * int64_t(layer.filter_stride) + channel;
    uint4 now[2], next[2];
    auto fetch = [&](uint4(&to)[2], int step) {
#pragma unroll
      for (int j = 0; j < 2; ++j)
        to[j] = bit_cast<uint4>(Octet::load_if(step * 32 < left, weights + 2 * j * layer.filter_stride + step * 32));
    };
    auto add = [&](uint4(&b)[2], int step) {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        uint32_t a[2][4];
        load(a, min(first_line + i, lines_ - 1), step);
#pragma unroll
        for (int j = 0; j < 2; ++j) mma<T>(d[i][j], a[0], b[j].x, b[j].y);
#pragma unroll
        for (int j = 0; j < 2; ++j) mma<T>(d[i][j], a[1], b[j].z, b[j].w);
      }
      fetch(b, step + 2);
    };
    fetch(now, 0);
    fetch(next, 1);
#pragma unroll 1
    for (int step = 0; step * 32 < arguments_.channels; step += 2) {
      add(now, step);
      if (step * 32 + 32 < arguments_.channels) add(next, step + 1);
    }
  }

  template <class T>
  DEVICE void project(int first_line, int first_filter) const {
    using Quartet = gpu::Pack<T, 4>;
    const Epilogue<float>& epilogue = arguments_.projection.epilogue;
    const int channel = first_filter + lane() % 4 * 4;
    float scales[4], biases[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      scales[k] = epilogue.scale_of<T>(min(channel + k, arguments_.y.channels - 1));
      biases[k] = epilogue.bias_of<T>(min(channel + k, arguments_.y.channels - 1));
    }
    float d[kLines][2][4] = {};
    multiply<T>(d, first_line, first_filter);

    float sums[2 * kLines][4];
    int offsets[2 * kLines];
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i) {
      offsets[i] = offset_of(first_line + i / 2, i % 2, channel);
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[i][k] = scales[k] * d[i / 2][k / 2][i % 2 * 2 + k % 2] + biases[k];
    }
    if (epilogue.residual != nullptr) {
#pragma unroll
      for (int i = 0; i < 2 * kLines; ++i) {
        const auto residual = Quartet::load_if(offsets[i] >= 0, static_cast<const T*>(epilogue.residual) + offsets[i]);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[i][k] += epilogue.beta * residual[k];
      }
    }
    activate_linearly(epilogue.activation, sums);
#pragma unroll
    for (int i = 0; i < 2 * kLines; ++i)
      if (offsets[i] >= 0) Quartet::rounded(sums[i]).store(reinterpret_cast<T*>(arguments_.output) + offsets[i]);
  }

  const Arguments& arguments_;
  const Tile& tile_;
  int lines_;
  uint32_t address_;
};

}  // namespace convprim::chain::depthwise
