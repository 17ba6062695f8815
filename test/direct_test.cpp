// The direct backend on the GPU, at the edges of its tiles, chunks and segments.
#include "fused_parts.h"
#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

// Runs a depthwise layer in both layouts, in float and in a 16-bit type.
void check_depthwise(const Device& device, int64_t channels, const std::string& words, int64_t multiplier = 1) {
  Case c = words;
  c.c = c.groups = channels;
  c.k = channels * multiplier;
  for (const char* variant :
       {"layout=nchw", "layout=nhwc", "layout=nchw type=bfloat16", "layout=nhwc type=half float_dw"}) {
    INFO(c.with(variant).text());
    CHECK(check(device, c.with(variant), "direct.depthwise").count() > 0);
  }
}

}  // namespace

GPU_TEST("the general direct kernels match the oracle on random cases", "[direct]") {
  expect_every_solver_ran(sweep(device, {200, {}, "direct.general"}), "direct.general");
}

GPU_TEST("the depthwise kernels match the oracle on random cases", "[direct][sm80]") {
  auto make_depthwise = [](Case& c, Random&) {
    c.k = c.k / c.groups > 3 ? c.c : c.c * (c.k / c.groups);
    c.groups = c.c;
    return true;
  };
  const Sweep options{400,
                      {Family::kDepthwise, Family::kAnything, Family::kDepthwise, Family::kSequence, Family::kVolume},
                      "direct.depthwise",
                      make_depthwise};
  expect_every_solver_ran(sweep(device, options), "direct.depthwise");
}

GPU_TEST("depthwise planes of every alignment", "[direct][sm80]") {
  check_depthwise(device, 40, "n=5 size=14x14 filter=7 pad=3");
  check_depthwise(device, 24, "n=3 size=7x7 filter=13 pad=6");
  check_depthwise(device, 54, "n=2 size=5x12x24 filter=3 pad=1");
  check_depthwise(device, 7, "n=2 size=29x75 filter=5 pad=2 alpha=2 beta=-1");
  check_depthwise(device, 8, "size=130x200 filter=3 pad=1 flip");
}

GPU_TEST("depthwise strides, dilations and multipliers", "[direct][sm80]") {
  check_depthwise(device, 16, "n=2 size=56x56 filter=3 stride=2 pad=1");
  check_depthwise(device, 16, "n=2 size=33x33 filter=3 dilation=12 pad=12");
  check_depthwise(device, 8, "n=2 size=42x40 filter=7 dilation=3 pad=9");
  check_depthwise(device, 8, "n=2 size=31x34 filter=2x11 stride=3x2 dilation=2x3 pad=4x17");
  check_depthwise(device, 6, "n=2 size=20x22 filter=3 stride=2 pad=1", 3);
  check_depthwise(device, 64, "pass=filter size=1x256x10 filter=3 dilation=3 pad=3", 3);
}

GPU_TEST("depthwise sequences", "[direct][sm80]") {
  check_depthwise(device, 72, "n=2 size=2048 filter=4 pad=3");
  check_depthwise(device, 32, "n=3 size=1000 filter=31 pad=15");
  check_depthwise(device, 9, "size=777 filter=64 pad=63 after=0");
  check_depthwise(device, 65536, "size=4 filter=2 pad=1 after=0");
}

GPU_TEST("short filters over sequences whose rows start anywhere", "[direct][sm80]") {
  for (const std::string type : {"type=bfloat16", "type=half", "type=float"})
    for (const char* layer :
         {"size=2048 filter=4 pad=3", "size=4301 filter=7 pad=6 after=0 flip alpha=0.5 beta=-2", "size=75 filter=1",
          "size=9 filter=8 pad=9 w=odd", "size=1x300 filter=1x3 pad=0x1 x=nchw,gap3 y=nchw,gap5",
          "size=500 filter=2 pad=1 bias z=nchw beta=1 activation=relu",
          "size=130 filter=5 float_bias activation=silu"}) {
      INFO(type << " " << layer);
      CHECK(check(device, type + " n=3 c=9 k=9 groups=9 " + layer, "direct.sequence").count() > 0);
    }
  for (const std::string type : {"type=bfloat16", "type=float"})
    CHECK(check_oddities(device, type + " n=2 c=3 k=3 groups=3 size=99 filter=3 pad=2", "direct.sequence").count() > 0);
}

GPU_TEST("a first layer over a waveform, into rows that start anywhere", "[direct][sm80]") {
  for (const std::string type : {"type=bfloat16", "type=half", "type=float"})
    for (const char* layer : {"n=2 k=70 size=10404 filter=10 stride=5", "n=140 k=18 size=90 filter=5",
                              "k=530 size=37 filter=12 pad=13 flip alpha=2",
                              "n=3 k=3 size=9000 filter=3 stride=8 x=odd y=nchw,gap3 bias beta=1 activation=gelu"}) {
      INFO(type << " " << layer);
      CHECK(check(device, type + " pass=forward " + layer, "direct.waveform").count() > 0);
    }
  CHECK(check_oddities(device, "pass=forward n=2 k=5 size=99 filter=7 stride=2 pad=2", "direct.waveform").count() > 0);
}

GPU_TEST("depthwise epilogues", "[direct][sm80]") {
  check_depthwise(device, 20, "n=2 size=15x18 filter=3 pad=1 bias beta=0.5 activation=relu");
  check_depthwise(device, 20, "n=2 size=100 filter=4 pad=3 after=0 float_bias activation=silu");
}

GPU_TEST("depthwise kernels that pool", "[direct][pooled][sm80]") {
  for (const char* layer : {
           "n=3 c=40 k=40 groups=40 size=28x28 filter=7 pad=3 bias activation=relu",
           "n=2 c=7 k=7 groups=7 size=75x131 filter=3 alpha=-1 y=odd",
           "n=2 c=6 k=18 groups=6 size=45x50 filter=5 stride=2 pad=2 activation=clipped parameter=6",
           "n=2 c=16 k=16 groups=16 size=3x20x22 filter=3 dilation=1x3x2 pad=3 pool_filter=1x2x2 pool_stride=1x2x2",
           "n=9 c=24 k=24 groups=24 size=2x9 filter=3 pad=1",
       })
    for (const char* form : {"layout=nchw", "layout=nhwc", "type=bfloat16", "layout=nhwc type=half"}) {
      const Case c = Case("pool=max pool_filter=2 pool_stride=2").with(form).with(layer);
      INFO(c.text());
      CHECK(check(device, c, "direct.depthwise").count("direct.depthwise/pooled") > 0);
    }
}

GPU_TEST("depthwise strips from global memory", "[direct][sm80]") {
  const Case usual = "n=3 c=20 k=20 groups=20 size=15x37 filter=3 pad=1";
  for (const char* layout : {"layout=nchw", "layout=nhwc"})
    for (const char* line :
         {"alpha=0.5 beta=-2", "type=bfloat16 stride=2", "type=half pad=0x4 after=3x0", "stride=2 size=29x8 pad=0",
          "type=bfloat16 bias beta=1 activation=relu", "type=half stride=2 float_bias activation=gelu", "size=1x1"})
      for (const char* filter : {"filter=3", "filter=5 after=3"})
        CHECK(check(device, usual.with(layout).with(line).with(filter), "direct.small_window").count() > 0);
  for (const char* line : {"type=float beta=1", "type=half pad=0x8 after=6x0", "type=bfloat16 bias activation=relu"})
    CHECK(check(device, usual.with("pass=forward filter=7 pad=3").with(line), "direct.small_window").count() > 0);
  CHECK(check(device, usual.with("pass=data filter=7 pad=2x3"), "direct.small_window").count() > 0);
}

GPU_TEST("depthwise backward-filter by columns", "[direct][sm80]") {
  const Case usual = "pass=filter type=bfloat16 n=3 c=5 k=5 groups=5 size=15x19 pad=2";
  for (const char* window : {"filter=3", "filter=3 stride=2", "filter=5", "filter=5 stride=2", "filter=7"}) {
    for (const char* line : {"alpha=0.5 beta=-2", "type=half float_dw pad=0x6 after=4x0", "size=1x1 pad=3",
                             "x=odd y=odd", "type=float n=9 beta=1", "layout=nhwc n=1",
                             "type=half n=40 size=33x130 beta=1", "n=2 size=5x254 pad=1 after=1"})
      CHECK(check(device, usual.with(window).with(line), "direct.small_window/columns").count() > 0);
    CHECK(check_oddities(device, usual.with(window), "direct.small_window/columns").count() > 0);
  }
}

GPU_TEST("depthwise layers in pairs of channels", "[direct][sm80]") {
  const Case usual = "type=bfloat16 layout=nhwc n=5 c=70 k=70 groups=70 size=10x15 filter=3 pad=1";
  for (const char* line : {"alpha=0.5 beta=-2", "type=half stride=2 float_dw", "filter=5 pad=2x6 after=0x1",
                           "type=half filter=5 stride=2 pad=2 size=29x31", "n=70 c=2 k=2 groups=2 filter=7 pad=3",
                           "type=float float_bias activation=relu", "bias beta=1 activation=silu", "type=half",
                           "stride=2", "type=float stride=2", "type=half filter=5 pad=2", "type=half filter=7 pad=3"}) {
    INFO(usual.with(line).text());
    CHECK(check(device, usual.with(line), "direct.small_window").count() > 0);
  }
  CHECK(check_oddities(device, usual.with("pass=filter n=2 c=6 k=6 groups=6"), "direct.small_window").count() > 0);
}

GPU_TEST("depthwise backward-data at a stride of 2, by cells", "[direct][sm80]") {
  const Case usual = "pass=data type=bfloat16 layout=nhwc n=3 c=12 k=12 groups=12 size=37x10 stride=2";
  for (const char* storage :
       {"type=bfloat16", "type=half c=6 k=6 groups=6", "type=half x=nhwc,gap8", "c=2 k=2 groups=2"})
    for (const char* line :
         {"filter=3 pad=1", "filter=3 size=3x4 pad=2x1 after=1x0 alpha=0.5 beta=-2", "filter=4 pad=1x2",
          "filter=5 pad=2x7 after=0x1 size=12x13", "filter=6 pad=2 beta=1", "filter=7 pad=3x0"}) {
      INFO(usual.with(storage).with(line).text());
      CHECK(check(device, usual.with(storage).with(line), "direct.small_window/cells").count() > 0);
    }
  CHECK(
      check(device, usual.with("c=602 k=602 groups=602 size=5x6 filter=4 pad=1"), "direct.small_window/cells").count() >
      0);
  for (const char* type : {"type=float", "type=bfloat16", "type=half"})
    for (const char* line : {"filter=3 pad=1", "filter=4 pad=1x2 beta=1", "filter=5 pad=2x7 after=0x1 size=12x73"})
      CHECK(check(device, usual.with("layout=nchw").with(type).with(line), "direct.small_window/cells").count() > 0);
  CHECK(check_oddities(device, usual.with("filter=5 pad=2"), "direct.small_window/cells").count() > 0);
  for (const char* epilogue : {" activation=relu z=nhwc beta=-1", " activation=gelu"})
    CHECK(check_fused(device, usual.with("filter=3 pad=1").text() + epilogue, "scale bias", "direct.small_window/cells")
              .count() > 0);
}

GPU_TEST("depthwise 5x5 and 7x7 strips from a patch", "[direct][sm80]") {
  const Case usual = "type=bfloat16 layout=nhwc n=2 c=40 k=40 groups=40 size=15x23 filter=7 pad=3";
  for (const char* line :
       {"alpha=0.5 beta=-2", "type=half filter=5 pad=2", "filter=2x7 pad=0x8 after=4x0", "filter=7x5 pad=0", "size=1x1",
        "n=20 c=72 k=72 groups=72 size=29x15", "n=140 c=8 k=8 groups=8 size=7x7", "bias beta=1 activation=relu",
        "type=half float_bias activation=gelu", "bias activation=tanh x=nhwc,gap8 y=nhwc,gap8"}) {
    INFO(usual.with(line).text());
    CHECK(check(device, usual.with(line), "direct.small_window/patch").count() > 0);
  }
}

GPU_TEST("layers of one pixel, at every width of the lanes that share a sum", "[direct][tiny]") {
  for (const std::string type : {"type=bfloat16 ", "type=half ", "math=strict "})
    for (const char* layer :
         {"n=7 c=5 k=3", "n=1 c=1 k=70 size=1x1 beta=1", "n=9 c=1153 k=28 layout=odd alpha=2",
          "n=66 c=20 k=97 bias activation=sigmoid", "n=3 c=9 k=6 z=nhwc beta=0.5 float_bias activation=relu"})
      CHECK(check(device, type + layer, "direct.tiny").count() > 0);
  for (const std::string type : {"type=bfloat16 ", "type=half "})
    CHECK(check(device, type + "n=37 c=10 k=6 pass=filter float_dw beta=1", "direct.tiny").count() > 0);
}

GPU_TEST("a block for each channel gives a small depthwise filter its gradient", "[direct][plane_sums][sm80]") {
  for (const std::string type : {"type=float ", "type=half ", "type=bfloat16 float_dw "})
    for (const char* layer :
         {"n=8 c=5 k=5 groups=5 size=14x14 filter=3 pad=1",
          "n=3 c=4 k=4 groups=4 size=17x12 filter=3x2 stride=2x3 pad=2x0 after=1x3 flip alpha=0.5 beta=2",
          "n=2 c=3 k=3 groups=3 size=700 filter=3 dilation=7 pad=20 w=odd", "c=2 k=2 groups=2 size=1x1 filter=1"})
      CHECK(check(device, "pass=filter " + type + layer, "direct.plane_sums").count() > 0);
}
