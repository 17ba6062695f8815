// Which tensors the GPU transposes as in short_planes.cuh, at the speed of a copy.
#pragma once
#include "core/tensor.h"

namespace convprim {

inline bool has_short_planes(const Tensor& tensor) {
  constexpr int kMaxPixels = 256, kBundleBytes = 16;  // of one pixel
  return tensor.pixels() > 1 && tensor.pixels() <= kMaxPixels && tensor.elements() <= INT32_MAX &&
         tensor.dims[kC] * element_bytes(tensor.type) % kBundleBytes == 0 && tensor.is_packed(Layout::kChannelsFirst);
}

}  // namespace convprim
