// Finds the outputs whose rounding noise may be large beside S, the sum of |x| |w| over their own terms.
//
// F(2, 3) reads nothing outside an output's window. But m1 and m2 multiply its inputs by taps that they do not meet,
// and those products cancel only up to rounding. That noise grows with their sums, whose size is |m1| + |m2|. If
// those sums cancel too, their terms' noise remains, and goes with the inputs' loudness times the filter's mean |w|.
// An output stands if S reaches its level, which is a share of each of the two. That is an estimate and no proof.
//
// Both |y| and a sum of some of the terms are lower bounds on S. An output's margin starts as |y| less the level, and
// is negative by chance for about one in a hundred. A warp adds samples of the terms to all its margins until none is
// negative. One sample mostly does that. Dead channels and sparse data take more, and only those warps pay for them.
// It goes on to the whole of S if need be, since even one marked output costs the latency of a direct kernel.
#pragma once
#include "fft/wgmma_winograd/stash.cuh"
#include "gpu/sm80/ramp.cuh"
#include "gpu/strided.cuh"

namespace convprim::fft::wgmma_winograd {

// The noise is about 2^-18 of sums that do not cancel, which leaves a factor of four to the promised 2^-8 S.
constexpr float kSizeShare = 0x1p-8F;
// Errors of either sign add up more slowly than the loudness does.
constexpr float kLoudnessShare = 0x1p-10F;

// What one thread owns of a tile.
struct Place {
  Square square;
  int filter_tile;
  unsigned lane;
};

// A thread's share of a sample, for mma.sync: its four outputs' inputs in four channels, and the filters' |w|.
template <int kFilters>
struct SampleOperands {
  // Whether there are registers to load the first sample while the outputs are still being added up.
  static constexpr bool kLoadsAhead = kFilters <= 64;

  float inputs[2][2][4];  // by the square's column, its row, and the channel, of which every other is in the same step
  uint2 weights[kFilters / 8];

  // The tile has just read these inputs, so they come from L2.
  DEVICE void load(const Arguments& arguments, const Place& place, int turn) {
    const Geometry& g = arguments.geometry;
    const int index = g.filter.sample_index(turn);
    const Sample sample = g.filter.sample(index);
    const int top = place.square.row + sample.row - g.tiling.pad_top;
    const int left = place.square.column + sample.column - g.tiling.pad_left;
    const auto row_stride = int(g.input.strides[kH]);
    const float* const corner =
        arguments.input + (place.square.image * int(g.input.strides[kN]) + left) + int64_t(top) * row_stride;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i / 4, channel = sample.steps[i % 2] * kStepChannels + int(place.lane % 4 * 2) + i / 2 % 2;
      const float* const from = strided(corner + row * row_stride, channel, uint32_t(g.input.strides[kC]));
      const bool has_row = unsigned(top + row) < unsigned(g.input.dims[kH]) && channel < g.filter.channels;
#pragma unroll
      for (int column = 0; column < 2; ++column)
        inputs[column][row][i % 4] = has_row && unsigned(left + column) < unsigned(g.input.dims[kW]) ? from[column] : 0;
    }
    const auto* words =
        reinterpret_cast<const uint2*>(arguments.packed + g.filter.sample_offset(place.filter_tile, index)) +
        place.lane;
#pragma unroll
    for (int group = 0; group < kFilters / 8; ++group) weights[group] = words[32 * group];
  }

  DEVICE void add_to(Outputs<kFilters>& margins) const {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      uint32_t sizes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const pair = &inputs[column][i % 2][i / 2 * 2];
        sizes[i] = bfloat16_pair(fabsf(pair[0]), fabsf(pair[1]));
      }
#pragma unroll
      for (int group = 0; group < kFilters / 8; ++group)
        mma<Bfloat16>(reinterpret_cast<float(&)[4]>(margins[column][4 * group]), sizes, weights[group].x,
                      weights[group].y);
    }
  }
};

DEVICE float sum_over_square(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// Adds the loudness's share of the level to the sizes. A lane adds up the mean |w| of one filter in 32, and the others
// take it from there.
template <int kFilters>
DEVICE void add_loudness(const Arguments& arguments, const Place& place, const Loudness& loudness,
                         Totals<kFilters>& totals) {
  constexpr int kLoads = ceil_div(kFilters, 32);
  constexpr float kAsSize = kLoudnessShare / kSizeShare * kSplitGain;
  const PackedFilter& filter = arguments.geometry.filter;
  const auto* shares =
      reinterpret_cast<const float*>(arguments.packed + filter.means_offset(place.filter_tile)) + place.lane;
  float means[kLoads] = {};
#pragma unroll 4
  for (int pair = 0; pair < filter.step_pairs.value; ++pair)
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (32 * i + place.lane < kFilters) means[i] += shares[pair * kFilters + 32 * i];
  const float upper = kAsSize * sum_over_square(loudness.top + loudness.middle);
  const float lower = kAsSize * sum_over_square(loudness.middle + loudness.bottom);
#pragma unroll
  for (int i = 0; i < kFilters / 4; ++i) {
    const int index = i / 2 * 4 + i % 2, first = filter_of(index);
    const float mean = __shfl_sync(~0U, means[first / 32], first % 32 + int(place.lane % 4 * 2));
    totals.sizes[index] += upper * mean;
    totals.sizes[index + 2] += lower * mean;
  }
}

// The least margin by `lesser`, in four chains.
template <int kCount, class Lesser>
DEVICE float least_of(const float (&margins)[2][kCount], Lesser lesser) {
  float least[4] = {};
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) least[i % 4] = lesser(least[i % 4], margins[i % 2][i / 2]);
  return lesser(lesser(least[0], least[1]), lesser(least[2], least[3]));
}

// Takes the gain off the outputs, and makes NaN of those that are to be marked. Returns whether there are any of those.
template <int kFilters>
DEVICE bool guard(const Arguments& arguments, const Place& place, SampleOperands<kFilters>& operands,
                  Totals<kFilters>& totals) {
  Outputs<kFilters>& outputs = totals.outputs;
  Outputs<kFilters> margins;
#pragma unroll
  for (int i = 0; i < kFilters; ++i) {
    const float output = outputs[i % 2][i / 2] *= kSplitLoss;
    const float margin = fmaf(totals.sizes[i / 2], -kSizeShare * kSplitLoss, fabsf(output));
    margins[i % 2][i / 2] = fmaf(output, 0, margin);  // NaN if the output is not finite
  }
#pragma unroll 1
  for (int turn = 0; turn < arguments.geometry.filter.samples; ++turn) {
    if (turn > 0 || !operands.kLoadsAhead) operands.load(arguments, place, turn);
    operands.add_to(margins);
    if (__all_sync(~0U, least_of(margins, [](float a, float b) { return smaller(a, b); }) >= 0)) return false;
    // No sample helps a NaN, and fminf passes over it.
    if (__all_sync(~0U, least_of(margins, [](float a, float b) { return fminf(a, b); }) >= 0)) break;
  }
  bool has_marks = false;
#pragma unroll
  for (int i = 0; i < kFilters; ++i) {
    if (margins[i % 2][i / 2] >= 0) continue;
    outputs[i % 2][i / 2] = NAN;
    has_marks = true;
  }
  return has_marks;
}

}  // namespace convprim::fft::wgmma_winograd
