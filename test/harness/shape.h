// Problems that are planned and never run, so that they may have any size.
#pragma once
#include "harness/generate.h"

namespace test {

using Results = std::vector<convprimAlgorithmResult_t>;

// A case's descriptors, with no memory.
struct Shape {
  Case c;
  TensorDescriptor x = describe_tensor(c.type, c.x_dims(), strides_of(c.x_dims(), c.x));
  TensorDescriptor w = describe_tensor(c.w_type(), c.w_dims(), strides_of(c.w_dims(), c.w));
  TensorDescriptor y = describe_tensor(c.type, c.y_dims(), strides_of(c.y_dims(), c.y));
  Owned<convprimConvolutionDescriptor_t> conv = c.describe();

  template <class Function, class... Budget>
  Results ask(Function function, convprimHandle_t handle, size_t limit, Budget... seconds) const {
    Results results(256);
    int count = 0;
    ok(function(handle, *c.pass, x, w, conv, y, limit, seconds..., int(results.size()), &count, results.data()));
    results.resize(count);
    return results;
  }
  Results rank(convprimHandle_t handle) const { return ask(convprimRankConvolutionAlgorithms, handle, SIZE_MAX); }
  Results list(convprimHandle_t handle, size_t limit) const {
    return ask(convprimListConvolutionKernels, handle, limit);
  }
  Results find(convprimHandle_t handle, double seconds, size_t limit = SIZE_MAX) const {
    return ask(convprimFindConvolutionAlgorithms, handle, limit, seconds);
  }
};

inline Owned<convprimHandle_t> describe_card(const char* card) {
  return {convprimCreateForCard, convprimDestroy, card};
}

// Small and large in turn, from each family, and valid for a Shape.
inline Case plannable_case(int64_t index, Random& random) {
  Case c = generate(Family(index % kFamilies), random, index % 2 == 0 ? kGpuMultiplyAdds : 1e11);
  for (Storage* storage : {&c.x, &c.w, &c.y})
    if (storage->layout == Layout::kBroadcast) *storage = kOdd;
  return c;
}

}  // namespace test
