// A bit for each element of an output. One kernel marks those that it could not compute, and a later one fills them in.
#pragma once
#include "core/call.h"

namespace convprim {

// Coordinates count from the lowest address, as in PlainSum.
struct Marks {
  uint32_t* words = nullptr;  // the first is not zero if any bit of the others is set
  Tensor numbering;

  Marks() = default;
  Marks(const Tensor& output, char* memory)
      : words(reinterpret_cast<uint32_t*>(memory)), numbering(output.packed(Layout::kChannelsFirst)) {}

  static size_t bytes(const Tensor& output) {
    return round_up(size_t(1 + ceil_div(output.elements(), 32)) * sizeof(uint32_t), kWorkspaceAlignment);
  }

#ifdef __CUDACC__
  DEVICE bool any() const { return words[0] != 0; }
  DEVICE bool has(int64_t number) const { return (words[1 + number / 32] >> number % 32 & 1) != 0; }
  DEVICE void set(const int64_t (&at)[kRank]) const {
    const int64_t number = numbering.offset(at[kN], at[kC], at[kD], at[kH], at[kW]);
    atomicOr(words + 1 + number / 32, 1U << number % 32);
    if (!any()) words[0] = 1;
  }
#endif
};

void clear_marks(Context& context, const Marks& marks);

}  // namespace convprim
