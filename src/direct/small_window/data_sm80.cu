// Depthwise 3x3 layers straight from global memory: forward at strides 1 and 2, and backward-data at stride 1. They
// have so few products that tiles in shared memory cost more than they save.
//
// A thread owns a strip of outputs below each other, in one channel or, where channels lie last, in a pack of them. All
// its loads are independent, and neighbouring threads share theirs through the first cache.
#include "direct/small_window/kernels.h"
#include "gpu/overlap.cuh"
#include "gpu/quick_activation.cuh"
#include "gpu/sm80/epilogue.cuh"
#include "transform/pack.cuh"

namespace convprim::small_window {
namespace {

using gpu::Pack;

constexpr int kResident = 4;

// A thread's fragment. `offset` is that of its first output, and `rows` of them exist.
template <class T, int kLanes>
struct Strip {
  float (&sums)[kStrip][kLanes];
  int channel, offset, row_stride, rows;

  template <class Visit>
  DEVICE void visit_terms(const Epilogue<float>& epilogue, Visit visit) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float scale = epilogue.scale_of<T>(channel + lane), bias = epilogue.bias_of<T>(channel + lane);
#pragma unroll
      for (auto& row : sums) visit(row[lane], scale, bias);
    }
  }
  template <class Visit>
  DEVICE void visit_residuals(const Epilogue<float>& epilogue, Visit visit) {
    const T* const first = static_cast<const T*>(epilogue.residual) + offset;
#pragma unroll
    for (int row = 0; row < kStrip; ++row) {
      const auto residual = Pack<T, kLanes>::load_if(row < rows, first + int64_t(row) * row_stride);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) visit(sums[row][lane], residual[lane]);
    }
  }
  DEVICE bool takes_over(const Activation<float>& activation) {
    if (sizeof(T) != 2 || activation.mode != ActivationMode::kSilu) return activate_in_a_loop(activation, sums);
    // Of the smooth activations, this one most often follows a depthwise layer.
    for_each_sum(sums, [](float& sum) { sum = activate_quickly({ActivationMode::kSilu}, sum); });
    return true;
  }
};

template <class T, int kLanes, int kStride>
__global__ void __launch_bounds__(kThreads, kResident)
    small_window_kernel(const __grid_constant__ Arguments arguments, const T* in, const T* filter, T* out,
                        const __grid_constant__ Epilogue<float> epilogue) {
  using Lanes = Pack<T, kLanes>;
  int image = int(blockIdx.x * kThreads + threadIdx.x), channel = 0;
  const bool exists = image < arguments.threads;
  if (kLanes > 1) channel = arguments.packs.peel(image) * kLanes;
  const int column = arguments.columns.peel(image), first_row = arguments.strips.peel(image) * kStrip;
  if (kLanes == 1) channel = arguments.packs.peel(image);
  follow_previous_kernel();
  if (!exists) return;

  Lanes packed[kTaps];  // the lanes' filters, one after the other
#pragma unroll
  for (int i = 0; i < kTaps; ++i) packed[i] = Lanes::load(filter + channel * kTaps + i * kLanes);
  float weights[kLanes][kTaps];
#pragma unroll
  for (int i = 0; i < kLanes * kTaps; ++i) {
    const int mirror = i + kTaps - 1 - 2 * (i % kTaps);
    weights[i / kTaps][i % kTaps] =
        kStride == 1 && arguments.reversed ? packed[mirror / kLanes][mirror % kLanes] : packed[i / kLanes][i % kLanes];
  }

  const int top = first_row * kStride - arguments.top_pad, left = column * kStride - arguments.left_pad;
  in += image * arguments.in.n + channel * arguments.in.c + int64_t(top) * arguments.in.h +
        int64_t(left) * arguments.in.w;
  float sums[kStrip][kLanes] = {};
#pragma unroll
  for (int i = 0; i < (kStrip - 1) * kStride + kSide; ++i, in += arguments.in.h)
#pragma unroll
    for (int s = 0; s < kSide; ++s) {
      const bool inside =
          unsigned(top + i) < unsigned(arguments.in.height) && unsigned(left + s) < unsigned(arguments.in.width);
      const Lanes value = Lanes::load_if(inside, in + int64_t(s) * arguments.in.w);
#pragma unroll
      for (int item = 0; item < kStrip * kLanes; ++item) {
        const int row = item / kLanes, lane = item % kLanes, r = i - row * kStride;
        if (r >= 0 && r < kSide) sums[row][lane] += value[lane] * weights[lane][r * kSide + s];
      }
    }

  const int offset =
      image * arguments.out.n + channel * arguments.out.c + first_row * arguments.out.h + column * arguments.out.w;
  const int rows = arguments.out.height - first_row;
  if (!arguments.is_plain) apply_epilogue(epilogue, Strip<T, kLanes>{sums, channel, offset, arguments.out.h, rows});
#pragma unroll
  for (int row = 0; row < kStrip; ++row)
    if (row < rows) Lanes::rounded(sums[row]).store(out + offset + row * arguments.out.h);
}

template <class T>
auto kernel_for(int lanes, int stride) {
  if (lanes == 1) return stride == 1 ? small_window_kernel<T, 1, 1> : small_window_kernel<T, 1, 2>;
  return stride == 1 ? small_window_kernel<T, kPackChannels, 1> : small_window_kernel<T, kPackChannels, 2>;
}

}  // namespace

void launch_data(Context& context, DataType type, Arguments arguments, const void* in, const void* filter, void* out,
                 const Epilogue<float>& epilogue) {
  arguments.is_plain = epilogue.only_scales() && epilogue.alpha == 1;
  with_type(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      launch(context, kernel_for<T>(arguments.lanes, arguments.stride),
             overlapping(dim3(ceil_div(arguments.threads, kThreads)), kThreads), arguments, static_cast<const T*>(in),
             static_cast<const T*>(filter), static_cast<T*>(out), epilogue);
    }
  });
}

}  // namespace convprim::small_window
