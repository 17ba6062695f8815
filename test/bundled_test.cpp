// The kernels for small groups of channels-last data.
#include "fused_parts.h"
#include "harness/oddities.h"

namespace {

const std::string kSolver = "implicit_gemm.bundled";

Case layer(const std::string& text) { return Case("layout=nhwc filter=3 pad=1").with(text); }

}  // namespace

GPU_TEST("small channels-last groups at their edges", "[bundled][sm80]") {
  for (const char* text : {
           "type=half n=3 c=48 k=48 groups=12 size=13x17",  // the last block has one slice
           "type=bfloat16 n=2 c=16 k=16 groups=2 size=9x30 pad=0x4 after=3x0 alpha=0.5 beta=-1",
           "type=half n=5 c=80 k=80 groups=5 size=1x1 x=nhwc,gap8 y=nhwc,gap8",
           "type=bfloat16 n=3 c=96 k=96 groups=3 size=16x7 float_dw beta=0.5",
           "type=half n=1 c=32 k=32 groups=2 size=20x19 pad=0",
           "type=half n=51 c=2048 k=2048 groups=512 size=9x3",  // more tiles than the ring has stages
       }) {
    CHECK(check(device, layer(text), kSolver).count() >= 3);
    CHECK(check(device, layer(text).with("stride=2"), kSolver).count() >= 2);
    CHECK(check(device, layer(text).with("dilation=3 pad=3 after=4x3"), kSolver).count() >= 3);
  }
}

GPU_TEST("small channels-last groups take on the parts of the output", "[fusion][bundled][sm80]") {
  const std::pair<const char*, const char*> all_parts[] = {
      {"pass=forward", "statistics=batch"},
      {"pass=forward stride=2 activation=relu z=nhwc beta=1", "bias statistics=batch"},
      {"pass=forward activation=gelu", "scale bias float_terms preactivation"},
      {"pass=forward activation=leaky parameter=0.25 z=nhwc beta=1", "late"},
      {"pass=data dilation=2 pad=2", "statistics=batch"}};
  for (const char* text :
       {"type=half n=3 c=48 k=48 groups=6 size=13x17", "type=bfloat16 n=7 c=64 k=64 groups=2 size=7x9",
        "type=half n=9 c=1024 k=1024 groups=64 size=18x18"})
    for (const auto& [words, parts] : all_parts)
      CHECK(check_fused(device, layer(text).with(words).text(), parts, kSolver + "/fused_").count() > 0);
}

GPU_TEST("odd data stays in its windows in small channels-last groups", "[bundled][window][sm80]") {
  for (const char* text :
       {"type=bfloat16 n=2 c=32 k=32 groups=8 size=14x14 beta=1", "type=half c=16 k=16 groups=4 size=9x19 dilation=2",
        "type=half c=16 k=16 groups=2 size=9x10 stride=2 pad=0",
        "type=half c=48 k=48 groups=3 size=6x18 bias activation=relu"})
    CHECK(check_oddities(device, layer(text), kSolver).count() > 0);
}
