// Where the windows of output pixels lie in an input whose planes are flat.
//
// Output pixels are numbered through all images, and so are input positions, with no padding in between. A tap is then
// a constant added to a pixel's home position, a run of pixels reads a run of positions, and padding is a mask.
#pragma once
#include <algorithm>
#include <numeric>

#include "core/geometry.h"

namespace convprim::wgmma_gathered {

// The taps along an axis. Tap j is tap first + j * step of the filter.
struct Taps {
  int count = 0, pad = 0, first = 0, step = 1;

  // The same taps, so many inputs further on.
  HOST_DEVICE Taps moved(int inputs) const { return {count, pad - inputs, first, step}; }
};

struct TapRange {
  int begin, end;
};

struct Pixel {
  int image, at[kSpatialRank];
};

struct MappedAxis {
  Divisor outputs, dilation;
  int input = 1, stride = 1;
  int pitch = 1;      // positions from one input to the next
  int first_bit = 0;  // of this axis' taps in a mask

  HOST_DEVICE int tap_pitch() const { return dilation.value * pitch; }
  HOST_DEVICE int offset(const Taps& taps, int tap) const { return (tap * dilation.value - taps.pad) * pitch; }
  HOST_DEVICE uint32_t bit(int tap) const { return 1U << (first_bit + tap); }

  // Outside this range, a tap meets only padding for all outputs from `first` to `last`.
  HOST_DEVICE TapRange live_taps(const Taps& taps, int first, int last) const {
    return {taps_below(taps.pad - last * stride, taps), taps_below(input + taps.pad - first * stride, taps)};
  }

 private:
  HOST_DEVICE int taps_below(int distance, const Taps& taps) const {
    const int count = dilation.quotient((distance > 0 ? distance : 0) + dilation.value - 1);
    return count < taps.count ? count : taps.count;
  }
};

struct PixelMap {
  MappedAxis axes[kSpatialRank];
  int image_pitch = 0;  // positions from one image to the next
  int pixels = 0;

  PixelMap() = default;
  // The image pitch is the plane's size, and the caller may raise it.
  PixelMap(const Axis (&windows)[kSpatialRank], int64_t images) : image_pitch(1), pixels(int(images)) {
    int bit = 0;
    for (int a = kSpatialRank - 1; a >= 0; --a) {
      const Axis& axis = windows[a];
      axes[a] = {Divisor(axis.output), Divisor(axis.dilation), int(axis.input), int(axis.stride), image_pitch, bit};
      image_pitch *= int(axis.input), pixels *= int(axis.output), bit += int(axis.taps);
    }
  }

  HOST_DEVICE Pixel pixel(int index) const {
    const int w = axes[2].outputs.peel(index), h = axes[1].outputs.peel(index), d = axes[0].outputs.peel(index);
    return {index, {d, h, w}};
  }

  HOST_DEVICE int home(const Pixel& pixel) const {
    int position = pixel.image * image_pitch;
    for (int a = 0; a < kSpatialRank; ++a) position += pixel.at[a] * axes[a].stride * axes[a].pitch;
    return position;
  }

  // A tap meets padding if one of its three bits is set here.
  HOST_DEVICE uint32_t padding(const Pixel& pixel, const Taps (&taps)[kSpatialRank]) const {
    uint32_t inside = 0;
    for (int a = 0; a < kSpatialRank; ++a) {
      const TapRange live = axes[a].live_taps(taps[a], pixel.at[a], pixel.at[a]);
      inside |= axes[a].bit(live.end) - axes[a].bit(live.begin);
    }
    return ~inside;
  }

  // From the home of an image's first pixel to that of its last.
  int64_t image_span() const {
    int64_t span = 0;
    for (int a = 0; a < kSpatialRank; ++a) span += (axes[a].outputs.value - 1) * step(a);
    return span;
  }

  // The most by which a pixel's home lies below that of an earlier one: above 0 where the padding exceeds "same".
  int64_t slack(bool crosses_images) const {
    int64_t slack = 0, inner_span = 0;
    for (int a = kSpatialRank - 1; a >= (crosses_images ? 0 : 1); --a) {
      inner_span += (axes[a].outputs.value - 1) * step(a);
      if (a == 0 || axes[a - 1].outputs.value > 1) slack = std::max(slack, inner_span - step(a - 1));
    }
    return slack;
  }

  // The most by which the last home of `run` pixels lies above the first, if runs start at multiples of `run`.
  int64_t span(int64_t run, bool crosses_images) const {
    int64_t span = (run - 1) * step(kSpatialRank - 1), inner_pixels = 1;
    const int64_t image_pixels = int64_t(axes[0].outputs.value) * axes[1].outputs.value * axes[2].outputs.value;
    for (int a = kSpatialRank - 1; a >= 0; --a) {
      inner_pixels *= axes[a].outputs.value;
      if (inner_pixels == image_pixels && !crosses_images) break;
      const int64_t jump = step(a - 1) - axes[a].outputs.value * step(a);  // at each carry out of axis a
      span += jump * ((run - 1 + (jump > 0 ? inner_pixels - std::gcd(run, inner_pixels) : 0)) / inner_pixels);
    }
    return span;
  }

 private:
  // Positions from one output to the next. Axis -1 is the batch.
  int64_t step(int a) const { return a < 0 ? image_pitch : int64_t(axes[a].stride) * axes[a].pitch; }
};

}  // namespace convprim::wgmma_gathered
