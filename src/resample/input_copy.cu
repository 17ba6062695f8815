// The pointwise pass that most often stands in for a part: the copy of a channels-last input, through its scale, shift
// and activation, upsampled and padded. A thread keeps 16 bytes of channels and their terms, and has the loads of
// several pixels in flight.
#include "gpu/overlap.cuh"
#include "resample/elements.h"
#include "resample/quick_passes.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256, kPixels = PixelWalk::kPixels;

template <class T, int kLanes>
DEVICE void load_term(float (&values)[kLanes], const Input& term, int image, int channel, float absent) {
#pragma unroll
  for (float& value : values) value = absent;
  if (term.data == nullptr) return;
  auto load = [&](const auto* data) {
    using Element = std::decay_t<decltype(*data)>;
    constexpr int kRun = kLanes < kPackLanes<Element> ? kLanes : kPackLanes<Element>;
    data += term.tensor.offset(image, channel, 0, 0, 0);
    const bool is_packed = term.tensor.strides[kC] == 1 && reinterpret_cast<uintptr_t>(data) % kPackBytes == 0;
#pragma unroll
    for (int first = 0; first < kLanes; first += kRun) {
      Pack<Element, kRun> run;
      if (is_packed) run = run.load(data + first);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[first + i] = is_packed ? run[i] : float(data[(first + i) * term.tensor.strides[kC]]);
    }
  };
  term.tensor.type == kDataType<T> ? load(static_cast<const T*>(term.data))
                                   : load(static_cast<const float*>(term.data));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    input_copy_kernel(const __grid_constant__ PixelWalk walk, const __grid_constant__ Pointwise pass) {
  constexpr int kLanes = kPackLanes<T>;
  const Tensor &in = pass.in.tensor, &out = pass.out.tensor;
  int image = int(blockIdx.x * kThreads + threadIdx.x);
  follow_previous_kernel();
  if (image >= walk.threads) return;
  const int channel = walk.packs.peel(image) * kLanes, first = walk.starts.peel(image);

  const T* const from = static_cast<const T*>(pass.in.data) + (image * int(in.strides[kN]) + channel);
  Pack<T> packs[kPixels];
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    int depth = min(first + i * walk.starts.value, walk.pixels - 1), offset = 0;
    const int column = walk.width.peel(depth), row = walk.height.peel(depth), at[] = {depth, row, column};
#pragma unroll
    for (int axis = 0; axis < kSpatialRank; ++axis)
      offset += pass.resampling.axes[axis].source(at[axis], int(in.dims[kD + axis])) * int(in.strides[kD + axis]);
    packs[i] = Pack<T>::load(from + offset);
  }
  if (pass.scale.data != nullptr || pass.shift.data != nullptr || pass.activation.mode != ActivationMode::kIdentity) {
    float scales[kLanes], shifts[kLanes];
    load_term<T>(scales, pass.scale, image, channel, 1);
    load_term<T>(shifts, pass.shift, image, channel, 0);
    auto transform = [&](const Activation<float>& known) {
#pragma unroll
      for (Pack<T>& pack : packs) {
        float values[kLanes];
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          values[i] = activate_or_differentiate<T>(known, false, pack[i] * scales[i] + shifts[i], 0.0F);
        pack = Pack<T>::rounded(values);
      }
    };
    if (pass.activation.mode == ActivationMode::kIdentity) transform({});
    with_common_mode({pass.activation.mode, float(pass.activation.parameter)}, transform);
  }
  T* const to = static_cast<T*>(pass.out.data) + (image * int(out.strides[kN]) + channel);
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const int pixel = first + i * walk.starts.value;
    if (pixel < walk.pixels) packs[i].store(to + pixel * int(out.dims[kC]));
  }
}

}  // namespace

bool is_input_copy(const Pointwise& pass) {
  const Tensor& out = pass.out.tensor;
  return pass.residual.data == nullptr && pass.saved.data == nullptr && pass.preactivation.data == nullptr &&
         pass.out.alpha == 1 && pass.out.beta == 0 && pass.activation.is_common() && PixelWalk::suits(out) &&
         pass.in.tensor.span() <= INT32_MAX;
}

void copy_input(Context& context, const Pointwise& pass) {
  const Tensor& out = pass.out.tensor;
  const PixelWalk walk(out);
  with_type(out.type, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), double>)
      launch(context, input_copy_kernel<decltype(zero)>, overlapping(ceil_div(walk.threads, kThreads), kThreads), walk,
             pass);
  });
}

}  // namespace convprim::gpu
