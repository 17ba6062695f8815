// Tensors and grids past the limits of 32 and 16 bits, on every solver that takes them.
#include "harness/huge.h"

#include "harness/harness.h"

GPU_TEST("2^31 output elements", "[huge]") {
  check_huge(device, "n=42 c=3 k=64 size=64x224x224 filter=1x7x7 stride=1x2x2 pad=0x3x3");
}

GPU_TEST("2^31 bytes but fewer elements", "[huge]") {
  check_huge(device, "type=bfloat16 layout=nhwc c=16 k=16 size=124x1282x722 filter=1x3x3");
}

GPU_TEST("2^32 elements in one image", "[huge]") {
  check_huge(device, "type=bfloat16 c=3 k=128 size=24x1008x1792 filter=3 pad=1");
}

GPU_TEST("2^31 elements in groups", "[huge]") { check_huge(device, "type=half n=50000 c=8 k=16 groups=8 size=1x3840"); }

GPU_TEST("more than 65535 blocks along an axis", "[huge]") {
  for (const char* form : {"type=float", "type=bfloat16 layout=nhwc"}) {
    check_huge(device, Case("c=65536 k=65536 groups=65536 size=4 filter=2 pad=1 after=0").with(form));
    check_huge(device, Case("c=512 k=512 size=256x256 filter=3 pad=1").with(form));
    check_huge(device, Case("n=70000 c=16 k=16 size=2x2 filter=3 pad=1").with(form));
  }
}

GPU_TEST("pooling and conversion of very many rows and channels and elements", "[huge]") {
  for (const char* storage : {"type=float x=nchw y=nhwc", "type=bfloat16 x=nhwc y=nchw"}) {
    check_huge_layers(device, Case("size=16777217x2 pool_filter=2 pool_stride=2").with(storage));
    check_huge_layers(device, Case("size=16777217x2 pool_filter=1x2 pool_stride=1x2").with(storage));
    check_huge_layers(device, Case("c=1000000 size=4 pool_filter=2 pool_stride=2").with(storage));
  }
  for (const char* storage : {"x=nchw y=nhwc", "x=nhwc y=nchw"})
    check_huge_layers(device, Case("type=half n=65 c=64 size=1024x1024 pool_filter=2 pool_stride=2").with(storage));
}

HOST_TEST("the check by samples passes what the oracle passes", "[harness]") {
  const Case c = "n=2 c=4 k=6 groups=2 size=5x9x8 filter=2x3x2 stride=1x2x3 dilation=2x1x1 pad=1 x=nhwc y=nchw,gap1";
  CHECK(check(device, c).count() > 0);
  CHECK(check_huge(device, c).count() >= 3);
  check_huge_layers(device, c.with("pool_filter=2x2x3 pool_stride=2x2x3"));
}
