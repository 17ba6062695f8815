// From a block's sums to the output. They go through shared memory, where they lie in lines along the output's
// contiguous side, so that any layout is written in whole runs, and where the warps that split the depth add theirs up.
#pragma once
#include "gpu/sm80/epilogue.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/mma_sync/arguments.h"
#include "plain/mend.cuh"

namespace convprim::mma_sync {

// Copies of a tile's sums, or of a stretch of them, that are to be added. An element's number counts along the lines.
struct Addends {
  const float* sums;  // where element 0 would be
  int line_shift, padding;
  int copies, copy_stride;

  template <class Vector>
  DEVICE Vector sum(int element) const {
    const float* from = sums + element + (element >> line_shift) * padding;
    Vector total = *reinterpret_cast<const Vector*>(from);
#pragma unroll 4
    for (int copy = 1; copy < copies; ++copy) add(total, *reinterpret_cast<const Vector*>(from + copy * copy_stride));
    return total;
  }
  static DEVICE void add(float& a, float b) { a += b; }
  static DEVICE void add(float4& a, const float4& b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
};

// The padding keeps a warp's writes in different banks.
template <class Config, bool kAlongColumns>
DEVICE Addends stage_sums(float* memory, const typename Config::Sums& sums) {
  constexpr int kLine = kAlongColumns ? Config::kColumns : Config::kRows, kPadding = kAlongColumns ? 8 : 4;
  constexpr int kPitch = kLine + kPadding, kCopy = Config::kRows * Config::kColumns / kLine * kPitch;
  constexpr int kRowStride = kAlongColumns ? kPitch : 1, kColumnStride = kAlongColumns ? 1 : kPitch;
  static_assert(Config::kWarpSplits * kCopy * sizeof(float) <= Config::kStagedBytes);
  const int lane = int(threadIdx.x % 32);
  float* origin = memory + Config::warp_split() * kCopy + (Config::warp_row() + lane / 4) * kRowStride +
                  (Config::warp_column() + lane % 4 * 2) * kColumnStride;
#pragma unroll
  for (int i = 0; i < Config::kWarpRows / 8; ++i) {
#pragma unroll
    for (int j = 0; j < Config::kWarpColumns / 8; ++j) {
      float* to = origin + 8 * (i * kRowStride + j * kColumnStride);
      const float first = sums[i / 2][j][i % 2 * 2], second = sums[i / 2][j][i % 2 * 2 + 1];
      if constexpr (kAlongColumns) {
        *reinterpret_cast<float2*>(to) = {first, second};
      } else {
        to[0] = first;
        to[kColumnStride] = second;
      }
    }
  }
  return {memory, kLine == 32 ? 5 : kLine == 64 ? 6 : 7, kPadding, Config::kWarpSplits, kCopy};
}

struct OutputTile {
  const int* row_offsets;
  int origin, first_channel;  // of the tile's first column
  int rows, columns;          // from the tile's first to the product's end
  Access access;
};

// Stores the elements from `first` up to `end`.
template <class T, int kThreads, bool kMends = false>
DEVICE void store_elements(const Arguments& arguments, const OutputTile& tile, const Addends& addends, int first,
                           int end) {
  const Epilogue<float>& epilogue = arguments.epilogue;
  T* output = static_cast<T*>(arguments.tensors.output);
  int offset, channel;
  auto place = [&](int element) {
    const int line = element >> addends.line_shift, along = element - (line << addends.line_shift);
    const int row = tile.access.inner == 1 ? line : along, column = tile.access.inner == 1 ? along : line;
    offset = tile.origin + tile.row_offsets[row] + column * arguments.column_strides.output;
    channel = tile.first_channel + column;
    return row < tile.rows && column < tile.columns;
  };
  auto checked = [&](float sum, int at) {
    if constexpr (kMends) sum = arguments.plain ? mended<T>(arguments.plain, at, sum) : sum;
    return sum;
  };
  const bool only_scales = epilogue.only_scales();
  if (tile.access.bytes < kOutputRun * int(sizeof(T))) {
    if (only_scales) {
#pragma unroll 4
      for (int element = first + int(threadIdx.x); element < end; element += kThreads) {
        const float sum = addends.sum<float>(element);
        if (place(element)) output[offset] = T(epilogue.alpha * checked(sum, offset));
      }
      return;
    }
#pragma unroll 1
    for (int element = first + int(threadIdx.x); element < end; element += kThreads)
      if (place(element))
        output[offset] = epilogue.finish<T>(checked(addends.sum<float>(element), offset), offset, channel);
    return;
  }
#pragma unroll 2
  for (int element = first + kOutputRun * int(threadIdx.x); element < end; element += kOutputRun * kThreads) {
    const auto sum = addends.sum<float4>(element);
    if (!place(element)) continue;
    float values[] = {sum.x, sum.y, sum.z, sum.w};
    if (kMends && !isfinite(sum.x + sum.y + sum.z + sum.w))
      for (int i = 0; i < kOutputRun; ++i) values[i] = checked(values[i], offset + i);
    if (only_scales) {
      for (float& value : values) value *= epilogue.alpha;
    } else {
      apply_epilogue(epilogue, SpacedSums<T, kOutputRun, false>{values, offset, 1, channel, tile.access.inner});
    }
    if constexpr (sizeof(T) == 2) {
      *reinterpret_cast<uint2*>(output + offset) = {pack_pair<T>(values[0], values[1]),
                                                    pack_pair<T>(values[2], values[3])};
    } else {
      *reinterpret_cast<float4*>(output + offset) = {values[0], values[1], values[2], values[3]};
    }
  }
}

}  // namespace convprim::mma_sync
