// The sizes of a warpgroup, for kernels and for their planners.
#pragma once

namespace convprim {

constexpr int kGroupThreads = 128;
constexpr int kWgmmaRows = 64;  // of the sums of one wgmma

}  // namespace convprim
