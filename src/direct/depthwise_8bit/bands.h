// What the kernel for 8-bit depthwise layers on tensor cores is given.
#pragma once
#include <vector>

#include "plain/sum.h"
#include "quantized/arithmetic.h"
#include "runtime/context.h"

namespace convprim::depthwise_8bit {

constexpr int kBandThreads = 256, kBandResident = 2;
constexpr int kBandChannels = 32, kBandSide = 16, kMostBandTaps = 7;  // of a block; of a tile; along H or W
constexpr int kBandEntries = 8;  // the different registers that one row of a filter fills

// Backward-data is the forward pass with the taps in reverse.
struct BandAxis {
  int input, output, taps, pad;
  int input_stride, output_stride, tap_stride;
  int tile;  // outputs
  Divisor tiles;

  HOST_DEVICE int patch() const { return tile + taps - 1; }
};

struct BandArguments {
  BandAxis depth, rows, columns;
  int input_image, output_image, channels, filter_stride;
  int input_zero;
  Divisor row_pairs;  // of pixels, in a patch
  Divisor channel_tiles;
  int tiles, splits;  // of a range of channels, and the blocks that share them

  const uint8_t *input, *filter;
  quantized::Target target;
  PlainSum plain;  // empty for integers

  int table_bytes() const { return depth.taps * rows.taps * kBandChannels * kBandEntries * 4; }
};

void launch_bands(Context& context, const BandArguments& arguments);

// Takes the tensors that plan_vectors does. Offers nothing for other layers than the kernel's.
void offer_bands(const Request& request, std::vector<Plan>& plans);

}  // namespace convprim::depthwise_8bit
