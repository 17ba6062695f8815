// The main loop. A thread's two rows of wgmma's operand A are the two rows of its square. In each step it reads four
// input rows of two channels, and transforms them in registers. Each row of the filter then meets two of them.
#pragma once
#include "fft/wgmma_winograd/kernel.h"
#include "gpu/sm80/split_float.cuh"
#include "gpu/sm90/pipeline.cuh"
#include "gpu/sm90/wgmma.cuh"

namespace convprim {
#define CONVPRIM_SUMS_88(F) CONVPRIM_SUMS_80(F) F(40) F(41) F(42) F(43)
CONVPRIM_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
}  // namespace convprim

namespace convprim::fft::wgmma_winograd {

// Sum 4 j + 2 r + f of each point belongs to row r of the square, and to filter 8 j + 2 (lane % 4) + f of the tile.
template <int kFilters>
using Sums = float[kPoints][kFilters / 2];
// The filter counts from the thread's first.
DEVICE int filter_of(int index) { return index / 4 * 8 + index % 2; }
DEVICE int row_of(int index) { return index / 2 % 2; }

// kSplitGain, once for each row of the filter. An input row is in other registers of operand A for each of its two
// uses. If the assembler knew the gains to be equal, it would keep the split values for the second, and spill.
struct Gains {
  float of_row[kTaps] = {kSplitGain, kSplitGain, kSplitGain};
};

// Where a thread's inputs lie in the first slot of the patches, and which of its columns are inside the image.
struct Window {
  uint32_t pairs[2];  // of rows: the address of the middle columns, in the thread's first channel
  bool has_left, has_middle, has_right;
};

// One input row of the thread's two channels: four columns, which become four points.
using Row = float[2][kPoints];

DEVICE void read_row(const Geometry& g, const Window& window, int slot, int index, Row& row) {
#pragma unroll
  for (int channel = 0; channel < 2; ++channel) {
    const int offset = slot * g.patch_bytes + index % 2 * g.tiling.row_bytes + channel * 4 * g.tiling.channel_bytes();
    const uint32_t at = window.pairs[index / 2] + offset;
    const float2 middle = window.has_middle ? *in_shared<float2>(at) : float2{};
    row[channel][0] = window.has_left ? *in_shared<float>(at - 4) : 0;
    row[channel][1] = middle.x;
    row[channel][2] = middle.y;
    row[channel][3] = window.has_right ? *in_shared<float>(at + 8) : 0;
  }
}

// For the guard: sums of |d1| + |d2| over a thread's channels. Both rows of a square read the two middle input rows.
struct Loudness {
  float top = 0, middle = 0, bottom = 0;
};

DEVICE void transform_row(Row& row, float& loudness) {
#pragma unroll
  for (auto& line : row) {
    const float first = line[1], second = line[2];
    loudness += fabsf(first) + fabsf(second);
    line[0] -= second;
    line[1] = first + second;
    line[2] = second - first;
    line[3] = first - line[3];
  }
}

// Splits kCount points of two rows, and starts their products with a stage.
template <int kFilters, int kCount>
DEVICE void multiply_points(Sums<kFilters>& sums, const Row& upper, const Row& lower, float gain, uint64_t stage,
                            int first) {
  uint32_t heads[kCount][4], corrections[kCount][4];
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const SplitWords split = split_a((i % 2 == 0 ? upper : lower)[i / 2 % 2][first + i / 4], gain);
    heads[i / 4][i % 4] = split.head;
    corrections[i / 4][i % 4] = split.correction;
    // This keeps the arithmetic ahead of the fence.
    asm volatile("" : "+r"(heads[i / 4][i % 4]), "+r"(corrections[i / 4][i % 4]));
  }
  auto operand = [&](int bytes, int point) { return moved_operand(stage, (bytes + point * kPointBytes) / 16); };
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kCount; ++i) wgmma<float>(sums[first + i], heads[i], operand(0, first + i), true);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    wgmma<Bfloat16>(sums[first + i], corrections[i], operand(stage_bytes(kFilters) / 2, first + i), true);
  wgmma_commit();
}

// Sums the points over so many steps. One batch of operands is split while the tensor cores read the batch before.
template <int kFilters>
DEVICE void sum_points(Sums<kFilters>& sums, Loudness& loudness, const Geometry& g, const Gains& gains,
                       const Window& window, uint32_t stages, Ring& filter_ring, Ring& patch_ring, int steps) {
  constexpr int kBatch = kPoints / 2;             // so that two batches take turns in the registers
  constexpr int kAhead = kFilters <= 80 ? 1 : 0;  // rows that are read before they are needed, if there are registers
#pragma unroll
  for (int i = 0; i < kPoints * kFilters / 2; ++i) sums[i % kPoints][i / kPoints] = 0;
  pin_sums(sums);
  int previous_slot = -1;
#pragma unroll 1
  do {
    Row rows[kTaps + 1];
    patch_ring.wait_full();
    read_row(g, window, patch_ring.slot, 0, rows[0]);
    if (kAhead > 0) read_row(g, window, patch_ring.slot, 1, rows[1]);
    transform_row(rows[0], loudness.top);
#pragma unroll
    for (int row = 0; row < kTaps; ++row) {
      filter_ring.wait_full();
      const uint64_t stage = shared_operand(stages + filter_ring.slot * stage_bytes(kFilters));
      if (const int next = row + 1 + kAhead; next <= kTaps) read_row(g, window, patch_ring.slot, next, rows[next]);
      transform_row(rows[row + 1], row + 1 < kTaps ? loudness.middle : loudness.bottom);
#pragma unroll
      for (int first = 0; first < kPoints; first += kBatch) {
        multiply_points<kFilters, kBatch>(sums, rows[row], rows[row + 1], gains.of_row[row], stage, first);
        wgmma_wait<1>();
        if (first == 0 && previous_slot >= 0) filter_ring.release(previous_slot);
      }
      previous_slot = filter_ring.slot;
      filter_ring.next();
    }
    patch_ring.release(patch_ring.slot);
    patch_ring.next();
  } while (--steps > 0);
  wgmma_wait<0>();
  pin_sums(sums);
  filter_ring.release(previous_slot);
}

}  // namespace convprim::fft::wgmma_winograd
