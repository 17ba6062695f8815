// What the kernel of chain.pointwise is given: two 1x1 layers, with the *hidden* channels between them.
#pragma once
#include "gpu/lookahead.h"
#include "gpu/sm90/tensor_map.h"
#include "runtime/context.h"

namespace convprim::chain::pointwise {

// Everything moves in boxes of 64 lines by 64 channels, and a warpgroup owns 64 pixels.
constexpr int kBox = 64, kBoxBytes = kBox * kBox * 2;
// The second layer's filters that are compiled. A thread has half as many sums.
constexpr int kWidths[] = {64, 96, 128, 192, 256};
HOST_DEVICE constexpr int warpgroups_for(int width) { return width <= 128 ? 3 : 2; }

struct Layer {
  CUtensorMap filter, residual;
  Epilogue<float> epilogue;
  uint16_t* output;  // null if it is not kept
  int pixel_stride, filters;

  HOST_DEVICE int boxes() const { return int((filters + kBox - 1U) / kBox); }
};

// Shared memory holds the filters' ring, each warpgroup's two rings, the layers' terms and the barriers.
struct Arguments {
  CUtensorMap input;
  Layer first, second;
  int pixels, channels, tiles;
  bool reversed;
  int filter_slots, end_slots, hidden_slots;  // the last is 0 if the hidden tensor meets no global memory
  Lookahead lookahead;

  HOST_DEVICE int boxes() const { return int((channels + kBox - 1U) / kBox); }
  HOST_DEVICE int slots(int warpgroups) const { return filter_slots + warpgroups * (end_slots + hidden_slots); }
  HOST_DEVICE int terms_bytes() const { return (first.boxes() + second.boxes()) * kBox * 2 * int(sizeof(float)); }
  // With room to align the boxes.
  int shared_bytes(int warpgroups) const { return 1024 + slots(warpgroups) * (kBoxBytes + 16) + terms_bytes(); }
};

// `width` is an index of kWidths.
void launch(Context& context, DataType type, int width, int blocks, const Arguments& arguments);

}  // namespace convprim::chain::pointwise
