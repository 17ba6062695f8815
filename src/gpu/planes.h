// Whether a kernel can move a tensor's planes in vectors.
#pragma once
#include "core/call.h"

namespace convprim {

// Whether each plane is one run of pixels, which starts on a multiple of `bytes` and is no other channel's or image's.
inline bool lies_in_planes(const Tensor& tensor, int alignment, int bytes = kVectorBytes) {
  for (const int dim : {kN, kC}) {
    const int64_t stride = tensor.strides[dim] * element_bytes(tensor.type);
    if (tensor.dims[dim] > 1 && (stride == 0 || stride % bytes != 0)) return false;
  }
  return alignment >= bytes && tensor.is_flat_from(kD) && (tensor.pixels() == 1 || tensor.pixel_stride() == 1);
}

// Whether the planes also end on such a multiple.
inline bool has_plane_vectors(const Tensor& tensor, int alignment, int bytes = kVectorBytes) {
  return lies_in_planes(tensor, alignment, bytes) && tensor.pixels() * element_bytes(tensor.type) % bytes == 0;
}

}  // namespace convprim
