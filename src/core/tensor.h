// The type, sizes and strides of a tensor. It always has three spatial axes: a lower rank has leading ones of size 1.
#pragma once
#include <cstddef>

#include "core/data_type.h"

namespace convprim {

constexpr int kSpatialRank = 3, kRank = 5;

// Indices into dims and strides. A filter has K in place of N and C / groups in place of C.
enum Dim { kN, kC, kD, kH, kW };

enum class Layout { kChannelsFirst, kChannelsLast };

// An axis of size 1 has stride 0, whatever the caller gave, so test layouts with the functions here.
// Only a filter's spatial strides can be negative: that is how a flipped filter is described.
struct Tensor {
  DataType type = DataType::kFloat;
  int64_t dims[kRank] = {1, 1, 1, 1, 1};
  int64_t strides[kRank] = {};

  HOST_DEVICE int64_t pixels() const { return dims[kD] * dims[kH] * dims[kW]; }  // of one image
  HOST_DEVICE int64_t elements() const { return dims[kN] * dims[kC] * pixels(); }
  HOST_DEVICE int64_t offset(int64_t n, int64_t c, int64_t d, int64_t h, int64_t w) const {
    return n * strides[kN] + c * strides[kC] + d * strides[kD] + h * strides[kH] + w * strides[kW];
  }
  size_t bytes() const { return size_t(elements()) * element_bytes(type); }

  // The elements from the lowest address to the highest, gaps included.
  int64_t span() const;
  bool has_unit_stride(int dim) const { return dims[dim] == 1 || strides[dim] == 1; }
  // Whether its elements lie in runs of `count` neighbours along `dim`, each at a multiple of `count`. `length` is how
  // many of them are read or written together, if not all.
  bool has_runs(int dim, int64_t count) const { return has_runs(dim, count, dims[dim]); }
  bool has_runs(int dim, int64_t count, int64_t length) const {
    for (int other = 0; other < kRank; ++other)
      if (other != dim && strides[other] % count != 0) return false;
    return strides[dim] == 1 && length % count == 0;
  }
  // With one channel or one pixel, a tensor is packed in both layouts.
  bool is_packed(Layout layout) const;
  // Whether the axes from `dim` to kW can be walked as one axis, whose stride is then pixel_stride().
  bool is_flat_from(int dim) const;
  // The stride of the innermost spatial axis longer than 1, or 0.
  int64_t pixel_stride() const { return dims[kW] > 1 ? strides[kW] : dims[kH] > 1 ? strides[kH] : strides[kD]; }
  // The layout that the strides are nearer to.
  Layout nearest_layout() const;
  // The same dims and type, packed.
  Tensor packed(Layout layout) const;
  bool same_strides(const Tensor& other) const;
};

// A flipped filter has negative strides and starts at its last tap, this many bytes in.
int64_t first_tap_offset(const Tensor& w);

}  // namespace convprim
