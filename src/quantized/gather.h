// Where the taps of an output pixel lie, for the kernels whose threads fetch them. Backward-data has a Gather for each
// of its phases.
#pragma once
#include <vector>

#include "core/call.h"

namespace convprim::quantized {

struct Gather {
  struct GatherAxis {
    Divisor outputs;
    int input, taps, stride, dilation, pad;
    int input_stride, output_stride, filter_step;  // the last counts taps of the whole filter
    int first_bit;
  };
  // An output pixel. It has a bit for each tap of each axis, which is set unless that meets padding.
  struct Pixel {
    uint32_t input, output, bits;
  };
  // A tap exists for a pixel that has all of its bits.
  struct Tap {
    uint32_t input, bits;
    int filter;

    HOST_DEVICE bool meets(const Pixel& pixel) const { return (~pixel.bits & bits) == 0; }
  };

  GatherAxis axes[kSpatialRank];
  Divisor tap_digits[kSpatialRank];
  int pixels, taps;
  int input_image_stride, output_image_stride, first_output, first_tap;

  // One past the last has no bits.
  HOST_DEVICE Pixel pixel(int index) const {
    Pixel found{0, uint32_t(first_output), 0};
    const bool exists = index < pixels;
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const GatherAxis& axis = axes[i];
      const int output = axis.outputs.peel(index), start = output * axis.stride - axis.pad;
      found.input += start * uint32_t(axis.input_stride);
      found.output += output * uint32_t(axis.output_stride);
      for (int tap = 0; tap < axis.taps; ++tap)
        if (unsigned(start + tap * axis.dilation) < unsigned(axis.input)) found.bits |= 1U << (axis.first_bit + tap);
    }
    return {found.input + index * uint32_t(input_image_stride), found.output + index * uint32_t(output_image_stride),
            exists ? found.bits : 0};
  }

  HOST_DEVICE Tap tap(int index) const {
    Tap found{0, 0, first_tap};
    for (int i = kSpatialRank - 1; i >= 0; --i) {
      const int digit = tap_digits[i].peel(index);
      found.input += digit * axes[i].dilation * uint32_t(axes[i].input_stride);
      found.bits |= 1U << (axes[i].first_bit + digit);
      found.filter += digit * axes[i].filter_step;
    }
    return found;
  }
};

Refusal refuse_gathers(const Problem& problem);
// `output` stands for the problem's own.
std::vector<Gather> gathers_of(const Problem& problem, const Tensor& output);

}  // namespace convprim::quantized
