// The second step of a reduction over pixels, on a GPU.
#pragma once
#include "norm/pass.h"

namespace convprim::gpu {

// Partial results are double if the results are, and otherwise float.
struct Combination {
  int64_t images, parts;  // the parts of each image
  int64_t results, span;  // the results of each image, and the columns that each takes
  const void* pairs;      // [image][part][result][span][2]
  const void* counts;     // [image][part] where a pair is a mean and squared deviations; null where it is two sums
  NormResults to;         // [image][result]
};

void combine(Context& context, const Combination& combination);

}  // namespace convprim::gpu
