// Backward-data with one tap and a stride leaves most of dx zero. In a channels-first dx, storing its phases one by one
// would write every sector several times, so the product goes to the workspace and is spread from there.
#pragma once
#include "core/problem.h"
#include "runtime/context.h"

namespace convprim::wgmma_shared {

constexpr int kSpreadRun = 4;  // elements that a thread writes together

bool can_spread(const Problem& problem, int alignment);

// The problem at unit stride, whose dx is packed and has only the elements that the tap reaches.
Problem without_stride(const Problem& problem);

void spread(Context& context, const Problem& problem, const void* compact, void* dx);

}  // namespace convprim::wgmma_shared
