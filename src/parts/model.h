// The time of a kernel that walks through tiles as parts.h describes.
#pragma once
#include "parts/parts.h"

namespace convprim::parts {

struct Work {
  const TileWalk& walk;
  int resident, warps;  // the blocks on a multiprocessor, and the warps of each
  // Of a block, for one tile: its warps' instructions, its cycles of shared memory and its tensor-core operations.
  double instructions = 0, shared_cycles = 0, operations = 0;
  double bytes = 0;         // of all blocks, without a residual
  double setup_copies = 0;  // of a block, before its first tile
};

double microseconds(const Request& request, const Work& work);

}  // namespace convprim::parts
