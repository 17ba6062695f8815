#pragma once
#include "implicit_gemm/wgmma_rolling/kernel.h"

namespace convprim::wgmma_rolling {

// Of the kernel that packs the filter.
constexpr double kPackMicroseconds = 2.5;

// Of the main kernel, where a multiprocessor holds `resident` of its blocks.
double microseconds(const Request& request, const Arguments& arguments, int resident);

}  // namespace convprim::wgmma_rolling
