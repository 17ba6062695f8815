// An activation tensor as TMA reads it: for each channel, runs of positions that start on 16 bytes.
// Packed NCHW whose plane is a multiple of four is that already. Anything else is first copied to the workspace.
#pragma once
#include <algorithm>
#include <numeric>

#include "core/call.h"
#include "gpu/planes.h"
#include "gpu/sm90/tensor_map.h"

namespace convprim::wgmma_gathered {

constexpr int kVectorFloats = kVectorBytes / sizeof(float), kLineFloats = 32;

struct Planes {
  Tensor tensor;
  int64_t groups = 1;
  // Of the copy, which is laid out by channel, then by image. 0 if the tensor is read where it lies.
  int64_t image_pitch = 0;
  bool joins_images = false;  // whether a channel's images are one run, which needs the copy
  size_t offset = 0;          // of the copy in the workspace

  bool is_copied() const { return image_pitch > 0; }
  int64_t channel_pitch() const { return round_up(tensor.dims[kN] * image_pitch, kLineFloats); }
  // Each channel's run starts at a multiple of this many floats.
  int64_t granule() const {
    return is_copied() ? (joins_images ? 0 : image_pitch) : std::gcd(tensor.strides[kN], tensor.strides[kC]);
  }
  size_t copy_bytes() const { return size_t(channel_pitch() * tensor.dims[kC]) * sizeof(float); }

  double copy_microseconds(const DeviceFacts& device) const {
    if (!is_copied()) return 0;
    const int64_t step = tensor.nearest_layout() == Layout::kChannelsFirst ? tensor.pixel_stride() : 1;
    const double read = double(tensor.bytes()) * double(std::clamp<int64_t>(2 * step - 1, 1, 8));
    constexpr double kCopyShare = 1.18, kTransposeShare = 1.5;
    return kLaunchMicroseconds + (tensor.nearest_layout() == Layout::kChannelsFirst ? kCopyShare : kTransposeShare) *
                                     (read + double(copy_bytes())) / device.bytes_per_us;
  }
};

// Whether runs of `length` elements along an axis fall into aligned fours, given an aligned pointer.
inline bool has_vectors(const Tensor& tensor, int dim, int64_t length) {
  return tensor.has_runs(dim, kVectorFloats, length);
}

// Whether a tensor that does not lie in planes would, if four channels of a group counted as one.
inline bool lies_in_fours(const Tensor& tensor, int64_t groups, int alignment) {
  return alignment == kVectorBytes && tensor.pixels() % kVectorFloats != 0 && tensor.dims[kC] / groups % 4 == 0 &&
         tensor.strides[kC] == tensor.pixels() && tensor.is_flat_from(kD) &&
         (tensor.pixels() == 1 || tensor.pixel_stride() == 1) &&
         (tensor.dims[kN] == 1 || (tensor.strides[kN] > 0 && tensor.strides[kN] % kVectorFloats == 0));
}

inline Tensor in_fours(Tensor tensor) {
  tensor.dims[kW] = tensor.strides[kC] *= 4;
  tensor.dims[kC] /= 4;
  tensor.dims[kD] = tensor.dims[kH] = tensor.strides[kW] = 1;
  return tensor;
}

// Makes the copy if there is one, and returns what TMA is to read.
const float* prepare_planes(Context& context, const Planes& planes, const void* data, char* workspace);

// Its axes are the position, the channel, the group and the image.
TensorView view_of(const Planes& planes, int swizzle_bytes, bool rounds_to_tf32);

}  // namespace convprim::wgmma_gathered
