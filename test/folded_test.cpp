// Data passes as a 1x1 layer whose products are then added into the outputs.
#include "fused_parts.h"
#include "harness/forms.h"
#include "harness/oddities.h"

GPU_TEST("folded products match the oracle", "[im2col][sm80]") {
  const SolverForms forms{"im2col.folded", {"type=bfloat16", "type=half layout=nhwc", "math=tf32", "layout=nhwc"}};
  forms.check_layers(
      device,
      {"n=2 c=72 k=4 size=12x16 filter=3 pad=1", "n=3 c=33 k=5 size=9x7 filter=3x2 pad=4 dilation=2 alpha=0.5 beta=-2",
       "c=40 k=1 size=301 filter=30 pad=3", "n=2 c=32 k=2 size=6x7 filter=2x3 flip x=odd y=odd,gap8",
       "pass=data c=3 k=32 size=9x8 filter=3x2 stride=2 flip w=odd y=nchw,shift1",
       "n=2 c=32 k=3 size=11x10 filter=8 pad=2 bias beta=1 activation=relu",
       "pass=data n=2 c=4 k=96 size=16x16 filter=3 pad=1",
       "pass=data n=2 c=13 k=40 size=4x7x7 filter=3 pad=1 stride=2 alpha=2 beta=1",
       "pass=data n=3 c=16 k=64 size=13x14 filter=1 stride=2",
       "pass=data c=6 k=35 size=20x23 filter=2x7 pad=0x3 stride=3x4",
       "pass=data n=5 c=1 k=32 size=6x5 filter=3 pad=2 dilation=2"});
  for (const std::string& form : forms.forms)
    check_fused(device, form + " pass=data n=2 c=7 k=48 size=8x9 filter=3 stride=2 activation=gelu z=nhwc beta=1",
                "scale bias", forms.prefix);
}

GPU_TEST("a large filter takes the image's place", "[im2col][hopper]") {
  const SolverForms forms{"im2col.folded/swapped", {"math=tf32 pass=forward", "math=tf32 pass=data"}};
  forms.check_layers(device,
                     {"n=3 c=768 k=408 size=7x7 filter=1", "n=2 c=264 k=130 size=5x5 filter=1 alpha=2 beta=1",
                      "n=2 c=272 k=256 size=2x3x4 filter=1x3x3 pad=0x1x1", "c=37 k=45 size=3x3 filter=2 pad=1"});
  CHECK(check(device, Case("math=tf32 pass=forward n=3 c=256 k=200 size=13x14 stride=2"), forms.prefix).count() > 0);
  const SolverForms split{"im2col.folded/swapped_3", {"math=tf32 pass=forward", "math=tf32 pass=data"}};
  split.check_layers(device, {"n=5 c=408 k=504 size=7x7 filter=1"});
  CHECK(
      check(device, Case("math=tf32 pass=data n=2 c=70 k=256 size=9x9 filter=3 pad=1 stride=2"), forms.prefix).count() >
      0);
}

GPU_TEST("the TF32 kernel takes the groups of a 1x1 layer", "[implicit_gemm][hopper]") {
  const SolverForms forms{"implicit_gemm.hopper_tf32", {"math=tf32 layout=nhwc", "math=tf32"}};
  forms.check_layers(device, {"pass=forward n=3 c=120 k=240 groups=3 size=7x9 bias activation=relu beta=1",
                              "pass=forward n=2 c=32 k=64 groups=4 size=20x20"});
}

GPU_TEST("odd data stays in its windows where products are folded", "[window][im2col][hopper]") {
  for (const char* layer : {"type=bfloat16 pass=forward n=2 c=32 k=3 size=7x12 filter=3 pad=1 beta=1",
                            "math=tf32 pass=data n=2 c=24 k=272 size=5x6 filter=3 stride=2 pad=1",
                            "math=tf32 pass=forward n=2 c=272 k=40 size=3x3"})
    CHECK(check_oddities(device, layer, "im2col.folded").count() > 0);
}
