// What the cost models of the wgmma solvers share about TMA's loads. Each model has its own constants.
#pragma once
#include "implicit_gemm/wgmma_shared/boxes.h"

namespace convprim::wgmma_shared {

// The time in which TMA loads the boxes of `count` channels, as a share of that for whole boxes. A short one takes
// `least` at least, and `overhang` more if it ends past the last channel.
inline double box_share(int64_t count, int grain, double least, double overhang) {
  const BoxCut cut(count, grain);
  const double last = cut.short_size > 0 ? least + (1 - least) * cut.short_size / kBlock : 0;
  const double boxes = double(cut.end - cut.short_size) / kBlock + last + (cut.end > count ? overhang : 0);
  return boxes / double(ceil_div(count, kBlock));
}

// What it adds that rows of `pitch` elements start off a line, off half a line, and off a sector.
inline double misalignment(int64_t pitch, double off_line, double off_half, double off_sector) {
  return (pitch % kBlock == 0 ? 0 : off_line) + (pitch % (kBlock / 2) == 0 ? 0 : off_half) +
         (pitch % kSlice == 0 ? 0 : off_sector);
}

}  // namespace convprim::wgmma_shared
