// One output of any pass by the sum that defines it, on either device.
//
// Fast kernels multiply values from outside an output's window by zeros, or transform whole tiles. A NaN, an infinity
// or a far larger value out there spoils the output, so they take each sum that looks suspect from here instead. That
// happens before the epilogue, which is why it works when the residual is the output itself.
#pragma once
#include "core/call.h"
#include "transform/walk.h"

#ifdef __CUDA_ARCH__
#define PLAIN_PRAGMA(text) _Pragma(#text)
#else
#define PLAIN_PRAGMA(text)
#endif

namespace convprim {

// The indices of a sum's terms: one along each spatial axis, and one over channels or, in backward-filter, images.
constexpr int kSumIndices = 4;

// The "signal" is the operand that windows slide over, and the "weights" are the other: w, or dy in backward-filter.
// For an output with the coordinate a along `dim`, weight j meets the signal at (a * output_step + shift + j * step)
// divided by `spacing`, if that is a whole number inside the signal. Every period-th weight gives a whole number.
struct SumIndex {
  int dim = kN;
  int64_t output_step = 0, shift = 0;
  WideDivisor step, spacing, period;
  int64_t weights = 1, limit = 1;  // the second bounds the numerator
  int64_t signal_stride = 0, weight_stride = 0;
  int64_t signal_step = 0, weight_step = 0;  // from one term to the next
};

// Where an output's terms lie, as offsets of the first and a count along each index.
struct Terms {
  int64_t signal = 0, weights = 0;
  int64_t counts[kSumIndices] = {};

  HOST_DEVICE bool is_empty() const { return counts[0] == 0 || counts[1] == 0 || counts[2] == 0 || counts[3] == 0; }
};

struct PlainResult {
  double value = 0;
  bool is_whole = true;  // or else it stopped early, and the value means nothing
};

class PlainSum {
 public:
  PlainSum() = default;
  explicit PlainSum(const Problem& problem);
  // A copy that reads these tensors.
  PlainSum on(const Buffers& buffers) const;

  // A kernel that needs no mending is given an empty one.
  HOST_DEVICE explicit operator bool() const { return signal != nullptr; }

  // The terms of the output's element at `offset`. There are none if no element lies there.
  HOST_DEVICE Terms terms_at(int64_t offset) const {
    int64_t at[kRank];
    return locate(offset, at) ? terms_of(at) : Terms{};
  }

  HOST_DEVICE bool contains(const int64_t (&at)[kRank]) const {
    bool inside = true;
    for (const OutputAxis& axis : axes_) inside = inside && at[axis.dim] <= axis.last;
    return inside;
  }

  // Coordinates count from the lowest address, which matters only in a flipped dw.
  HOST_DEVICE Terms terms_of(const int64_t (&at)[kRank]) const {
    Terms terms = first_terms(at);
    PLAIN_PRAGMA(unroll)
    for (int i = 0; i < kSumIndices; ++i) terms.counts[i] = span(indices[i], at[indices[i].dim], terms);
    return terms;
  }

  // Whether a few terms of the output at `offset` are already above `size` in |x| |w|. They come from the ends, the
  // quarters and the middle of the innermost index, where the large taps of most filters are. Types lists what the
  // problem's type may be. A whole block may wait while a GPU fetches this code, so its loops stay rolled.
  template <class... Types, class Real>
  HOST_DEVICE bool sample_exceeds(int64_t offset, Real size) const {
    constexpr int kSamples = 8;
    int64_t at[kRank], count = 0;
    if (!locate(offset, at)) return false;
    Terms terms = first_terms(at);
    PLAIN_PRAGMA(unroll 1)
    for (int i = kSumIndices - 1; i >= 0; --i) {
      count = span(indices[i], at[indices[i].dim], terms);
      if (count < (i > 0 ? 1 : kSamples)) return false;
      terms.signal += (i > 0 ? count / 2 : 0) * indices[i].signal_step;
      terms.weights += (i > 0 ? count / 2 : 0) * indices[i].weight_step;
    }
    Real total = 0;
    auto add_as = [&](auto element) {
      using T = decltype(element);
      if (type != kDataType<T>) return;
      const Line<T> line = line_of<T>(terms, 0, 0, 0);
      PLAIN_PRAGMA(unroll)
      for (int sample = 0; sample < kSamples; ++sample)
        total += std::abs(line.product((sample + 1) / 2 * count / (kSamples / 2) - sample % 2));
    };
    (add_as(Types{}), ...);
    return total > size;
  }

  // Adds the terms, or every `lanes`th along the innermost index. Stops once their sizes add up to more than `enough`.
  template <class T>
  HOST_DEVICE PlainResult add(const Terms& terms, Accumulator<T> enough = INFINITY, int lane = 0, int lanes = 1) const {
    using Real = Accumulator<T>;
    constexpr int kRunTerms = 32;  // that are summed in Real
    if (terms.is_empty()) return {};
    double sum = 0;
    Real size = 0;
    PLAIN_PRAGMA(unroll 1)
    for (int64_t i = 0; i < terms.counts[3]; ++i) {
      PLAIN_PRAGMA(unroll 1)
      for (int64_t j = 0; j < terms.counts[2]; ++j) {
        PLAIN_PRAGMA(unroll 1)
        for (int64_t k = 0; k < terms.counts[1]; ++k) {
          Line<T> line = line_of<T>(terms, k, j, i).every(lanes, lane);
          PLAIN_PRAGMA(unroll 1)
          for (int64_t left = ceil_div(terms.counts[0] + lanes - lane, lanes) - 1; left > 0; left -= kRunTerms) {
            const int count = left < kRunTerms ? int(left) : kRunTerms;
            Real run = 0;
            PLAIN_PRAGMA(unroll 4)
            for (int term = 0; term < count; ++term) {
              const Real product = line.next();
              run += product;
              size += std::abs(product);
            }
            sum += run;
            if (std::isnan(sum)) return {sum};
            if (size > enough) return {0, false};
          }
        }
      }
    }
    return {sum};
  }

  // The steps of terms_at().
  HOST_DEVICE bool locate(int64_t offset, int64_t (&at)[kRank]) const {
    offset -= lowest_offset_;
    if (offset < 0) return false;
    PLAIN_PRAGMA(unroll 1)
    for (int level = 0; level < kRank; ++level) {
      const OutputAxis& axis = axes_[level];
      int64_t steps = offset;
      axis.stride.peel(steps);
      at[axis.dim] = steps < axis.last ? steps : axis.last;
      offset -= at[axis.dim] * axis.stride.value;
      // Where axes interleave, an outer one may have taken a step that belongs to those inside it.
      if (level < kRank - 1 || offset == 0) continue;
      for (; at[axes_[level].dim] == 0 || offset + axes_[level].stride.value > axes_[level].inner_span; --level) {
        if (level == 0) return false;
        offset += at[axes_[level].dim] * axes_[level].stride.value;
      }
      --at[axes_[level].dim];
      offset += axes_[level].stride.value;
    }
    return true;
  }

  HOST_DEVICE Terms first_terms(const int64_t (&at)[kRank]) const {
    int64_t group = at[channel_dim_];
    const int64_t member = group_outputs_.peel(group);
    int64_t merged_group = group;
    const int64_t block = merged_groups_.peel(merged_group);
    return {
        at[kN + kC - channel_dim_] * signal_other_stride_ + group * signal_group_stride_,
        weight_origin_ + group * weight_group_stride_ + member * weight_member_stride_ + block * weight_block_stride_};
  }

  // How many terms an output has along an index. Moves the offsets to the first.
  HOST_DEVICE static int64_t span(const SumIndex& index, int64_t coordinate, Terms& terms) {
    const int64_t start = coordinate * index.output_step + index.shift;
    const int64_t inside = steps_within(index.limit - start, index.step);
    const int64_t end = inside < index.weights ? inside : index.weights;
    int64_t first = steps_within(-start, index.step), position = start + first * index.step.value;
    int64_t count = end - first;
    if (index.spacing.value > 1) {
      PLAIN_PRAGMA(unroll 1)
      for (int64_t tries = index.period.value; index.spacing.peel(position) != 0; --tries) {
        if (tries == 1) return 0;
        position = start + ++first * index.step.value;
      }
      count = steps_within(end - first, index.period);
    }
    if (count <= 0) return 0;
    terms.signal += position * index.signal_stride;
    terms.weights += first * index.weight_stride;
    return count;
  }

  // How many of 0, step, 2 step and so on lie below `distance`.
  HOST_DEVICE static int64_t steps_within(int64_t distance, const WideDivisor& step) {
    if (distance <= 0) return 0;
    if (step.value == 1) return distance;
    distance += step.value - 1;
    step.peel(distance);
    return distance;
  }

  Pass pass = Pass::kForward;
  DataType type = DataType::kFloat;
  SumIndex indices[kSumIndices];  // the innermost first
  const void *signal = nullptr, *weights = nullptr;

 private:
  // The terms along the innermost index.
  template <class T, class Real = Accumulator<T>>
  struct Line {
    const T *signal, *weights;
    int64_t signal_step, weight_step;

    HOST_DEVICE Real product(int64_t term) const {
      return Real(signal[term * signal_step]) * Real(weights[term * weight_step]);
    }
    HOST_DEVICE Real next() {
      const Real first = product(0);
      signal += signal_step;
      weights += weight_step;
      return first;
    }
    HOST_DEVICE Line every(int count, int first) const {
      return {signal + first * signal_step, weights + first * weight_step, count * signal_step, count * weight_step};
    }
  };

  template <class T>
  HOST_DEVICE Line<T> line_of(const Terms& terms, int64_t first, int64_t second, int64_t third) const {
    const auto& [inner, a, b, c] = indices;
    return {static_cast<const T*>(signal) +
                (terms.signal + first * a.signal_step + second * b.signal_step + third * c.signal_step),
            static_cast<const T*>(weights) +
                (terms.weights + first * a.weight_step + second * b.weight_step + third * c.weight_step),
            inner.signal_step, inner.weight_step};
  }

  struct OutputAxis {
    int dim = kN;
    WideDivisor stride;
    int64_t last = 0, inner_span = 0;  // the largest coordinate, and the largest offset of the axes after this one
  };

  OutputAxis axes_[kRank];  // by falling stride
  int64_t lowest_offset_ = 0;
  // The output's axis that is divided into groups. Its other one of kN and kC selects a part of the signal.
  int channel_dim_ = kC;
  WideDivisor group_outputs_, merged_groups_;
  int64_t signal_other_stride_ = 0, signal_group_stride_ = 0;
  int64_t weight_origin_ = 0, weight_group_stride_ = 0, weight_member_stride_ = 0, weight_block_stride_ = 0;
};

}  // namespace convprim
