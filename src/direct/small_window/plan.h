// What the plans of direct.small_window share.
#pragma once
#include "core/solver.h"
#include "direct/small_window/kernels.h"

namespace convprim::small_window {

constexpr int kMostPad = 1 << 10;

inline bool has_packs(const Tensor& tensor, int alignment, int channels) {
  return tensor.has_runs(kC, channels) && alignment >= channels * element_bytes(tensor.type);
}

Refusal plan_filter(const Request& request, std::vector<Plan>& plans);

}  // namespace convprim::small_window
