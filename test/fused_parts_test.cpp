// The parts of the fused call beyond bias, residual, activation and pooling, which fusion_test.cpp has.
#include "fused_parts.h"

namespace {

// Between them they reach every solver of the forward and backward-data passes.
Strings layers() {
  return {"type=half layout=nhwc n=2 c=24 k=72 size=10x12 filter=3 pad=1",
          "type=float n=2 c=40 k=36 size=8x12 filter=3 pad=1 stride=2",
          "type=bfloat16 layout=nhwc n=2 c=16 k=16 groups=16 size=12x10 filter=3 pad=1",
          "type=half n=3 c=8 k=8 groups=8 size=6x6 filter=5 pad=2",
          "type=half layout=nhwc n=2 c=32 k=32 groups=4 size=8x8 filter=3 pad=1 stride=2",
          "type=float layout=nhwc n=2 c=6 k=10 groups=2 size=8x12 filter=2 stride=2",  // whose windows tile x
          "type=double layout=odd n=2 c=4 k=12 groups=2 size=3x4x6 filter=2 pad=1 flip"};
}

}  // namespace

DEVICE_TEST("a scale for each channel, in the epilogue of every kernel", "[fusion]") {
  Coverage coverage;
  for (const std::string& layer : layers()) {
    coverage += check_fused(device, layer + " pass=forward alpha=0.5", "scale float_terms");
    coverage += check_fused(device, layer + " pass=data activation=relu z=nhwc beta=-1", "scale bias");
    coverage += check_fused(device, layer + " pass=data layout=nchw activation=silu", "bias");
    if (Case(layer).size.size() == 2)
      coverage += check_fused(device, layer + " pass=forward activation=relu pool=max pool_filter=2 pool_stride=2",
                              "scale bias float_terms");
  }
  for (const char* solver : {"direct.", "im2col.", "implicit_gemm.", "fft."}) CHECK(coverage.count(solver) > 0);
}

DEVICE_TEST("the parts after a convolution", "[fusion]") {
  const std::pair<const char*, const char*> parts[] = {
      {"activation=relu z=nhwc beta=0.5", "scale=image bias preactivation"},
      {"activation=leaky parameter=0.5 z=nchw beta=2", "scale bias=image float_terms"},
      {"activation=hardswish", "bias preactivation"},
      {"activation=relu z=nhwc beta=1", "bias late statistics=group"},
      {"", "statistics=batch"},
      {"", "bias statistics=layer"},
      {"activation=gelu z=nhwc beta=1", "gradient"},
      {"activation=leaky parameter=0.25 z=nhwc beta=1", "gradient late"},
      {"activation=relu z=nhwc beta=1", "norm_gradient=batch saved float_terms"},
      {"activation=silu", "norm_gradient=group"},
      {"", "norm_gradient=instance"}};
  int turn = 0;
  for (const auto& [words, part] : parts)
    for (const char* pass : {" pass=forward ", " pass=data "})
      check_fused(device, layers()[turn++ % 5 + int(*words == 0)] + pass + words, part);
  check_fused(device, layers()[0] + " pass=forward activation=relu pool=max pool_filter=2 pool_stride=2",
              "bias=image preactivation statistics=instance");
}

DEVICE_TEST("the parts before a convolution, in each pass", "[fusion]") {
  int turn = 0;
  for (const char* parts :
       {"input_scale input_shift=image input_activation=relu", "input_scale=image float_terms padding=reflect",
        "padding=replicate", "padding=circular input_activation=leaky", "padding=symmetric"})
    for (const char* pass : {" pass=forward", " pass=data", " pass=filter alpha=0.5 beta=1"})
      check_fused(device, layers()[turn++ % 6] + pass, parts);
  // Only the pixels that a strided tap reads are transformed.
  for (const std::string layer : {"size=7x8 stride=2", "size=7x3 stride=3x4 after=3x0", "size=6x9 filter=3x1 stride=2"})
    for (const char* pass : {" pass=forward", " pass=filter"})
      check_fused(device, "n=2 c=16 k=8 type=bfloat16 layout=nhwc " + layer + pass,
                  "input_scale input_shift=image input_activation=relu");
  for (const char* mode : {"reflect", "replicate", "circular", "symmetric"})
    for (const char* pass : {"forward", "data"})
      check_fused(device, std::string("type=float c=2 k=3 size=2x3 filter=3 pad=3x0 after=1x2 pass=") + pass,
                  std::string("upsample=2x1 padding=") + mode);
  check_fused(device, layers()[0] + " pass=data activation=relu z=nhwc beta=1", "padding=reflect scale bias");
  check_fused(device, layers()[0] + " pass=forward activation=relu pool=max pool_filter=2 pool_stride=2",
              "padding=reflect upsample=2x2");
}

DEVICE_TEST("upsampling runs as phases on the small image", "[fusion]") {
  const std::pair<const char*, const char*> cases[] = {
      {"type=half layout=nhwc n=2 c=16 k=24 size=5x6 filter=3 pad=1", "upsample=2x2"},
      {"type=half layout=nhwc c=8 k=8 size=3x4x4 filter=3 pad=2x1x1 after=0x1x1",
       "upsample=1x2x2 input_activation=relu"},
      {"type=float n=2 c=6 k=4 groups=2 size=7x1 filter=2x5 dilation=3x1 pad=1x4 after=3x0 flip", "upsample=1x3"},
      {"type=double c=3 k=3 groups=3 size=9 filter=1", "upsample=4"}};
  for (const auto& [layer, parts] : cases)
    for (const char* pass : {" pass=forward", " pass=data", " pass=filter beta=1"}) {
      const bool has_epilogue = std::string(pass).find("filter") == std::string::npos;
      const Coverage coverage =
          check_fused(device, layer + std::string(pass), parts + std::string(has_epilogue ? " bias" : ""));
      CHECK(coverage.count(device.is_gpu() ? "direct.general/phases" : "direct.host/phases") > 0);
    }
  // A stride, a dilation or a wide padding leaves only the large image.
  for (const char* words : {"stride=2 pad=1", "dilation=2", "pad=3"})
    check_fused(device, std::string("type=float pass=forward c=2 k=2 size=4x5 filter=3 ") + words, "upsample=2x2");
}

DEVICE_TEST("the steps before a convolution, in each type, in vectors and without", "[fusion]") {
  for (const std::string type : {"type=half ", "type=bfloat16 ", "type=float "})
    for (const std::string pass : {"pass=forward ", "pass=data ", "pass=filter "})
      for (const char* channels : {"c=8 k=8", "c=3 k=2"})
        for (const char* parts : {"upsample=2x2", "padding=reflect"})
          check_fused(device, type + pass + "layout=nhwc size=4x5 filter=3 pad=1 " + channels, parts, "direct.");
}

DEVICE_TEST("nearest upsampling and its gradient", "[fusion]") {
  Random random(1);
  for (const convprimDataType_t type : kTypes)
    for (const Storage& storage : {kNchw, kNhwc, kOdd}) {
      const DeviceTensor small(device, type, random_values({2, 8, 3, 8}, Data::kIntegers, type, random), storage);
      const DeviceTensor large(device, type, random_values({2, 8, 9, 16}, Data::kIntegers, type, random), storage);
      const Pool windows = *Case("pool=average pool_filter=3x2 pool_stride=3x2").pool;
      ok(convprimUpsampleForward(device, 2, small.descriptor(), small.data(), -1, large.descriptor(), large.data()));
      Values copies = oracle::pooling_backward(windows, oracle::blend(6, small.written(), 0, {}), large.written());
      CHECK(large.mismatch(oracle::blend(2, copies, -1, large.written()), {1e-14}) == "");
      large.restore();
      ok(convprimUpsampleBackward(device, 0.5, large.descriptor(), large.data(), 1, small.descriptor(), small.data()));
      CHECK(small.mismatch(oracle::blend(3, oracle::pooling_forward(windows, large.written()), 1, small.written()),
                           {1e-14}) == "");
    }
}

GPU_TEST("the wgmma kernel takes on statistics and the tail's parts", "[fusion][hopper]") {
  const char* const kFused = "implicit_gemm.hopper/fused_";
  // Ragged tiles of pixels and of filters, whole tiles, phases of odd sizes, groups, and more tiles than blocks.
  const Strings shapes = {"type=half n=3 c=72 k=200 size=13x9 filter=3 pad=1",
                          "type=bfloat16 n=2 c=192 k=192 size=16x24 filter=1",
                          "type=half n=1 c=40 k=24 size=15x17 filter=3 pad=1 stride=2",
                          "type=bfloat16 n=2 c=72 k=24 size=16x32 filter=3 pad=1 stride=2",
                          "type=half n=2 c=48 k=80 groups=2 size=70 filter=5 pad=2",
                          "type=half n=5 c=16 k=16 size=128x120 filter=1"};
  const std::pair<const char*, const char*> parts[] = {
      {"pass=forward", "statistics=batch"},
      {"pass=forward activation=relu z=nhwc beta=1", "bias statistics=group"},
      {"pass=data", "statistics=batch"},
      {"pass=forward activation=gelu", "scale bias float_terms preactivation"},
      {"pass=forward activation=leaky parameter=0.5 z=nhwc beta=0.5", "bias preactivation"},
      {"pass=forward activation=silu z=nhwc beta=1", "late"},
      {"pass=forward activation=clipped parameter=3 z=nhwc beta=1", "preactivation statistics=batch"},
      {"pass=data activation=gelu", "gradient"},
      {"pass=data activation=hardswish", "gradient"},
      {"pass=data activation=leaky parameter=0.25 z=nhwc beta=1", "gradient late"},
      {"pass=data activation=relu z=nhwc beta=1", "norm_gradient=batch saved float_terms"},
      {"pass=data activation=clipped parameter=2", "norm_gradient=batch"},
      {"pass=data activation=silu", "norm_gradient=group float_terms"}};
  for (size_t shape = 0; shape < shapes.size(); ++shape)
    for (const auto& [words, part] : parts) {
      const bool is_large = shape + 1 == shapes.size();
      // Statistics over phases of odd sizes are a step.
      const bool is_step = shapes[shape].find("15x17") != std::string::npos && words == std::string("pass=data");
      check_fused(device, shapes[shape] + " layout=nhwc " + words, part,
                  is_step    ? "implicit_gemm.hopper/"
                  : is_large ? std::string(kFused) + "run_128"
                             : kFused);
    }
  check_fused(device, "type=half layout=nhwc n=2 c=32 k=72 size=12x12 filter=3 pad=1 pass=forward",
              "upsample=2x2 bias statistics=group", "implicit_gemm.hopper/phases_fused_");
}

GPU_TEST("the wgmma kernel repeats the edges of its patches", "[fusion][hopper]") {
  for (const std::string mode : {"reflect", "replicate", "symmetric"})
    for (const std::string layer : {
             "type=half layout=nhwc n=3 c=72 k=136 size=41x25 filter=3 pad=1",  // a last strip of one column
             "type=bfloat16 layout=nhwc c=16 k=16 size=12x30 filter=3x7 pad=0x3 after=1x2",
             "type=half layout=nhwc n=2 c=64 k=32 groups=2 size=700 filter=11 dilation=5 pad=25",
             "type=half layout=nhwc c=8 k=8 size=3x9x10 filter=3 pad=1",
             "type=half n=2 c=24 k=24 size=10x14 filter=5 pad=2",
         })
      check_fused(device, layer + " pass=forward", "padding=" + mode, "implicit_gemm.hopper/padded_");
  check_fused(device, "type=half layout=nhwc n=9 c=8 k=16 size=100x90 filter=3 pad=1 pass=forward",
              "padding=reflect bias statistics=instance", "implicit_gemm.hopper/padded_fused_");
}

GPU_TEST("the wgmma kernel pads the patches of runs", "[fusion][hopper]") {
  for (const std::string mode : {"reflect", "replicate", "symmetric", "circular"})
    for (const std::string layer : {
             "type=half layout=nhwc n=3 c=72 k=256 size=21x18 filter=3 pad=1 stride=2",
             "type=bfloat16 layout=nhwc n=9 c=160 k=24 size=7x6 filter=4x3 dilation=1x2 pad=1x3 after=2x1",
             "type=half layout=nhwc n=2 c=128 k=32 groups=2 size=300 filter=7 stride=3 pad=5",
             "type=half n=2 c=24 k=24 size=5x10x14 filter=2x3x3 pad=0x1x1 stride=2",
         })
      check_fused(device, layer + " pass=forward", "padding=" + mode, "implicit_gemm.hopper/padded_run");
  // More tiles than blocks.
  check_fused(device, "type=half layout=nhwc n=9 c=8 k=16 size=160x170 filter=3 pad=1 stride=2 pass=forward",
              "padding=reflect bias statistics=batch", "implicit_gemm.hopper/padded_fused_run");
}

GPU_TEST("a NaN stays in its group and its windows where merged groups repeat their edges", "[fusion][hopper]") {
  for (const std::string stride : {"1", "2"}) {
    const Case c = "c=64 k=64 groups=8 size=10x12 filter=3 pad=1 stride=" + stride;
    const Case padded = c.with("size=12x14 pad=0");
    Random random(1);
    Values data = random_values(c.x_dims(), Data::kIntegers, kHalf, random), large(padded.x_dims());
    data.data[(12 + 1) * 64 + 9] = NAN;
    auto reflected = [](int64_t i, int64_t size) { return size - 1 - std::abs(size - 1 - std::abs(i - 1)); };
    for (int64_t i = 0; i < int64_t(large.data.size()); ++i)
      large.data[i] = data.data[(reflected(i / 64 / 14, 10) * 12 + reflected(i / 64 % 14, 12)) * 64 + i % 64];
    const DeviceTensor x(device, kHalf, data, kNhwc), y(device, kHalf, c.y_dims(), kNhwc);
    const DeviceTensor w(device, kHalf, random_values(c.w_dims(), Data::kIntegers, kHalf, random), kNhwc);
    const auto convolution = c.describe();
    ok(convprimSetConvolutionKernel(convolution, "implicit_gemm.merged/padded"));
    const Owned fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
    ok(convprimSetFusionPaddingMode(fusion, CONVPRIM_PADDING_REFLECT));
    const Buffer workspace(device, 1 << 20);
    const convprimFusionData_t terms{1};
    ok(convprimFusedConvolution(device, kForward, x.descriptor(), x.data(), w.descriptor(), w.data(), convolution,
                                CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), fusion, &terms, y.descriptor(),
                                y.data()));
    CHECK(y.mismatch(oracle::forward(padded, large, w.written())) == "");
  }
}

GPU_TEST("the wgmma kernel transforms the input of a 1x1 layer", "[fusion][hopper]") {
  const std::pair<const char*, const char*> parts[] = {
      {"", "input_scale input_shift float_terms input_activation=relu"},
      {"activation=relu z=nhwc beta=1", "input_shift input_activation=leaky bias statistics=batch"},
      {"activation=gelu", "input_scale preactivation"}};
  for (const std::string layer :
       {"type=half n=3 c=200 k=136 size=13x9", "type=bfloat16 n=2 c=24 k=256 size=15x14 stride=2",
        "type=half n=4 c=72 k=16 size=150x140"})
    for (const auto& [words, part] : parts)
      check_fused(device, layer + " layout=nhwc filter=1 pass=forward " + words, part, "implicit_gemm.hopper/input_");
}

GPU_TEST("merged groups take on statistics, gradients and padding", "[fusion][hopper]") {
  const std::string layer = "type=half layout=nhwc n=3 c=128 k=128 groups=16 size=13x9 filter=3 pad=1 ";
  check_fused(device, layer + "pass=forward", "statistics=batch", "implicit_gemm.merged/fused");
  check_fused(device, layer + "pass=data activation=relu", "norm_gradient=batch", "implicit_gemm.merged/fused");
  check_fused(device, layer + "pass=forward", "padding=replicate statistics=batch",
              "implicit_gemm.merged/padded_fused");
}

GPU_TEST("the wgmma kernel takes a bias for each image, and a residual of other strides", "[fusion][hopper]") {
  for (const std::string layer :
       {"type=half n=3 c=72 k=136 size=16x24 filter=3 pad=1 ", "type=bfloat16 n=5 c=64 k=24 size=16x16 "})
    for (const auto& [words, parts] : {std::pair("pass=forward", "bias=image statistics=group"),
                                       {"pass=data activation=relu", "scale bias=image float_terms"},
                                       {"pass=forward z=nhwc,gap8 beta=2", "bias"},
                                       {"pass=forward activation=silu y=nhwc,gap16 z=nhwc beta=1", "late"},
                                       {"pass=data activation=relu z=nhwc,gap8 beta=1", "norm_gradient=batch saved"}})
      CHECK(check_fused(device, layer + "layout=nhwc " + words, parts, "implicit_gemm.hopper/fused_").count() > 0);
}

GPU_TEST("the wgmma kernel gates its input, in tiles that span images", "[fusion][hopper]") {
  for (const std::string layer :
       {"type=half n=9 c=200 k=72 size=7x7", "type=bfloat16 n=3 c=8 k=136 size=19x21 stride=2",
        "type=bfloat16 n=300 c=64 k=72 size=1x1 activation=relu z=nhwc beta=1"})
    CHECK(check_fused(device, layer + " layout=nhwc pass=forward", "input_scale=image bias",
                      "implicit_gemm.hopper/input_")
              .count() > 0);
}

DEVICE_TEST("the gradient of a padding mode, far from the edges and near them", "[fusion]") {
  for (const std::string mode : {"reflect", "replicate", "circular", "symmetric"})
    for (const char* layer : {"type=half n=2 c=16 k=8 size=13x18 filter=5x3 pad=2x1 after=1x3 z=nhwc beta=2 alpha=0.5",
                              "type=float c=4 k=3 size=6x5x9 filter=3 pad=1x0x2"})
      CHECK(check_fused(device, std::string("layout=nhwc pass=data ") + layer, "padding=" + mode, "direct.").count() >
            0);
}

// On an H100 these layers need no workspace at aligned pointers.
GPU_TEST("parts that a kernel fuses at aligned pointers run at others, in the same workspace", "[fusion]") {
  for (const std::string shifted : {"x", "w", "y"}) {
    const std::string words =
        "type=half layout=nhwc pass=forward n=8 c=64 k=64 size=40x40 " + shifted + "=nhwc,shift1 ";
    CHECK(check_fused(device, words + "filter=3 pad=1", "padding=reflect", "auto").count() == 1);
    CHECK(check_fused(device, words, "input_scale input_shift", "auto").count() == 1);
  }
}
