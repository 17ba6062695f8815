// The depthwise kernel that treats a small plane as a dense matrix.
#include "harness/harness.h"

GPU_TEST("Small planes as matrices", "[small_planes][sm80]") {
  const Case usual = "n=37 c=24 k=24 groups=24 size=7x7 filter=13x13 pad=6";
  for (const char* line :
       {"alpha=0.5", "type=bfloat16", "type=half size=8x8 flip", "c=12 k=12 groups=12 beta=-2 w=odd",
        "size=8x7 filter=3x4 stride=2x3 dilation=2x1 pad=3x1 after=0x2", "size=61 filter=9 pad=5 type=half",
        "size=3x4x5 filter=3x5x2 pad=1x2x0", "n=1 size=1x1", "type=bfloat16 float_bias activation=relu"}) {
    INFO(line);
    Coverage coverage = check(device, usual.with(line), "direct.small_planes");
    const bool lacks_room =
        coverage.refusals["direct.small_planes"].count("direct.small_planes needs more shared memory") > 0;
    CHECK((coverage.count() > 0 || (lacks_room && has_little_shared_memory(device))));
  }
}
