// A block whose first warps load patches into a ring of stages, while the others multiply.
#pragma once
#include "core/arithmetic.h"

namespace convprim::thin {

constexpr int kRingWarps = 16;  // which leaves each thread 128 registers
constexpr int kMaxStages = 7, kBarrierBytes = 128;
constexpr int kLoaderRegisters = 64;  // the words that a loading thread has on their way

struct Ring {
  int stages = 0, stage_bytes = 0;
  int start = 0;  // in shared memory, which opens with the barriers
  int loader_warps = 0;
  int crews = 1;  // that the loaders form, and that take stages in turn

  HOST_DEVICE int crew_warps() const { return loader_warps / crews; }
  int end() const { return start + stages * stage_bytes; }

  // Stages too small to fill all the loaders' registers are loaded several at a time.
  void form_crews(int loaded_bytes) {
    const int in_flight = loader_warps * 32 * kLoaderRegisters * 4;
    for (crews = 1; 2 * crews < stages && loader_warps % (2 * crews) == 0 && 3 * crews * loaded_bytes <= 2 * in_flight;)
      crews *= 2;
  }
};

}  // namespace convprim::thin
