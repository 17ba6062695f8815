// What the kernel for 8-bit depthwise layers with small square filters is given.
#pragma once
#include "quantized/arithmetic.h"
#include "runtime/context.h"

namespace convprim::square_8bit {

constexpr int kThreads = 128;
constexpr int kChannels = 4, kPixels = 4;  // of a thread

// The compiled filters. fp8 keeps a float for each tap, so only the first two have the registers for it.
struct Square {
  int taps, stride, resident;
};
constexpr Square kSquares[] = {{3, 1, 4}, {3, 2, 4}, {5, 2, 3}};
constexpr int kFloat8Squares = 2;

struct RowAxis {
  int input, output, pad;
  int input_stride, output_stride, tap_stride;
};

// Backward-data is the forward pass with the taps in reverse.
struct Arguments {
  RowAxis rows, columns;
  int input_image, output_image;
  int first_tap;  // among a channel's bytes
  int square, input_zero;
  Divisor words, across, down;  // the digits of a thread's number, before its image
  int threads, thread_rows;

  const uint8_t* input;
  const uint32_t* filter;  // packed, from its lowest address
  quantized::Target target;
};

void launch_data(Context& context, const Arguments& arguments);

}  // namespace convprim::square_8bit
