// What the kernels for depthwise layers over channels-first sequences are given.
#pragma once
#include "core/call.h"

namespace convprim::sequence {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kFewTaps = 4, kMostTaps = 8;  // the two lengths of window that are compiled
constexpr int kPieceVectors = 256;          // that one warp takes of a row

struct Rows {
  int length, image_stride, channel_stride;
};

// Backward-data is the forward pass with the taps in reverse.
struct Arguments {
  Rows windowed, vectored;  // x and y, or in backward-data dy and dx
  int taps, pad;
  int filter_stride, tap_stride;
  Divisor pieces, channels;  // the digits of a warp's number, before its image
  int warps;
};

void launch_data(Context& context, DataType type, const Arguments& arguments, const void* input, const void* filter,
                 void* output, const Epilogue<float>& epilogue);
// The partial results are [image][piece][channel][tap].
void launch_filter(Context& context, DataType type, const Arguments& arguments, const void* x, const void* dy,
                   float* partials);

}  // namespace convprim::sequence
