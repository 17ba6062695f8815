// What the host's convolution kernels share in cutting tensors into blocks.
#pragma once
#include "core/tensor.h"
#include "cpu/parallel.h"
#include "cpu/view.h"

namespace convprim::cpu {

// Additions to one float, each of a chain: with kLongestChain, this bounds the rounding error.
constexpr int64_t kMostAdditions = 256;
// Rows that lie a multiple of this many bytes apart all compete for a few cache sets.
constexpr int64_t kAliasingBytes = 512;
// A larger filter does not stay in the second cache. It is fetched in short runs, which prefetching hides less well.
constexpr double kCachedFilterElements = 1 << 18;

// The size of the fewest even pieces of at most `most`, rounded up to a granule.
inline int64_t even_piece(int64_t size, int64_t most, int64_t granule = 1) {
  return std::min(size, round_up(ceil_div(size, ceil_div(size, std::max<int64_t>(most, 1))), granule));
}

// Rounds elements up to an odd number of cache lines. Rows of that pitch spread over all the sets of a cache.
inline int64_t odd_lines(int64_t elements, DataType type = DataType::kFloat) {
  const int64_t line = int64_t(kCacheLineBytes) / element_bytes(type);
  return (ceil_div(elements, line) | 1) * line;
}

// x or y, with the axes N, D, H, W, the group and the channel within it.
inline View view_of_tensor(const void* data, const Tensor& tensor, int64_t group_channels) {
  const int64_t* strides = tensor.strides;
  return view_of(data, tensor.type,
                 {strides[kN], strides[kD], strides[kH], strides[kW], group_channels * strides[kC], strides[kC]});
}

}  // namespace convprim::cpu
