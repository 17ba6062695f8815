// The GPU's side of transform.h, for tensors that are not empty.
#pragma once
#include "runtime/context.h"
#include "transform/operands.h"
#include "transform/walk.h"

namespace convprim::gpu {

// Null data reads as zeros.
void convert(Context& context, const Input& from, const Output& to);
// The part of it where `from` repeats. `walk` is of `to` and `from`. False if the tensors do not suit.
bool broadcast(Context& context, const Walk& walk, const Input& from, const Output& to);
// Sums over the pixels, and over the batch too if `to` has a batch of 1. `to` may be float for 16-bit data.
void sum(Context& context, const Input& from, const Output& to);

}  // namespace convprim::gpu
