#include "fft/chunks.h"

namespace convprim::fft {

bool shrink(const Extent& whole, Extent& chunk, Pass pass) {
  // Groups share nothing, and tiles share only the filter's spectrum, so cutting either repeats no transform. Fewer
  // tiles than this would leave the product too thin.
  constexpr int64_t kEnoughTiles = 128;
  int64_t Extent::*index = pass == Pass::kBackwardFilter ? &Extent::k : &Extent::m;
  if (chunk.groups > 1) {
    index = &Extent::groups;
  } else if (chunk.*index <= kEnoughTiles) {
    for (int64_t Extent::*other : {&Extent::n, &Extent::m, &Extent::k})
      if (chunk.*other > chunk.*index) index = other;
  }
  if (chunk.*index == 1) return false;
  const int64_t parts = ceil_div(whole.*index, chunk.*index);
  const int64_t even = std::min(ceil_div(whole.*index, parts + ceil_div(parts, 3)), chunk.*index - 1);
  // Whole tiles of the product, or else whole vectors, if that is still smaller.
  for (const int64_t multiple : {64, 16, 1}) {
    if (round_up(even, multiple) >= chunk.*index) continue;
    chunk.*index = round_up(even, multiple);
    break;
  }
  return true;
}

ChunkCounts::ChunkCounts(const Extent& whole, const Extent& chunk) {
  const auto groups = double(ceil_div(whole.groups, chunk.groups)), m = double(ceil_div(whole.m, chunk.m)),
             n = double(ceil_div(whole.n, chunk.n)), k = double(ceil_div(whole.k, chunk.k));
  mean = {ceil_div(whole.groups, int64_t(groups)), ceil_div(whole.m, int64_t(m)), ceil_div(whole.n, int64_t(n)),
          ceil_div(whole.k, int64_t(k))};
  signal_repeats = m * k > 1 ? n : 1;
  kernel_repeats = k > 1 ? m : 1;
  results = groups * m * n;
  products = results * k;
  signals = groups * m * k * signal_repeats;
  kernels = groups * n * k * kernel_repeats;
}

void keep_best(std::vector<Choice>& choices, size_t limit) {
  constexpr double kAbsurdBytes = 16e9;
  auto is_absurd = [](const Choice& choice) { return choice.least_workspace > kAbsurdBytes; };
  choices.erase(std::remove_if(choices.begin(), choices.end(), is_absurd), choices.end());
  double least = kAbsurdBytes;
  for (const Choice& choice : choices) least = std::min(least, choice.least_workspace);
  auto is_too_large = [&](const Choice& choice) { return choice.workspace > std::max(double(limit), least); };
  choices.erase(std::remove_if(choices.begin(), choices.end(), is_too_large), choices.end());
  std::sort(choices.begin(), choices.end(),
            [](const Choice& a, const Choice& b) { return a.microseconds < b.microseconds; });
  if (!choices.empty()) choices.resize(1);
  for (Choice& choice : choices) choice.least_workspace = least;
}

}  // namespace convprim::fft
