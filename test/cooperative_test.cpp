// implicit_gemm.hopper_cooperative: its tiles, its clusters and its stores.
#include "fused_parts.h"
#include "harness/huge.h"
#include "harness/oddities.h"

namespace {

const std::string kSolver = "implicit_gemm.hopper_cooperative";

Coverage check_each(Device& device, std::initializer_list<const char*> prefixes,
                    std::initializer_list<const char*> cases) {
  Coverage coverage;
  for (const char* prefix : prefixes)
    for (const char* words : cases) {
      const Coverage own = check(device, std::string("layout=nhwc ") + prefix + " " + words, kSolver);
      CAPTURE(prefix, words);
      CHECK(own.count() > 0);
      coverage += own;
    }
  return coverage;
}

}  // namespace

// The forward cases have large batches, since the kernel takes no tiny ones.
GPU_TEST("the cooperative kernel in every pass", "[hopper][cooperative]") {
  check_each(device, {"pass=data", "pass=filter", "pass=filter float_dw"},
             {
                 "type=half n=3 c=152 k=296 size=9x11 filter=3 pad=1",
                 "type=bfloat16 n=2 c=72 k=24 size=9x7 filter=3x2 pad=2 after=0x1 dilation=1x2 alpha=0.5 beta=2",
                 "type=bfloat16 n=5 c=496 k=88 size=3x6x7",
                 "type=bfloat16 c=8 k=8 size=1x1",
                 "type=half n=2 c=40 k=64 size=100 filter=11 pad=25 dilation=5 x=nhwc,gap8 y=nhwc,gap8",
             });
  check_each(device, {"pass=forward"},
             {
                 "type=half n=4 c=152 k=296 size=9x11 filter=3 pad=1",
                 "type=bfloat16 n=211 c=72 k=24 size=9x7 filter=3x2 pad=2 after=0x1 dilation=1x2 alpha=0.5 beta=2",
                 "type=bfloat16 n=27 c=496 k=88 size=3x6x7",
                 "type=half n=51 c=40 k=64 size=100 filter=11 pad=25 dilation=5 x=nhwc,gap8 y=nhwc,gap8",
             });
  check_each(
      device, {"pass=forward", "pass=filter"},
      {"type=half n=141 c=24 k=72 size=17x18 filter=3 stride=2", "type=bfloat16 n=75 c=176 k=192 size=15x13 stride=2"});
}

GPU_TEST("the cooperative kernel on planes", "[hopper][cooperative]") {
  check_each(device, {"layout=nchw pass=data", "layout=nchw pass=filter", "layout=nchw pass=filter float_dw"},
             {"type=half n=3 c=152 k=291 size=12x14", "type=bfloat16 n=5 c=72 k=21 size=8 alpha=0.5 beta=2",
              "type=bfloat16 n=9 c=320 k=96 size=128 x=nchw,gap8 y=nchw,gap8"});
  check_each(device, {"layout=nchw pass=filter math=tf32"},
             {"n=7 c=148 k=291 size=14x14", "n=2 c=12 k=9 size=4 alpha=0.5 beta=2"});
  check_each(device, {"layout=nchw pass=forward type=half"},
             {"n=19 c=152 k=291 size=12x14", "n=35 c=320 k=96 size=128 x=nchw,gap8 y=nchw,gap8 alpha=0.5 beta=2",
              "n=3 c=64 k=250 size=56x60 bias activation=clipped parameter=6",
              "n=481 c=24 k=77 size=8x9 bias z=nchw beta=1 activation=silu"});
}

GPU_TEST("the cooperative kernel on ragged channels", "[hopper][cooperative]") {
  check_each(device, {"pass=data", "pass=filter", "pass=filter float_dw"},
             {"type=half n=8 c=151 k=90 size=7x7", "type=bfloat16 n=2 c=128 k=63 size=14x14 alpha=0.5 beta=2",
              "type=bfloat16 n=4 c=9 k=264 size=2x3x5", "type=half n=2 c=124 k=260 size=9x9 w=nchw,gap1",
              "type=bfloat16 n=8 c=1045 k=10 size=1"});
  check_each(device, {"pass=forward"},
             {"type=half n=8 c=58 k=261 size=15x17 bias activation=relu",
              "type=bfloat16 n=16 c=1044 k=128 size=7x9 float_bias",
              "type=bfloat16 n=8 c=64 k=185 size=37x39 bias z=nhwc beta=1 activation=silu",
              "type=half n=104 c=11 k=9 size=45x47"});
  for (const char* pass : {"pass=forward", "pass=data", "pass=filter"})
    CHECK(check_oddities(device, Case("type=half layout=nhwc n=2 c=126 k=133 size=8x8").with(pass), kSolver + "/64x64")
              .count() > 0);
}

GPU_TEST("the cooperative kernel in strided backward-data", "[hopper][cooperative]") {
  check_each(device, {"pass=data"},
             {"type=half n=3 c=152 k=296 size=16x18 filter=3 pad=1 stride=2",
              "type=bfloat16 n=5 c=72 k=24 size=17x13 filter=3 stride=2 alpha=0.5 beta=2",
              "type=bfloat16 n=2 c=128 k=520 size=8x8 filter=4 pad=1 stride=2",
              "type=half n=2 c=40 k=64 size=301 filter=7 pad=5 dilation=2 stride=3 x=nhwc,gap8 y=nhwc,gap8",
              "type=half n=2 c=64 k=48 size=5x9x8 filter=2x3x5 pad=1 stride=2x1x2 beta=1",
              "type=bfloat16 n=9 c=8 k=8 size=75x77 filter=2 stride=2",
              "type=half n=70 c=16 k=16 size=1x3 filter=3 pad=1 stride=2"});
}

GPU_TEST("the cooperative kernel over several waves", "[hopper][cooperative]") {
  Coverage coverage =
      check_each(device, {"type=bfloat16 n=3 size=75x77"}, {"pass=forward c=80 k=128", "pass=data c=64 k=200 beta=1"});
  coverage += check_each(device, {"pass=filter"},
                         {"type=half c=256 k=256 size=37x41", "type=half c=256 k=1152 size=5x7 filter=3x5"});
  coverage += check_each(device, {"pass=forward"}, {"type=half c=1160 k=512 size=27x41"});
  coverage += check_each(device, {"pass=forward bias activation=relu", "pass=data beta=1"},
                         {"type=bfloat16 n=2 c=488 k=472 size=9x11 filter=3 pad=1"});
  for (const char* variant : {"128x256_1x1x1", "128x64_1x2x1", "192x128_2x1x1", "64x64_2x2x1", "128x128_1x2x4"})
    CHECK(coverage.count(kSolver + "/" + variant) > 0);
}

// The last tile ends with a whole box, with a short one, or within its first.
GPU_TEST("the cooperative kernel with a short last tile", "[hopper][cooperative]") {
  check_each(device, {"pass=data", "pass=filter"},
             {"type=half n=2 c=320 k=200 size=9x11", "type=bfloat16 n=2 c=264 k=448 size=9x11 beta=1"});
}

// Rounds start at about 90 MB. The last one has tiles for only some of its blocks.
GPU_TEST("the cooperative kernel in several rounds", "[hopper][cooperative]") {
  for (const char* words : {"type=bfloat16 layout=nhwc pass=forward n=7 c=24 k=128 size=251x249",
                            "type=half layout=nchw pass=data n=7 c=128 k=24 size=252x250"})
    for (const char* variant : {"/128x128_1x1x1", "/128x128_2x1x1", "/192x64_1x2x1"}) {
      CAPTURE(words, variant);
      CHECK(check_huge(device, words, kSolver + variant).count() > 0);
    }
}

GPU_TEST("the cooperative kernel's epilogues", "[hopper][cooperative]") {
  check_each(device, {"pass=forward type=half", "pass=forward type=bfloat16"},
             {
                 "n=4 c=256 k=96 size=14x14 filter=3 pad=1 bias activation=relu",
                 "n=123 c=72 k=248 size=9x7 float_bias alpha=-2 activation=clipped parameter=6",
                 "n=53 c=64 k=136 size=17x18 bias z=nhwc beta=1 activation=relu",
                 "n=141 c=1000 k=8 size=5x5 float_bias activation=gelu",
                 "n=17 c=16 k=168 size=3x6x7 filter=2x3x3 pad=1 activation=elu parameter=1",
                 "n=291 c=48 k=128 size=70 bias activation=leaky parameter=0.25",
             });
}
