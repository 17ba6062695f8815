// The kernel for layers of one pixel, such as those of a squeeze-and-excite block, as its plan sees it.
#pragma once
#include "core/call.h"
#include "gpu/lookahead.h"

namespace convprim::direct::tiny {

constexpr int kThreads = 128, kThreadRows = 4, kLoadsInFlight = 8;

// Strides along a matrix's own index, and along the reduction.
struct Operand {
  const void* data;
  int stride, depth_stride;
};

// output[row][column] = the sum over the depth of a[row] * b[column]. A column is a channel of the output.
struct Arguments {
  Operand a, b;
  void* output;
  int row_stride, column_stride;
  int rows, depth;
  Divisor columns;
  int lane_bits;  // of a thread's index, that share out the depth
  Epilogue<float> epilogue;
  Lookahead lookahead;

  int64_t threads() const { return int64_t(ceil_div(rows, kThreadRows)) * columns.value << lane_bits; }
};

void launch_kernel(Context& context, DataType type, DataType output_type, const Arguments& arguments);

}  // namespace convprim::direct::tiny
