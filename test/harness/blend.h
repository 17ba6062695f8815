// What the tests of conversion, activations and pooling share: random types, layouts, alpha and beta.
#pragma once
#include "harness/oracle.h"

namespace test {

struct Blend {
  double alpha = 1, beta = 0;

  // Full of NaN if beta is 0, and else of small integers.
  DeviceTensor output(const Device& device, convprimDataType_t type, const Dims& dims, const Storage& storage,
                      Random& random) const {
    if (beta == 0) return {device, type, dims, storage};
    return {device, type, random_values(dims, Data::kIntegers, type, random), storage};
  }
  Values operator()(const Values& result, const DeviceTensor& output) const {
    return oracle::blend(alpha, result, beta, output.written());
  }
  std::string text() const { return " alpha " + std::to_string(alpha) + " beta " + std::to_string(beta); }
};

inline std::string text_of(const DeviceTensor& tensor) {
  Dims strides(tensor.dims().size());
  ok(convprimGetTensorDescriptor(tensor.descriptor(), nullptr, nullptr, nullptr, strides.data()));
  return to_text(tensor.dims()) + " of type " + std::to_string(tensor.type()) + " at strides " + to_text(strides) +
         (tensor.buffer().start() % 16 != 0 ? ", shifted" : "");
}

inline Blend generate_blend(Random& random) {
  return random.one_in(3) ? Blend{random.pick({1.0, 2.0, -0.5}), random.pick({0.0, 1.0, -0.5})} : Blend{};
}

inline convprimDataType_t generate_type(Random& random) {
  return random.pick({kFloat, kFloat, kDouble, kHalf, kHalf, kBfloat16, kBfloat16});
}

// Mostly packed and aligned.
inline Storage generate_storage(Random& random, bool is_input = false) {
  if (!random.one_in(3)) return random.pick({kNchw, kNhwc});
  return {random.pick({Layout::kNchw, Layout::kNhwc, is_input && random.one_in(2) ? Layout::kBroadcast : Layout::kOdd}),
          random.pick({0, 1, 8}), random.pick({0, 1})};
}

}  // namespace test
