// The kernel for the filter gradient of a small depthwise layer, as its plan sees it.
#pragma once
#include "core/call.h"

namespace convprim::direct::plane_sums {

constexpr int kSpan = 3;   // the most taps along H and along W
constexpr int kBatch = 4;  // pixels whose loads a thread has in flight together
constexpr int kMostThreads = 512;

// Along H or W. Strides are in elements.
struct Side {
  Divisor outputs;
  int inputs, taps, stride, dilation, pad;
  int x_stride, dy_stride, dw_stride;
};

struct Arguments {
  Side rows, columns;
  int pixels;  // of a channel of dy, in all images
  int x_image, x_channel, dy_image, dy_channel, dw_channel;
  bool writes_floats;
  const void *x, *dy;
  void* dw;
  Epilogue<float> epilogue;
};

void launch_kernel(Context& context, DataType type, int channels, int threads, const Arguments& arguments);

}  // namespace convprim::direct::plane_sums
