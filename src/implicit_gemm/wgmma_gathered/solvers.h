// What implicit_gemm.float_data and implicit_gemm.float_filter share as solvers.
#pragma once
#include "core/error.h"
#include "core/solver.h"
#include "implicit_gemm/wgmma_gathered/tile.h"

namespace convprim::wgmma_gathered {

inline std::string name_of(const TileShape& shape) { return text(shape.rows(), "x", shape.columns, "x", shape.depth); }

constexpr unsigned kNeeds = kHopper | kFloatData | kNoStrictMath | kShortOffsets;

inline Refusal refuse_float_gemm(const Request& request) {
  constexpr int kLeastChannels = 16;  // fewer leave most of each product empty
  const Problem& problem = request.problem;
  if (std::min(problem.group_channels(), problem.group_filters()) < kLeastChannels)
    return "needs 16 channels and 16 filters in a group";
  // Homes and the offsets of taps run through the padding too, and a few of them are added up.
  double plane = 1;
  for (const Axis& axis : problem.axes)
    plane *= double(std::max(axis.input, axis.position(axis.output - 1, axis.taps - 1) + 1)) + double(axis.pad);
  if (double(problem.batch()) * (plane + kRowFloats) > 0x1p28) return "needs 32-bit offsets";
  if (!problem.w.is_flat_from(kD)) return "needs evenly spaced taps";
  return nullptr;
}

}  // namespace convprim::wgmma_gathered
