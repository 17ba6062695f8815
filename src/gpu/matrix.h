// A tensor seen as one matrix per group, whose two indices each walk several of the tensor's axes.
#pragma once
#include "core/tensor.h"

namespace convprim {

constexpr int kDigits = 4, kNoAxis = -1;

// What an index adds to an element's offset, and to its position along the axes that have padding.
struct MatrixWalk {
  struct Part {
    int64_t size = 1, stride = 0;
    int axis = kNoAxis;
    int64_t step = 0;
  };
  Part parts[kDigits];  // innermost first
  int count = 0;
  int64_t first_offset = 0, first_positions[kSpatialRank] = {};

  // Joins the part to the last one if it can.
  void append(const Part& part);
  int64_t size() const { return parts[0].size * parts[1].size * parts[2].size * parts[3].size; }
  // About how many of a warp's elements share a cache line when it goes along this index.
  double closeness() const;

  // Adds to `positions`, and returns the offset.
  HOST_DEVICE int64_t locate(int64_t index, int64_t (&positions)[kSpatialRank]) const {
    int64_t offset = first_offset;
    for (int axis = 0; axis < kSpatialRank; ++axis) positions[axis] += first_positions[axis];
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < count; ++i) {
      const int64_t rest = i + 1 < count ? index / parts[i].size : 0, digit = index - rest * parts[i].size;
      index = rest;
      offset += digit * parts[i].stride;
      for (int axis = 0; axis < kSpatialRank; ++axis)
        positions[axis] += parts[i].axis == axis ? digit * parts[i].step : 0;
    }
    return offset;
  }
  int64_t offset(int64_t index) const {
    int64_t positions[kSpatialRank] = {};
    return locate(index, positions);
  }
};

struct Matrix {
  MatrixWalk walks[2];
  int64_t group_stride = 0;
  // An element is zero unless its positions lie within these. An axis with no padding has extent 1 and position 0.
  int64_t extents[kSpatialRank] = {1, 1, 1};
  bool has_padding = false;

  Matrix transposed() const;
  // The walk along which the elements lie closer together.
  int inner() const { return walks[1].closeness() > walks[0].closeness() ? 1 : 0; }
  // The longest aligned vectors, up to `most` elements (a power of two), that tile a walk.
  int vector_length(int walk, int most) const;
};

}  // namespace convprim
