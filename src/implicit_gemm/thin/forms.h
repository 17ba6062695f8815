// The rearrangements of a view that are worth trying.
#pragma once
#include <vector>

#include "implicit_gemm/thin/window.h"

namespace convprim::thin {

// The view with its groups in bundles, or with its few channels folded, in each way that fills the units well.
std::vector<View> reduction_forms(const View& view, int most_outputs);

}  // namespace convprim::thin
