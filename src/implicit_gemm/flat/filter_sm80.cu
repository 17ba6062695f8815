// Backward-filter on flat planes, on mma.sync.
//
// A block owns a bundle, and two stages of shared memory bring it tiles of x and dy. A warp takes 16 pixels at a time,
// and keeps the sums of the whole bundle. The rows of its product are dy, shifted for each column of taps, and the
// columns are x, shifted for each row of taps. In the end the block adds its warps' sums, and drops those between
// groups.
#include "implicit_gemm/flat/tiles.cuh"

namespace convprim::flat {
namespace {

// A thread's two words of an operand: the pixels at `shift` from a pair, and in 16 bits from the pair 8 further on.
template <class T>
DEVICE uint2 operand_of(const Window<T> (&windows)[2], int shift) {
  const int pixel = 1 + shift;
  if (sizeof(T) == 4) return {windows[0].words[pixel], windows[0].words[pixel + 1]};
  if (shift == 0) return {windows[0].words[1], windows[1].words[1]};
  return {windows[0].joined(pixel, windows[0], pixel + 1), windows[1].joined(pixel, windows[1], pixel + 1)};
}

template <class T, int kOctets>
__global__ void __launch_bounds__(kThreads, (Shape{true, sizeof(T), kOctets}.blocks()))
    flat_filter_kernel(const __grid_constant__ Arguments arguments, const T* x, const T* dy, float* partials) {
  constexpr int kBytes = sizeof(T), kWidth = kOctets * kOctet, kPairs = 4 / kBytes;
  constexpr int kShifted = kSide * kOctets;  // octets along either side of the product
  const Planes &in = arguments.in, &out = arguments.out;
  const int warp = int(uniform(threadIdx.x / 32)), channel = int(threadIdx.x % 32 / 4), pair = int(threadIdx.x % 4);
  float sums[ceil_div(kShifted, 2)][kShifted][4] = {};
  auto multiply = [&](const Tile& tile, const char* stage, int pixel) {
    const int width = arguments.width.value;
    uint2 rows[kShifted + 1] = {};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      Window<T> windows[2];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int column = tile.column(arguments, pixel + i * kOctet);
        const char* const first = stage + kWidth * in.pitch + channel * out.pitch + (out.halo + pixel) * kBytes;
        windows[i] = {first + octet * kOctet * out.pitch + i * kOctet * kBytes, column > 0, column + 2 < width};
      }
#pragma unroll
      for (int column = 0; column < kSide; ++column) rows[column * kOctets + octet] = operand_of(windows, 1 - column);
    }
    const char* const above = stage + channel * in.pitch + (in.halo + pixel - width) * kBytes;
#pragma unroll
    for (int j = 0; j < kShifted; ++j) {
      const char* const first = above + (j % kOctets * kOctet * in.pitch + j / kOctets * width * kBytes);
      const uint2 b = operand_of<T>({{first, false, false}, {first + kOctet * kBytes, false, false}}, 0);
#pragma unroll
      for (int i = 0; i < kShifted; i += 2)
        mma<T>(sums[i / 2][j], {rows[i].x, rows[i + 1].x, rows[i].y, rows[i + 1].y}, b.x, b.y);
    }
  };
  stream_tiles(
      arguments, shared_memory,
      [&](const Tile& tile, char* stage) {
        load_tile<kWidth>(arguments, in, tile, x, stage);
        load_tile<kWidth>(arguments, out, tile, dy, stage + kWidth * in.pitch);
      },
      [](int) {},
      [&](const Tile& tile, const char* stage) {
#pragma unroll 1
        for (int step = warp * kStepPixels; step < tile.pixels(arguments); step += kWarps * kStepPixels)
#pragma unroll
          for (int part = 0; part < kStepPixels; part += kPairs * kOctet) multiply(tile, stage, step + part + 2 * pair);
      });

  __syncthreads();
  auto& totals = *reinterpret_cast<float(*)[kWarps][kWidth * kTaps][kWidth]>(shared_memory);
#pragma unroll
  for (int i = 0; i < kShifted; ++i)
#pragma unroll
    for (int j = 0; j < kShifted; ++j) {
      const int row = (i % kOctets * kOctet + channel) * kTaps + j / kOctets * kSide + i / kOctets;
      reinterpret_cast<float2&>(totals[warp][row][j % kOctets * kOctet + 2 * pair]) = {sums[i / 2][j][i % 2 * 2],
                                                                                       sums[i / 2][j][i % 2 * 2 + 1]};
    }
  __syncthreads();
  const int elements = out.bundle_channels * kTaps * in.group_channels.value;
#pragma unroll 2
  for (int index = int(threadIdx.x); index < elements; index += kThreads) {
    int row = index;
    int column = in.group_channels.peel(row);
    column += out.group_channels.quotient(row / kTaps) * in.group_channels.value;
    float total = 0;
#pragma unroll
    for (const auto& part : totals) total += part[row][column];
    partials[int64_t(blockIdx.x) * elements + index] = total;
  }
}

}  // namespace

void launch_filter(Context& context, DataType type, const Arguments& arguments, const Buffers& buffers,
                   float* partials) {
  with_bundle<true>(type, arguments, [&](auto element, auto octets, const Grid& grid) {
    using T = decltype(element);
    launch(context, flat_filter_kernel<T, octets>, grid, arguments, static_cast<const T*>(buffers.x),
           static_cast<const T*>(buffers.y), partials);
  });
}

}  // namespace convprim::flat
