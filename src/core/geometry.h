// A sliding window along one spatial axis, and the pooling made of three of them.
#pragma once
#include "core/tensor.h"

namespace convprim {

// Output o reads the inputs position(o, 0) to position(o, taps - 1). A position outside [0, input) is padding.
struct Axis {
  int64_t input = 1, output = 1, taps = 1;
  int64_t stride = 1, dilation = 1, pad = 0;  // the padding before; that after follows from `output`

  HOST_DEVICE int64_t position(int64_t o, int64_t tap) const { return o * stride - pad + tap * dilation; }
  HOST_DEVICE int64_t reach() const { return (taps - 1) * dilation + 1; }
  // More than any position's magnitude, padding included.
  HOST_DEVICE int64_t position_bound() const { return input + pad + output * stride + reach(); }
  // Whether each output reads just the input of its own index.
  HOST_DEVICE bool is_pointwise() const { return taps == 1 && stride == 1 && pad == 0 && input == output; }
  // As in a problem of a lower rank.
  bool is_absent() const { return input == 1 && is_pointwise(); }
  // Whether output o reads the inputs 2 o and 2 o + 1, and never padding.
  bool is_halving() const {
    return taps == 2 && (stride == 2 || output == 1) && dilation == 1 && pad == 0 && 2 * output <= input;
  }
};

enum class PoolingMode { kMax, kAverageIncludePadding, kAverageExcludePadding };

// A window that meets only padding gives minus infinity (max) or 0 (average), and takes no gradient.
struct Pooling {
  PoolingMode mode = PoolingMode::kMax;
  Axis axes[kSpatialRank];
  int64_t pad_after[kSpatialRank] = {};  // in ceil mode a window may overhang this, and the overhang is not counted

  // Whether it takes the maxima of whole 2x2 squares that tile H and W: the pooling that tuned kernels fuse.
  bool is_max_of_squares() const {
    return mode == PoolingMode::kMax && axes[0].is_pointwise() && axes[1].is_halving() && axes[2].is_halving();
  }
};

}  // namespace convprim
