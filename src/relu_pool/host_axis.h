// A pooling window is the product of its axes, so the host pools along one axis at a time.
#pragma once
#include "core/geometry.h"

namespace convprim::cpu {

// Packed values. Where max pooling must say which tap won, each value has its tap beside it.
template <class Real>
struct Cells {
  Real* values = nullptr;
  int32_t* winners = nullptr;

  Cells operator+(int64_t count) const { return {values + count, winners != nullptr ? winners + count : nullptr}; }
};

// Takes cells of the shape [outer][axis.input][inner] to [outer][axis.output][inner], by the sum or the maximum of each
// window. Transposed, it goes the other way, and each input gets the sum over the windows that hold it.
struct AxisPass {
  Axis axis;  // its padding may be negative
  int64_t outer = 1, inner = 1;
  bool is_max = false, transposed = false;
  int32_t tap_weight = 1;  // what one tap along this axis adds to a winner
  // A small window is pooled along the next axis out in the same pass, unless transposed. It lies within `outer`.
  Axis rows;
};
constexpr int64_t kMostJoinedTaps = 9;

// How many cells of scratch memory the pass wants, because its windows overlap enough to share partial results. Or 0.
int64_t sharing_cells(const AxisPass& pass);

// `scratch` has the `scratch_cells` that a pass at least as large asked for. Winners that `from` lacks are 0. Those of
// windows whose maximum is minus infinity are left meaningless.
template <class Real>
void run_pass(const AxisPass& pass, Cells<Real> from, Cells<Real> to, Cells<Real> scratch, int64_t scratch_cells);

}  // namespace convprim::cpu
