// The implicit GEMM on mma.sync, alone and in clusters.
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

void check_edges(const Device& device, const std::string& solver,
                 const Strings& formats = {"type=half", "type=bfloat16", "math=tf32", "math=default"}) {
  Coverage coverage;
  for (const std::string& format : formats) {
    for (const char* text : {
             "n=2 c=72 k=136 size=9x10 filter=3 pad=1 layout=nhwc",  // ragged tiles, whole vectors
             "n=2 c=40 k=72 size=7x7 filter=3 pad=1 beta=0.5",       // single elements
             "n=3 c=200 k=68 size=14x14 float_dw",                   // vectors of four along the pixels
             "n=3 c=34 k=38 size=6x5 filter=2 layout=nhwc flip",     // vectors of two
             "n=2 c=32 k=48 groups=2 size=9x11 filter=3x2 stride=3 pad=1 layout=nhwc,gap8",  // nine phases, three empty
             "n=2 c=16 k=24 size=5x6x7 filter=3 stride=2 dilation=1x2x1 pad=2 x=nhwc y=nchw,shift1",
             "n=1 c=520 k=64 size=4x4 filter=3 pad=1 pass=forward bias activation=relu z=nchw beta=1",  // many batches
             "n=1 c=64 k=32 size=8x8 pass=forward float_bias activation=gelu layout=nhwc",
         }) {
      Case c = Case(text).with(format);
      if (c.type == kFloat) c.float_dw = false;
      coverage += check(device, c, solver);
    }
  }
  expect_every_solver_ran(coverage, solver);
}

}  // namespace

GPU_TEST("the mma.sync kernel at its edges", "[implicit_gemm][ampere][sm80]") {
  check_edges(device, "implicit_gemm.ampere");
}

GPU_TEST("the mma.sync kernel's steady loop in every pass", "[implicit_gemm][ampere][sm80]") {
  for (const char* format : {"type=bfloat16 ", "math=tf32 "})
    for (const char* text : {
             "n=3 c=128 k=192 size=11x9 filter=3 pad=1 layout=nhwc",           // taps inside lines of channels
             "n=2 c=136 k=72 size=3x5x6 filter=2x3x2 pad=1 layout=nhwc flip",  // no digit to spare
             "n=2 c=576 k=1088 size=9x8 filter=1x2 stride=2 layout=nhwc",      // splits, and phases with no taps
             "n=5 c=264 k=264 size=7x9",                                       // planes that are not whole vectors
             "n=5 c=264 k=264 size=8x9",
         })
      CHECK(check(device, std::string(format) + text, "implicit_gemm.ampere").count() > 0);
  check(device, "type=half n=3 c=128 k=128 size=11x9 filter=3 pad=1 layout=nhwc", "implicit_gemm.ampere/256x64");
}

GPU_TEST("the mma.sync kernel's store of rounded tiles, and its staged operands", "[implicit_gemm][ampere][sm80]") {
  for (const char* layer :
       {"n=3 c=72 k=200 size=12x10 filter=3 pad=1 alpha=0.5", "n=2 c=32 k=48 groups=2 size=8x16 stride=2",
        "n=3 c=24 k=136 size=8x13 bias activation=relu", "n=2 c=40 k=16 size=8x8 filter=2 flip beta=1"})
    for (const char* form : {"type=half layout=nhwc", "type=bfloat16"})
      CHECK(check(device, Case(form).with(layer), "implicit_gemm.ampere").count() > 0);
}

GPU_TEST("staged copies fill up ragged channels, or leave the filter as it lies", "[implicit_gemm][ampere][sm80]") {
  for (const char* layer :
       {"pass=filter n=5 c=37 k=72 size=7x7", "pass=filter n=2 c=9 k=21 size=9x5 filter=3 pad=1 alpha=2 beta=1",
        "pass=filter n=3 c=16 k=13 size=6x7 stride=2 w=nhwc", "pass=data n=3 c=72 k=264 size=7x7"})
    for (const char* form : {"type=bfloat16", "math=tf32"})
      CHECK(check(device, Case(form).with(layer), "implicit_gemm.ampere/128x64_staged").count() > 0);
}

GPU_TEST("the cluster kernel at its edges", "[implicit_gemm][cluster][hopper]") {
  check_edges(device, "implicit_gemm.cluster");
}

GPU_TEST("the kernel for Turing at its edges", "[implicit_gemm][turing]") {
  check_edges(device, "implicit_gemm.turing", {"type=half"});
}

GPU_TEST("odd data stays in its windows on Turing", "[window][turing]") {
  for (const char* layer : {"n=2 c=24 k=40 size=9x12 filter=3 pad=1 beta=1",
                            "c=48 k=80 groups=2 size=8x12 pass=forward layout=nhwc bias activation=relu"})
    CHECK(check_oddities(device, Case("type=half").with(layer), "implicit_gemm.turing").count() > 0);
}
