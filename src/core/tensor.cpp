#include "core/tensor.h"

#include <algorithm>
#include <cstdlib>

namespace convprim {

int64_t Tensor::span() const {
  if (elements() == 0) return 0;
  int64_t span = 1;
  for (int dim = 0; dim < kRank; ++dim) span += (dims[dim] - 1) * std::abs(strides[dim]);
  return span;
}

bool Tensor::is_packed(Layout layout) const { return same_strides(packed(layout)); }

bool Tensor::is_flat_from(int dim) const {
  int64_t expected = pixel_stride();
  for (int inner = kW; inner >= dim; --inner) {
    if (dims[inner] > 1 && strides[inner] != expected) return false;
    expected *= dims[inner];
  }
  return true;
}

Layout Tensor::nearest_layout() const {
  const bool last = dims[kC] > 1 && (pixels() == 1 || strides[kC] < std::abs(pixel_stride()));
  return last ? Layout::kChannelsLast : Layout::kChannelsFirst;
}

Tensor Tensor::packed(Layout layout) const {
  static constexpr int kInnermostFirst[2][kRank] = {{kW, kH, kD, kC, kN}, {kC, kW, kH, kD, kN}};
  Tensor result = *this;
  int64_t stride = 1;
  for (const int dim : kInnermostFirst[int(layout)]) {
    result.strides[dim] = dims[dim] > 1 ? stride : 0;
    stride *= dims[dim];
  }
  return result;
}

bool Tensor::same_strides(const Tensor& other) const { return std::equal(strides, strides + kRank, other.strides); }

int64_t first_tap_offset(const Tensor& w) {
  int64_t offset = 0;
  for (int dim = kD; dim <= kW; ++dim)
    if (w.strides[dim] < 0) offset -= (w.dims[dim] - 1) * w.strides[dim];
  return offset * element_bytes(w.type);
}

}  // namespace convprim
