#include "row.h"

#include <fnmatch.h>

#include <algorithm>

namespace bench {

double Row::bytes() const {
  double sum = double(output_elements) * double(element_bytes(output_type));
  for (const int64_t count : input_elements) sum += double(count) * double(element_bytes(configuration.type));
  return sum;
}

// Rates per microsecond of a large copy and of cuBLAS. Float is made of two TF32 products.
double Row::h100_floor() const {
  constexpr double kLaunch = 2, kByteRate = 3e6, kHalfRate = 796e6, kTf32Rate = 409e6, kPlainRate = 51e6,
                   kByteProducts = 1500e6;
  const bool plain = configuration.math == CONVPRIM_MATH_STRICT || configuration.type == CONVPRIM_DATA_DOUBLE;
  const double float_rate = configuration.math == CONVPRIM_MATH_TF32 ? kTf32Rate : kTf32Rate / 2;
  const double rate = plain ? kPlainRate : configuration.type == CONVPRIM_DATA_FLOAT ? float_rate : kHalfRate;
  if (quantized)
    return std::max(
        {kLaunch, bytes() / double(element_bytes(configuration.type)) / kByteRate, operations / kByteProducts});
  return std::max({kLaunch, (bytes() + reread_bytes) / kByteRate, operations / rate});
}

Operand packed_operand(const Sizes& dims, convprimLayout_t layout) {
  Sizes full = dims;
  full.insert(full.begin() + 2, CONVPRIM_MAX_RANK - dims.size(), 1);
  const Sizes strides = packed_strides(full, layout);
  Operand operand{};
  std::copy(full.begin(), full.end(), operand.dims.at);
  std::copy(strides.begin(), strides.end(), operand.strides.at);
  return operand;
}

std::vector<Index> sample_indices(const Operand& tensor, int64_t terms_each) {
  constexpr int64_t kTermBudget = 8 << 20, kFewest = 64, kMost = 2048;
  std::vector<Index> indices(std::clamp(kTermBudget / terms_each, kFewest, kMost));
  for (int axis = 0; axis < CONVPRIM_MAX_RANK; ++axis) {
    indices[1].at[axis] = tensor.dims.at[axis] - 1;
    for (size_t i = 2; i < indices.size(); ++i)
      indices[i].at[axis] = int64_t(scramble(i * CONVPRIM_MAX_RANK + axis) % tensor.dims.at[axis]);
  }
  return indices;
}

bool matches(const std::vector<std::string>& patterns, const std::string& text, const char* suffix) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    return pattern == text || fnmatch((pattern + suffix).c_str(), text.c_str(), FNM_CASEFOLD) == 0;
  });
}

}  // namespace bench
