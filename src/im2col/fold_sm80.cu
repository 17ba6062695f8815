// A thread owns one pixel of a few channels, and lanes run through the pixels. It adds its terms in their order.
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "gpu/spread.h"
#include "im2col/fold.h"

namespace convprim::im2col {
namespace {

constexpr int kThreads = 128, kChannels = 4;

template <class T>
__global__ void __launch_bounds__(kThreads)
    fold_kernel(const __grid_constant__ Fold fold, const Divisor images, const float* products, T* output,
                const __grid_constant__ Epilogue<float> epilogue) {
  allow_next_kernel();
  int index = int(blockIdx.x * kThreads + threadIdx.x);
  unsigned source = fold.origin;  // wraps round where no term exists
  int target = 0;
  uint32_t absent = 0, bit = 1;
#pragma unroll
  for (int a = kSpatialRank - 1; a >= 0; --a) {
    const FoldAxis& axis = fold.axes[a];
    const int at = axis.outputs.peel(index);
    int input = at + axis.pad, tap = axis.stride.peel(input);
    target += at * axis.output_stride;
    source += unsigned(input) * axis.input_step + unsigned(tap) * axis.tap_step;
#pragma unroll 1
    for (int jump = 0; jump < axis.jumps; ++jump, bit *= 2) {
      if (tap >= axis.taps || unsigned(input) >= unsigned(axis.inputs)) absent |= bit;
      tap += axis.stride.value;
      input -= axis.dilation;
    }
  }
  const int image = images.peel(index), channel = index * kChannels, channels = fold.channels - channel;
  if (channels <= 0) return;
  source += image * fold.image_step + channel * fold.channel_step;
  target += image * fold.image_stride + channel * fold.channel_stride;
  wait_for_previous_kernel();

  float sums[kChannels] = {};
#pragma unroll 1
  for (int first = 0; first < fold.term_count; first += kTermsInFlight) {
    float values[kTermsInFlight][kChannels];
#pragma unroll
    for (int j = 0; j < kTermsInFlight; ++j) {
      const Fold::Term term = fold.terms[first + j];
      const int count = first + j < fold.term_count && (term.jumps & absent) == 0 ? channels : 0;
#pragma unroll
      for (int i = 0; i < kChannels; ++i)
        values[j][i] = i < count ? products[source + term.offset + i * fold.channel_step] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight * kChannels; ++i) sums[i % kChannels] += values[i / kChannels][i % kChannels];
  }
  if (epilogue.only_scales()) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      if (i < channels) output[target + i * fold.channel_stride] = T(epilogue.alpha * sums[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const int offset = target + i * fold.channel_stride;
    if (i < channels) output[offset] = epilogue.finish<T>(sums[i], offset, channel + i);
  }
}

}  // namespace

void launch_fold(Context& context, const Fold& fold, const float* products, DataType type, void* output,
                 const Epilogue<float>& epilogue) {
  int threads = fold.images * ceil_div(fold.channels, kChannels);
  for (const FoldAxis& axis : fold.axes) threads *= axis.outputs.value;
  with_operand(type, [&](auto zero) {
    using T = decltype(zero);
    launch(context, fold_kernel<T>, spread(context.facts, overlapping(ceil_div(threads, kThreads), kThreads)), fold,
           Divisor(fold.images), products, static_cast<T*>(output), epilogue);
  });
}

}  // namespace convprim::im2col
