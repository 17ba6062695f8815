// Transforms and splits the filter into the stages that the main kernel streams, and copies the guard's samples.
//
// A block takes 32 filters and a pair of steps. Eight threads share a filter, and each has one channel of both steps.
// Filters and channels past the last are zeros.
#include "fft/wgmma_winograd/kernel.h"
#include "gpu/overlap.cuh"
#include "gpu/sm80/split_float.cuh"

namespace convprim::fft::wgmma_winograd {
namespace {

constexpr int kThreads = 256, kBlockFilters = kThreads / kStepChannels;

using Taps = float[kTaps][kTaps];

DEVICE void read_taps(const PackedFilter& layout, const float* w, int filter, int channel, Taps& taps) {
  const bool exists = filter < layout.filters && channel < layout.channels;
  const int first = exists ? layout.first_tap + filter * layout.filter_stride + channel * layout.channel_stride : 0;
#pragma unroll
  for (int row = 0; row < kTaps; ++row)
#pragma unroll
    for (int column = 0; column < kTaps; ++column)
      taps[row][column] = exists ? w[first + row * layout.row_stride + column * layout.column_stride] : 0;
}

// `member` is the filter's place in its tile, and `stages` are the step's, of so many bytes each.
DEVICE void write_stages(const Taps& taps, char* stages, int bytes, int member, int lane) {
#pragma unroll
  for (int row = 0; row < kTaps; ++row) {
    const auto [left, middle, right] = taps[row];
    const float points[kPoints] = {left, (left + right + middle) / 2, (left + right - middle) / 2, right};
#pragma unroll
    for (int point = 0; point < kPoints; ++point) {
      const int swizzled = (point * kPointBytes + lane * int(sizeof(float))) ^ member % 8 * kVectorBytes;
      char* const to = stages + (row * bytes + member * kStageRowBytes + swizzled);
      const float head = round_to_tf32(points[point]);
      *reinterpret_cast<float*>(to) = head;
      *reinterpret_cast<uint32_t*>(to + bytes / 2) = correction_of_b(points[point], head);
    }
  }
}

// What the taps of a filter's eight threads add to its mean |w|.
DEVICE float share_of_mean(const Taps (&taps)[2], int channels) {
  const float weight = 1 / float(kTaps * kTaps * channels);
  float share = 0;
#pragma unroll
  for (int tap = 0; tap < kTaps * kTaps; ++tap)
    share += weight * (fabsf(taps[0][tap / kTaps][tap % kTaps]) + fabsf(taps[1][tap / kTaps][tap % kTaps]));
#pragma unroll
  for (int distance = 1; distance < kStepChannels; distance *= 2) share += __shfl_xor_sync(~0U, share, distance);
  return share;
}

__global__ void __launch_bounds__(kThreads)
    transform_filter_kernel(const __grid_constant__ PackedFilter layout, const float* w, char* packed) {
  const int pair = int(blockIdx.x), lane = int(threadIdx.x % kStepChannels);
  const int filter = int(blockIdx.y * kBlockFilters + threadIdx.x / kStepChannels);
  const int tile = filter / layout.tile_filters, member = filter % layout.tile_filters;
  const int steps[] = {pair, layout.partner_of(pair)}, bytes = stage_bytes(layout.tile_filters);
  follow_previous_kernel();
  if (tile >= layout.tiles) return;
  Taps taps[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) read_taps(layout, w, filter, steps[i] * kStepChannels + lane, taps[i]);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (steps[i] < layout.steps)
      write_stages(taps[i], packed + layout.stages_offset(tile) + steps[i] * kTaps * bytes, bytes, member, lane);
  auto* const words = reinterpret_cast<uint32_t*>(packed + layout.sample_offset(tile, pair * kTaps * kTaps));
#pragma unroll
  for (int tap = 0; tap < kTaps * kTaps; ++tap)
    words[(tap * layout.tile_filters + member) * kStepChannels + lane] =
        bfloat16_pair(fabsf(taps[0][tap / kTaps][tap % kTaps]), fabsf(taps[1][tap / kTaps][tap % kTaps]));
  const float mean = share_of_mean(taps, layout.channels);
  if (lane == 0)
    reinterpret_cast<float*>(packed + layout.means_offset(tile))[pair * layout.tile_filters + member] = mean;
}

}  // namespace

void transform_filter(Context& context, const PackedFilter& layout, const void* filter, char* packed) {
  const dim3 blocks(layout.step_pairs.value, ceil_div(layout.tiles * layout.tile_filters, kBlockFilters));
  launch(context, transform_filter_kernel, overlapping(blocks, kThreads), layout, static_cast<const float*>(filter),
         packed);
}

}  // namespace convprim::fft::wgmma_winograd
