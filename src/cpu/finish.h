// The host's epilogue.
#pragma once
#include "core/epilogue.h"
#include "cpu/view.h"

namespace convprim::cpu {

// The part of a tensor in use. The view starts at the corner.
struct Piece {
  Sizes corner, sizes;
  View view;
};

// Applies the epilogue to `sums`, which it may change, and writes them to their part of `output`. They may lie there
// already, unless there is a residual. The last two axes are the group, and the `group_channels` within it.
void finish(InstructionSet set, const Epilogue<double>& epilogue, const Piece& sums, const View& output,
            int64_t group_channels);

}  // namespace convprim::cpu
