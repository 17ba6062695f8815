// Which tensors the GPU transposes as in short_planes.cuh, at the speed of a copy.
#pragma once
#include "core/tensor.h"

namespace convprim {

inline bool has_short_planes(const Tensor& tensor) {
  constexpr int kMaxPixels = 256, kBundleBytes = 16;  // of one pixel
  return tensor.pixels() > 1 && tensor.pixels() <= kMaxPixels && tensor.elements() <= INT32_MAX &&
         tensor.dims[kC] * element_bytes(tensor.type) % kBundleBytes == 0 && tensor.is_packed(Layout::kChannelsFirst);
}

// Whether a copy into the other layout moves vectors in any way, and not single elements.
inline bool transposes_vectors(const Tensor& tensor) {
  constexpr int kLeastSide = 4;
  return has_short_planes(tensor) || tensor.pixels() == 1 || (tensor.pixels() | tensor.dims[kC]) % kLeastSide == 0;
}

}  // namespace convprim
