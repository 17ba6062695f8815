// What the kernel for a first layer over a waveform is given.
#pragma once
#include "core/call.h"

namespace convprim::waveform {

constexpr int kThreads = 256, kRun = 4, kPositions = kThreads * kRun;  // of a block; of a thread; of a block
constexpr int kMostTaps = 12, kMostFilters = 32;                       // the second, of a class in one block
constexpr int kMostClasses = 4;                                        // of a block
constexpr int kSectorBytes = 32;

struct Arguments {
  int input, output, taps, stride, pad;
  int input_image, input_stride, output_image, output_row;  // strides
  int filters, filter_stride, tap_stride;
  // The digits of a block's index, before its image. The filters of a class lie as many apart as a sector has elements,
  // so that their rows start at the same place in one.
  Divisor pieces, class_groups, filter_tiles;
  int classes;  // of a block

  HOST_DEVICE int samples() const {
    return (kPositions + kSectorBytes / 2) * stride + kMostTaps;
  }  // that a block reads
};

void launch_forward(Context& context, const Problem& problem, const Arguments& arguments, const Buffers& buffers);

}  // namespace convprim::waveform
