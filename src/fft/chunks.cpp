#include "fft/chunks.h"

namespace convprim::fft {

bool shrink(Extent& chunk, Pass pass) {
  // Groups share nothing, and tiles share only the filter's spectrum, so cutting either repeats no transform. Fewer
  // tiles than this would leave the product too thin.
  constexpr int64_t kEnoughTiles = 128, kAlignment = 16;
  int64_t* index = pass == Pass::kBackwardFilter ? &chunk.k : &chunk.m;
  if (chunk.groups > 1) {
    index = &chunk.groups;
  } else if (*index <= kEnoughTiles) {
    for (int64_t* other : {&chunk.n, &chunk.m, &chunk.k})
      if (*other > *index) index = other;
  }
  if (*index == 1) return false;
  *index = round_up(ceil_div(*index, 2), *index > kAlignment ? kAlignment : 1);
  return true;
}

ChunkCounts::ChunkCounts(const Extent& whole, const Extent& chunk) {
  const auto groups = double(ceil_div(whole.groups, chunk.groups)), m = double(ceil_div(whole.m, chunk.m)),
             n = double(ceil_div(whole.n, chunk.n)), k = double(ceil_div(whole.k, chunk.k));
  signal_repeats = m * k > 1 ? n : 1;
  kernel_repeats = k > 1 ? m : 1;
  results = groups * m * n;
  products = results * k;
  signals = groups * m * k * signal_repeats;
  kernels = groups * n * k * kernel_repeats;
}

void keep_best(std::vector<Choice>& choices, size_t limit, size_t count) {
  constexpr double kAbsurdBytes = 16e9;
  auto is_absurd = [](const Choice& choice) { return choice.least_workspace > kAbsurdBytes; };
  choices.erase(std::remove_if(choices.begin(), choices.end(), is_absurd), choices.end());
  double least = kAbsurdBytes;
  for (const Choice& choice : choices) least = std::min(least, choice.least_workspace);
  auto is_too_large = [&](const Choice& choice) { return choice.workspace > std::max(double(limit), least); };
  choices.erase(std::remove_if(choices.begin(), choices.end(), is_too_large), choices.end());
  std::sort(choices.begin(), choices.end(),
            [](const Choice& a, const Choice& b) { return a.microseconds < b.microseconds; });
  if (choices.size() > count) choices.resize(count);
  for (Choice& choice : choices) choice.least_workspace = least;
}

}  // namespace convprim::fft
