// A thread's share of a tile, for the kernels of planes.cu: its place in the block, and its pixels.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "norm/planes.h"
#include "norm/sweep.cuh"

namespace convprim::gpu::planes {

constexpr int kQuad = PlaneTiles::kQuad, kHeld = PlaneTiles::kHeldChannels, kMostThreads = PlaneTiles::kMostThreads;

constexpr int kMostSums = 2;  // that a block averages at once

// Two buffers of sums, the forward pass's weight and bias of each channel, and the next tile.
extern __shared__ float4 shared[];

struct Arguments {
  NormPass pass;
  Output dz;
  PlaneTiles tiles;
  int width_bits;
  int next_at;  // the bytes of shared memory before the next tile, or 0 if that is not copied
  Pair<float>*parameter_sums, *input_sums;  // [block][channel], or null
};

// A thread's place in its block.
class Seat {
 public:
  DEVICE explicit Seat(const Arguments& arguments)
      : arguments_(arguments), row_(int(threadIdx.x) >> arguments.width_bits) {}

  DEVICE int column() const { return int(threadIdx.x) & (arguments_.tiles.width - 1); }
  DEVICE int channel(int held) const { return row_ + held * arguments_.tiles.rows; }
  DEVICE bool has_channel(int held) const { return channel(held) < int(arguments_.pass.channels()); }

  // Zero for a channel that does not exist.
  DEVICE void load_parameters(float (&values)[kHeld], const void* array, float absent) const {
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      values[held] = has_channel(held) ? read_or(array, arguments_.pass.norm.parameter_type, channel(held), absent) : 0;
  }

  // Turns each thread's sums into the means over all channels. The whole block takes part.
  template <int kCount>
  DEVICE void average(float (&sums)[kCount][kQuad]) {
    turn_ ^= 1;  // two buffers take turns, so that one barrier is enough
    float4* const of_warps = shared + turn_ * kMostSums * blockDim.x;
#pragma unroll 1
    for (int distance = arguments_.tiles.width; distance < kWarp; distance *= 2)
#pragma unroll
      for (int i = 0; i < kCount * kQuad; ++i)
        sums[i / kQuad][i % kQuad] += __shfl_xor_sync(kAllLanes, sums[i / kQuad][i % kQuad], distance);
#pragma unroll
    for (int i = 0; i < kCount; ++i) of_warps[i * blockDim.x + threadIdx.x] = bit_cast<float4>(sums[i]);
    __syncthreads();
    float totals[kCount][kQuad] = {};
#pragma unroll 2
    for (int thread = column(); thread < int(blockDim.x); thread += kWarp)
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto quad = bit_cast<Pack<float>>(of_warps[i * blockDim.x + thread]);
#pragma unroll
        for (int lane = 0; lane < kQuad; ++lane) totals[i][lane] += quad[lane];
      }
    const float count = float(int(arguments_.pass.channels())), share = 1 / count;
#pragma unroll
    for (int i = 0; i < kCount * kQuad; ++i) {
      // The correction makes the quotient exact where it can be, as for a constant.
      const float total = totals[i / kQuad][i % kQuad], quotient = total * share;
      sums[i / kQuad][i % kQuad] = fmaf(fmaf(-quotient, count, total), share, quotient);
    }
  }

  DEVICE float sum_along_row(float value) const {
    for (int distance = 1; distance < arguments_.tiles.width; distance *= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }

 private:
  const Arguments& arguments_;
  int row_, turn_ = 0;
};

// A thread's pixels in one tile. What does not exist reads as zeros. With kAligned, a quad is one whole vector.
template <class T, bool kAligned>
class Quad {
 public:
  using Pixels = Pack<T, kQuad>;
  using Values = float[kQuad];

  DEVICE Quad(const Arguments& arguments, const Seat& seat, int tile)
      : arguments_(arguments), seat_(seat), image_(tile * arguments.tiles.width + seat.column()) {
    const bool exists = image_ < arguments.tiles.quads;
    if (!exists) image_ = 0;
    first_ = arguments.tiles.per_image.peel(image_) * kQuad;
    present_ = !exists ? 0 : kAligned ? kQuad : min(int(arguments.pass.sets.per_image) - first_, kQuad);
  }

  DEVICE bool has(int lane) const { return (kAligned ? 0 : lane) < present_; }
  DEVICE int64_t set(int lane) const {
    return image_ * arguments_.pass.sets.per_image + first_ + (has(lane) ? lane : 0);
  }

  DEVICE Pixels read(const Input& input, int held) const {
    const T* const from = static_cast<const T*>(input.data) + offset(input.tensor, held);
    if constexpr (kAligned) return Pixels::load_if(has(0) && seat_.has_channel(held), from);
    Pixels pixels{};
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane)
      if (has(lane) && seat_.has_channel(held)) pixels.lanes[lane] = from[lane];
    return pixels;
  }
  DEVICE void prefetch(const Input& input) const {
    const bool pays = sizeof(T) == 2 && input.data != nullptr && has(0);  // floats have enough bytes in flight
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      if (pays && seat_.has_channel(held))
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const T*>(input.data) + offset(input.tensor, held)));
  }
  // Starts to copy all this thread's pixels of an operand, the first or the second, for `take`.
  DEVICE void fetch(const Input& input, int operand) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (kAligned) {
#pragma unroll
      for (int held = 0; held < kHeld; ++held)
        copy_async<Pixels::kBytes>(shared_address(place(operand, held)),
                                   static_cast<const T*>(input.data) + offset(input.tensor, held),
                                   has(0) && seat_.has_channel(held));
      commit_copies();
    }
#endif
  }
  DEVICE void take(const Input& input, int operand, Pixels (&all)[kHeld]) const {
#if __CUDA_ARCH__ >= 800
    if (kAligned && arguments_.next_at > 0) {
      wait_for_copies<0>();
#pragma unroll
      for (int held = 0; held < kHeld; ++held) all[held] = Pixels::load(place(operand, held));
      return;
    }
#endif
#pragma unroll
    for (int held = 0; held < kHeld; ++held) all[held] = read(input, held);
  }
  DEVICE void write(const Output& output, int held, const Values& values) const {
    T* const to = static_cast<T*>(output.data) + offset(output.tensor, held);
    const Pixels pixels = Pixels::rounded(values);
    if constexpr (kAligned) {
      if (has(0) && seat_.has_channel(held)) pixels.store(to);
    } else {
#pragma unroll
      for (int lane = 0; lane < kQuad; ++lane)
        if (has(lane) && seat_.has_channel(held)) to[lane] = pixels.lanes[lane];
    }
  }

 private:
  DEVICE const T* place(int operand, int held) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(shared) + arguments_.next_at) +
           ((operand * kHeld + held) * blockDim.x + threadIdx.x) * kQuad;
  }

  // An image's offsets have 32 bits.
  DEVICE int64_t offset(const Tensor& tensor, int held) const {
    return image_ * tensor.strides[kN] + first_ + int(seat_.channel(held) * uint32_t(tensor.strides[kC]));
  }

  const Arguments& arguments_;
  const Seat& seat_;
  int image_, first_, present_;
};

}  // namespace convprim::gpu::planes
