// Staging inside the kernel that reads the copy, so that it hides behind the products.
//
// A channels-first input is cut into boxes of 64 pixels of one image by 64 channels. Spare producer warps of all blocks
// claim boxes in order and write them, channels last, to the workspace. A counter per group of pixels tells readers how
// far the copy has come. Whichever blocks are running do all of this work, so no block waits for one that has not
// begun.
#pragma once
#include "gpu/sm90/tensor_map.h"
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

constexpr int kGroupBoxes = 16;  // along the pixels, to one counter
// The counters' head holds the ticket, in a cache line of its own. A warp reads 32 counters at once, even at the end.
constexpr int kCounterHead = 32, kCounterTail = 32;

struct Stream {
  CUtensorMap map;
  uint16_t* to = nullptr;  // null if this input is not streamed
  int* counters = nullptr;
  Divisor channel_blocks, image_boxes;
  int batch = 0, pixels = 0, channels = 0, groups = 0;
  // Outputs up to position i of `axis`, the outermost there is, read its first i * stride + end positions at most.
  // It has `size` positions of `inner` pixels each.
  int axis = 0, stride = 0, end = 0, size = 0, inner = 0;

  int boxes() const { return groups * kGroupBoxes * channel_blocks.value; }
};

// The boxes of two inputs are claimed in one sequence, mixed so that both advance alike.
struct Streams {
  Stream inputs[2];
  int* ticket = nullptr;
  int boxes = 0;
  uint64_t first_share = 0;  // of the boxes, in units of 2^-32
};

}  // namespace convprim::wgmma_shared
