// A thread owns one pixel of every eighth channel. Lanes run through the planes of eight channels, which in packed data
// are a whole number of sectors.
#include "gpu/sm90/barriers.cuh"
#include "gpu/spread.h"
#include "implicit_gemm/wgmma_gathered/interleave.h"
#include "runtime/launch.h"

namespace convprim::wgmma_gathered {
namespace {

constexpr int kThreads = 256, kNeighbours = 8, kEach = 8;

struct Interleaving {
  PhaseLayout from;
  Divisor sizes[kSpatialRank], channel_blocks;
  int strides[kRank], images, channels;
};

__global__ void __launch_bounds__(kThreads) interleave_kernel(const __grid_constant__ Interleaving g, const float* from,
                                                              float* to, const Epilogue<float> epilogue) {
  allow_next_kernel();
  int index = int(blockIdx.x * kThreads + threadIdx.x), source = 0, target = 0;
  bool has_taps = true;
#pragma unroll
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    int at = g.sizes[a].peel(index);
    target += at * g.strides[kD + a];
    const int residue_offset = g.from.residue_offsets[a][g.from.periods[a].peel(at)];
    source += residue_offset + at * g.from.strides[kD + a];
    has_taps &= residue_offset != PhaseLayout::kZeros;
  }
  int image = index / kNeighbours;
  const int channel = g.channel_blocks.peel(image) * kNeighbours * kEach + index % kNeighbours;
  if (image >= g.images) return;
  source += image * g.from.strides[kN] + channel * g.from.strides[kC];
  target += image * g.strides[kN] + channel * g.strides[kC];
  wait_for_previous_kernel();
  const int present = (g.channels - channel + kNeighbours - 1) / kNeighbours, step = kNeighbours * g.strides[kC];
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    values[i] = has_taps && i < present ? from[source + i * kNeighbours * g.from.strides[kC]] : 0;
  if (epilogue.only_scales()) {
    for (float& value : values) value *= epilogue.alpha;
  } else {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (i < present) values[i] = epilogue.finish<float>(values[i], target + i * step, channel + i * kNeighbours);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    if (i < present) to[target + i * step] = values[i];
}

}  // namespace

void interleave_phases(Context& context, const PhaseLayout& layout, const float* phases, const Tensor& output,
                       float* to, const Epilogue<float>& epilogue) {
  Interleaving g{layout,
                 {},
                 Divisor(ceil_div(output.dims[kC], kNeighbours * kEach)),
                 {},
                 int(output.dims[kN]),
                 int(output.dims[kC])};
  for (int dim = 0; dim < kRank; ++dim) g.strides[dim] = int(output.strides[dim]);
  for (int a = 0; a < kSpatialRank; ++a) g.sizes[a] = Divisor(output.dims[kD + a]);
  const int64_t threads = output.dims[kN] * g.channel_blocks.value * kNeighbours * output.pixels();
  launch(context, interleave_kernel,
         spread(context.facts, overlapping(unsigned(ceil_div(threads, kThreads)), kThreads)), g, phases, to, epilogue);
}

}  // namespace convprim::wgmma_gathered
