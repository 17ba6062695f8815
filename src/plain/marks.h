// A bit for each element of an output. One kernel marks those that it could not compute, and a later one fills them in.
#pragma once
#include <algorithm>

#include "core/call.h"

namespace convprim {

// Coordinates count from the lowest address, as in PlainSum.
struct Marks {
  // Up to one mark in so many outputs, summing each alone is quicker than running the tiles that hold them.
  static constexpr int64_t kManyShare = 128, kMostCounted = 1 << 30;

  uint32_t* words = nullptr;  // the first counts the marks until there are `many`, and the others have the bits
  Tensor numbering;
  uint32_t many = 0;

  Marks() = default;
  Marks(const Tensor& output, char* memory)
      : words(reinterpret_cast<uint32_t*>(memory)),
        numbering(output.packed(Layout::kChannelsFirst)),
        many(uint32_t(std::min(output.elements() / kManyShare + 1, kMostCounted))) {}

  static size_t bytes(const Tensor& output) {
    return round_up(size_t(1 + ceil_div(output.elements(), 32)) * sizeof(uint32_t), kWorkspaceAlignment);
  }

#ifdef __CUDACC__
  DEVICE bool any() const { return words[0] != 0; }
  DEVICE bool are_few() const { return words[0] < many; }
  DEVICE bool has(int64_t number) const { return (words[1 + number / 32] >> number % 32 & 1) != 0; }
  DEVICE void set(const int64_t (&at)[kRank]) const {
    const int64_t number = numbering.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
    atomicOr(words + 1 + number / 32, 1U << number % 32);
    if (are_few()) atomicAdd(words, 1);
  }
#endif
};

void clear_marks(Context& context, const Marks& marks);

}  // namespace convprim
