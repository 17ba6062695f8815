// Phases of backward-data, written apart, -> channels-first dx. Written in place, each would fill only parts of
// sectors.
#pragma once
#include "core/epilogue.h"
#include "core/tensor.h"
#include "runtime/context.h"

namespace convprim::wgmma_gathered {

constexpr int kMostPhases = 4;  // along an axis

// Element i of an axis is element i / periods of the phase of residue i % periods.
struct PhaseLayout {
  static constexpr int kZeros = -1;  // in place of the offset of a residue that meets no taps
  Divisor periods[kSpatialRank];
  int residue_offsets[kSpatialRank][kMostPhases];
  int strides[kRank];
  int64_t elements = 0;
};

void interleave_phases(Context& context, const PhaseLayout& layout, const float* phases, const Tensor& output,
                       float* to, const Epilogue<float>& epilogue);

}  // namespace convprim::wgmma_gathered
