// A product with few tiles splits its depth over blocks, which write partial results to the workspace.
#pragma once
#include <algorithm>

#include "core/solver.h"
#include "gpu/partial_sums.h"
#include "gpu/product.h"

namespace convprim {

// Enough splits to give `slots` blocks work, as far as the workspace allows and each keeps `least_depth`.
inline int64_t splits_that_fill(const Request& request, int64_t tiles, int64_t slots, int64_t depth,
                                int64_t least_depth) {
  constexpr size_t kMostBytes = size_t(64) << 20;
  const size_t room = std::min(request.workspace_limit, kMostBytes) / partial_sums_bytes(request.problem.output(), 1);
  return std::max<int64_t>(1, std::min({slots / tiles, depth / least_depth, int64_t(room)}));
}

// Calls multiply(tensors, epilogue), on the workspace if there are splits, and then adds them.
template <class Multiply>
void run_splits(Context& context, const Problem& problem, int64_t splits, const Buffers& buffers, Multiply&& multiply,
                const PlainSum& plain = {}) {
  PerTensor<void*> tensors = by_role(problem.pass, buffers.x, buffers.w, buffers.y);
  if (splits == 1) return multiply(tensors, buffers.epilogue);
  tensors.output = buffers.workspace;
  multiply(tensors, Epilogue<double>{});
  add_partial_sums(context, with_partial_output(problem).output(), buffers.workspace, int(splits), problem.output(),
                   buffers.output(problem.pass), buffers.epilogue, plain);
}

}  // namespace convprim
