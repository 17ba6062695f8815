// The kernel of the forward and backward-data passes, as its plan sees it. Its "input" is x or dy, its "filters" are
// the channels of the output, and its "channels" those of the input.
#pragma once
#include "gpu/lookahead.h"
#include "implicit_gemm/wgmma_shared/boxes.h"
#include "implicit_gemm/wgmma_shared/stream.h"
#include "implicit_gemm/wgmma_shared/transfers.h"
#include "norm/in_kernel.h"
#include "parts/parts.h"
#include "plain/sum.h"
#include "quantized/arithmetic.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

struct TileSize {
  int pixels, filters;
};

// Enough pixel counts that some tile fills the last wave.
constexpr TileSize kDataTiles[] = {{192, 128}, {160, 128}, {128, 128}, {96, 128}, {64, 128},
                                   {256, 64},  {224, 64},  {128, 64},  {64, 64},  {128, 192}};

constexpr int kStoreColumns = 32;  // the pixels of a chunk, in which a channels-last tile is stored
constexpr int kChunkBytes = kStoreColumns * kRowBytes;
constexpr int kMaxPhases = 8;  // along one axis
constexpr int kDataStreamWarps = 2;
constexpr int kMostPlanePixels = 3 * kBlock;  // three warps load a box each
// The most slots in the ring of patches with a halo, in the ring of steps, and in a consumer's ring of chunks.
constexpr int kMostPatchSlots = 4, kMostStepSlots = 30, kMostChunkSlots = 8;
constexpr int kMostStreamedSlots = 12;  // of the ring of steps, unless it holds a resident filter
constexpr int kDataHeadBytes = kBarrierBytes + 2 * kTableBytes;

// Whether a consumer has the registers to hold three phases of a tile, rounded, while it sums the fourth.
HOST_DEVICE constexpr bool can_pair(int pixels, int filters) { return pixels * filters <= 128 * 64; }
constexpr int pair_staging_bytes(int pixels) { return 4 * kStoredRows * 2 * pixels * 4; }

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

// What the two blocks of a pair have in common, and so load only once from L2.
enum class Shared { kNothing, kPatches, kFilters };

// An item is a tile of pixels and filters in all its phases, which differ in cost. Filters vary fastest, so that blocks
// running together share their input in L2. But two blocks that share filters have neighbouring tiles of pixels.
struct Schedule {
  PixelTiles tiles;
  TapAxis tap_axes[kSpatialRank];
  Divisor filter_tiles, groups;
  int tile_filters, items, phases;
  Shared shared;
  bool trims;     // whether to skip the taps that meet only padding
  bool reversed;  // the tiles of pixels go from the last to the first

  HOST_DEVICE Work work(int item, int phase) const {
    Work work{};
    const int paired = int(shared == Shared::kFilters), neighbour = item & paired;
    item >>= paired;
    work.first_filter = filter_tiles.peel(item) * tile_filters;
    work.group = groups.peel(item);
    item = item << paired | neighbour;
    if (reversed) item = int(tiles.count) - 1 - item;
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

// A tile's sum goes through blocks of 64 channels, plane by plane along D. Each block has one step for each tap.
struct Reduction {
  int blocks, taps, row_taps;
  int first_offset;  // bytes from the start of a patch with a halo to its first tap

  HOST_DEVICE int steps() const { return blocks * taps; }
};

constexpr int kMostOperands = 3;
constexpr int kLeastChunkSlots = 2;

// What chunk_store.cuh does with the sums after their scale and bias. Its tensors have the output's strides, unless TMA
// moves them.
struct Tail {
  // Those that there are of the residual, the saved input and the norm's input.
  const uint16_t* operands[kMostOperands];
  int operand_count;
  uint16_t* preactivation;
  int slots, slot_bytes;
  int saved_at, norm_input_at, preactivation_at;  // in a slot; with no saved input, the first two are the same
  bool adds_early, adds_late, differentiates, has_saved;
  int bias_image_stride;
  bool rectifies;       // the activation is a ReLU that the last rounding applies
  bool has_rare_parts;  // another activation, a preactivation or a late residual
  Activation<float> activation;
  NormInputs norm;
};

// Larger tiles leave a gradient's arithmetic no registers.
HOST_DEVICE constexpr bool can_differentiate(int pixels, int filters) { return pixels * filters <= 160 * 128; }

// The tiles of data_input_sm90.cu, and its table of a scale and a shift for each channel.
constexpr bool can_transform(TileSize size) {
  return size.pixels * size.filters == 128 * 128 || (size.pixels == 160 && size.filters == 128);
}
// A gate takes four registers for each 16 pixels.
HOST_DEVICE constexpr bool can_gate(int pixels) { return pixels == 128; }
constexpr int input_terms_bytes(int channels) { return round_up(channels, kBlock) * int(sizeof(float2)); }

// Tensor cores keep about 14 bits of a sum of fp8 products. Where all terms have one sign, each step of a chain
// loses about 0.2% of it.
constexpr int kCarrySteps = 6;
// Whether a consumer has the registers for a second set of sums.
constexpr bool can_carry(TileSize size) { return size.pixels * size.filters <= 96 * 128; }
// Each tile is a large kernel, so 8-bit and float data have only some.
constexpr bool takes_any_type(TileSize size) {
  return size.filters <= 2 * kBlock && size.pixels != 160 && size.pixels != 224 && size.pixels * size.filters > 64 * 64;
}

// Padding that repeats the data: see data_padding.cuh.
struct RepeatedPadding {
  PaddingMode mode = PaddingMode::kZeros;
  int after[kSpatialRank];
};

// A pixel of a run whose window reaches into such padding.
struct alignas(16) EdgePixel {
  int column;
  int top, left;  // of its window
  int offset;     // of its first plane in the input
};

struct DataParameters {
  Schedule schedule;
  Reduction reductions[kMaxPhases];  // of each phase, if `knows_reductions`
  bool knows_reductions;             // the phases are so few, and no tap is trimmed
  Planes planes;
  Destination destination, maxima;
  SmallTensor output, pooled;
  bool pools;  // into `maxima` and `pooled`; the destination and the output then describe the residual alone
  int group_channels, group_filters;
  BoxCut channels, filters;  // of a group
  bool backward;             // the filter's rows then run along the reduction
  bool stores_by_tma;        // else through the destination
  bool stores_im2col;        // TMA walks a run of pixels through the rows of the output, which do not follow each other
  uint8_t joint_phases;      // 2 or 4 that pair_store.cuh stores together, or 0
  bool pairs_filters;        // see kPairedRows
  bool resident;             // the block's whole filter tile is loaded once, and stays
  bool has_halo;             // one patch serves all the taps of a block of channels
  int im2col_rank;           // for runs that TMA loads
  int patch_pitch;           // bytes from one row of a strip's patch to the next
  int patch_pixels, patch_slot_bytes, patch_slots, filter_slots;
  int staging_bytes;  // of one consumer
  RepeatedPadding padding;
  parts::InputParts input;
  Divisor image_pixels;  // of the output
  bool gates;            // the input has only a scale, of its own type, for each image and channel
  Partials partials;     // a tile is a part
  Tail tail;
  quantized::Target target;  // of the 8-bit kernels, in the place of the destination
  quantized::OwnFilters own_filters;
  Lookahead lookahead;
  PlainSum plain;  // empty unless a tile reads the channels of other groups
  Gaps gaps;
  Streams streams;
  CUtensorMap input_maps[kBoxKinds], filter_maps[kBoxKinds][kBoxKinds];
  CUtensorMap output_map, preactivation_map, operand_maps[kMostOperands];

  HOST_DEVICE Reduction reduction_of(const Work& work) const {
    const Taps &rows = work.taps[1], &columns = work.taps[2];
    const int taps = rows.count * columns.count;
    return {taps > 0 ? work.taps[0].count * ceil_div(group_channels, kBlock) : 0, taps, columns.count,
            rows.first_offset * patch_pitch + columns.first_offset * kRowBytes};
  }
  // What TMA loads of the block from `channel`.
  HOST_DEVICE int patch_bytes(int channel) const { return patch_pixels * 2 * channels.size_at(channel); }
  // What precedes the rings in shared memory.
  HOST_DEVICE int fixed_bytes() const {
    return kDataHeadBytes + 2 * staging_bytes + (streams.boxes > 0 ? kDataStreamWarps * kBoxBytes : 0);
  }
  HOST_DEVICE bool pads_runs() const { return padding.mode != PaddingMode::kZeros && !has_halo; }
  // The input's terms, or a run's pixels at the edges, follow the rings.
  HOST_DEVICE int terms_start() const {
    return fixed_bytes() + patch_slots * patch_slot_bytes + filter_slots * schedule.tile_filters * kRowBytes;
  }
  int shared_bytes() const {
    return terms_start() + (input.is_present ? input_terms_bytes(group_channels) : 0) +
           (pads_runs() ? schedule.tiles.pixels * int(sizeof(EdgePixel)) : 0);
  }
};

// `size` is an index into kDataTiles.
void launch_data_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
void launch_chunks_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
void launch_input_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
void launch_tf32_kernel(Context& context, int size, int blocks, const DataParameters& parameters);
// With `carries`, the sums of fp8 products move into floats at intervals.
void launch_8bit_kernel(Context& context, int size, int blocks, const DataParameters& parameters, bool carries);

}  // namespace convprim::wgmma_shared
