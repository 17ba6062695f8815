// The implicit GEMM for small layers.
#include "harness/harness.h"

GPU_TEST("the kernel for small layers at its edges", "[implicit_gemm][small]") {
  const std::string solver = "implicit_gemm.small";
  Coverage coverage;
  for (const char* format : {"type=half", "type=bfloat16", "math=tf32", "math=default"}) {
    for (const char* text : {
             "n=1 c=128 k=48 size=7x7 filter=3 pad=1",                      // single elements, gaps computed, a cluster
             "n=3 c=48 k=80 size=9x10 filter=3 pad=1 layout=nhwc beta=0.5",  // tiles that cross images
             "n=2 c=32 k=40 size=6x24 filter=3x5 pad=0x2 after=2x1",         // whole vectors, unequal padding
             "n=3 c=208 k=72 size=14x14 alpha=2",                            // joined rows, unequal shares of pieces
             "n=2 c=32 k=96 groups=2 size=9x12 filter=2x3 stride=3x2 pad=1 x=nhwc,gap8",
             "n=2 c=16 k=16 size=5x6x7 filter=3 dilation=1x2x1 pad=2 w=nhwc y=nchw,shift1",
             "n=2 c=64 k=32 size=300 filter=7 dilation=3 pad=9 x=odd",
             "n=1 c=512 k=64 size=4x4 filter=3 pad=1 pass=forward bias activation=relu z=nchw beta=1",
             "n=1 c=64 k=35 size=8x8 pass=forward float_bias activation=gelu layout=nhwc",
         })
      coverage += check(device, Case(text).with(format), solver);
  }
  expect_every_solver_ran(coverage, solver);
}
