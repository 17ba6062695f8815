// What the 8-bit mma.sync kernel is given: one phase of a problem in the form of quantized/operands.h.
#pragma once
#include "quantized/arithmetic.h"
#include "quantized/gather.h"
#include "runtime/context.h"

namespace convprim::mma_8bit {

constexpr int kThreads = 128, kTilePixels = 128, kSlice = 32;  // a tile has one or two slices of filters
constexpr int kStepBytes = 64, kStages = 4;

struct Arguments {
  quantized::Gather gather;
  const uint8_t *input, *filter;
  Divisor vectors;  // of a tap in one group
  Divisor filter_tiles, groups;
  int group_filters, filter_stride;
  quantized::Target target;
};

void launch_tiles(Context& context, int slices, const Arguments& arguments);

}  // namespace convprim::mma_8bit
