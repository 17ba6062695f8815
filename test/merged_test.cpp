// Small groups and neighbouring pixels, merged for the wgmma kernels.
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

constexpr const char* kSolver = "implicit_gemm.merged";

}  // namespace

GPU_TEST("merged groups match the oracle", "[merged][hopper]") {
  Coverage coverage;
  for (const char* layer : {
           "n=2 c=128 k=128 groups=16 size=15x14 filter=3 pad=1 stride=2",
           "n=2 c=96 k=48 groups=4 size=9x20 filter=3x2 pad=1 flip alpha=0.5 beta=-2 w=odd",
           "n=3 c=72 k=144 groups=72 size=50 filter=4 pad=3 dilation=2 float_dw",
           "c=32 k=64 groups=2 size=4x6x8 filter=3 pad=1 bias beta=1 activation=relu",
           "n=2 c=128 k=128 groups=32 size=12x16 filter=3 pad=1 bias activation=relu pool_filter=2 pool_stride=2",
       })
    for (const char* form : {"type=bfloat16 layout=nhwc", "type=half", "layout=nhwc", "math=tf32"})
      coverage += check(device, Case(form).with(layer), kSolver);
  expect_every_solver_ran(coverage, kSolver);
}

GPU_TEST("pairs of pixels give a narrow filter its gradient", "[merged][hopper]") {
  for (const char* layer :
       {"n=2 c=32 k=32 size=3x9x22 filter=3 pad=1", "n=3 c=8 k=24 size=70 filter=1 beta=1",
        "c=24 k=16 size=11x14 filter=2x4 stride=2x1 pad=0x2 after=0x1 flip w=nchw alpha=0.5 beta=-2"})
    for (const char* form : {"type=bfloat16", "type=half float_dw", "math=tf32"})
      CHECK(
          check(device, Case("pass=filter layout=nhwc").with(form).with(layer), "implicit_gemm.merged/pairs").count() >
          0);
  const Case c = "pass=filter type=half layout=nhwc n=2 c=16 k=16 size=6x8 filter=3 pad=1";
  CHECK(check_oddities(device, c, "implicit_gemm.merged/pairs").count() > 0);
}

GPU_TEST("merged pixels serve 1x1 layers whose channels do not fill vectors", "[merged][hopper]") {
  const std::string kernel = "implicit_gemm.merged/pixels";
  for (const char* type : {"type=bfloat16 layout=nhwc", "type=half layout=nhwc"})
    for (const char* layer :
         {"n=2 c=27 k=162 size=12x9", "n=4 c=162 k=38 size=35 alpha=0.5 beta=-2 w=odd", "c=20 k=8 size=2x5x7 float_dw",
          "n=8 c=3 k=1 size=9x9", "n=2 c=58 k=116 size=10x7 bias z=nhwc beta=1 alpha=2 activation=relu",
          "n=8 c=18 k=33 size=5x5 float_bias activation=gelu"})
      CHECK(check(device, Case(type).with(layer), kernel).count() > 0);
  CHECK(check_oddities(device, "type=half layout=nhwc n=2 c=18 k=45 size=6x8", kernel).count() > 0);
}

GPU_TEST("merged groups match the oracle on random cases", "[merged][hopper]") {
  expect_every_solver_ran(sweep(device, {150, {Family::kSmallGroups, Family::kDepthwise}, kSolver}), kSolver);
}
