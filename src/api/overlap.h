// Whether strided tensors share memory. Both questions are bounded linear equations in whole numbers, and the answers
// are exact. The search takes a few steps for views that slicing makes, and gives up after a million.
#pragma once
#include "core/tensor.h"

namespace convprim {

enum class Overlap { kNone, kSome, kUndecided };

// Whether two of the tensor's elements have one address.
Overlap overlap_within(const Tensor& tensor);

// Whether an element of one tensor has a byte in common with an element of the other. Each pointer is its tensor's
// lowest address.
Overlap overlap_between(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data);

}  // namespace convprim
