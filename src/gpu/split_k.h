// Split-K: where a product has too few tiles to fill the card, blocks share out the depth of its sums. Each split
// writes a partial result to the workspace, and a second kernel adds those and applies the epilogue.
#pragma once
#include <algorithm>

#include "core/solver.h"
#include "gpu/partial_sums.h"

namespace convprim {

// How many partial results fit in the request's workspace, and in `most_bytes`. One split needs no room.
inline int64_t splits_that_fit(const Request& request, size_t most_bytes = kNoLimit) {
  const size_t room = std::min(request.workspace_limit, most_bytes);
  return std::max<int64_t>(1, int64_t(room / partial_sums_bytes(request.problem.output(), 1)));
}

// Enough splits to give `slots` blocks work, as far as the workspace allows and each keeps `least_depth`.
inline int64_t splits_that_fill(const Request& request, int64_t tiles, int64_t slots, int64_t depth,
                                int64_t least_depth) {
  constexpr size_t kMostBytes = size_t(64) << 20;
  return std::max<int64_t>(1, std::min({slots / tiles, depth / least_depth, splits_that_fit(request, kMostBytes)}));
}

// Behind products that take longer than the tensors' bytes, partial results go to memory unnoticed. So they do where
// the tensors are small beside L2.
inline bool pays_to_discard(const Problem& problem, const DeviceFacts& device) {
  return 2 * problem.bytes() > device.l2_bytes &&
         problem.bytes() / device.bytes_per_us > problem.operations() / device.tensor_rate;
}

struct SplitK {
  Tensor output;
  Tensor partial;  // the strides of one partial result: see add_partial_sums
  int64_t splits = 1;
  bool writes_partials =
      splits > 1;        // a kernel that cannot write the output's layout or type does so with one split too
  bool discards = true;  // see PartialSums

  SplitK(const Tensor& whole, Layout layout, int64_t count)
      : output(whole), partial(whole.packed(layout)), splits(count) {}
  SplitK(const Tensor& whole, const Tensor& one, int64_t count, bool always)
      : output(whole), partial(one), splits(count), writes_partials(always || count > 1) {}

  size_t bytes() const { return writes_partials ? partial_sums_bytes(output, splits) : 0; }

  // Counts the partial results, and the kernel that adds them.
  void charge(Plan& plan, const DeviceFacts& device) const {
    plan.workspace += bytes();
    if (writes_partials) plan.microseconds += partial_sums_microseconds(device, output, splits);
  }

  // Calls multiply(target) with the caller's target, or else with the memory for the partial results, which it then
  // adds.
  template <class Multiply>
  void run(Context& context, const SumTarget& target, void* partials, Multiply&& multiply) const {
    if (!writes_partials) return multiply(target);
    multiply(SumTarget{partials, {}, {}});
    add_partial_sums(context, {partial, partials, int(splits), output, target.data, target.epilogue, discards},
                     target.plain);
  }
};

}  // namespace convprim
