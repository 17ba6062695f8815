// A plan for the forward or backward-data pass, and how it stores.
#pragma once
#include <algorithm>
#include <string>
#include <vector>

#include "core/fusion.h"
#include "implicit_gemm/wgmma_shared/data_kernel.h"
#include "implicit_gemm/wgmma_shared/staged_tensor.h"

namespace convprim::wgmma_shared {

// A pass as a convolution of `input`, the same for all tiles.
struct Convolution {
  bool backward;
  Tensor input, filter, output;
  int input_alignment, filter_alignment, output_alignment;
  int64_t groups, group_channels, group_filters;
  TapAxis tap_axes[kSpatialRank];
  Sweep sweeps[kSpatialRank];
  int64_t sizes[kSpatialRank];  // the outputs of the largest phase
  int phases = 1;
  int64_t taps;            // of all phases together
  double useful_taps = 1;  // the share of taps along D and H that meet the input
  bool strided = false;    // in its output
  Im2col im2col;
  bool pools = false;
  Tensor pooled;  // the maxima of the output's 2x2 windows, if so
  std::optional<Fusion> fusion, input_parts;
  RepeatedPadding padding;
  std::optional<PlainSum> plain;  // where a tile reads the channels of other groups
  EpilogueKind epilogue;
  bool is_8_bit = false, is_float = false, carries = false;
  bool has_ragged_phases = false;  // the phases differ in size
  Gaps gaps;

  bool repeats_padding() const { return padding.mode != PaddingMode::kZeros; }
  // Whether the input has a squeeze-and-excite gate: a scale of its own type for each image and channel, and no more.
  bool gates() const {
    return input_parts && input_parts->transforms_each_image() && !input_parts->input_shift &&
           input_parts->input_activation.mode == ActivationMode::kIdentity &&
           input_parts->input_scale->type == input.type;
  }
  bool stores_bytes() const { return element_bytes(output.type) == 1; }
  // Of the output's shape, which the store reads.
  int operand_count(bool has_residual) const {
    return int(has_residual) + (fusion ? int(fusion->saved.has_value()) + int(fusion->norm_input.has_value()) : 0);
  }
  int slot_bytes(bool has_residual) const {
    return (std::max(operand_count(has_residual), 1) + int(fusion && fusion->preactivation)) * kChunkBytes;
  }
};

// What distinguishes one plan of a convolution from another.
struct Tiling {
  int size;
  TileShape shape;
  int plane_vector;  // 0 unless the kernel reads a channels-first input itself
  Shared shared;
  PixelTiles tiles;
  int64_t filter_tiles, items;
  int blocks;
  int patch_width, patch_height;
  int patch_bytes, patch_slots, filter_slots, staging_bytes;
  bool resident, trims;
  StagedTensor input, filter;
  size_t partials_at;  // in the workspace

  int quad_bytes() const { return plane_vector == 4 ? patch_bytes : 0; }  // what a step loads by 8 bytes
  bool has_halo() const { return shape != TileShape::kRun && plane_vector == 0; }
};

// Threads that load or rewrite a patch do so for whole blocks of channels.
inline int channel_grain(const Tiling& tiling, const Convolution& convolution) {
  return tiling.plane_vector > 0 || convolution.input_parts ? kBlock : kSlice;
}

constexpr Shared kSharings[] = {Shared::kNothing, Shared::kPatches, Shared::kFilters};

Refusal refuse_strides(const Problem& problem);
Convolution describe(const Request& request, const Gaps& gaps = {});
// Those whose patches TMA loads.
std::vector<TileShape> shapes_of(const Convolution& convolution, bool wants_bands = false);
// The shapes, sizes and sharings of the kernels for 8-bit and float data, as tilings for make_tiling to complete.
std::vector<Tiling> tilings_of_any_type(const Convolution& convolution);
// The least width of a band that holds a row and its halo.
int64_t band_width(const Convolution& convolution);
// Completes a tiling that has its size, its shape, what it shares and its operands. False if it does not fit.
bool make_tiling(Tiling& tiling, const Convolution& convolution, const DeviceFacts& device);
std::string name_of(const Tiling& tiling);

// All but what depends on the pointers.
DataParameters make_parameters(const Tiling& tiling, const Convolution& convolution);
bool is_short(const Convolution& convolution);
// Gives the consumers' staging memory what is spare, up to `most`, in steps of `grain`. Behind a short reduction the
// latency of the store's transfers hides only if several are in flight, so there the ring of patches gives up what it
// can for `wanted`.
void grow_staging(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                  const DeviceFacts& device, int wanted, int most, int grain);
void make_input_maps(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                     const void* data);
// Its boxes have so many channels of the sum, and so many filters of the output.
CUtensorMap filter_map(const Convolution& convolution, const Tensor& w, const void* data, int channels, int filters,
                       bool is_transposed);
// Where the parameters ask for pairs of filters, each kPairedRows of them load in the order 0 2 .. 14 1 3 .. 15, so
// that a thread's two rows, which lie 8 apart, are neighbouring channels.
constexpr int kPairedRows = 16;
// The parameters must have their plain sum already.
void make_filter_maps(DataParameters& parameters, const Convolution& convolution, const Tensor& w, const void* data);
// Its boxes have so many channels and pixels.
CUtensorMap output_map(const Tiling& tiling, const Tensor& tensor, const void* data, int channels, int pixels);

// For the chunks of a tensor of the output's shape. It views one phase, and the others through the coordinate of
// the channel, which runs on past the last one.
CUtensorMap chunk_map(const Tiling& tiling, const Convolution& convolution, Tensor tensor, const void* data);

inline bool walks_rows(const Convolution& convolution, TileShape shape) {
  return shape == TileShape::kRun && (convolution.strided || !has_flat_batch(convolution.output));
}

// TMA writes whole 16-byte units, even past the last channel. It clips neither the channels of a group nor, in
// chunk_map's view, those of a phase.
inline bool can_store_by_tma(const Convolution& convolution, TileShape shape) {
  const bool has_im2col_store = !convolution.is_8_bit && !convolution.input_parts;
  return (has_im2col_store || !walks_rows(convolution, shape)) && !convolution.has_ragged_phases &&
         !convolution.pools && suits_tma(convolution.output, convolution.output_alignment) &&
         convolution.group_filters % kOctet == 0 &&
         ((convolution.groups == 1 && !convolution.strided) || convolution.group_filters % kBlock == 0);
}

inline bool can_store_pairs(const Tiling& tiling, const Convolution& convolution) {
  const TapAxis& tap_axis = convolution.tap_axes[2];
  const Tensor& dx = convolution.output;
  const int64_t bits = convolution.output_alignment / 2 | dx.dims[kW] | dx.strides[kN] | dx.strides[kC] |
                       dx.strides[kD] | dx.strides[kH];
  return tap_axis.output_stride == 2 && tap_axis.phases.value == 2 && dx.strides[kW] == 1 && bits % 2 == 0 &&
         dx.nearest_layout() == Layout::kChannelsFirst && !convolution.fusion && !convolution.plain &&
         tiling.plane_vector == 0 && can_pair(kDataTiles[tiling.size].pixels, kDataTiles[tiling.size].filters);
}

// How many phases such a store takes at once: those of two rows, where rows share sectors.
inline int joint_phases(const Convolution& convolution) {
  const Tensor& dx = convolution.output;
  const TapAxis& rows = convolution.tap_axes[1];
  return rows.output_stride == 2 && rows.phases.value == 2 && dx.dims[kH] % 2 == 0 &&
                 dx.strides[kH] % kSectorPixels != 0
             ? 4
             : 2;
}

// Of the output, or of its maxima, whose columns are not in the order of their pixels.
inline Destination destination_of(const Convolution& convolution, TileShape shape, bool of_maxima) {
  const Tensor& output = of_maxima ? convolution.pooled : convolution.output;
  Destination destination{nullptr, output.type, int(output.strides[kC]),
                          output.nearest_layout() == Layout::kChannelsLast && convolution.gaps.planes == 0};
  if (destination.along_rows) {
    const bool whole = convolution.group_filters % kOctet == 0;
    if (whole && has_channel_vectors(output, convolution.output_alignment, kOctet)) destination.vector = kOctet;
  } else if (!convolution.strided && !of_maxima && convolution.gaps.planes == 0) {
    destination.vector = std::max(1, pixel_vector(output, convolution.output_alignment, shape));
  }
  return destination;
}

inline bool has_channel_lines(const Convolution& convolution) {
  const Destination destination = destination_of(convolution, TileShape::kRun, false);
  return !convolution.pools && destination.along_rows && destination.vector == kOctet;
}

// Of a norm's partial results.
inline int64_t part_count(const Tiling& tiling, const Convolution& convolution) {
  return tiling.tiles.count * convolution.phases;
}

// data_input_gpu.cpp has these, for the parts before the convolution.
Refusal check_input_parts(const Convolution& convolution);
bool suits_input_parts(const Tiling& tiling, const Convolution& convolution);

// data_chunks_gpu.cpp has these, for the store that goes through a tile in chunks. Only that one takes a fusion.
Refusal check_fusion(const Convolution& convolution);
bool suits_fusion(const Tiling& tiling, const Convolution& convolution);
bool stores_chunks(const Tiling& tiling, const Convolution& convolution, const Activation<float>& activation);
// Completes parameters that have their destination. Only a fusion needs `data`.
void prepare_chunks(DataParameters& parameters, const Tiling& tiling, const Convolution& convolution,
                    const DeviceFacts& device, const FusionData* data = nullptr);
// Launches the kernel, and then what combines a norm's partial results.
void launch_in_chunks(Context& context, const Tiling& tiling, const Convolution& convolution, const Buffers& buffers,
                      DataParameters& parameters);

// In microseconds.
double estimate(const Tiling& tiling, const Convolution& convolution, const DeviceFacts& device);

}  // namespace convprim::wgmma_shared
