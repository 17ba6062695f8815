// int8, uint8 and fp8: convolution, conversion and pooling.
#include <cmath>

#include "harness/refusals.h"
#include "quantized_call.h"

namespace {

// Each has the words of a case, and those of check_quantized.
constexpr std::pair<const char*, const char*> kCalls[] = {
    {"float_bias activation=relu", "filter_scales"},
    {"float_bias activation=relu z=nhwc beta=1", "input=uint8 output=uint8 residual=int8 filter_scales scale"},
    {"bias activation=leaky parameter=0.25 z=nhwc beta=-0.5",
     "input=uint8 input_zero=121 output_zero=-7 residual=uint8 residual_zero=200 scale largest prepared"},
    {"float_bias activation=clipped parameter=3 alpha=2", "input_zero=5 output=uint8 output_zero=3"},
    {"float_bias activation=silu", "scale largest"},
    {"", "input=uint8 input_zero=255 output=int32"},
    {"float_bias activation=relu z=nhwc beta=1", "output=bfloat16 filter_scales scale"},
    {"bias", "output=half largest"},
    {"float_bias activation=relu z=nhwc beta=1", "input=fp8 scale largest"},
    {"float_bias", "input=fp8 output=bfloat16 filter_scales prepared"},
    {"", "input=fp8 output=float"}};

// The calls that `prefix` must take: all but the transposed ones with a zero point, and fp8 where it says so.
void check_calls(const Device& device, const Strings& shapes, const std::string& prefix, bool takes_fp8 = true) {
  for (const std::string& shape : shapes)
    for (const auto& [case_words, words] : kCalls) {
      auto has = [text = shape + " " + words](const char* word) { return text.find(word) != std::string::npos; };
      if (has("pass=data") && has("input_zero") && device.is_gpu() && !prefix.empty()) continue;
      if (has("fp8") && !takes_fp8) continue;
      check_quantized(device, "layout=nhwc pass=forward " + shape + " " + case_words, words, prefix);
    }
}

Values line_of(const std::vector<double>& data) {
  Values values({1, 1, int64_t(data.size())});
  values.data = data;
  return values;
}

DeviceTensor quantized(const Device& device, convprimDataType_t type, const Values& values, double scale,
                       int zero_point, const Storage& storage = {}) {
  DeviceTensor tensor(device, type, values, storage);
  ok(convprimSetTensorQuantization(tensor.descriptor(), scale, zero_point));
  return tensor;
}

void convert(const Device& device, const DeviceTensor& from, const DeviceTensor& to, double alpha = 1,
             double beta = 0) {
  ok(convprimTransformTensor(device, alpha, from.descriptor(), from.data(), beta, to.descriptor(), to.data()));
}

convprimStatus_t convolve(const Device& device, const Case& c, const DeviceTensor& x, const DeviceTensor& w,
                          const DeviceTensor& y, double alpha = 1, convprimAlgorithm_t algorithm = CONVPRIM_ALGO_AUTO) {
  const Buffer workspace(device, 64 << 20);
  return convprimConvolutionForward(device, alpha, x.descriptor(), x.data(), w.descriptor(), w.data(), c.describe(),
                                    algorithm, workspace.data(), workspace.bytes(), 0, y.descriptor(), y.data());
}

}  // namespace

DEVICE_TEST("8-bit calls have the same bits on every backend", "[quantized]") {
  check_calls(device,
              {"n=2 c=16 k=24 size=7x6 filter=3 pad=1", "pass=data c=6 k=4 groups=2 size=9 filter=4 stride=2 pad=1"},
              "");
  const std::pair<const char*, const char*> cases[] = {
      {"c=3 k=5 size=4x5x6 filter=2x3x2 stride=1x2x1 dilation=2x1x1 pad=1 layout=odd flip bias",
       "input=uint8 input_zero=9 filter=uint8 filter_zero=130 output=uint8 output_zero=100"},
      {"n=2 c=32 k=32 size=5x5 filter=3 pad=2 layout=nhwc,shift1", "input_zero=-128"},
      {"n=3 c=8 k=16 groups=8 size=6x6 filter=3 pad=1 z=nchw beta=1", "output=float scale"},
      {"c=2100 k=3 size=2", "output=int32"}};
  for (const auto& [layer, words] : cases)
    for (const char* pass : {" pass=forward", " pass=data"}) {
      const Coverage coverage = check_quantized(device, layer + std::string(pass), words);
      for (const char* backend : {"direct.", "im2col.", "implicit_gemm."}) CHECK(coverage.count(backend) > 0);
    }
  check_quantized(device, "n=0 c=4 k=4 size=3 pass=forward", "largest");
}

HOST_TEST("the host's integer kernels at their edges", "[quantized]") {
  check_calls(device,
              {"n=2 c=37 k=83 size=9x8 filter=3 stride=2x1 pad=1", "c=3 k=32 size=3x12x11 filter=2x3x3 dilation=1x2x2",
               "pass=data c=48 k=20 groups=2 size=40 filter=5 stride=3 pad=2 flip"},
              "implicit_gemm.host_8bit", false);
}

GPU_TEST("the 8-bit wgmma kernel at its edges", "[quantized][hopper]") {
  check_calls(
      device,
      {"n=3 c=160 k=208 size=13x9 filter=3 pad=1",  // ragged tiles, half a block, and a carry
       "n=2 c=128 k=256 groups=2 size=3x5x70 filter=1x1x3 pad=0x0x1", "n=2 c=3 k=48 size=23x21 filter=7 stride=2 pad=3",
       "pass=data n=2 c=80 k=40 size=11x12 filter=3x1 stride=2 pad=1x0",
       "pass=data c=64 k=64 size=12x12 filter=3 pad=1 flip w=nchw"},
      "implicit_gemm.hopper_8bit");
  check_calls(device, {"n=2 c=64 k=64 groups=16 size=9x9 filter=3 pad=1"}, "implicit_gemm.hopper_8bit");
  // More tiles than blocks.
  for (const auto& [case_words, words] : {kCalls[1], kCalls[6], kCalls[8]})
    check_quantized(device, std::string("layout=nhwc pass=forward n=7 c=32 k=80 size=128x120 ") + case_words, words,
                    "implicit_gemm.hopper_8bit");
}

GPU_TEST("the 8-bit wgmma kernel on wider groups, filled-up filters and pairs of pixels", "[quantized][hopper]") {
  const std::pair<const char*, const char*> shapes[] = {
      {"n=2 c=192 k=192 groups=8 size=9x11 filter=3 pad=1", "wide_"},
      {"n=2 c=58 k=58 size=9x11 filter=3 pad=1", "filled_"},
      {"n=3 c=32 k=3 size=7x5 filter=2 stride=2", "filled_"},
      {"n=2 c=32 k=32 size=3x9x22 filter=3 pad=1", "pairs_"},
      {"n=2 c=16 k=24 size=5x150 filter=2x4 pad=0x2 after=0x1 flip w=nchw", "pairs_"},
      {"n=2 c=32 k=8 size=8x12 filter=3", "pairs_"}};
  for (const auto& [shape, prefix] : shapes)
    for (const int index : {0, 1, 2, 3, 4, 8}) {
      const auto& [case_words, words] = kCalls[index];
      const std::string call = std::string(shape) + prefix + words;
      auto has = [&](const char* word) { return call.find(word) != std::string::npos; };
      if (has("pairs_") && has("pad=") && has("input_zero")) continue;
      check_quantized(device, std::string("layout=nhwc pass=forward ") + shape + " " + case_words, words,
                      std::string("implicit_gemm.hopper_8bit/") + prefix);
    }
}

GPU_TEST("the 8-bit kernel for first layers at its edges", "[quantized][stem][hopper]") {
  for (const std::string shape :
       {"n=2 c=3 k=64 size=37x48 filter=7 stride=2 pad=3", "c=3 k=40 size=9x301 filter=3 pad=1",
        "n=3 c=4 k=136 size=3x7x10 filter=2x3x3 pad=1 flip x=nchw"})
    for (const int index : {0, 1, 2, 3, 4, 8}) {
      const auto& [case_words, words] = kCalls[index];
      check_quantized(device, "layout=nhwc pass=forward " + shape + " " + case_words, words,
                      "implicit_gemm.hopper_stem_8bit");
    }
}

// The largest sums that the kernel takes, whose last bits a bias then brings into the range of the output.
GPU_TEST("a first layer's integer sums are exact on tensor cores for halves", "[quantized][stem][hopper]") {
  const Case c = "c=4 k=32 size=8x8 filter=8";
  Values w_values(c.w_dims(), 127), biases({1, 32, 1, 1}), exact(c.y_dims());
  for (size_t filter = 0; filter < 32; ++filter) {
    w_values.data[256 * filter + 8 * filter + 7] = double(filter);
    biases.data[filter] = -255.0 * 127 * 255 - 255.0 * double(filter);
    exact.data[filter] = double(filter) - 16;
    biases.data[filter] += exact.data[filter];
  }
  const DeviceTensor x(device, kUint8, Values(c.x_dims(), 255), kNhwc), w(device, kInt8, w_values, kNhwc);
  const DeviceTensor y(device, kInt8, c.y_dims(), kNhwc), bias(device, kInt32, biases);
  const auto convolution = c.describe();
  ok(convprimSetConvolutionKernel(convolution, "implicit_gemm.hopper_stem_8bit/64x32"));
  Owned<convprimFusionDescriptor_t> fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  ok(convprimSetFusionBias(fusion, bias.descriptor()));
  const Buffer workspace(device, 1 << 20);
  ok(convprimFusedConvolutionForward(device, 1, x.descriptor(), x.data(), w.descriptor(), w.data(), convolution,
                                     CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), fusion, 0, nullptr,
                                     bias.data(), y.descriptor(), y.data()));
  CHECK(y.mismatch(exact) == "");
}

GPU_TEST("the 8-bit mma.sync kernel at its edges", "[quantized][sm80]") {
  check_calls(
      device,
      {"n=3 c=80 k=104 size=13x9 filter=3 pad=1", "n=2 c=32 k=32 groups=8 size=3x6x7 filter=2x3x3 stride=1x2x2 pad=1",
       "c=3 k=20 size=300 filter=9 dilation=2 pad=4", "pass=data n=2 c=48 k=40 size=11x12 filter=3x1 stride=2 pad=1x0"},
      "implicit_gemm.mma_8bit", capability_of(device) >= 89);
}

GPU_TEST("8-bit patches are folded into channels", "[quantized][sm80]") {
  check_calls(
      device,
      {"n=2 c=3 k=48 size=35x48 filter=16 stride=16",  // in whole vectors
       "n=2 c=4 k=16 size=4x9x16 filter=2x2x4 stride=2x3x4 pad=0x1x0 flip",
       "c=3 k=24 size=17x15 filter=4x3 stride=4x2 dilation=2x1 pad=2x1", "c=6 k=8 groups=2 size=8x8 filter=2 stride=2"},
      "implicit_gemm.", capability_of(device) >= 89);
}

GPU_TEST("the 8-bit depthwise kernel at its edges", "[quantized][sm80]") {
  for (const char* shape : {"pass=forward n=3 c=304 k=304 groups=304 size=13x9 filter=3 pad=1",
                            "pass=forward n=9 c=16 k=16 groups=16 size=190x190 filter=2x1 dilation=2 pad=2",
                            "pass=forward n=3 c=54 k=54 groups=54 size=3x7x5 filter=3 pad=1",  // through copies
                            "pass=data n=3 c=5 k=5 groups=5 size=11x9 filter=3 stride=2 pad=1",
                            "pass=data c=48 k=48 groups=48 size=4x9x8 filter=1x5x3 stride=2 pad=0x2x1 flip"})
    for (const int index : {0, 1, 2, 3, 4, 8}) {
      const auto& [case_words, words] = kCalls[index];
      if (index < 8 || capability_of(device) >= 89)
        check_quantized(device, std::string("layout=nhwc ") + shape + " " + case_words, words, "direct.depthwise_8bit");
    }
}

GPU_TEST("the 8-bit depthwise kernel on tensor cores at its edges", "[quantized][sm80]") {
  for (const std::string shape : {"pass=forward n=3 c=48 k=48 groups=48 size=16x33 filter=7 pad=3",
                                  "pass=forward n=70 c=16 k=16 groups=16 size=35x17 filter=4x1 pad=5x0",
                                  "pass=forward n=2 c=54 k=54 groups=54 size=4x7x18 filter=3 pad=1 flip",
                                  "pass=data n=2 c=80 k=80 groups=80 size=9x11 filter=5x6 pad=5x1"})
    for (const int index : {0, 1, 2, 3, 4, 8}) {
      const auto& [case_words, words] = kCalls[index];
      check_quantized(device, "layout=nhwc " + shape + " " + case_words, words, "direct.depthwise_8bit/bands");
    }
}

GPU_TEST("the 8-bit depthwise kernel for square filters at its edges", "[quantized][sm80]") {
  for (const std::string shape : {"pass=forward n=3 c=36 k=36 groups=36 size=13x9 filter=3 pad=1",
                                  "pass=forward n=2 c=8 k=8 groups=8 size=70x23 filter=3 stride=2 pad=0x2 after=1",
                                  "pass=forward c=132 k=132 groups=132 size=6x14 filter=5 stride=2 pad=2x4 flip",
                                  "pass=forward n=40 c=4 k=4 groups=4 size=15x16 filter=5 stride=2 pad=2",
                                  "pass=data n=2 c=12 k=12 groups=12 size=9x11 filter=3 pad=2x1"})
    for (const int index : {0, 1, 2, 3, 4, 8}) {
      const auto& [case_words, words] = kCalls[index];
      if (index < 8 || (capability_of(device) >= 89 && shape.find("filter=3") != std::string::npos))
        check_quantized(device, "layout=nhwc " + shape + " " + case_words, words, "direct.square_8bit");
    }
}

DEVICE_TEST("a long sum of fp8 products does not drift", "[quantized]") {
  const Case c = "c=4096 k=64 size=10x10 filter=3 layout=nhwc";
  Random random(1);
  auto positive = [&](const Dims& dims) {
    Values values(dims);
    for (double& value : values.data) value = std::abs(random.normal());
    return DeviceTensor(device, kFp8, values, kNhwc);
  };
  const DeviceTensor x = positive(c.x_dims()), w = positive(c.w_dims()), y(device, kFloat, c.y_dims(), kNhwc);
  const Values exact = oracle::forward(c, x.written(), w.written());
  const Buffer workspace(device, 64 << 20);
  for (const char* kernel : {"", capability_of(device) == 90 ? "implicit_gemm.hopper_8bit" : ""}) {
    const auto conv = c.describe();
    ok(convprimSetConvolutionKernel(conv, kernel));
    ok(convprimConvolutionForward(device, 1, x.descriptor(), x.data(), w.descriptor(), w.data(), conv,
                                  CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), 0, y.descriptor(),
                                  y.data()));
    CHECK(y.mismatch(exact, {0, 0x1p-6}) == "");
  }
}

DEVICE_TEST("a NaN of fp8 stays in its windows and its group", "[quantized]") {
  // Each layer runs by AUTO, and on Hopper on a kernel that multiplies by zeros.
  const std::string wgmma = "implicit_gemm.hopper_8bit/";
  const std::pair<Case, std::string> layers[] = {
      {"c=64 k=64 groups=2 size=9x9 filter=3 pad=1", wgmma + "run_128x64"},
      {"c=32 k=32 groups=32 size=9x9 filter=3 pad=1", wgmma + "run_128x64"},
      {"c=128 k=128 groups=32 size=9x9 filter=3 pad=1", wgmma + "run_128x64"},
      {"c=3 k=16 size=9x9 filter=3 stride=2", wgmma + "run_128x64"},
      {"c=128 k=128 size=9x9 filter=3 pad=1", wgmma + "run_128x64"},
      {"c=192 k=192 groups=8 size=9x9 filter=3 pad=1", wgmma + "wide_strip_128x64"},
      {"c=32 k=24 size=9x12 filter=3 pad=1", wgmma + "pairs_strip_128x64"},
      {"c=24 k=24 groups=24 size=9x12 filter=5 pad=2", "direct.depthwise_8bit/bands"}};
  for (const auto& [c, kernel] : layers) {
    INFO(c.text());
    Random random(1);
    Values data = random_values(c.x_dims(), Data::kIntegers, kFloat, random);
    data.data[40 * c.c + c.c - 1] = NAN;
    const DeviceTensor x(device, kFp8, data, kNhwc), y(device, kFp8, c.y_dims(), kNhwc);
    const DeviceTensor w(device, kFp8, random_values(c.w_dims(), Data::kIntegers, kFloat, random), kNhwc);
    ok(convolve(device, c, x, w, y));
    CHECK(y.mismatch(oracle::forward(c, data, w.written())) == "");
    if (!device.is_gpu() || capability_of(device) != 90) continue;
    y.restore();
    const auto convolution = c.describe();
    ok(convprimSetConvolutionKernel(convolution, kernel.c_str()));
    const Buffer workspace(device, 1 << 20);
    ok(convprimConvolutionForward(device, 1, x.descriptor(), x.data(), w.descriptor(), w.data(), convolution,
                                  CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), 0, y.descriptor(),
                                  y.data()));
    CHECK(y.mismatch(oracle::forward(c, data, w.written())) == "");
  }
}

DEVICE_TEST("an integer sum past 32 bits is right or refused", "[quantized]") {
  const Case c = "c=70000 k=16 size=1";
  const DeviceTensor x(device, kUint8, Values(c.x_dims(), 255)), w(device, kInt8, Values(c.w_dims(), -128));
  const DeviceTensor real(device, kFloat, c.y_dims()), whole(device, kInt32, c.y_dims());
  ok(convolve(device, c, x, w, real));
  CHECK(real.mismatch(Values(c.y_dims(), -128.0 * 255 * 70000)) == "");
  expect_refusal(convolve(device, c, x, w, whole), CONVPRIM_STATUS_NOT_SUPPORTED, "can pass 2^31", "int32");
  CHECK(whole.is_unchanged());
}

DEVICE_TEST("conversion rounds to nearest even and saturates", "[quantized]") {
  const DeviceTensor real(device, kFloat, line_of({1, 3, 5, -1, 1000, -1000, INFINITY, NAN}));
  const DeviceTensor bytes = quantized(device, kUint8, Values({1, 1, 8}), 2, 3);
  convert(device, real, bytes);
  CHECK(bytes.mismatch(line_of({3, 5, 5, 3, 255, 0, 255, 3})) == "");
  const DeviceTensor back(device, kHalf, line_of({1, 1, 1, 1, 1, 1, 1, 1}));
  convert(device, bytes, back, 0.5, 2);
  CHECK(back.mismatch(line_of({2, 4, 4, 2, 254, -1, 254, 2})) == "");

  // Every fp8 number, the points half way between them, and those just beside these.
  std::vector<double> numbers = {NAN, INFINITY, -INFINITY, 464, 465, 1e30, 1e-30, 0};
  for (uint8_t bits = 0, next = 1; next < 0x7f; bits = next++)
    for (const double sign : {1, -1})
      for (const double share : {0.0, 0.499, 0.5, 0.501})
        numbers.push_back(sign * (decode(kFp8, &bits) * (1 - share) + decode(kFp8, &next) * share));
  for (const Storage& storage : {kNchw, kOdd}) {
    const DeviceTensor given(device, kFloat, line_of(numbers)), narrow(device, kFp8, given.dims(), storage);
    const DeviceTensor wide(device, kDouble, given.dims());
    convert(device, given, narrow);
    convert(device, narrow, wide);
    CHECK(narrow.mismatch(DeviceTensor(device, kFp8, given.written()).written()) == "");
    CHECK(wide.mismatch(narrow.read()) == "");
  }
  const DeviceTensor sums(device, kInt32, line_of({INT32_MAX, -16777217})), exact(device, kDouble, sums.dims());
  convert(device, sums, exact);
  CHECK(exact.mismatch(sums.written()) == "");
}

DEVICE_TEST("8-bit pooling pools the values that the elements stand for", "[quantized]") {
  Random random(1);
  for (const char* mode : {"max", "average", "average_inside"})
    for (const auto& [type, zero] : {std::pair{kUint8, 100}, {kInt8, -3}, {kFp8, 0}})
      for (const Storage& storage : {kNhwc, kOdd}) {
        const Pool pool = *Case(std::string("pool_filter=3x2 pool_stride=2 pool_pad=1 pool=") + mode).pool;
        const Values centred = oracle::blend(8, random_values({2, 16, 7, 6}, Data::kIntegers, kFloat, random), 0, {});
        const DeviceTensor x =
            quantized(device, type, oracle::blend(1, centred, zero, Values(centred.dims, 1)), 0.5, zero, storage);
        const Values pooled = oracle::pooling_forward(pool, centred), ones(pooled.dims, 1);
        const DeviceTensor y = quantized(device, type, ones, 0.25, 2 * zero, storage);
        ok(convprimPoolingForward(device, pool.describe(2), 1, x.descriptor(), x.data(), 0, y.descriptor(), y.data()));
        CHECK(y.mismatch(oracle::blend(2, pooled, 2 * zero, ones), {1e-4}) == "");
      }
}

HOST_TEST("8-bit calls say what they do not take", "[quantized]") {
  const Case c = "c=4 k=2 size=3";
  auto zeros = [&](convprimDataType_t type, const Dims& dims) { return DeviceTensor(device, type, Values(dims)); };
  const DeviceTensor x = zeros(kInt8, c.x_dims()), w = zeros(kInt8, c.w_dims()), y = zeros(kInt8, c.y_dims());
  auto refused = [](convprimStatus_t status, const char* words) {
    CHECK(status != CONVPRIM_STATUS_SUCCESS);
    expect_refusal(status, status, words, "the call");
  };
  for (const double scale : {0.0, -1.0, double(NAN), double(INFINITY), 1e-60, 1e60})
    refused(convprimSetTensorQuantization(x.descriptor(), scale, 0), "must be a normal float above 0");
  refused(convprimSetTensorQuantization(x.descriptor(), 1, 128), "from -128 to 127");
  refused(convprimSetTensorQuantization(zeros(kFp8, c.x_dims()).descriptor(), 1, 1), "from 0 to 0");
  refused(convprimSetTensorQuantization(zeros(kHalf, c.x_dims()).descriptor(), 1, 0), "only the 8-bit types");
  refused(convolve(device, c, x, zeros(kFp8, c.w_dims()), y), "w is fp8, but x is int8");
  refused(convolve(device, c, zeros(kFloat, c.x_dims()), zeros(kFloat, c.w_dims()), y), "y is int8, but x is float");
  refused(convolve(device, c, x, w, zeros(kDouble, c.y_dims())), "y is double");
  refused(convolve(device, c, x, w, zeros(kInt32, c.y_dims()), 2), "an alpha of 1");
  refused(convolve(device, c, x, w, y, 1e40), "multiply the sums by");
  refused(convolve(device, c, x, w, y, 1, CONVPRIM_ALGO_FFT), "does not take 8-bit data");
  refused(convprimConvolutionBackwardFilter(device, 1, x.descriptor(), x.data(), y.descriptor(), y.data(), c.describe(),
                                            CONVPRIM_ALGO_AUTO, nullptr, 0, 0, w.descriptor(), w.data()),
          "only the real types");
  refused(convprimActivationForward(device, Activation().describe(), 1, x.descriptor(), x.data(), 0, x.descriptor(),
                                    x.data()),
          "xDesc is int8");

  const Owned fusion(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  Values scales({1, 2, 1}, 1);
  scales.data[1] = -0.5;
  const DeviceTensor scale(device, kFloat, scales);
  const Buffer workspace(device, 1 << 20);
  convprimFusionData_t data{1};
  data.filterScales = static_cast<const float*>(scale.data());
  auto fused = [&] {
    return convprimFusedConvolution(device, kForward, x.descriptor(), x.data(), w.descriptor(), w.data(), c.describe(),
                                    CONVPRIM_ALGO_AUTO, workspace.data(), workspace.bytes(), fusion, &data,
                                    y.descriptor(), y.data());
  };
  ok(convprimSetFusionFilterScales(fusion, 1));
  refused(fused(), "filterScales[1] is -0.5");
  ok(convprimSetFusionPaddingMode(fusion, CONVPRIM_PADDING_REFLECT));
  refused(fused(), "fuses only a scale, a bias, a residual");
  CHECK(y.is_unchanged());
}
