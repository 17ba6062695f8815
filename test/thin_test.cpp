// The patch kernels for layers with few channels to a group.
#include "fused_parts.h"

namespace {

const std::string kSolver = "implicit_gemm.thin";

const char* const kLayers[] = {
    // Folded channels; backward-data in stride phases.
    "n=3 c=3 k=64 size=40x56 filter=7 stride=2 pad=3",
    "n=2 c=3 k=96 size=47x51 filter=11 stride=4",
    "n=2 c=3 k=40 size=32x48 filter=16 stride=16",
    "n=2 c=1 k=72 size=3001 filter=10 stride=5",
    "c=3 k=32 size=5x20x24 filter=3x7x7 stride=2 pad=1x3x3 flip",
    "n=5 c=6 k=16 size=14x14 filter=5 dilation=2 pad=4",
    // Few outputs, with channels in chunks; the filter gradient mirrored.
    "c=200 k=3 size=40x44 filter=3 pad=1",
    "c=64 k=1 size=21x33 filter=5x3 dilation=1x3 pad=0x2 after=3x0",
    // Bundles of groups, and slabs that end early.
    "n=2 c=40 k=40 groups=10 size=28x28 filter=3 pad=1",
    "n=9 c=80 k=80 groups=5 size=14x14 filter=3 pad=1",
    "n=2 c=72 k=144 groups=3 size=27x28 filter=3 stride=2 pad=1",
    "c=15 k=10 groups=5 size=9x70 filter=1x4 stride=1x3",
    // Channels that fill no whole unit, and phases with no taps.
    "n=2 c=58 k=58 size=13x28 filter=3 pad=1",
    "c=32 k=32 size=9x12x20 filter=3 pad=1",
    "n=2 c=9 k=24 size=23x30 filter=2x1 stride=3 pad=4",
};

}  // namespace

GPU_TEST("thin layers in every format and layout", "[thin][sm80]") {
  for (const Case c : kLayers)
    for (const char* type : {"type=bfloat16", "type=half", "math=tf32", "math=default"})
      for (const char* layout : {"layout=nchw", "layout=nhwc"})
        CHECK(check(device, c.with(type).with(layout), kSolver).count() >= 3);
}

GPU_TEST("thin layers with epilogues and awkward tensors", "[thin][sm80]") {
  const char* const variations[] = {"type=bfloat16 layout=nhwc bias activation=leaky parameter=0.25 alpha=2",
                                    "math=tf32 layout=nchw float_bias activation=silu z=nchw beta=1",
                                    "type=half layout=nhwc,shift1 alpha=0.5 beta=-1",
                                    "type=bfloat16 x=nchw,gap8 y=nhwc,gap8 w=odd float_dw pass=filter"};
  for (const Case c : kLayers)
    for (const char* variation : variations) CHECK(check(device, c.with(variation), kSolver).count() > 0);
}

GPU_TEST("thin kernels on random cases", "[thin][sm80]") {
  const std::vector families = {Family::kThin, Family::kSmallGroups, Family::kSequence, Family::kVolume,
                                Family::kAnything};
  expect_every_solver_ran(sweep(device, {200, families, kSolver}), kSolver);
}

GPU_TEST("thin kernels that pool", "[thin][pooled][sm80]") {
  for (const char* layer : {
           "n=3 c=3 k=32 size=36x40 filter=3 pad=1 bias activation=relu",
           "n=2 c=1 k=6 size=29x31 filter=5 bias alpha=-1",
           "n=2 c=3 k=68 size=45x300 filter=7 pad=3 stride=2 float_bias activation=leaky parameter=0.25",
           "n=5 c=32 k=48 groups=4 size=6x6 filter=3 pad=1 activation=clipped parameter=6 y=odd",
           "n=9 c=80 k=16 size=4x4",
       })
    for (const char* form : {"type=bfloat16 layout=nhwc", "type=half", "layout=nhwc", "math=tf32"}) {
      const Case c = Case(form).with(layer).with("pool=max pool_filter=2 pool_stride=2");
      INFO(c.text());
      CHECK(check(device, c, "implicit_gemm.thin").count("implicit_gemm.thin/pooled") > 0);
    }
}

GPU_TEST("a plan that pools before the activation is not reused for one that falls", "[thin][pooled][sm80]") {
  const Case c = "type=half layout=nhwc n=4 c=3 k=32 size=64x64 filter=3 pad=1 pool=max pool_filter=2 pool_stride=2";
  CHECK(check(device, c.with("activation=relu")).count("implicit_gemm.thin/pooled") > 0);
  for (const char* activation : {"activation=silu", "activation=leaky parameter=-1"})
    CHECK(check(device, c.with(activation)).count("implicit_gemm.thin/pooled") == 0);
}

GPU_TEST("the kernels for first layers at their edges", "[implicit_gemm][stem][sm80]") {
  for (const char* text : {
           "type=half n=2 c=3 k=64 size=37x40 filter=7 stride=2 pad=3",
           "type=bfloat16 n=3 c=3 k=24 size=34x48 filter=3 stride=2 pad=0 after=1 flip w=nchw beta=0.5 float_dw",
           "type=half n=2 c=4 k=104 size=18x22 filter=3x5 pad=1x2 y=nhwc,gap8",
           "type=half c=1 k=8 size=70x72 filter=11 stride=4 pad=2",
           "type=half c=3 k=8 size=40x32 filter=9x11 stride=1x2 pad=5",  // every warp has units of its own
           "type=half n=9 c=2 k=8 size=200x200 filter=2 pad=1",          // more tiles than the ring has stages
           "type=half c=3 k=96 size=32x32 filter=4 stride=4 pass=forward bias activation=tanh z=nhwc beta=1",
       })
    check(device, std::string("layout=nhwc ") + text, "implicit_gemm.stem");
  for (const char* statistics : {"statistics=batch", "bias statistics=group"})
    check_fused(device, "type=half layout=nhwc n=3 c=3 k=40 size=35x24 filter=3 stride=2 pad=1 pass=forward",
                statistics, "implicit_gemm.stem/fused");
}
