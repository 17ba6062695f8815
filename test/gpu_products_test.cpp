// The GPU kernels that take every problem as a matrix product: the general implicit GEMM and im2col.
#include "harness/harness.h"

namespace {

void check_edges(const Device& device, const std::string& solver) {
  for (const char* text : {
           "n=1 c=9 k=3 size=32x32 filter=5 stride=3 pad=1",              // phases of unequal depth
           "n=2 c=5 k=7 size=9x11 filter=1x2 stride=4x3 pad=3x0 beta=1",  // phases with no taps
           "n=2 c=6 k=4 groups=2 size=5x6x7 filter=2x3x2 stride=2 dilation=1x2x3 pad=2 flip type=double",
           "n=3 c=130 k=150 size=9x10 filter=3 pad=1 math=strict",     // ragged large tiles, a folded sum
           "n=2 c=3 k=20 size=16x24 filter=4x8 stride=4x8 type=half",  // patches
           "n=5 c=48 k=40 size=7x9 type=bfloat16 float_dw",            // images as pieces
           "n=5 c=48 k=40 groups=2 size=7x9 layout=nhwc,gap8,shift1 alpha=2 beta=-0.5",
           "n=3 c=4 k=6 size=150x131 pass=filter",  // slices with a remainder
           "n=1 c=9001 k=5 size=3x3 pass=forward bias activation=relu",
           "n=4 c=2 k=3 size=100000 filter=3 pass=filter type=half float_dw math=strict",
           "n=2 c=3 k=4 size=5 filter=2 stride=3000000000 dilation=2999999999 pad=3000000000",  // 64-bit positions
           "n=1 c=70000 k=70000 groups=70000 size=4 filter=2 pad=1 after=0",
       }) {
    INFO(text);
    CHECK(check(device, text, solver).count() > 0);
  }
}

}  // namespace

GPU_TEST("the general implicit GEMM at its edges", "[implicit_gemm][general]") {
  check_edges(device, "implicit_gemm.general");
}

GPU_TEST("im2col through cuBLAS at its edges", "[im2col][cublas]") { check_edges(device, "im2col.cublas"); }
