// Where the taps of a pass with one phase meet its input, for kernels that load runs of pixels in im2col mode.
#pragma once
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

// Tap j along it is first_tap + j * tap_step of the filter, and meets the input at first_offset + j * dilation.
struct WindowAxis {
  Divisor taps;
  int stride, lower, dilation, first_offset, first_tap, tap_step;
};

struct Tap {
  int index = 0;  // in the filter
  int offsets[kSpatialRank];
};

struct Windows {
  PixelTiles pixels;  // runs of 64
  WindowAxis axes[kSpatialRank];
  int im2col_rank;

  // Takes a tap off `number`, as its lowest digits.
  HOST_DEVICE Tap peel_tap(int& number) const {
    Tap tap;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const int own = axes[i].taps.peel(number);
      tap.index += axes[i].first_tap + own * axes[i].tap_step;
      tap.offsets[i] = axes[i].first_offset + own * axes[i].dilation;
    }
    return tap;
  }

  // The position from which the taps of an output pixel count, by its index among all pixels.
  HOST_DEVICE Pixel start(int pixel) const {
    Pixel start = pixels.run_pixel(pixel);
    for (int i = 0; i < kSpatialRank; ++i) start.at[i] = start.at[i] * axes[i].stride + axes[i].lower;
    return start;
  }
};

}  // namespace convprim::wgmma_shared
