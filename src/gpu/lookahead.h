// A small layer's time is mostly latency, and its parameters have long left the cache when a network comes round to it
// again. So a kernel asks for them while it waits for the one before it. That is safe even if the other kernel writes
// them, since L2 is where it would.
#pragma once
#include "core/epilogue.h"
#include "core/tensor.h"

namespace convprim {

struct Lookahead {
  static constexpr int kRanges = 3, kAlignment = 16;
  const char* starts[kRanges] = {};
  int bytes[kRanges] = {};

  Lookahead() = default;
  Lookahead(const Tensor& filter, const void* filter_data, const Tensor& output, const Epilogue<double>& epilogue);

  // Leaves out an array that is null, unaligned, or so large that it would push the data out of the cache.
  void set(int range, const void* data, int64_t count);
};

#ifdef __CUDACC__
// One whole warp of each block calls this. Only Hopper starts a kernel early.
DEVICE void prefetch([[maybe_unused]] const Lookahead& lookahead) {
#if __CUDA_ARCH__ >= 900
  constexpr unsigned kPiece = 2048, kMostBlocks = 128;  // the first of a grid, which start before the others
  if (blockIdx.x >= kMostBlocks) return;
  const unsigned blocks = min(gridDim.x, kMostBlocks), first = (threadIdx.x % 32 * blocks + blockIdx.x) * kPiece;
#pragma unroll
  for (int range = 0; range < Lookahead::kRanges; ++range) {
    const auto bytes = unsigned(lookahead.bytes[range]);
#pragma unroll 1
    for (unsigned at = first; at < bytes; at += 32 * blocks * kPiece)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(lookahead.starts[range] + at),
                   "r"(min(kPiece, bytes - at)));
  }
#endif
}
#endif

}  // namespace convprim
