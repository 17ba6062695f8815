// The main loop of the float kernels: operand A is gathered into registers, and B streams through a ring.
// Default math takes two products: see split_float.cuh.
#pragma once
#include <array>

#include "gpu/sm80/split_float.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_gathered/tile.h"

namespace convprim::wgmma_gathered {

DEVICE uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

DEVICE void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

template <bool kSplit_, int kConsumers_, int kBlocks_, int kColumns_, int kDepth_>
struct Config {
  static constexpr bool kSplit = kSplit_;
  static constexpr int kConsumers = kConsumers_, kBlocks = kBlocks_, kColumns = kColumns_, kDepth = kDepth_;
  static constexpr int kSteps = kDepth / kStep;  // of a stage
  static constexpr int kRows = 64 * kBlocks * kConsumers;
  static constexpr int kThreads = 128 * (kConsumers + 1), kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreadRows = 2 * kBlocks, kCount = kColumns / 2;
  static constexpr int kProducerRegisters = 56, kConsumerRegisters = kConsumers == 2 ? 224 : 152;
  using Sums = float[kBlocks][kCount];
};

// Tensor cores truncate as they add, so their error grows with the size of the sum and the number of additions. The
// upper half of each sum's word is therefore moved out of their reach at intervals, which leaves them 2^-7 of it.
template <class C>
struct Carries {
  static constexpr int kSteps = 24;  // between two moves
  uint32_t pairs[C::kBlocks][C::kCount / 2] = {};

  DEVICE void add_to(typename C::Sums& sums, int m, int i) const {
    sums[m][2 * i] += __uint_as_float(pairs[m][i] << 16);
    sums[m][2 * i + 1] += __uint_as_float(pairs[m][i] & 0xffff0000);
  }
  DEVICE void take_from(typename C::Sums& sums, int m, int i) {
    const uint32_t low = __float_as_uint(sums[m][2 * i]), high = __float_as_uint(sums[m][2 * i + 1]);
    pairs[m][i] = __byte_perm(low, high, 0x7632);
    sums[m][2 * i] -= __uint_as_float(low & 0xffff0000);
    sums[m][2 * i + 1] -= __uint_as_float(high & 0xffff0000);
  }
};

// Gathers and issues half of a stage's steps.
template <class C, class Stage>
DEVICE void multiply_half(typename C::Sums& sums, const Stage& stage, int half) {
  constexpr int kSteps = C::kSteps / 2;
  const int first = half * kSteps;
  uint32_t heads[kSteps][C::kBlocks][4], corrections[kSteps][C::kBlocks][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) stage.gather(first + step, heads[step]);
#pragma unroll
  for (int i = 0; i < kSteps * C::kBlocks * 4; ++i) {
    const int step = i / (C::kBlocks * 4), m = i / 4 % C::kBlocks;
    asm volatile("" : "+r"(heads[step][m][i % 4]));  // keeps the arithmetic ahead of the fence
    if constexpr (C::kSplit) {
      const SplitWords split = split_a(__uint_as_float(heads[step][m][i % 4]));
      heads[step][m][i % 4] = split.head;
      corrections[step][m][i % 4] = split.correction;
      asm volatile("" : "+r"(heads[step][m][i % 4]), "+r"(corrections[step][m][i % 4]));
    }
  }
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t b = stage.operand + (first + step) * kStep * sizeof(float) / 16;
#pragma unroll
    for (int m = 0; m < C::kBlocks; ++m) wgmma<float>(sums[m], heads[step][m], b, true);
    if (C::kSplit) {
#pragma unroll
      for (int m = 0; m < C::kBlocks; ++m)
        wgmma<Bfloat16>(sums[m], corrections[step][m], b + Stage::kCorrectionBytes / 16, true);
    }
  }
  wgmma_commit();
}

// Sums a tile's stages. open(slot) gives a Stage: the descriptor `operand` of B and kCorrectionBytes from there
// to its corrections, gather(step, fragments), and close() for after the last gather. Unless `lead` is 0, prefetch()
// runs when that many stages are left, or first if there are fewer.
template <class C, class Open, class Prefetch>
DEVICE void reduce(typename C::Sums& sums, Ring& ring, int stages, Open open, int lead, Prefetch prefetch) {
  Carries<C> carries;
#pragma unroll
  for (int i = 0; i < C::kBlocks * C::kCount; ++i) sums[i / C::kCount][i % C::kCount] = 0;
  while (stages > 0) {
    if (stages <= lead) {
      prefetch();
      lead = 0;
    }
    int left = C::kSplit ? min(stages - lead, Carries<C>::kSteps / C::kSteps) : stages - lead, previous_slot = -1;
    stages -= left;
    pin_sums(sums);
#pragma unroll 1
    do {
      ring.wait_full();
      const auto stage = open(ring.slot);
      // Each gather overlaps the half before it, and takes the registers of the one before that.
      multiply_half<C>(sums, stage, 0);
      wgmma_wait<1>();
      if (previous_slot >= 0) ring.release(previous_slot);
      multiply_half<C>(sums, stage, 1);
      stage.close();
      wgmma_wait<1>();
      previous_slot = ring.slot;
      ring.next();
    } while (--left > 0);
    wgmma_wait<0>();
    pin_sums(sums);
    ring.release(previous_slot);
    if constexpr (C::kSplit) {
#pragma unroll
      for (int i = 0; i < C::kBlocks * C::kCount / 2; ++i) carries.add_to(sums, i % C::kBlocks, i / C::kBlocks);
      if (stages == 0) break;
#pragma unroll
      for (int i = 0; i < C::kBlocks * C::kCount / 2; ++i) carries.take_from(sums, i % C::kBlocks, i / C::kBlocks);
    }
  }
  if constexpr (C::kSplit) {
#pragma unroll
    for (int i = 0; i < C::kBlocks * C::kCount; ++i) sums[i / C::kCount][i % C::kCount] *= kSplitLoss;
  }
}

// Calls function(Config) for one of the shapes.
template <const auto& kShapes, int kIndex = 0, class Function>
void with_config(int shape, Function function) {
  if constexpr (kIndex < std::size(kShapes)) {
    constexpr TileShape kShape = kShapes[kIndex];
    if (shape == kIndex)
      function(Config<kShape.is_split, kShape.consumers, kShape.blocks, kShape.columns, kShape.depth>{});
    with_config<kShapes, kIndex + 1>(shape, function);
  }
}

}  // namespace convprim::wgmma_gathered
