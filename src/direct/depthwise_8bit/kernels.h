// What the kernel for 8-bit depthwise layers is given: one phase, with channels-last 8-bit tensors.
#pragma once
#include "quantized/arithmetic.h"
#include "quantized/gather.h"
#include "runtime/context.h"

namespace convprim::depthwise_8bit {

constexpr int kMostThreads = 256, kResident = 2;
constexpr int kLanes = kVectorBytes, kPixels = 4;  // of a thread at a time

struct Arguments {
  quantized::Gather gather;
  const uint8_t *input, *filter;
  int channels, filter_stride, tap_stride;
  int input_zero;
  Divisor packs;  // of kLanes channels, in a block
  Divisor channel_tiles;
  int pixel_lanes, splits;  // the threads of a block that share a pack, and the blocks that share a tile of channels
  quantized::Target target;

  // Shared memory holds the channels' terms, then a word for each of their taps, and then where the taps lie.
  HOST_DEVICE int weights_start() const { return packs.value * kLanes * 16; }
  HOST_DEVICE int taps_start() const { return weights_start() + gather.taps * packs.value * kLanes * 4; }
  int shared_bytes() const { return taps_start() + gather.taps * int(sizeof(quantized::Gather::Tap)); }
};

void launch_phase(Context& context, const Arguments& arguments);

}  // namespace convprim::depthwise_8bit
