// Descriptors and tensors from a fuzzer's bytes, for the GPUs of test/stand_in/cards.cpp.
#pragma once
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>

#include "descriptors.h"
#include "verify.h"

namespace fuzz {

using bench::make_owned;
using bench::Sizes;

constexpr int kH100 = 0, kA100 = 2, kT4 = 4;  // the stand-ins' ordinals

class Input : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  // Mostly small or near a power of two, and at least `least`; rarely anything.
  int64_t size(int64_t least) {
    const int byte = ConsumeIntegral<uint8_t>();
    if (byte < 128) return least + byte % 8;
    if (byte < 224) return int64_t(1) << byte % 12;
    if (byte < 252) return (int64_t(1) << ConsumeIntegralInRange(1, 49)) + byte % 3 - 1;
    return ConsumeIntegral<int64_t>();
  }
  Sizes sizes(size_t count, int64_t least) {
    Sizes values(count);
    for (int64_t& value : values) value = size(least);
    return values;
  }
  template <class Enum>
  Enum choice(Enum last) {
    const int byte = ConsumeIntegral<uint8_t>();
    return Enum(byte < 252 ? byte % (int(last) + 1) : ConsumeIntegralInRange(0, INT32_MAX));
  }
  bool rarely() { return ConsumeIntegral<uint8_t>() >= 224; }
};

// Null if it is refused.
inline bench::Tensor describe(Input& input, const Sizes& dims, convprimDataType_t type, convprimLayout_t layout) {
  const bench::Tensor tensor = make_owned(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
  const int rank = int(dims.size());
  if (input.rarely()) {
    type = input.choice(CONVPRIM_DATA_BFLOAT16);
    layout = input.choice(CONVPRIM_LAYOUT_NHWC);
  }
  return accepted(input.rarely()
                      ? convprimSetTensorDescriptor(tensor.get(), type, rank, dims.data(), input.sizes(rank, 0).data())
                      : convprimSetPackedTensorDescriptor(tensor.get(), layout, type, rank, dims.data()))
             ? tensor
             : nullptr;
}

inline convprimHandle_t open(int device) {
  convprimHandle_t handle = nullptr;
  bench::check(convprimCreate(&handle, device));
  return handle;
}

// The operands of one call. Each has an allocation of its own, and with `shifts` a tensor may start an element into it.
class Memory {
 public:
  static constexpr size_t kMostBytes = size_t(1) << 38;

  Memory(Input& input, convprimHandle_t handle, bool shifts) : input_(input), handle_(handle), shifts_(shifts) {}

  // Whether no operand was larger than any card.
  bool fits() const { return fits_; }
  char* bytes(size_t count = kMostBytes) {
    fits_ = fits_ && count <= kMostBytes;
    return static_cast<char*>(blocks_.emplace_back(bench::allocate(handle_, fits_ ? count : 0)).get());
  }
  char* tensor(convprimTensorDescriptor_t descriptor) {
    size_t count = 0;
    convprimDataType_t type{};
    if (!accepted(convprimGetTensorSizeInBytes(descriptor, &count))) return nullptr;
    bench::check(convprimGetTensorDescriptor(descriptor, &type, nullptr, nullptr, nullptr));
    const size_t shift = shifts_ && input_.ConsumeBool() ? bench::element_bytes(type) : 0;
    char* const start = bytes(count + shift);
    return fits_ ? start + shift : nullptr;
  }

 private:
  Input& input_;
  convprimHandle_t handle_;
  bool shifts_, fits_ = true;
  std::vector<std::shared_ptr<void>> blocks_;
};

// Any pooling of so many axes, or one that was never set.
inline auto describe_pooling(Input& input, size_t axes) {
  auto pool = make_owned(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);
  Sizes window = input.sizes(3 * axes, 1), pad = input.sizes(2 * axes, 0);
  if (!input.rarely()) {  // the usual kind: square, and with no dilation
    const int64_t side = input.size(1), stride = 1 + input.ConsumeIntegralInRange(0, 2);
    std::fill_n(std::fill_n(std::fill_n(window.begin(), axes, side), axes, stride), axes, 1);
    pad.assign(2 * axes, input.ConsumeBool() ? side / 2 : 0);
  }
  const convprimPoolingMode_t mode = input.choice(CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING);
  accepted(convprimSetPoolingDescriptor(pool.get(), mode, int(axes), window.data(), pad.data(), &pad[axes],
                                        &window[axes], &window[2 * axes], int(input.ConsumeBool())));
  return pool;
}

}  // namespace fuzz
