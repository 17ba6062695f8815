// Staging inside the kernel that reads the copy, so that it hides behind the products.
//
// A channels-first input is cut into boxes of 64 pixels of one image by 64 channels, and each box has a ticket. The
// kernel before copies the first ones, which the products need at once. Spare producer warps of all blocks claim the
// others in order and write them, channels last, to the workspace. A counter for each group of tickets tells readers
// how far the copy has come. Whichever blocks are running do all of this work, so no block waits for one that has not
// begun.
#pragma once
#include "gpu/sm90/tensor_map.h"
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

constexpr int kGroupTickets = 64;
// The counters' head holds the next ticket, in a cache line of its own. A warp reads 32 counters at once, even at the
// end.
constexpr int kCounterHead = 32, kCounterTail = 32;

struct Stream {
  CUtensorMap map;
  uint16_t* to = nullptr;    // null if this input is not streamed
  uint64_t box_tickets = 0;  // from one of its boxes to the next, in units of 2^-32
  Divisor channel_blocks, image_boxes;
  int boxes = 0, pixels = 0, channels = 0;
  // Outputs up to position i of `axis`, the outermost there is, read its first i * stride + end positions at most.
  // It has `size` positions of `inner` pixels each.
  int axis = 0, stride = 0, end = 0, size = 0, inner = 0;
};

// The boxes of two inputs have one sequence of tickets, mixed so that both advance alike.
struct Streams {
  Stream inputs[2];
  int* ticket = nullptr;  // the head of the counters
  int boxes = 0;
  int early_groups = 0;      // copied by the kernel before
  uint64_t first_share = 0;  // of the boxes, in units of 2^-32

  // How many of the boxes before this one are the first input's.
  HOST_DEVICE int firsts_before(int box) const { return int(box * first_share >> 32); }
};

}  // namespace convprim::wgmma_shared
