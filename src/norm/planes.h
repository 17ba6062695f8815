// How the kernels of planes.cu divide a norm over channels whose tensors have the channels first.
#pragma once
#include <algorithm>

#include "core/device_facts.h"
#include "core/norm.h"

namespace convprim {

// A block has `rows` rows of `width` threads. A thread has a quad of neighbouring pixels in the channels row,
// row + rows, and so on. An image's last quad may be short.
struct PlaneTiles {
  static constexpr int kQuad = 4, kHeldChannels = 8, kMostThreads = 512;
  // The blocks of that size for which a multiprocessor has registers.
  static constexpr int kForwardResident = 2, kBackwardResident = 1;

  int width = 32, rows, quads, count, resident_blocks;
  Divisor per_image;  // quads

  // Whether the kernels take a norm of this shape, if its tensors' planes are contiguous.
  static bool suit(const Norm& norm, const Tensor& x) {
    constexpr int64_t kMostPixels = int64_t(1) << 28;
    return norm.is_per_pixel() && x.type != DataType::kDouble && x.dims[kC] <= kMostThreads * kHeldChannels &&
           x.dims[kN] * x.pixels() <= kMostPixels && x.pixel_stride() == 1 && x.elements() > 0;
  }

  // Rows are as wide as still leaves a multiprocessor two blocks, one of which loads while the other computes. But a
  // row should fill two sectors.
  PlaneTiles(const Tensor& x, int resident) : per_image(ceil_div(x.pixels(), kQuad)) {
    constexpr int kLeastGoodWidth = 8;
    const int least_rows = int(ceil_div(x.dims[kC], kHeldChannels));
    while (width * least_rows > (width > kLeastGoodWidth ? resident * kMostThreads / 2 : kMostThreads)) width /= 2;
    rows = round_up(least_rows, 32 / width);
    quads = int(x.dims[kN]) * per_image.value;
    count = ceil_div(quads, width);
    resident_blocks = resident * kMostThreads / threads();
  }

  int threads() const { return width * rows; }
  int blocks(const DeviceFacts& device) const { return std::min(count, resident_blocks * device.multiprocessors); }
};

}  // namespace convprim
