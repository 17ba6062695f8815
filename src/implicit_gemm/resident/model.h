// What the kernels cost in microseconds, with `resident` blocks on each multiprocessor.
#pragma once
#include "implicit_gemm/resident/kernels.h"

namespace convprim::resident {

double estimate(const Request& request, const parts::Parts& parts, const DataArguments& arguments, int resident);
double estimate(const Request& request, const parts::Parts& parts, const FilterArguments& arguments, int resident);

}  // namespace convprim::resident
