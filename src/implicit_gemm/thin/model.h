// The time model of the patch kernels. It counts what one block asks of each unit of a multiprocessor.
#pragma once
#include "core/device_facts.h"
#include "implicit_gemm/thin/patch.h"

namespace convprim::thin {

constexpr int kResidentWarps = 16;  // at 128 registers

struct BlockCost {
  double instructions = 0;  // of warps
  double wavefronts = 0;    // cycles of shared memory and L1
  double products = 0;      // mma.sync instructions
  double sectors = 0;       // of 32 bytes, to or from L2
  double round_trips = 0;   // waits for global memory that follow one another
  double steps = 0;         // of a mainloop, that follow one another
  double stores = 0;        // partial sectors

  void add_loads(const View& view, const PatchShape& patch, int units, int warps, double times);
};

int resident_blocks(const DeviceFacts& device, int warps, int shared_bytes);

double kernel_microseconds(const DeviceFacts& device, const BlockCost& cost, double blocks, int warps, int shared_bytes,
                           double bytes);

}  // namespace convprim::thin
