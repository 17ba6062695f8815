// Any pass of a layer of one pixel, whose time is the latency of a load or two.
//
// A few neighbouring lanes own four rows of one column, share out the depth, and add their sums by shuffles. Nothing
// passes through shared memory, so any size and any strides cost the same.
#include "direct/tiny/kernel.h"
#include "gpu/overlap.cuh"

namespace convprim::direct::tiny {
namespace {

template <class T, class Output>
__global__ void __launch_bounds__(kThreads) tiny_kernel(const __grid_constant__ Arguments arguments) {
  const Operand &a = arguments.a, &b = arguments.b;
  const Epilogue<float>& epilogue = arguments.epilogue;
  const int lanes = 1 << arguments.lane_bits, lane = int(threadIdx.x) & (lanes - 1);
  int first_row = int(blockIdx.x * kThreads + threadIdx.x) >> arguments.lane_bits;
  const int column = arguments.columns.peel(first_row);
  first_row *= kThreadRows;
  const T* const line = static_cast<const T*>(b.data) + column * b.stride;
  const T* rows[kThreadRows];
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i)
    rows[i] = static_cast<const T*>(a.data) + min(first_row + i, arguments.rows - 1) * a.stride;
  if (threadIdx.x < 32) prefetch(arguments.lookahead);
  follow_previous_kernel();

  const float scale = epilogue.scale_of<Output>(column), bias = epilogue.bias_of<Output>(column);
  float sums[kThreadRows] = {};
#pragma unroll 1
  for (int first = lane; first < arguments.depth; first += kLoadsInFlight * lanes) {
    T values[kLoadsInFlight][kThreadRows + 1] = {};
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int at = first + j * lanes;
      if (at >= arguments.depth) continue;
      values[j][kThreadRows] = line[at * b.depth_stride];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) values[j][i] = rows[i][at * a.depth_stride];
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j)
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) sums[i] += float(values[j][i]) * float(values[j][kThreadRows]);
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);

#pragma unroll 1
  for (int i = lane; i < min(kThreadRows, arguments.rows - first_row); i += lanes) {
    const int offset = (first_row + i) * arguments.row_stride + column * arguments.column_stride;
    // Epilogue::finish would load the terms only now, and a second wait for memory is much of so short a kernel.
    float value = scale * (i == 0 ? sums[0] : i == 1 ? sums[1] : i == 2 ? sums[2] : sums[3]) + bias;
    if (epilogue.residual != nullptr)
      value += epilogue.beta * float(static_cast<const Output*>(epilogue.residual)[offset]);
    static_cast<Output*>(arguments.output)[offset] = Output(epilogue.activation(value));
  }
}

}  // namespace

void launch_kernel(Context& context, DataType type, DataType output_type, const Arguments& arguments) {
  with_type(type, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (!std::is_same_v<T, double>)
      launch(context, output_type == DataType::kFloat ? tiny_kernel<T, float> : tiny_kernel<T, T>,
             overlapping(unsigned(ceil_div(arguments.threads(), kThreads)), kThreads), arguments);
  });
}

}  // namespace convprim::direct::tiny
