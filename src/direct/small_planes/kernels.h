// What the kernel for depthwise layers on small planes is given.
#pragma once
#include "gpu/partial_sums.h"

namespace convprim::small_planes {

constexpr int kChannels = 8, kImageTiles = 2, kImages = 16 * kImageTiles;  // of a block
constexpr int kMostPixels = 64;

// The planes that are read, or those that are written.
struct Side {
  int pixels, image_stride;
  int pitch;                    // between images in shared memory, in bytes
  int16_t places[kMostPixels];  // those of two pixels add up to the index of the weight between them
};

struct Arguments {
  Side in, out;
  int batch, channels, distances;
  Divisor channel_blocks, spans[kSpatialRank], dilations[kSpatialRank];
  int first_distance[kSpatialRank], taps[kSpatialRank], tap_strides[kSpatialRank], filter_stride;

  HOST_DEVICE int sums_start() const { return kImages * in.pitch; }
  HOST_DEVICE int weights_start() const { return sums_start() + kImages * out.pitch; }
  int blocks() const { return channel_blocks.value * ceil_div(batch, kImages); }
  int shared_bytes() const { return weights_start() + kChannels * distances * int(sizeof(float)); }
};

void launch_data(Context& context, DataType type, const Arguments& arguments, const void* in, const void* filter,
                 const SumTarget& target);

}  // namespace convprim::small_planes
