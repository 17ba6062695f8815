// The elements of up to three tensors of equal dims, as one sequence in the order of the first tensor's memory.
#pragma once
#include <initializer_list>

#include "core/tensor.h"

namespace convprim {

// As Divisor, for numbers in [0, 2^63).
struct WideDivisor {
  int64_t value = 1;
  uint64_t magic = 1;
  int shift = 0;

  WideDivisor() = default;
  explicit WideDivisor(int64_t divisor);
  HOST_DEVICE int64_t peel(int64_t& n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, magic);
#else
    const auto high = uint64_t(__uint128_t(n) * magic >> 64);
#endif
    const auto rest = int64_t((high + n) >> shift);
    const int64_t digit = n - rest * value;
    n = rest;
    return digit;
  }
};

// The axes are listed from the innermost. Those of size 1 are dropped, and neighbours that every tensor walks as one
// are joined. From `rank` on they have size 1 and stride 0.
struct Walk {
  static constexpr int kOperands = 3;
  struct Axis {
    WideDivisor size;
    int64_t strides[kOperands] = {};
  };
  struct Place {
    int64_t offsets[kOperands] = {};
    int64_t inner[2] = {};  // the coordinates along the first two axes
  };

  int rank = 0;
  int64_t elements = 1;
  Axis axes[kRank];

  Walk() = default;
  // The tensors are not empty.
  Walk(std::initializer_list<Tensor> tensors);

  HOST_DEVICE int64_t size(int axis) const { return axes[axis].size.value; }
  HOST_DEVICE Place locate(int64_t index) const {
    Place place;
    add_axes<0>(index, place);
    return place;
  }

  // The axis along which an operand's elements lie closest, but for broadcast ones. 0 if there is none.
  int nearest_axis(int operand) const;
  // Whether an operand's offset is the index itself.
  bool is_flat(int operand) const;
  // Whether each run of `count` elements that starts at a multiple of `count` is contiguous, and aligned likewise.
  bool has_runs(int operand, int count) const;
  // The same walk over tiles of `first` elements along axis 0 and `second` along `axis`, which becomes axis 1.
  Walk in_tiles(int64_t first, int axis, int64_t second) const;

 private:
  // Recursive, so that the axis is a constant and a kernel keeps the place in registers.
  template <int kAxis>
  HOST_DEVICE void add_axes(int64_t index, Place& place) const {
    const bool is_last = kAxis + 1 >= rank;
    const int64_t coordinate = is_last ? index : axes[kAxis].size.peel(index);
    if constexpr (kAxis < 2) place.inner[kAxis] = coordinate;
    for (int i = 0; i < kOperands; ++i) place.offsets[i] += coordinate * axes[kAxis].strides[i];
    if constexpr (kAxis + 1 < kRank) {
      if (!is_last) add_axes<kAxis + 1>(index, place);
    }
  }
};

}  // namespace convprim
