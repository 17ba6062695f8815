// Cutting the product into chunks whose three spectra fit a workspace, and choosing among tilings.
//
// A chunk's result stays in the frequency domain until its whole reduction is done, so every output is rounded once.
#pragma once
#include <algorithm>

#include "fft/view.h"

namespace convprim::fft {

// A plain float sum of this many terms errs by about 1e-6. Longer ones are sums of chunks.
constexpr int64_t kLongestReduction = 2048;

// Whether the product has enough reuse to want each frequency's matrices together, as a GEMM does.
inline bool is_deep(const Extent& size) {
  constexpr int64_t kSmallMatrix = 16;
  return std::min({size.m * size.n, size.m * size.k, size.n * size.k}) > kSmallMatrix;
}

// Cuts the index that costs least to cut into more parts. False if the chunk is a single plane.
bool shrink(const Extent& whole, Extent& chunk, Pass pass);

// How much work a way of chunking leads to.
struct ChunkCounts {
  ChunkCounts(const Extent& whole, const Extent& chunk);

  Extent mean;
  double products, signals, kernels, results;  // calls
  double signal_repeats, kernel_repeats;       // how often each plane is transformed
};

// Calls steps.transform_signal(range), steps.transform_kernel(range), steps.multiply(extent, accumulate) and
// steps.transform_result(range). A spectrum that is already in the workspace is not made again.
template <class Steps>
void run_chunks(const Extent& whole, const Extent& chunk, Steps& steps) {
  auto part = [](int64_t first, int64_t size, int64_t total) { return int(std::min(size, total - first)); };
  Range last_signal{-1}, last_kernel{-1};
  for (int64_t group = 0; group < whole.groups; group += chunk.groups)
    for (int64_t n = 0; n < whole.n; n += chunk.n)
      for (int64_t m = 0; m < whole.m; m += chunk.m) {
        const Range result{int(group),
                           int(m),
                           int(n),
                           part(group, chunk.groups, whole.groups),
                           part(m, chunk.m, whole.m),
                           part(n, chunk.n, whole.n)};
        for (int64_t k = 0; k < whole.k; k += chunk.k) {
          const int depth = part(k, chunk.k, whole.k);
          const Range signal{int(group), int(m), int(k), result.groups, result.rows, depth};
          const Range kernel{int(group), int(n), int(k), result.groups, result.columns, depth};
          if (!kernel.starts_with(last_kernel)) steps.transform_kernel(kernel);
          if (!signal.starts_with(last_signal)) steps.transform_signal(signal);
          last_signal = signal;
          last_kernel = kernel;
          steps.multiply(Extent{result.groups, result.rows, result.columns, depth}, k > 0);
        }
        steps.transform_result(result);
      }
}

struct Budget {
  double floor;  // below this, chunks would be too many to be of use, unless the whole problem is smaller
  double ample;  // more than this and the filter's spectrum is not asked for
};

// A tiling with its chunks.
struct Choice {
  Tiling tiling;
  Extent chunk;
  double workspace = 0, least_workspace = 0, microseconds = 0;
};

// The largest chunks for which bytes(chunk) is within the limit, or the smallest that the budget allows.
template <class Bytes>
Choice fit_chunks(const Tiling& tiling, Pass pass, size_t limit, const Budget& budget, double point_bytes,
                  const Bytes& bytes) {
  const Extent& whole = tiling.extent;
  const double filter_planes =
      double(whole.groups) * double(whole.n) * double(pass == Pass::kBackwardFilter ? whole.m : whole.k);
  const double wanted = budget.ample + std::min(filter_planes * tiling.points() * point_bytes, 3 * budget.ample);
  Choice choice{tiling, whole};
  choice.chunk.k = ceil_div(whole.k, ceil_div(whole.k, kLongestReduction));
  choice.workspace = bytes(choice.chunk);
  choice.least_workspace = std::min(choice.workspace, bytes(Extent{1, 1, 1, 1}) + budget.floor);
  const double allowed = std::max(std::min(double(limit), wanted), choice.least_workspace);
  while (choice.workspace > allowed && shrink(whole, choice.chunk, pass)) choice.workspace = bytes(choice.chunk);
  choice.workspace = std::max(choice.workspace, choice.least_workspace);
  return choice;
}

// Keeps the fastest choice that fits the limit, or else the smallest one. Any workspace that some choice runs
// in is one that the solver runs in, so all get the same least workspace. Absurd choices are dropped.
void keep_best(std::vector<Choice>& choices, size_t limit);

// The refusals that all solvers of this backend share.
constexpr Refusal kTooLarge = "would need an absurd workspace or number of tiles";

}  // namespace convprim::fft
