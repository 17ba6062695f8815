// The kernels for small groups on flat channels-first planes.
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

const std::string kSolver = "implicit_gemm.flat";

const char* const kLayers[] = {
    "n=3 c=64 k=64 groups=16 size=56x56",   // several tiles to an image
    "n=70 c=512 k=512 groups=32 size=6x6",  // several tiles to a block, in chunks of 8 bytes
    "n=3 c=15 k=35 groups=5 size=10x6",     // bundles that fill no octet
    "n=2 c=42 k=14 groups=14 size=38x2",    // every pixel at the end of a row
    "n=5 c=24 k=24 groups=24 size=14x14",
};

Case layer(const char* text) { return Case(text).with("filter=3 pad=1"); }

void check_formats(Device& device, const char* text) {
  for (const char* type : {"type=bfloat16", "type=half", "math=tf32"})
    CHECK(check(device, layer(text).with(type), kSolver).count() >= 3);
}

void check_variations(Device& device, const char* text) {
  for (const char* variation : {"type=bfloat16 bias activation=leaky parameter=0.25 alpha=2 flip",
                                "math=tf32 float_bias activation=silu z=nchw beta=1 w=nhwc",
                                "type=half alpha=0.5 beta=-1 w=odd", "type=bfloat16 float_dw pass=filter"})
    CHECK(check(device, layer(text).with(variation), kSolver).count() > 0);
}

}  // namespace

GPU_TEST("flat planes in every format", "[flat][sm80]") {
  for (const char* text : kLayers) check_formats(device, text);
  for (const char* type : {"type=bfloat16", "type=half"})
    CHECK(check(device, layer("n=2 c=64 k=58 groups=2 size=20x22").with(type), kSolver).count() >= 2);
}

GPU_TEST("flat planes with epilogues and awkward filters", "[flat][sm80]") {
  for (const char* text : kLayers) check_variations(device, text);
}

// On other cards two blocks lack the shared memory for some passes of these. The second has halos longer than a tile.
GPU_TEST("flat planes in wide bundles", "[flat][hopper]") {
  for (const char* text : {"n=2 c=48 k=48 groups=2 size=27x28", "n=2 c=17 k=3 size=4x130"}) {
    check_formats(device, text);
    check_variations(device, text);
  }
}

GPU_TEST("odd data stays in its windows in flat planes", "[flat][window][sm80]") {
  for (const char* text :
       {"type=bfloat16 n=2 c=32 k=32 groups=8 size=14x14 beta=1", "math=tf32 c=12 k=6 groups=3 size=9x10",
        "type=half c=48 k=40 groups=2 size=6x18 bias activation=relu"})
    CHECK(check_oddities(device, layer(text), kSolver).count() > 0);
}
