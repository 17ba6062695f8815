// What a norm needs of each row of a tile: its statistics, or the two sums of its gradient. A row lies in the four
// lanes of a quad. Lane i loads the terms of the quad's row i, where it has four rows at most.
#pragma once
#include "implicit_gemm/wgmma_shared/chunk.cuh"

namespace convprim::wgmma_shared {

DEVICE int lanes_channel(const AnyStaging& staging, int block) {
  return staging.first_row + block * kBlock + int(threadIdx.x % 2) * 8 + own_row();
}

// The sums of a and of a * b in a thread's two rows of one block.
struct RowSums {
  float first[2] = {}, second[2] = {};

  DEVICE void add(const Values& a, const Values& b) {
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      first[half_of(i)] += a.at[i];
      second[half_of(i)] += a.at[i] * b.at[i];
    }
  }

  // Writes finish(the row's two sums), from the lanes that hold this block's rows.
  template <class Finish>
  DEVICE void write(const AnyStaging& staging, int block, const Partials& partials, int part, Finish finish) const {
    // The first exchange leaves each lane with one row.
    const bool odd = threadIdx.x % 2 != 0;
    auto total = [&](const float(&sums)[2]) {
      const float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(~0U, odd ? sums[0] : sums[1], 1);
      return sum + __shfl_xor_sync(~0U, sum, 2);
    };
    const float2 pair = finish(total(first), total(second));
    const int channel = lanes_channel(staging, block);
    if (int(threadIdx.x % 4 / 2) == block % 2 && channel < staging.end_row)
      partials.pairs[int64_t(part) * partials.channels + channel] = pair;
  }
};

// The mean and the sum of squared deviations, from the distances to a row's first value. That is near enough to the
// mean that little cancels, however far both are from zero.
struct RowStatistics {
  RowSums sums;
  float origins[2] = {};

  DEVICE void add(Values values, bool is_first, bool masks, const int* columns) {
    if (__builtin_expect(is_first, 0)) {
      origins[0] = __shfl_sync(~0U, values.at[0], 0, 4);
      origins[1] = __shfl_sync(~0U, values.at[2], 0, 4);
    }
    values.update([&](float value, int i) { return value - origins[half_of(i)]; });
    if (__builtin_expect(masks, 0)) values.mask(columns);
    sums.add(values, values);
  }

  DEVICE void write(const AnyStaging& staging, int block, const Partials& partials, int part, float count) const {
    sums.write(staging, block, partials, part, [&](float sum, float squares) {
      const float step = __fdividef(sum, count), spread = squares - sum * step;
      return float2{(threadIdx.x % 2 != 0 ? origins[1] : origins[0]) + step, spread < 0 ? 0 : spread};
    });
    if (staging.first_row + block == 0 && threadIdx.x % 128 == 0) partials.counts[part] = count;
  }
};

// How many of a tile's columns exist.
DEVICE int count_columns(const int* columns, int pixels) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < pixels; first += 32)
    count += __popc(__ballot_sync(~0U, columns[first + threadIdx.x % 32] != kNoOffset));
  return count;
}

// A norm's terms for this lane's row. They load during the main loop, and nothing waits for them before it ends.
class NormTerms {
 public:
  struct Row {
    float mean, slope, bias;
  };

  NormTerms() = default;
  DEVICE NormTerms(const Tail& tail, const AnyStaging& staging, int image) {
    const int channel = min(lanes_channel(staging, int(threadIdx.x % 4 / 2)), staging.end_row - 1);
    const int set = tail.norm.set_of(image, channel);
    mean_ = static_cast<const float*>(tail.norm.arrays.mean)[set];
    variance_ = static_cast<const float*>(tail.norm.arrays.variance)[set];
    auto load = [&](const void* array) -> uint32_t {
      if (array == nullptr) return 0;
      return tail.norm.parameters_are_float ? static_cast<const uint32_t*>(array)[channel]
                                            : static_cast<const uint16_t*>(array)[channel];
    };
    weight_ = load(tail.norm.arrays.weight);
    bias_ = load(tail.norm.arrays.bias);
  }

  DEVICE float inverse_deviation(const Tail& tail) const { return rsqrtf(variance_ + tail.norm.epsilon); }

  // Of the quad's row `index`.
  template <class T>
  DEVICE Row row(const Tail& tail, int index) const {
    auto value = [&](uint32_t word) {
      return tail.norm.parameters_are_float ? __uint_as_float(word) : widen<T>(word).x;
    };
    const float slope = inverse_deviation(tail) * (tail.norm.arrays.weight != nullptr ? value(weight_) : 1);
    return {__shfl_sync(~0U, mean_, index, 4), __shfl_sync(~0U, slope, index, 4),
            __shfl_sync(~0U, value(bias_), index, 4)};
  }

 private:
  float mean_ = 0, variance_ = 1;
  uint32_t weight_ = 0, bias_ = 0;
};

}  // namespace convprim::wgmma_shared
