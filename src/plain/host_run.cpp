#include "plain/host_run.h"

#include <algorithm>

namespace convprim {
namespace {

// Sums in the accumulator's type, which move into doubles before they grow long.
template <class T, class Real = Accumulator<T>>
class RunSums {
 public:
  // Adds a term to the outputs from `first` up to `end`, of which the first reads `signal`.
  void add(int first, int end, const T* signal, int64_t step, Real weight) {
    constexpr int kRecentTerms = 64;
    Real* to = recent_ + first;
    if (step == 1) {
      for (int i = 0; i < end - first; ++i) to[i] += Real(signal[i]) * weight;
    } else {
      for (int i = 0; i < end - first; ++i) to[i] += Real(signal[i * step]) * weight;
    }
    if (++terms_ % kRecentTerms == 0) carry();
  }

  const double* totals() {
    carry();
    return totals_;
  }

 private:
  void carry() {
    for (int i = 0; i < kLongestRun; ++i) totals_[i] += std::exchange(recent_[i], 0);
  }

  Real recent_[kLongestRun] = {};
  double totals_[kLongestRun] = {};
  int64_t terms_ = 0;
};

// `at` is the first output.
template <class T>
void add_run_of(const PlainSum& plain, const int64_t (&at)[kRank], int64_t step, int count, double* sums) {
  // The outputs share their terms along all indices but W, which are moved to the front.
  SumIndex indices[kSumIndices];
  std::copy_n(plain.indices, kSumIndices, indices);
  std::stable_partition(indices, indices + kSumIndices, [](const SumIndex& index) { return index.dim != kW; });
  const auto& [a, b, c, row] = indices;
  Terms terms = plain.first_terms(at);
  for (int i = 0; i < kSumIndices - 1; ++i) terms.counts[i] = PlainSum::span(indices[i], at[indices[i].dim], terms);

  const WideDivisor advance(step * std::abs(row.output_step));
  const int64_t signal_step = advance.value / row.spacing.value * row.signal_stride;
  RunSums<T> run;
  for (int64_t tap = 0; tap < row.weights; ++tap) {
    const int64_t start = at[kW] * row.output_step + row.shift + tap * row.step.value;
    const int64_t first = PlainSum::steps_within(-start, advance);
    const int64_t end = std::min<int64_t>(PlainSum::steps_within(row.limit - start, advance), count);
    int64_t position = start + first * advance.value;
    if (first >= end || row.spacing.peel(position) != 0) continue;
    const T* signal = static_cast<const T*>(plain.signal) + (terms.signal + position * row.signal_stride);
    const T* weights = static_cast<const T*>(plain.weights) + (terms.weights + tap * row.weight_stride);
    for (int64_t k = 0; k < terms.counts[2]; ++k)
      for (int64_t j = 0; j < terms.counts[1]; ++j)
        for (int64_t i = 0; i < terms.counts[0]; ++i)
          run.add(int(first), int(end), signal + (i * a.signal_step + j * b.signal_step + k * c.signal_step),
                  signal_step, Accumulator<T>(weights[i * a.weight_step + j * b.weight_step + k * c.weight_step]));
  }
  std::copy_n(run.totals(), count, sums);
}

}  // namespace

void add_run(cpu::InstructionSet set, const PlainSum& plain, int64_t offset, int64_t step, int count, double* sums) {
  int64_t at[kRank];
  plain.locate(offset, at);
  with_type(plain.type, [&](auto element) {
    cpu::with_vectors(set, [&](auto /*set*/) { add_run_of<decltype(element)>(plain, at, step, count, sums); });
  });
}

}  // namespace convprim
