// The 16-bit Hopper kernels: each loader and each store, at the edges of tiles and of TMA's ranges.
#include "fused_parts.h"

namespace {

Coverage check_layouts(Device& device, std::initializer_list<const char*> cases) {
  Coverage coverage;
  for (const char* words : cases)
    for (const char* storage : {"type=bfloat16 layout=nhwc", "type=half layout=nchw"})
      coverage += check(device, std::string(storage) + " " + words, "implicit_gemm.hopper");
  return coverage;
}

}  // namespace

GPU_TEST("16-bit Hopper kernels at unit stride", "[hopper][unit]") {
  check_layouts(device, {
                            "n=3 c=64 k=128 size=16x24 filter=3 pad=1",
                            "n=5 c=72 k=136 size=7x7 filter=3 pad=1 alpha=0.5 beta=2",
                            "n=2 c=16 k=24 size=30x14 filter=5x4 pad=3x0 after=1x2 dilation=1x2 flip",
                            "n=2 c=24 k=72 size=33x20 filter=3 pad=12 dilation=12 float_dw",
                            "n=2 c=40 k=16 size=700 filter=11 pad=25 dilation=5",
                            "n=2 c=16 k=72 size=3x18x8 filter=3 pad=1",
                            "n=2 c=96 k=256 groups=2 size=9x12 filter=3 pad=1",
                            "n=1 c=58 k=77 size=12x12 filter=2 pad=3",
                            "n=2 c=16 k=16 size=9x56 filter=3 pad=1",
                        });
}

GPU_TEST("bands of small channels-last images", "[hopper][fusion]") {
  for (const std::string shape :
       {"type=half n=3 c=72 k=56 size=14x14 filter=3 pad=1 layout=nhwc",
        "type=bfloat16 n=2 c=128 k=128 groups=2 size=2x19x11 filter=1x2x5 pad=0x1x2 layout=nhwc"}) {
    check(device, shape + " pass=forward beta=1", "implicit_gemm.hopper/band");
    check_fused(device, shape + " pass=forward", "statistics=batch", "implicit_gemm.hopper/fused_band");
  }
  check_fused(device, "type=half n=3 c=56 k=72 size=13x14 filter=3 pad=1 layout=nhwc pass=data activation=relu",
              "norm_gradient=batch", "implicit_gemm.hopper/fused_band");
}

GPU_TEST("16-bit Hopper kernels at other strides", "[hopper][strided]") {
  check_layouts(device, {
                            "n=3 c=72 k=80 size=24x32 filter=3 pad=1 stride=2",
                            "n=2 c=16 k=64 size=15x17 filter=4 pad=1 stride=2 beta=1",
                            "n=2 c=16 k=24 size=32x29 filter=5x2 pad=1 stride=3 dilation=2x3",
                            "n=3 c=136 k=72 size=12x16 filter=1 stride=2",
                            "n=3 c=24 k=72 size=5x7x14 filter=1 stride=3x2x2 alpha=2",
                            "n=2 c=16 k=16 size=7x10 filter=1 stride=2 beta=1",
                            "n=1 c=16 k=16 size=7x9x11 filter=3 pad=1 stride=2",
                            "n=2 c=16 k=16 size=401 filter=3 pad=1 stride=8",
                            "n=2 c=16 k=16 size=9x9 filter=1 pad=2 stride=2",
                        });
}

GPU_TEST("Hopper's backward-data stores the zeros between the results of one tap", "[hopper][spread]") {
  for (const char* text : {"n=5 c=136 k=72 size=28x28 stride=2", "n=3 c=24 k=72 size=6x7x14 stride=3x1x2 alpha=2",
                           "n=2 c=48 k=48 groups=2 size=4x6x10 stride=2", "n=70 c=16 k=16 size=2x2 stride=2",
                           "n=3 c=72 k=16 size=602 stride=2", "n=2 c=16 k=16 size=8x10 stride=2 beta=1"})
    check(device, std::string("type=half layout=nchw pass=data ") + text, "implicit_gemm.hopper/spread");
}

GPU_TEST("Hopper's backward-data stores the phases of one or two rows together", "[hopper][phases]") {
  for (const char* text :
       {"n=5 c=136 k=72 size=28x28 filter=3 pad=1 stride=2 alpha=2", "n=3 c=72 k=16 size=13x10 filter=3 pad=1 stride=2",
        "n=2 c=72 k=24 size=12x20 filter=1x3 pad=0x1 stride=2",
        "n=2 c=72 k=24 size=12x20 filter=3 pad=2 dilation=2x1 stride=2",
        "n=2 c=72 k=16 size=6x6x12 filter=2 stride=3x2x2"})
    for (const char* kernel : {"run_128x64", "run_64x"})
      check(device, std::string("type=half layout=nchw pass=data ") + text,
            std::string("implicit_gemm.hopper/") + kernel);
}

// The kernel before copies the first groups of tickets. These streams end within a group, and one within a claim.
GPU_TEST("Hopper's streams of channels-first inputs", "[hopper][streams]") {
  for (const std::string text :
       {"n=7 c=72 k=136 size=26x28 filter=3 pad=1", "n=45 c=16 k=72 size=40x40 filter=3 pad=1 stride=2"}) {
    check(device, "type=half layout=nchw pass=forward " + text, "implicit_gemm.hopper/run_128x64_streamed");
    check(device, "type=half layout=nchw pass=data " + text, "implicit_gemm.hopper/run_128x64_streamed");
    check(device, "type=half layout=nchw pass=filter " + text, "implicit_gemm.hopper_filter/run_128x128_streamed");
    check(device, "type=half layout=nchw x=nhwc pass=filter " + text,
          "implicit_gemm.hopper_filter/run_128x128_streamed");
  }
}

GPU_TEST("16-bit Hopper kernels with one tap", "[hopper][pointwise]") {
  check_layouts(device, {
                            "n=3 c=264 k=136 size=8x11",
                            "n=5 c=72 k=200 size=14x14 beta=-1 float_dw",
                            "n=7 c=64 k=64 size=7x7",
                            "n=3 c=48 k=48 groups=2 size=40 y=nhwc",
                            "n=40 c=64 k=64 size=1",
                            "n=2 c=63 k=31 size=6x8 x=nhwc,gap1 y=nhwc,gap1",
                        });
}

GPU_TEST("16-bit Hopper kernels whose last boxes of channels and filters are short", "[hopper][short_boxes]") {
  check_layouts(device, {
                            "n=2 c=96 k=160 size=9x12 filter=3 pad=1 beta=1",
                            "n=2 c=160 k=96 size=12x16 filter=3 pad=1 stride=2",
                            "n=2 c=192 k=192 groups=2 size=3x6x8 filter=2 float_dw",
                            "n=3 c=96 k=96 size=8x11",
                            "n=2 c=168 k=328 size=8x16 filter=1x3 pad=0x1",
                            "n=2 c=384 k=640 groups=2 size=8x9 beta=1",
                            "n=2 c=144 k=112 size=9x8 filter=3 pad=1",
                            "n=2 c=48 k=288 size=2x5x8 filter=2",
                            "n=2 c=240 k=48 groups=3 size=9x8 filter=3 pad=1 stride=2",
                        });
}

GPU_TEST("Hopper's backward-filter on lines of taps", "[hopper][line]") {
  for (const char* text :
       {"n=2 c=72 k=64 size=300 filter=11 dilation=5 pad=25", "n=3 c=16 k=72 size=9x20 filter=1x7 pad=0x3 beta=1",
        "c=32 k=32 groups=2 size=3x1x70 filter=2x1x2 flip float_dw",
        "n=2 c=8 k=24 size=136 filter=9 pad=4 layout=nchw"})
    check(device, std::string("type=half layout=nhwc pass=filter ") + text, "implicit_gemm.hopper_filter/line");
}

GPU_TEST("Hopper's backward-filter cuts a large gradient in two", "[hopper][cut]") {
  for (const char* text : {"layout=nhwc beta=-1", "layout=nchw float_dw"})
    check(device, std::string("type=half pass=filter n=2 c=32 k=1096 size=111 filter=48 ") + text,
          "implicit_gemm.hopper_filter/cut");
}

GPU_TEST("Hopper's backward-filter sums dy", "[hopper][fusion]") {
  for (const char* text : {"n=3 c=136 k=200 size=12x11 filter=3 pad=1 alpha=2 beta=-1",
                           "n=2 c=16 k=48 groups=2 size=900 filter=5 float_dw", "n=9 c=200 k=8 size=40x40 stride=2"})
    check_fused(device, std::string("type=half layout=nhwc pass=filter ") + text, "bias_gradient float_terms",
                "implicit_gemm.hopper_filter/fused");
}

// More tiles than multiprocessors, so that rings wrap, consumers alternate and filters stay resident.
GPU_TEST("16-bit Hopper kernels over several waves", "[hopper][waves]") {
  check_layouts(device, {
                            "n=9 c=8 k=8 size=64x64 filter=3 pad=1",
                            "n=9 c=8 k=72 size=56x56",
                            "n=12 c=8 k=136 size=56x56 bias beta=1 activation=silu",
                            "n=16 c=8 k=8 size=96x96 filter=2x1 stride=2",
                        });
}

GPU_TEST("16-bit Hopper kernels with each epilogue", "[hopper][epilogue]") {
  check_layouts(device, {
                            "n=3 c=16 k=136 size=12x16 filter=3 pad=1 bias activation=relu alpha=2",
                            "n=3 c=16 k=72 size=12x16 filter=3 pad=1 float_bias activation=leaky parameter=0.25",
                            "n=3 c=16 k=72 size=12x16 bias activation=clipped parameter=6 beta=1",
                            "n=3 c=16 k=136 size=10x14 filter=3 pad=1 activation=sigmoid beta=1",
                            "n=3 c=32 k=128 groups=2 size=12x16 filter=3 pad=1 bias activation=elu parameter=1",
                            "n=3 c=16 k=76 size=6x6 activation=tanh beta=-1",
                            "n=3 c=16 k=136 size=6x6 bias activation=hardswish",
                            "n=3 c=16 k=72 size=9x7 filter=3 bias activation=gelu z=nhwc beta=0.5",
                            "n=3 c=16 k=72 size=9x7 filter=3 x=odd w=nchw,shift1 y=nhwc,shift1 beta=1",
                            "n=3 c=16 k=72 size=9x8 filter=3 pad=1 x=nhwc,gap8 y=nhwc,gap8",
                        });
}

GPU_TEST("Hopper's blocks in pairs, over several laps of their rings", "[hopper][pairs]") {
  Coverage coverage;
  for (const char* text : {"n=5 c=136 k=256 size=61x61", "n=2 c=72 k=128 size=41x50 filter=3 pad=1 beta=1",
                           "n=3 c=128 k=128 size=20x23 filter=3 pad=1 stride=2"})
    coverage += check(device, std::string("type=half layout=nhwc ") + text, "implicit_gemm.hopper");
  for (const char* kernel : {"hopper/run_128x128_1x2", "hopper/run_128x128_2x1", "hopper_filter/run_128x64_2x1",
                             "hopper_filter/square_8x8_1x2", "hopper_filter/square_8x8_1x1x2"})
    CHECK(coverage.count(std::string("implicit_gemm.") + kernel) > 0);
}

GPU_TEST("Hopper's kernel for small layers", "[hopper][small]") {
  for (const char* type : {"type=half ", "type=bfloat16 "})
    for (const char* text : {
             "c=256 k=96 size=14x14 filter=3 pad=1 bias activation=relu",
             "n=3 c=72 k=70 size=9x7 filter=3 pad=2 stride=2x1 dilation=1x2 alpha=0.5 beta=2",
             "c=1000 k=2 size=5x5 float_bias activation=gelu",
             "n=2 c=64 k=136 size=17x18 stride=2 bias z=nhwc beta=1 activation=clipped parameter=6",
             "c=16 k=34 size=3x6x7 filter=2x3x3 pad=1 activation=elu parameter=1",
             "n=2 c=40 k=64 size=100 filter=11 pad=25 dilation=5 x=nhwc,gap8 y=nhwc,gap2",
         })
      check(device, std::string("pass=forward layout=nhwc ") + type + text, "implicit_gemm.hopper_small");
}

GPU_TEST("Hopper's kernel for small layers in every pass, over several laps of its ring", "[hopper][small]") {
  for (const char* pass : {"pass=forward ", "pass=data ", "pass=filter ", "pass=filter float_dw "})
    for (const char* text : {
             "type=half n=3 c=200 k=328 size=19x21 filter=3 pad=1",
             "type=bfloat16 n=2 c=72 k=24 size=9x7 filter=3x2 pad=2 after=0x1 dilation=1x2 alpha=0.5 beta=2",
             "type=bfloat16 n=5 c=136 k=8 size=3x6x7",
             "type=half n=2 c=96 k=160 size=6x7 filter=3",
             "type=half n=2 c=40 k=64 size=100 filter=11 pad=25 dilation=5 x=nhwc,gap8",
         })
      CHECK(check(device, std::string("layout=nhwc ") + pass + text, "implicit_gemm.hopper_small").count() > 0);
  check(device, "pass=filter type=half layout=nhwc n=2 c=24 k=72 size=17x18 filter=3 stride=2 flip",
        "implicit_gemm.hopper_small");
}

GPU_TEST("Hopper's kernel for channels-last TF32", "[hopper][tf32]") {
  for (const char* text : {
           "n=3 c=64 k=128 size=16x24 filter=3 pad=1",
           "n=5 c=44 k=136 size=7x7 filter=3 pad=1 alpha=0.5 beta=2",
           "n=2 c=16 k=24 size=30x14 filter=5x4 pad=3x0 after=1x2 dilation=1x2 flip",
           "n=2 c=40 k=16 size=700 filter=11 pad=25 dilation=5 w=nchw",
           "n=2 c=12 k=72 size=3x18x8 filter=3 pad=1",
           "n=2 c=16 k=64 size=15x17 filter=4 pad=1 stride=2 beta=1",
           "n=3 c=24 k=72 size=5x7x14 filter=1 stride=3x2x2 alpha=2",
           "n=2 c=10 k=10 size=9x9 filter=3 x=nhwc,gap2 y=nhwc,gap2",
           "n=12 c=8 k=256 size=56x56 bias beta=1 activation=silu",
           "n=3 c=16 k=70 size=12x16 bias activation=clipped parameter=6 z=nhwc beta=1",
           "n=3 c=18 k=35 size=7x9 filter=3 pad=1 stride=2 layout=nchw beta=1",
           "n=3 c=17 k=32 size=7x9 stride=2 x=nchw y=nhwc,shift1",
           "n=3 c=16 k=2 size=9x7 filter=3 bias activation=gelu",
       })
    check(device, std::string("type=float math=tf32 layout=nhwc ") + text, "implicit_gemm.hopper_tf32");
}

GPU_TEST("16-bit Hopper kernels that pool", "[hopper][pooled]") {
  const Coverage coverage = check_layouts(
      device, {
                  "n=3 c=16 k=136 size=36x16 filter=3 pad=1 bias activation=relu pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=16 k=77 size=10x21 filter=3 activation=silu y=odd pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=72 k=24 size=13x19 filter=3 alpha=-1 pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=16 k=72 size=2x10x12 beta=1 z=nchw pool=max pool_filter=1x2x2 pool_stride=1x2x2",
                  "n=2 c=16 k=72 size=10x12 beta=1 z=nhwc pool=max pool_filter=2 pool_stride=2",
                  "n=3 c=72 k=136 size=19x28 bias activation=relu pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=64 k=72 size=7x60 bias pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=64 k=72 size=6x72 pool=max pool_filter=2 pool_stride=2",
                  "n=2 c=24 k=192 size=9x44 beta=1 pool=max pool_filter=2 pool_stride=2",
                  "n=5 c=16 k=16 size=3x2 filter=3 pad=1 pool=max pool_filter=2 pool_stride=2",
              });
  CHECK(coverage.count("implicit_gemm.hopper/pooled_strip") > 0);
  CHECK(coverage.count("implicit_gemm.hopper/pooled_planes") > 0);
}
