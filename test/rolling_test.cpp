// The kernel for layers with few outputs to a group, at the edges of its columns, its sections and its stages.
#include "harness/forms.h"
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

const char* const kRolling = "implicit_gemm.hopper_rolling";
const SolverForms kForms = {kRolling, {"type=bfloat16 layout=nhwc", "type=half", "math=tf32", "math=tf32 layout=nhwc"}};

}  // namespace

GPU_TEST("the rolling kernel takes every number of columns", "[implicit_gemm][rolling][hopper]") {
  kForms.check_layers(
      device, {"n=2 c=40 k=3 size=9x37 filter=3 pad=1 pass=forward",
               "n=3 c=3 k=16 size=18x22 filter=3 stride=2 pad=1 pass=data", "c=3 k=24 size=25x30 filter=11 pass=data",
               "n=2 c=3 k=64 size=21x40 filter=7 stride=2 pad=3 pass=data",
               "n=2 c=48 k=48 groups=2 size=7x14 filter=3 pad=1", "c=32 k=32 size=11x150 filter=3 pad=1"});
}

GPU_TEST("the rolling kernel with any padding, stride and rank", "[implicit_gemm][rolling][hopper]") {
  kForms.check_layers(
      device,
      {"n=3 c=5 k=6 size=6x7 filter=3x4 pad=5x6 after=0x7 flip",
       "n=2 c=2 k=8 size=23x26 filter=2x3 stride=3x5 pad=4x7 pass=data",
       "c=3 k=8 size=35x39 filter=11 stride=4 pass=data", "n=2 c=1 k=72 size=1503 filter=10 stride=5 pass=data",
       "n=2 c=8 k=8 size=700 filter=7 dilation=9 pad=20", "n=2 c=8 k=4 size=5x6x9 filter=3 pad=1x0x2 dilation=2x1x1",
       "c=3 k=16 size=4x12x14 filter=3x7x7 stride=1x2x2 pad=1x3x3 pass=data", "n=70 c=4 k=4 size=1x1 filter=3 pad=1"});
}

GPU_TEST("the rolling kernel in bundles, in slices and over several sections", "[implicit_gemm][rolling][hopper]") {
  kForms.check_layers(device,
                      {"n=2 c=96 k=48 groups=12 size=6x9 filter=3 pad=1", "c=40 k=40 groups=40 size=300 filter=4 pad=3",
                       "c=10 k=58 size=5x8 filter=3 pad=1 pass=forward", "n=900 c=2 k=2 size=7x30 filter=3 pad=1"});
}

GPU_TEST("the rolling kernel applies the whole epilogue", "[implicit_gemm][rolling][hopper]") {
  kForms.check_layers(device, {"n=2 c=16 k=24 size=6x9 filter=3 pad=1 bias activation=relu beta=0.5",
                               "c=16 k=7 size=6x9 filter=3 float_bias activation=gelu alpha=2 beta=1 z=odd",
                               "c=16 k=8 size=6x9 filter=3 activation=tanh x=nhwc,shift1 y=nhwc,shift1",
                               "c=3 k=16 size=12x14 filter=4 stride=2 pad=1 pass=data alpha=-2 beta=1"});
}

GPU_TEST("odd data stays in its windows in the rolling kernel", "[window][rolling][hopper]") {
  for (const char* layer : {"type=bfloat16 layout=nhwc n=2 c=32 k=32 groups=8 size=7x12 filter=3 pad=1 beta=1",
                            "math=tf32 n=2 c=3 k=16 size=13x18 filter=5 stride=2 pad=2 pass=data"})
    CHECK(check_oddities(device, layer, kRolling).count() > 0);
}
