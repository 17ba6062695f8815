// A faster kernel for some pointwise passes, whose tensors have aligned vectors of channels.
#pragma once
#include "resample/resample.h"

namespace convprim::gpu {

bool is_input_copy(const Pointwise& pass);
void copy_input(Context& context, const Pointwise& pass);

}  // namespace convprim::gpu
