// The kernels that take on every part of a fused call: implicit_gemm.resident and direct.tiled.
#include "fused_parts.h"

namespace {

using Parts = std::pair<const char*, const char*>;

// Each has the words of a case, and its parts.
constexpr Parts kParts[] = {
    {"pass=forward", "input_scale input_shift float_terms input_activation=relu statistics=batch"},
    {"pass=forward activation=relu z=nhwc beta=1", "input_scale=image bias statistics=group"},
    {"pass=forward activation=gelu", "scale bias float_terms preactivation"},
    {"pass=forward activation=leaky parameter=0.5 z=nhwc beta=0.5", "input_activation=leaky late"},
    {"pass=data", "input_shift=image statistics=instance"},
    {"pass=data activation=gelu", "gradient"},
    {"pass=data activation=leaky parameter=0.25 z=nhwc beta=1", "gradient late"},
    {"pass=data activation=relu z=nhwc beta=1", "norm_gradient=batch saved float_terms"},
    {"pass=data activation=clipped parameter=2", "norm_gradient=batch"},
    {"pass=data activation=silu", "norm_gradient=group float_terms"},
    {"pass=filter alpha=0.5 beta=1", "input_scale input_shift input_activation=relu bias_gradient"},
    {"pass=filter float_dw", "input_shift=image bias_gradient float_terms"}};

void check_parts(const Device& device, const Strings& shapes, const std::string& solver, bool has_filter_pass = true) {
  for (const std::string& shape : shapes)
    for (const auto& [words, parts] : kParts) {
      const bool has_input = std::string(parts).find("input_") != std::string::npos;
      if (!has_filter_pass && Case(words).pass == kBackwardFilter) continue;
      check_fused(device, shape + " layout=nhwc " + words, parts, solver + (has_input ? "/input_" : "/fused_"));
    }
}

}  // namespace

GPU_TEST("the resident kernels at their edges", "[implicit_gemm][resident][sm80]") {
  for (const char* text : {
           "type=half n=3 c=24 k=144 size=13x9",                            // half of a depth, and of a slice
           "type=bfloat16 n=2 c=200 k=8 size=3x5x7 beta=0.5 float_dw",      // one slice, and ragged units
           "type=half c=64 k=552 size=75",                                  // several tiles of filters
           "type=half n=3 c=32 k=40 size=700 filter=11 dilation=5 pad=25",  // a halo, and several tiles to a row
           "type=bfloat16 n=2 c=8 k=16 size=41 filter=4 pad=9 after=0 flip",
           "type=half n=700 c=16 k=16 size=1x1",
           "type=half n=4 c=16 k=96 size=160x150",  // more tiles than the ring has stages
           "type=half n=2 c=40 k=72 size=9x9 pass=forward bias activation=tanh z=nhwc,gap8 y=nhwc,gap8 beta=1",
       })
    check(device, std::string("layout=nhwc ") + text, "implicit_gemm.resident");
}

GPU_TEST("the resident kernels take on every part", "[fusion][resident][sm80]") {
  check_parts(device,
              {"type=half n=3 c=24 k=72 size=13x9", "type=half n=2 c=40 k=32 size=333 filter=3 dilation=3 pad=3",
               "type=bfloat16 n=2 c=16 k=16 size=240x230"},
              "implicit_gemm.resident");
}

GPU_TEST("the tiled depthwise kernels at their edges", "[direct][tiled][sm80]") {
  for (const char* stride : {"stride=1", "stride=2"})
    for (const char* text : {
             "type=half n=2 c=40 k=40 groups=40 size=33x17 pad=1",
             "type=bfloat16 n=3 c=8 k=8 groups=8 size=14x28 pad=0 after=1 flip beta=0.5 float_dw",
             "type=half c=64 k=64 groups=64 size=9x30 pad=2x5 after=4x0 w=odd",
             "type=half n=40 c=32 k=32 groups=32 size=90x90 pad=1",  // more tiles than the ring has stages
             "type=half c=16 k=16 groups=16 size=15x15 pad=1 pass=forward bias activation=tanh z=nhwc beta=1",
         })
      check(device, Case(std::string("filter=3 layout=nhwc ") + text).with(stride), "direct.tiled");
}

GPU_TEST("the tiled depthwise kernels with larger filters", "[direct][tiled][sm80]") {
  for (const char* words : {"filter=5", "filter=7"})
    for (const char* text : {
             "type=half n=2 c=40 k=40 groups=40 size=33x17 pad=2",
             "type=bfloat16 n=3 c=8 k=8 groups=8 size=14x14 pad=3 flip beta=0.5 float_dw",
             "type=half c=64 k=64 groups=64 size=9x30 pad=0x9 after=8x0 w=odd",
             "type=half n=28 c=8 k=8 groups=8 size=90x90 pad=3",  // more tiles than the ring has stages
         })
      check(device, Case(std::string("layout=nhwc ") + text).with(words), "direct.tiled");
  for (const std::string type : {"type=half ", "type=bfloat16 "})
    check_parts(device,
                {type + "n=3 c=40 k=40 groups=40 size=17x30 filter=5 pad=2",
                 type + "n=2 c=24 k=24 groups=24 size=14x31 filter=7 pad=3"},
                "direct.tiled", false);
  for (const std::string layer : {"type=half filter=5", "type=bfloat16 filter=7 float_dw"})
    check_fused(device, layer + " layout=nhwc n=3 c=40 k=40 groups=40 size=17x30 pad=2 pass=filter alpha=0.5 beta=1",
                "bias_gradient float_terms", "direct.tiled/fused_");
}

GPU_TEST("the tiled depthwise kernels pad in every mode", "[fusion][tiled][sm80]") {
  for (const std::string mode : {"reflect", "replicate", "circular", "symmetric"})
    for (const std::string layer :
         {"size=45x47 filter=3 pad=1 pass=forward", "size=15x6 filter=7 pad=3x5 after=4x0 pass=forward",
          "size=16x29 filter=3 pad=2 pass=filter"}) {
      const std::string text = "type=half layout=nhwc n=2 c=24 k=24 groups=24 " + layer;
      check_fused(device, text, "padding=" + mode, "direct.tiled/padded_");
      check_fused(device, text, "input_shift input_activation=relu padding=" + mode, "direct.tiled/padded_input_");
    }
}

GPU_TEST("the tiled depthwise kernels take on every part", "[fusion][tiled][sm80]") {
  Strings shapes = {"type=half n=3 c=40 k=40 groups=40 size=17x30 filter=3 pad=1",
                    "type=bfloat16 n=9 c=8 k=8 groups=8 size=130x120 filter=3 pad=1"};
  if (!has_little_shared_memory(device))
    for (const std::string type : {"type=half ", "type=bfloat16 "})
      shapes.push_back(type + "n=2 c=24 k=24 groups=24 size=31x36 filter=3 pad=1 stride=2");
  check_parts(device, shapes, "direct.tiled");
}

DEVICE_TEST("backward-filter gives the bias's gradient on every kernel", "[fusion]") {
  for (const char* layer :
       {"type=half layout=nhwc n=2 c=16 k=24 size=9x8 filter=3 pad=1 alpha=2 beta=-1",
        "type=float n=2 c=4 k=6 groups=2 size=7 filter=2", "type=float n=0 c=2 k=3 size=4 beta=0.5"})
    check_fused(device, std::string(layer) + " pass=filter", "bias_gradient float_terms");
  check_fused(device, "type=half layout=nhwc c=8 k=8 size=5x6 filter=3 pad=1 pass=filter",
              "upsample=2x2 bias_gradient");
}
