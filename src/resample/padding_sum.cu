// The sum of copies that undoes a padding mode, on channels-last tensors. Most elements have one copy, so a thread has
// the loads of several pixels in flight, and looks for more copies only near the edges.
#include <algorithm>

#include "gpu/overlap.cuh"
#include "resample/elements.h"
#include "resample/quick_passes.h"

namespace convprim::gpu {
namespace {

constexpr int kThreads = 256;

// The copies of one position along one axis: its own, then a run in the padding before and a run in that after.
struct Copies {
  int own, firsts[2], counts[2];

  DEVICE Copies(const AxisMap& map, int position, int size) : own(position + int(map.pad_before)) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto range = map.copies(position, size, 1 + side);
      firsts[side] = range.begin;
      counts[side] = max(range.end - range.begin, 0);
    }
  }
  DEVICE int count() const { return 1 + counts[0] + counts[1]; }
  DEVICE int at(int i) const {
    return i == 0 ? own : i <= counts[0] ? firsts[0] + i - 1 : firsts[1] + i - 1 - counts[0];
  }
};

// The sum of all copies but the pixel's own.
template <class T>
DEVICE void add_others(float (&sums)[kPackLanes<T>], const CopySum& pass, const T* from,
                       const int (&at)[kSpatialRank]) {
  auto copies = [&](int axis) { return Copies(pass.resampling.axes[axis], at[axis], int(pass.small.dims[kD + axis])); };
  const Copies planes = copies(0), rows = copies(1), columns = copies(2);
  const int64_t* const strides = pass.large.tensor.strides;
#pragma unroll 1
  for (int d = 0; d < planes.count(); ++d)
#pragma unroll 1
    for (int h = 0; h < rows.count(); ++h)
#pragma unroll 1
      for (int w = int(d + h == 0); w < columns.count(); ++w) {
        const auto pack = Pack<T>::load(from + (planes.at(d) * int(strides[kD]) + rows.at(h) * int(strides[kH]) +
                                                columns.at(w) * int(strides[kW])));
#pragma unroll
        for (int lane = 0; lane < kPackLanes<T>; ++lane) sums[lane] += pack[lane];
      }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    padding_sum_kernel(const __grid_constant__ PixelWalk walk, const __grid_constant__ CopySum pass) {
  constexpr int kLanes = kPackLanes<T>, kPixels = PixelWalk::kPixels;
  const Tensor &large = pass.large.tensor, &small = pass.small;
  int image = int(blockIdx.x * kThreads + threadIdx.x);
  follow_previous_kernel();
  if (image >= walk.threads) return;
  const int channel = walk.packs.peel(image) * kLanes, first = walk.starts.peel(image);
  const T* const from = static_cast<const T*>(pass.large.data) + (image * int(large.strides[kN]) + channel);
  const int origin = image * int(small.strides[kN]) + channel;
  const auto* const residual = static_cast<const T*>(pass.epilogue.residual);
  auto locate = [&](int pixel, int(&at)[kSpatialRank]) {
    at[0] = pixel;
    at[2] = walk.width.peel(at[0]);
    at[1] = walk.height.peel(at[0]);
  };

  Pack<T> packs[kPixels], residuals[kPixels];
  unsigned edges = 0;  // a bit for each pixel that may have more copies
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    const int pixel = min(first + i * walk.starts.value, walk.pixels - 1);
    int at[kSpatialRank], offset = 0;
    locate(pixel, at);
#pragma unroll
    for (int axis = 0; axis < kSpatialRank; ++axis) {
      const AxisMap& map = pass.resampling.axes[axis];
      const int pad = max(int(map.pad_before), int(map.pad_after)), margin = pad + int(pad > 0);
      edges |= unsigned(at[axis] < margin || at[axis] >= int(small.dims[kD + axis]) - margin) << i;
      offset += (at[axis] + int(map.pad_before)) * int(large.strides[kD + axis]);
    }
    packs[i] = Pack<T>::load(from + offset);
    residuals[i] = Pack<T>::load_if(residual != nullptr, residual + (origin + pixel * int(small.dims[kC])));
  }
  const float alpha = float(pass.epilogue.alpha), beta = float(pass.epilogue.beta);
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    if (first + i * walk.starts.value >= walk.pixels) break;
    float sums[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] = packs[i][lane];
    if ((edges >> i & 1) != 0) {
      int at[kSpatialRank];
      locate(first + i * walk.starts.value, at);
      add_others<T>(sums, pass, from, at);
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] = alpha * sums[lane] + beta * residuals[i][lane];
    Pack<T>::rounded(sums).store(static_cast<T*>(pass.data) +
                                 (origin + (first + i * walk.starts.value) * int(small.dims[kC])));
  }
}

}  // namespace

bool is_padding_sum(const CopySum& pass) {
  // A long run of copies would need a sum for each row to stay accurate.
  constexpr int64_t kMostPadding = 8;
  const Epilogue<double>& epilogue = pass.epilogue;
  for (const AxisMap& map : pass.resampling.axes)
    if (std::max(map.pad_before, map.pad_after) > kMostPadding) return false;
  return !pass.resampling.upsamples() && !epilogue.depends_on_channel() &&
         epilogue.activation.mode == ActivationMode::kIdentity && is_aligned(epilogue.residual, kPackBytes) &&
         PixelWalk::suits(pass.small) && pass.large.tensor.span() <= INT32_MAX;
}

void sum_padding(Context& context, const CopySum& pass) {
  const PixelWalk walk(pass.small);
  with_type(pass.small.type, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), double>)
      launch(context, padding_sum_kernel<decltype(zero)>, overlapping(ceil_div(walk.threads, kThreads), kThreads), walk,
             pass);
  });
}

}  // namespace convprim::gpu
