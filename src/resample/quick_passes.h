// The most common passes of resample.h have kernels of their own, for tensors whose channels lie in aligned vectors.
#pragma once
#include "core/call.h"
#include "resample/resample.h"

namespace convprim::gpu {

// Over a packed tensor. The digits of a thread's index are its vector of channels, its first pixel and its image. Its
// pixels lie `starts` apart.
struct PixelWalk {
  static constexpr int kPixels = 4;
  Divisor packs, starts, width, height;
  int pixels, threads;

  static bool suits(const Tensor& tensor) {
    return tensor.type != DataType::kDouble && tensor.is_packed(Layout::kChannelsLast) && tensor.span() <= INT32_MAX;
  }
  explicit PixelWalk(const Tensor& tensor)
      : packs(tensor.dims[kC] * element_bytes(tensor.type) / kVectorBytes),
        starts(ceil_div(tensor.pixels(), kPixels)),
        width(tensor.dims[kW]),
        height(tensor.dims[kH]),
        pixels(int(tensor.pixels())),
        threads(int(tensor.dims[kN]) * starts.value * packs.value) {}
};

bool is_input_copy(const Pointwise& pass);
void copy_input(Context& context, const Pointwise& pass);

bool is_padding_sum(const CopySum& pass);
void sum_padding(Context& context, const CopySum& pass);

}  // namespace convprim::gpu
