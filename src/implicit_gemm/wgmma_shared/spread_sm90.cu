#include <algorithm>

#include "gpu/overlap.cuh"
#include "implicit_gemm/wgmma_shared/spread.h"
#include "runtime/launch.h"

namespace convprim::wgmma_shared {
namespace {

constexpr int kThreads = 256, kThreadRuns = 4;

struct Spread {
  Divisor inputs[kSpatialRank], strides[kSpatialRank];
  int outputs[kSpatialRank];
  int runs;
};

// The row of the compact result that a row of dx has its values from, or -1.
DEVICE int source_row(const Spread& arguments, int row) {
  int h = arguments.inputs[1].peel(row), d = arguments.inputs[0].peel(row);
  const bool reached = (arguments.strides[1].peel(h) | arguments.strides[0].peel(d)) == 0;
  return reached ? (row * arguments.outputs[0] + d) * arguments.outputs[1] + h : -1;
}

// The stride along W is 2 and W is even, so a word of dx is one element of the result and a zero.
__global__ void __launch_bounds__(kThreads) spread_kernel(const Spread arguments, const uint16_t* from, uint2* to) {
  follow_previous_kernel();
  const int first = int(blockIdx.x * kThreads * kThreadRuns + threadIdx.x);
  uint32_t words[kThreadRuns][2];
#pragma unroll
  for (int i = 0; i < 2 * kThreadRuns; ++i) {
    const int run = first + i / 2 * kThreads;
    int row = 2 * run + i % 2;
    const int column = arguments.inputs[2].peel(row), source = source_row(arguments, row);
    words[i / 2][i % 2] =
        run < arguments.runs && source >= 0 ? __ldg(from + source * arguments.outputs[2] + column) : 0;
  }
#pragma unroll
  for (int i = 0; i < kThreadRuns; ++i)
    if (first + i * kThreads < arguments.runs) to[first + i * kThreads] = {words[i][0], words[i][1]};
}

}  // namespace

bool can_spread(const Problem& problem, int alignment) {
  const Tensor& dx = problem.x;
  auto reaches_all = [](const Axis& a) { return a.taps == 1 && a.pad == 0 && a.output == ceil_div(a.input, a.stride); };
  return problem.pass == Pass::kBackwardData && std::all_of(problem.axes, problem.axes + kSpatialRank, reaches_all) &&
         problem.axes[2].stride == 2 && dx.dims[kW] % 2 == 0 && dx.is_packed(Layout::kChannelsFirst) &&
         dx.elements() % kSpreadRun == 0 && alignment >= kSpreadRun * element_bytes(dx.type);
}

Problem without_stride(const Problem& problem) {
  Problem inner = problem;
  for (int i = 0; i < kSpatialRank; ++i) {
    Axis& axis = inner.axes[i];
    inner.x.dims[kD + i] = axis.input = axis.output;
    axis.stride = 1;
  }
  inner.x = inner.x.packed(Layout::kChannelsFirst);
  return inner;
}

void spread(Context& context, const Problem& problem, const void* compact, void* dx) {
  Spread arguments{};
  for (int i = 0; i < kSpatialRank; ++i) {
    const Axis& axis = problem.axes[i];
    arguments.inputs[i] = Divisor(i == 2 ? axis.output : axis.input);
    arguments.strides[i] = Divisor(axis.stride);
    arguments.outputs[i] = int(axis.output);
  }
  arguments.runs = int(problem.x.elements() / kSpreadRun);
  launch(context, spread_kernel, overlapping(unsigned(ceil_div(arguments.runs, kThreads * kThreadRuns)), kThreads),
         arguments, static_cast<const uint16_t*>(compact), static_cast<uint2*>(dx));
}

}  // namespace convprim::wgmma_shared
