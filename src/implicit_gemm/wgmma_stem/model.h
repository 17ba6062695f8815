#pragma once
#include "implicit_gemm/wgmma_stem/kernels.h"

namespace convprim::wgmma_stem {

// Of the kernel that packs the filter.
constexpr double kPackMicroseconds = 2.5;

inline int operand_bytes(const Problem& problem) { return problem.type() == DataType::kFloat ? 4 : 2; }

double microseconds(const Request& request, const DataArguments& arguments);
// Where a multiprocessor holds `resident` blocks. Adding the partial sums is not included.
double microseconds(const Request& request, const FilterArguments& arguments, int resident);

// With pooling, the unpooled tensor is not among them.
double moved_bytes(const Request& request);

}  // namespace convprim::wgmma_stem
