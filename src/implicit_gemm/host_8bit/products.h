// The host's integer products of a few rows by a panel of filters. A word of the depth is 4 bytes for VNNI, which
// multiplies unsigned rows by signed filters. The other sets take 2 values of 16 bits, since their product of bytes
// saturates.
#pragma once
#include <cstdint>
#include <vector>

#include "cpu/vector.h"

namespace convprim::host_8bit {

constexpr int kRows = 6, kLanes = 16, kMostColumns = 64;

struct Products {
  const char* name;
  cpu::InstructionSet set;  // for the code around them
  int word_values;
  int columns;  // of a panel; the last of a group may have fewer, in multiples of kLanes
  double per_microsecond;
  // `rows` is [kRows][words], and `panel` is [words][columns].
  void (*multiply)(const uint32_t* rows, const uint32_t* panel, int64_t words, int columns,
                   int32_t (&sums)[kRows][kMostColumns]);
};

// Those that this machine can run.
const std::vector<Products>& available_products();

}  // namespace convprim::host_8bit
