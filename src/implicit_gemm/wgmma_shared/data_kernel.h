// The kernel of the forward and backward-data passes, as its plan sees it. Its "input" is x or dy, its "filters" are
// the channels of the output, and its "channels" those of the input.
#pragma once
#include <vector_types.h>

#include "core/norm.h"
#include "implicit_gemm/wgmma_shared/stream.h"
#include "implicit_gemm/wgmma_shared/transfers.h"
#include "plain/sum.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

struct TileSize {
  int pixels, filters;
};

// Enough pixel counts that some tile fills the last wave.
constexpr TileSize kDataTiles[] = {{192, 128}, {160, 128}, {128, 128}, {96, 128}, {64, 128},
                                   {256, 64},  {224, 64},  {128, 64},  {64, 64},  {128, 192}};

constexpr int kStoreColumns = 32;  // pixels to a store by TMA
constexpr int kMaxPhases = 8;      // along one axis
constexpr int kDataStreamWarps = 2;

// Whether a consumer has the registers to hold one phase of a tile, rounded, while it sums the next.
HOST_DEVICE constexpr bool can_pair(int pixels, int filters) { return pixels * filters <= 128 * 64; }

// Tap j of some taps along an axis reads the input at the output's position + first_offset + j * TapAxis::dilation, and
// the filter at first_tap + j * TapAxis::tap_step.
struct Taps {
  int count, first_offset, first_tap;
};

// One axis. Forward has one phase. Output i of phase r is element i * stride + r of dx, and reads dy at unit stride.
struct TapAxis {
  int input, stride, lower;  // output i has the position i * stride + lower
  int dilation, tap_step;
  int output_stride;
  Divisor phases;
  Taps taps[kMaxPhases];

  // Drops the taps at either end that meet only padding for the outputs from `first` to `last`.
  HOST_DEVICE void trim(Taps& some, int first, int last) const {
    for (; some.count > 0 && last * stride + lower + some.first_offset < 0; --some.count) {
      some.first_offset += dilation;
      some.first_tap += tap_step;
    }
    while (some.count > 0 && first * stride + lower + some.first_offset + (some.count - 1) * dilation >= input)
      --some.count;
  }
};

// One tile of one phase.
struct Work {
  int pixel_tile, group, first_filter;  // the filter counts within the group
  int residues[kSpatialRank];
  Taps taps[kSpatialRank];
};

// An item is a tile of pixels and filters in all its phases, which differ in cost. Filters vary fastest, so that blocks
// running together share their input in L2.
struct Schedule {
  PixelTiles tiles;
  TapAxis tap_axes[kSpatialRank];
  Divisor filter_tiles, groups;
  int tile_filters, items, phases;
  bool trims;  // whether to skip the taps that meet only padding

  HOST_DEVICE Work work(int item, int phase) const {
    Work work{};
    work.first_filter = filter_tiles.peel(item) * tile_filters;
    work.group = groups.peel(item);
    work.pixel_tile = item;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      work.residues[i] = tap_axes[i].phases.peel(phase);
      work.taps[i] = tap_axes[i].taps[work.residues[i]];
    }
    if (!trims) return work;
    const Pixel first = tiles.pixel(item, 0), last = tiles.pixel(item, tiles.pixels - 1);
    if (first.n != last.n) return work;
    tap_axes[0].trim(work.taps[0], first.at[0], last.at[0]);
    if (first.at[0] == last.at[0]) tap_axes[1].trim(work.taps[1], first.at[1], last.at[1]);
    return work;
  }
};

// Where each tile leaves two numbers for each of its rows: see PartialReduction, of which a tile is a part.
struct Partials {
  float2* pairs = nullptr;
  float* counts = nullptr;
  int channels = 0;
};

// What data_tail_sm90.cu does with the rounded sums. Its tensors have the output's strides, and may be null.
struct Tail {
  const uint16_t *residual, *saved, *norm_input;
  uint16_t* preactivation;
  float beta;
  bool residual_is_late, differentiates;
  Activation<float> activation;

  NormParameters norm;
  bool parameters_are_float;
  float epsilon;
  Divisor set_channels;
  int image_sets;  // from one image's statistics to the next's
};

// The tail kernel is built for these tiles alone, since each adds to the time to compile.
constexpr bool has_tail(TileSize size) { return size.pixels % kBlock == 0; }
// The activations that the two kernels for channels-last outputs have.
HOST_DEVICE constexpr bool is_common(ActivationMode mode) {
  return mode <= ActivationMode::kClippedRelu || mode == ActivationMode::kSilu || mode == ActivationMode::kGelu;
}
// Of one consumer: two chunks, and four floats for each row of the tallest tile.
constexpr int kTailStagingBytes = 2 * kStoreColumns * kRowBytes + 3 * kBlock * 4 * int(sizeof(float));

struct DataParameters {
  CUtensorMap input_map, filter_map, output_map;
  Streams streams;
  Schedule schedule;
  Planes planes;
  Destination destination, maxima;
  SmallTensor output, pooled;
  bool pools;  // into `maxima` and `pooled`; the destination and the output then describe the residual alone
  int group_channels, group_filters;
  bool backward;       // the filter's rows then run along the reduction
  bool stores_by_tma;  // else through the destination
  bool stores_pairs;   // see pair_store.cuh
  bool resident;       // the ring holds this block's whole filter tile: it is loaded once, and never released
  int im2col_rank;     // for runs that TMA loads
  int patch_pitch;     // bytes from one row of a strip's patch to the next
  int patch_bytes, patch_slot_bytes, patch_slots, filter_slots;
  int staging_bytes;  // of one consumer
  Partials partials;
  Tail tail;
  PlainSum plain;  // empty unless a tile reads the channels of other groups

  // What precedes the rings in shared memory.
  HOST_DEVICE int fixed_bytes() const {
    return kHeadBytes + 2 * staging_bytes + (streams.boxes > 0 ? kDataStreamWarps * kBoxBytes : 0);
  }
  int shared_bytes() const {
    return fixed_bytes() + patch_slots * patch_slot_bytes + filter_slots * schedule.tile_filters * kRowBytes;
  }
};

// `size` is an index into kDataTiles.
void launch_data_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
void launch_channels_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
void launch_tail_kernel(Context& context, int size, int blocks, const DataParameters& parameters);

}  // namespace convprim::wgmma_shared
