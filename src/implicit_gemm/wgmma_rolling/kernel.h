// What the kernel of implicit_gemm.hopper_rolling is given. It sees both of its passes as a transposed convolution.
#pragma once
#include <vector_types.h>

#include "core/call.h"
#include "gpu/sm90/warpgroup.h"
#include "plain/sum.h"

namespace convprim::wgmma_rolling {

constexpr int kWarpPixels = 32;
constexpr int kStepBytes = 32, kPixelBytes = 64;  // of a pixel's channels: those of one wgmma, and of one stage
constexpr int kPack = 4;                          // channels that a thread stores together
constexpr int kStagingPitch = kWarpPixels + 4;    // in floats
constexpr int kMostDepthTaps = 8, kSwizzleAlignment = 512;

// The compiled numbers of columns, and the warpgroups for which a multiprocessor then has registers.
constexpr int kColumnCounts[] = {16, 32, 48, 80, 96};
constexpr int kMostColumns = 96;
constexpr int most_groups(int columns) { return columns <= 32 ? 4 : columns <= 48 ? 3 : 2; }

// Input i and tap t reach the output i * stride + t * dilation - pad. The `stride` outputs from q * stride - pad on are
// the phases of position q, which reads the inputs q - j * dilation for each j below `jumps`.
struct ScatterAxis {
  int input, output, taps, stride, dilation, pad;
  int first, positions, jumps;
  int in_stride, out_stride, tap_stride;
};

// Small groups are bundled, with a block-diagonal filter. A slice is some of a bundle's outputs.
struct Arguments {
  ScatterAxis depth, rows, columns;
  int in_image, in_channel, out_image, out_channel;  // strides
  int w_origin, w_group, w_input, w_output;
  int group_inputs, group_outputs, bundle_groups, slice_outputs;
  Divisor slices, bundle_slices;
  int steps;              // of wgmma over a bundle's inputs
  int finished, reached;  // the columns of one position along the rows, and of all that an input row reaches
  int width, threads;     // wgmma's columns, and the block's pixels
  int filter_columns;     // those that are reached, and perhaps padding
  // With three rows of taps that fill wgmma's columns, sums move down in registers, and only finished ones are staged.
  bool moves_thirds;

  // The planes of all images lie side by side in one line, `period` positions apart, and share their padding.
  Divisor period, planes;
  int plane_count, halo;
  // A section is as much of that line as a block computes. A block takes consecutive rows, of one section or more.
  Divisor section_rows;
  int total_rows, block_rows, shares;

  Divisor phases;                                   // along the row
  bool loads_vectors, stores_vectors, stores_sums;  // the last if the epilogue changes nothing

  const void *input, *filter;
  void* output;
  Epilogue<float> epilogue;
  PlainSum plain;

  HOST_DEVICE int bundle_inputs() const { return bundle_groups * group_inputs; }
  HOST_DEVICE int bundle_outputs() const { return bundle_groups * group_outputs; }
  HOST_DEVICE int section_pixels() const { return threads - halo; }
  HOST_DEVICE int packs() const { return ceil_div(slice_outputs, kPack); }

  // Shared memory holds two stages, the slice's filter, the scales and biases, and each warp's staging.
  // A stage has a line for each pixel, with wgmma's swizzle of 64 bytes.
  HOST_DEVICE int stage_bytes() const { return round_up((threads + halo) * kPixelBytes, kSwizzleAlignment); }
  // The filter is [depth tap][step][jump along the row][half of the step][column][16 bytes].
  HOST_DEVICE int filter_bytes() const { return depth.taps * steps * columns.jumps * filter_columns * kStepBytes; }
  HOST_DEVICE int terms_start() const { return 2 * stage_bytes() + filter_bytes(); }
  HOST_DEVICE int staging_start() const { return terms_start() + packs() * kPack * int(sizeof(float2)); }
  HOST_DEVICE int staging_floats() const {
    return (moves_thirds ? finished : round_up(reached, 8) + finished) * kStagingPitch;
  }

  int shared_bytes() const {
    return kSwizzleAlignment + staging_start() + threads / kWarpPixels * staging_floats() * int(sizeof(float));
  }
};

// Writes each slice's filter as shared memory will hold it.
void pack_filter(Context& context, DataType type, const Arguments& arguments, const void* w, void* to);
void launch_rolling(Context& context, DataType type, const Arguments& arguments);

}  // namespace convprim::wgmma_rolling
