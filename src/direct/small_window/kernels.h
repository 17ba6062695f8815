// What the kernel for depthwise 3x3 layers is given.
#pragma once
#include "core/solver.h"

namespace convprim::small_window {

constexpr int kThreads = 128;
constexpr int kSide = 3, kTaps = kSide * kSide, kStrip = 7, kPackChannels = 4;

struct Image {
  int height, width;
  int n, c, h, w;  // strides

  explicit Image(const Tensor& tensor)
      : height(int(tensor.dims[kH])),
        width(int(tensor.dims[kW])),
        n(int(tensor.strides[kN])),
        c(int(tensor.strides[kC])),
        h(int(tensor.strides[kH])),
        w(int(tensor.strides[kW])) {}
};

struct Arguments {
  Image in, out;
  Divisor packs, columns, strips;
  int threads, top_pad, left_pad;
  int lanes, stride;  // a thread has 1 channel or kPackChannels
  bool reversed, is_plain;
};

void launch_data(Context& context, DataType type, Arguments arguments, const void* in, const void* filter, void* out,
                 const Epilogue<float>& epilogue);

}  // namespace convprim::small_window
