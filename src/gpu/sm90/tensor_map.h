// Descriptions of tensors for TMA. Every array is innermost first.
//
// The base and all strides are multiples of 16 bytes, strides are below 2^40 bytes, and the innermost axis has
// stride 1. A box must start on a 16-byte boundary of that axis. Elements outside the tensor load as zero and are not
// stored; only a load may start at a negative coordinate.
#pragma once
#include <cuda.h>

#include "core/geometry.h"

namespace convprim {

struct TensorView {
  DataType type = DataType::kFloat;
  int rank = 0;
  int64_t dims[5] = {}, strides[5] = {};  // in elements; strides[0] is not read
  int swizzle_bytes = 128;                // 0, 32, 64 or 128: at least the bytes of a box's row, unless 0
  bool rounds_to_tf32 = false;            // floats, as they are loaded
  bool fetches_two_lines = false;         // L2 reads 256 bytes of memory at a time, and not 128
};

constexpr int kMostBoxSide = 256;

// A copy moves a box of up to kMostBoxSide elements along each axis. With `steps` it takes every step-th of them.
CUtensorMap tiled_map(const TensorView& view, const void* base, const int (&box)[5],
                      const int (&steps)[5] = {1, 1, 1, 1, 1});

// The positions that an im2col copy walks along each spatial axis: from `lower` to the size - 1 + `upper`.
struct Traversal {
  int lower[kSpatialRank] = {}, upper[kSpatialRank] = {}, steps[kSpatialRank] = {1, 1, 1};
};

// For a view (C, W, [H, [D,]] N), whose rank limits the traversal and the offsets of the taps.
constexpr int64_t im2col_corner_limit(int rank) { return rank == 3 ? 32768 : rank == 4 ? 128 : 16; }  // [-it, it)
constexpr int64_t im2col_offset_limit(int rank) { return 2 * im2col_corner_limit(rank); }             // [0, it)
constexpr int kIm2colMaxStep = 8;

// A copy moves `channels` of `pixels` positions, walking W, then H, D and N.
CUtensorMap im2col_map(const TensorView& view, const void* base, const Traversal& traversal, int channels, int pixels);

}  // namespace convprim
