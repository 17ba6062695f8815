// The outputs of a run read overlapping stretches of the signal's rows. Each stretch is copied once into a line of the
// accumulator's type, with zeros for its padding, and its taps then slide over that with the sums in registers.
#include "plain/host_run.h"

#include <algorithm>
#include <numeric>

namespace convprim {
namespace {

constexpr int kMostTaps = 64;  // of a line, and of a sum before it moves into doubles
constexpr int kLongestLine = 4 * kLongestRun;
constexpr int kLineNanoseconds = 30;  // to copy one. A tap takes about 1.

// Taps that read one line: output i meets the tap m at i + m * shift.
struct Taps {
  int count;
  int64_t shift, weight_step;
};

template <class V, class Real = cpu::Element<V>>
class RunSums {
 public:
  explicit RunSums(int outputs) : outputs_(outputs) {}

  template <class T>
  void add(const Real* line, const T* weights, const Taps& taps) {
    constexpr int kLanes = cpu::kLanes<V>;
    int first = 0;
    if constexpr (8 * kLanes <= kLongestRun)
      for (; outputs_ - first > 4 * kLanes; first += 8 * kLanes) add_vectors<8>(first, line, weights, taps);
    if (first < outputs_) add_vectors<4>(first, line, weights, taps);
    terms_ += taps.count;
    if (terms_ >= kMostTaps) carry();
  }

  const double* totals() {
    carry();
    return totals_;
  }

 private:
  template <int kVectors, class T>
  void add_vectors(int first, const Real* line, const T* weights, const Taps& taps) {
    constexpr int kLanes = cpu::kLanes<V>;
    V sums[kVectors] = {};
    for (int tap = 0; tap < taps.count; ++tap) {
      const auto weight = Real(weights[tap * taps.weight_step]);
      const Real* inputs = line + first + tap * taps.shift;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] += cpu::load<V>(inputs + i * kLanes) * weight;
    }
    Real* to = recent_ + first;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) cpu::store(to + i * kLanes, cpu::load<V>(to + i * kLanes) + sums[i]);
  }

  void carry() {
    for (int i = 0; i < kLongestRun; ++i) totals_[i] += std::exchange(recent_[i], 0);
    terms_ = 0;
  }

  Real recent_[kLongestRun] = {};
  double totals_[kLongestRun] = {};
  int outputs_, terms_ = 0;
};

// Gives whether it copied anything but zeros.
template <class T, class Real>
bool copy_line(const T* signal, int64_t step, int count, Real* line) {
  int is_audible = 0;
  for (int i = 0; i < count; ++i) {
    line[i] = Real(signal[i * step]);
    is_audible |= int(line[i] != 0);
  }
  return is_audible != 0;
}

template <class T, class V>
int64_t add_run_of(const PlainSum& plain, const OutputRun& run, double* sums) {
  int64_t at[kRank];
  plain.locate(run.offset, at);
  // The outputs share their terms along all indices but W, which are moved to the front.
  SumIndex indices[kSumIndices];
  std::copy_n(plain.indices, kSumIndices, indices);
  std::partition(indices, indices + kSumIndices, [](const SumIndex& index) { return index.dim != kW; });
  const auto& [a, b, c, row] = indices;
  Terms terms = plain.first_terms(at);
  for (int i = 0; i < kSumIndices - 1; ++i) terms.counts[i] = PlainSum::span(indices[i], at[indices[i].dim], terms);

  // Every period-th tap reads the same phase of the signal.
  const WideDivisor advance(run.step * std::abs(row.output_step));
  const int64_t common = std::gcd(advance.value, row.step.value);
  const int64_t period = advance.value / common, shift = row.step.value / common;
  const int64_t most_taps = std::min<int64_t>(kMostTaps, (kLongestLine - kLongestRun) / shift + 1);
  const int64_t signal_step = advance.value / row.spacing.value * row.signal_stride;
  RunSums<V> totals(run.count);
  int64_t nanoseconds = 0;
  for (int64_t phase = 0; phase < std::min(period, row.weights); ++phase)
    for (int64_t tap = phase; tap < row.weights; tap += most_taps * period) {
      const Taps taps{int(std::min(most_taps, ceil_div(row.weights - tap, period))), shift, period * row.weight_stride};
      const int64_t start = at[kW] * row.output_step + row.shift + tap * row.step.value;
      const int64_t first = PlainSum::steps_within(-start, advance);
      const int64_t end =
          std::min(PlainSum::steps_within(row.limit - start, advance), run.count + (taps.count - 1) * shift);
      int64_t position = start + first * advance.value;
      if (first >= end || row.spacing.peel(position) != 0) continue;
      const T* signal = static_cast<const T*>(plain.signal) + (terms.signal + position * row.signal_stride);
      const T* weights = static_cast<const T*>(plain.weights) + (terms.weights + tap * row.weight_stride);
      cpu::Element<V> line[kLongestLine] = {};
      for (int64_t k = 0; k < terms.counts[2]; ++k)
        for (int64_t j = 0; j < terms.counts[1]; ++j)
          for (int64_t i = 0; i < terms.counts[0]; ++i) {
            const T* from = signal + (i * a.signal_step + j * b.signal_step + k * c.signal_step);
            const bool is_audible = signal_step == 1 ? copy_line(from, 1, int(end - first), line + first)
                                                     : copy_line(from, signal_step, int(end - first), line + first);
            nanoseconds += kLineNanoseconds;
            if (!is_audible && run.has_finite_weights) continue;
            totals.add(line, weights + (i * a.weight_step + j * b.weight_step + k * c.weight_step), taps);
            nanoseconds += taps.count;
          }
    }
  std::copy_n(totals.totals(), run.count, sums);
  return nanoseconds;
}

}  // namespace

int64_t add_run(cpu::InstructionSet set, const PlainSum& plain, const OutputRun& run, double* sums) {
  int64_t nanoseconds = 0;
  with_type(plain.type, [&](auto element) {
    using T = decltype(element);
    cpu::with_vectors(set, [&](auto type) {
      nanoseconds = add_run_of<T, cpu::Vector<Accumulator<T>, decltype(type)>>(plain, run, sums);
    });
  });
  return nanoseconds;
}

}  // namespace convprim
