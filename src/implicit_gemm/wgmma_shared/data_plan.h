// The plans of implicit_gemm.hopper that write the output themselves. detours_gpu.cpp builds on them.
#pragma once
#include "core/solver.h"
#include "implicit_gemm/wgmma_shared/transfers.h"

namespace convprim::wgmma_shared {

// For a forward or backward-data request that check_request accepts.
Refusal plan_product(const Request& request, std::vector<Plan>& plans, const Gaps& gaps = {});

}  // namespace convprim::wgmma_shared
