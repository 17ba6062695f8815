// A convolution that has passed validation.
#pragma once
#include <initializer_list>

#include "core/geometry.h"

namespace convprim {

enum class Pass { kForward, kBackwardData, kBackwardFilter };
enum class Math { kDefault, kTf32, kStrict };

// x, w and y also stand for their gradients: the pass says which of them is written. The batch is not empty.
// x and y share a type. So does w, but for a float dw from 16-bit data. An 8-bit problem has an output of any type.
// An axis with one tap has dilation 1, and one with one output has stride 1.
struct Problem {
  Pass pass = Pass::kForward;
  Math math = Math::kDefault;
  Tensor x, w, y;
  int64_t groups = 1;
  Axis axes[kSpatialRank];    // D, H, W
  int64_t merged_groups = 1;  // each group is so many smaller ones, and its filter is zero off their diagonal blocks
  int input_zero = 0, filter_zero = 0;  // the zero points of an 8-bit problem

  HOST_DEVICE DataType type() const { return x.type; }
  HOST_DEVICE bool is_quantized() const { return element_bytes(w.type) == 1; }
  HOST_DEVICE int64_t batch() const { return x.dims[kN]; }
  HOST_DEVICE int64_t channels() const { return x.dims[kC]; }  // C
  HOST_DEVICE int64_t filters() const { return y.dims[kC]; }   // K
  HOST_DEVICE int64_t group_channels() const { return w.dims[kC]; }
  HOST_DEVICE int64_t group_filters() const { return filters() / groups; }
  HOST_DEVICE int64_t taps() const { return w.pixels(); }
  HOST_DEVICE const Tensor& output() const { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
  Tensor& output() { return pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w; }
  HOST_DEVICE const Tensor& input() const { return pass == Pass::kBackwardData ? y : x; }
  Tensor& input() { return pass == Pass::kBackwardData ? y : x; }

  bool is_pointwise() const { return axes[0].is_pointwise() && axes[1].is_pointwise() && axes[2].is_pointwise(); }
  bool has_one_axis() const { return axes[0].is_absent() && axes[1].is_absent(); }
  bool is_unit_stride() const { return axes[0].stride == 1 && axes[1].stride == 1 && axes[2].stride == 1; }
  // The direct method's operations, two to a multiply-add, and the bytes that any method must move.
  double operations() const { return 2.0 * double(y.elements()) * double(group_channels()) * double(taps()); }
  double bytes() const { return double(x.bytes()) + double(w.bytes()) + double(y.bytes()); }
  // Whether every offset, element count and padded position stays below 2^31, even when rounded up to whole tiles.
  bool fits_32_bits() const {
    constexpr int64_t kOverhang = 1 << 24, kLimit = (int64_t(1) << 31) - kOverhang;
    for (const Tensor* tensor : {&x, &w, &y})
      if (tensor->span() >= kLimit || tensor->elements() >= kLimit) return false;
    for (const Axis& axis : axes)
      if (axis.position_bound() >= kLimit) return false;
    return true;
  }
};

}  // namespace convprim
