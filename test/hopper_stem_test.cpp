// The wgmma kernels for layers with a few channels on one side, at the edges of their tiles, stores and stages.
#include "harness/forms.h"
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

const char* const kStem = "implicit_gemm.hopper_stem";
const SolverForms kForms = {kStem, {"type=bfloat16 layout=nhwc", "type=half", "math=tf32"}};

}  // namespace

GPU_TEST("a first layer stores channels that lie last but fill no vectors", "[stem][hopper]") {
  for (const std::string form : {"type=bfloat16", "math=tf32"})
    CHECK(check(device, form + " layout=nhwc pass=forward n=2 c=3 k=45 size=23x37 filter=7 stride=2 pad=3 bias",
                "implicit_gemm.hopper_stem")
              .count() > 0);
}

GPU_TEST("a first layer's backward-filter on bfloat16 planes, with large windows", "[stem][hopper]") {
  for (const std::string layer : {"k=64 size=37x48 filter=7 stride=2 pad=3", "k=96 size=16x26 filter=11"})
    CHECK(check(device, "type=bfloat16 pass=filter n=2 c=3 " + layer, kStem).count() > 0);
}

GPU_TEST("the wgmma kernels for first layers take every size of window and of slice", "[implicit_gemm][stem][hopper]") {
  kForms.check_layers(
      device, {"n=2 c=3 k=32 size=18x32 filter=3 stride=2 pad=1", "n=2 c=3 k=64 size=37x48 filter=7 stride=2 pad=3",
               "c=3 k=96 size=16x24 filter=11", "c=3 k=88 size=27x31 filter=11 stride=4",
               "n=2 c=1 k=264 size=1405 filter=10 stride=5", "c=16 k=40 size=9x12 filter=7x9 pad=3x4 flip",
               "c=3 k=64 size=4x12x16 filter=3x7x7 stride=2 pad=1x3x3"});
}

GPU_TEST("the wgmma kernels for first layers serve last layers in reverse", "[implicit_gemm][stem][hopper]") {
  kForms.check_layers(
      device, {"n=2 c=128 k=3 size=9x16 filter=3 pad=1", "c=24 k=2 size=3x5x6 filter=2x3x4 pad=2x0x5 flip beta=1"});
}

GPU_TEST("the wgmma kernels for first layers with every kind of store", "[implicit_gemm][stem][hopper]") {
  kForms.check_layers(device, {"n=2 c=3 k=6 size=11x13 filter=3 pass=forward", "n=2 c=2 k=16 size=16x6 pass=forward",
                               "c=3 k=16 size=7x300 filter=3 pad=1", "n=700 c=2 k=8 size=4x6 filter=2 pad=1 after=0",
                               "c=3 k=40 size=9x10 filter=3 pad=1 pass=forward x=odd y=odd",
                               "c=3 k=40 size=9x10 filter=3 pad=1 bias activation=relu beta=0.5",
                               "c=4 k=24 size=9x16 filter=3 pad=1 float_bias activation=silu alpha=2 beta=1 z=nhwc"});
  CHECK(check(device, "math=tf32 layout=nhwc c=3 k=44 size=9x10 filter=3 bias", kStem).count() > 0);
  CHECK(check(device, "type=half c=3 k=16 size=20x24 filter=5 pass=filter float_dw beta=1", kStem).count() > 0);
}

GPU_TEST("the wgmma kernels for first layers pool as they store", "[implicit_gemm][stem][hopper][pooled]") {
  const std::string pooled = std::string(kStem) + "/pooled";
  for (const std::string type : {"type=bfloat16", "type=half"})
    for (const char* layer : {
             "n=2 c=3 k=64 size=70x136 filter=7 stride=2 pad=3 bias activation=relu pool_filter=3 pool_pad=1",
             "c=3 k=96 size=37x48 filter=7 stride=2 alpha=-2 pool_filter=3 pool_ceil",
             "n=3 c=3 k=40 size=21x75 filter=3 pad=1 pool_filter=2 activation=leaky parameter=0.25",
             "c=4 k=136 size=3x12x16 filter=3 pad=1 pool_filter=1x2x3 pool_stride=1x2x2 pool_pad=0x1x2",
             "c=1 k=8 size=9x11 filter=4 stride=2 pad=1 x=odd pool_filter=3x2 activation=clipped parameter=1",
         })
      CHECK(check(device, type + " pass=forward layout=nhwc pool=max pool_stride=2 " + layer, pooled).count() > 0);
}

GPU_TEST("odd data stays in its windows in the wgmma kernels for first layers", "[window][stem][hopper]") {
  for (const char* layer : {"type=bfloat16 layout=nhwc n=2 c=3 k=16 size=13x15 filter=3 beta=1",
                            "type=half layout=nhwc c=3 k=16 size=12x16 filter=4 stride=2 pad=1",
                            "math=tf32 c=3 k=8 size=15x21 filter=5 stride=2"})
    CHECK(check_oddities(device, layer, kStem).count() > 0);
}
