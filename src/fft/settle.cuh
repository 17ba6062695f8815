// What a GPU thread does about a result that is below its plane's level. noise.h has the reasons.
//
// One thread adds terms far more slowly than the direct kernels do, so it looks at only some of them. If those neither
// prove the result nor are the whole sum, it marks the output for them (plain/repair.h).
#pragma once
#include "fft/view.h"

namespace convprim::fft {

// How many terms a suspect may cost. Ordinary data has lone suspects, and where it is sparse they need a long look. A
// crowd of them is most likely beyond proof. At the edge of silence a window's few terms may lie anywhere in it.
constexpr int kShortLook = 64, kLongLook = 1024, kEdgeLook = 1 << 16;
constexpr int kLeastCrowd = 4;

// Keeps the middle of each index, where windows are least often empty. It returns whether any term is gone.
DEVICE bool cut_terms(const PlainSum& plain, Terms& terms, int most) {
  bool is_cut = false;
#pragma unroll
  for (int i = 0; i < kSumIndices; ++i) {
    const int kept = int(min(terms.counts[i], int64_t(most)));
    const int64_t skipped = (terms.counts[i] - kept) / 2;
    is_cut = is_cut || kept < terms.counts[i];
    terms.signal += skipped * plain.indices[i].signal_step;
    terms.weights += skipped * plain.indices[i].weight_step;
    terms.counts[i] = kept;
    most /= max(kept, 1);
  }
  return is_cut && !terms.is_empty();
}

// Turns the transform's result into the output's sum, or marks the output and returns false.
template <class Real>
DEVICE bool settle(const Destination<Real>& destination, int64_t offset, Real level, int look, Real& result) {
  int64_t at[kRank];
  destination.plain.locate(offset, at);
  if (look > 0 && isfinite(level)) {
    Terms terms = destination.plain.terms_of(at);
    const bool is_cut = cut_terms(destination.plain, terms, look);
    const PlainResult sum = destination.add(terms, level);
    result = sum.is_whole ? Real(sum.value) : result * destination.inverse_gain;
    if (!sum.is_whole || !is_cut) return true;
  }
  destination.marks.set(at);
  return false;
}

}  // namespace convprim::fft
