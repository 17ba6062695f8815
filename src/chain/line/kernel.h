// What the kernel of chain.line is given: two 1-D layers of unit stride, with the *hidden* tensor between them.
#pragma once
#include "core/call.h"
#include "gpu/lookahead.h"
#include "gpu/sm90/warpgroup.h"
#include "runtime/context.h"

namespace convprim::chain::line {

// The channels that are compiled, to which those of all three tensors are padded.
constexpr int kWidths[] = {32, 64};
constexpr int kMostGroups = 4;  // the warpgroups of a block
constexpr int kSwizzleAlignment = 1024;

// The hidden positions of a tile, which give each thread 64 sums.
HOST_DEVICE constexpr int rows_for(int width) { return 64 * kGroupThreads / width; }

struct Sequence {
  int length, channels;
  int image_stride, stride;
};

struct Layer {
  const uint16_t* filter;
  int filter_stride, tap_stride;
  int taps, dilation, pad;
  Sequence output;
  Epilogue<float> epilogue;

  HOST_DEVICE int halo() const { return (taps - 1) * dilation; }
};

// Shared memory holds both filters, each warpgroup's buffer, and the layers' scales and biases.
struct Arguments {
  const uint16_t* x;
  uint16_t* y;
  Sequence input;
  Activation<float> input_activation;
  Layer first, second;
  int width, groups, tiles, buffer_bytes;
  Divisor image_tiles;
  bool reversed;
  Lookahead lookahead;

  HOST_DEVICE int outputs() const { return rows_for(width) - second.halo(); }  // of a tile
  HOST_DEVICE int buffer_start(int group) const {
    return (first.taps + second.taps) * width * width * 2 + group * buffer_bytes;
  }
  int shared_bytes() const { return kSwizzleAlignment + buffer_start(groups) + 2 * width * 2 * int(sizeof(float)); }
};

void launch(Context& context, DataType type, int blocks, const Arguments& arguments);

}  // namespace convprim::chain::line
