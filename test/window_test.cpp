// An output depends on its own window alone: NaN, infinity, silence and wide ranges, on every kernel.
#include <cmath>

#include "harness/harness.h"
#include "harness/oddities.h"

namespace {

// Between them these reach every solver. The host has no solver that depends on them.
void check_forms(const Device& device, std::initializer_list<const char*> layers, const std::string& prefix = "") {
  std::vector<const char*> forms{"type=float"};
  if (device.is_gpu()) forms = {"type=float", "type=bfloat16 layout=nhwc", "type=half", "math=tf32 layout=nhwc"};
  for (const char* layer : layers)
    for (const char* form : forms) CHECK(check_oddities(device, Case(form).with(layer), prefix).count() > 0);
}

}  // namespace

DEVICE_TEST("odd data stays in its windows through FFT", "[window][fft]") {
  check_forms(device,
              {"n=2 c=3 k=5 size=40x44 filter=7 pad=3", "n=2 size=3000 filter=255 beta=-0.5 alpha=2",
               "n=5 c=6 k=7 size=15x16 filter=5x4 pad=2 stride=2x1 dilation=1x2 flip beta=1",
               "c=4 k=4 groups=4 size=30x30 filter=9 pad=4 bias beta=1 activation=leaky parameter=0.25",
               "pass=filter n=2 c=3 k=4 size=9x10 filter=3 type=half float_dw",
               "c=2 k=2 size=6x9x12 filter=3 stride=1x1x2 type=double"},
              "fft.");
}

DEVICE_TEST("odd data stays in its windows in large tiles of FFT", "[window][fft]") {
  CHECK(check_oddities(device, "pass=forward size=256x256 filter=3 pad=1", "fft.").count() > 0);
  CHECK(check_oddities(device, "pass=forward size=20000 filter=1023", "fft.").count() > 0);
  CHECK(check_oddities(device, "pass=data n=2 c=16 k=16 size=24x24 filter=9", "fft.").count() > 0);
}

// These sums are too long for a thread, so the direct kernels get them, and must add each residual once.
GPU_TEST("odd data stays in its windows where FFT leaves outputs to the direct kernels", "[window][fft]") {
  for (const char* layer : {"n=2 c=70 k=6 size=14x16 filter=9 pad=4 stride=1x2 flip beta=1",
                            "pass=filter n=5 c=3 k=5 size=30x34 filter=3x5 flip layout=nhwc beta=-0.5"})
    CHECK(check_oddities(device, layer, "fft.").count() > 0);
}

// With a residual in place the host cannot start again on another kernel, and so makes every plain sum itself.
HOST_TEST("odd data stays in its windows where FFT adds to its output", "[window][fft]") {
  for (const char* layer : {"size=900 filter=150 pad=70", "c=2 k=3 size=700 filter=70 stride=3 dilation=2 pad=9 flip",
                            "size=1500 filter=9 dilation=70 pad=200 type=double", "size=900 filter=3 dilation=250",
                            "c=3 k=2 size=12x75 filter=5x11 stride=2 pad=4 layout=nhwc type=bfloat16"})
    CHECK(check_oddities(device, Case("n=2 beta=1").with(layer), "fft.host").count() > 0);
}

HOST_TEST("odd data stays in its windows where FFT starts again", "[window][fft]") {
  const char* const layer = "c=8 k=8 size=24x30 filter=9 pad=4 pass=forward bias activation=relu beta=0.5 z=nchw";
  CHECK(check_oddities(device, layer, "fft.host").count() > 0);
}

DEVICE_TEST("odd data stays in its windows in long products of FFT", "[window][fft]") {
  CHECK(check_oddities(device, "pass=forward c=1024 k=8 size=12x12 filter=3", "fft.").count() > 0);
}

// Strides of 2 and 3 along axes of 3 and 2 elements never meet, though neither axis lies inside the other.
DEVICE_TEST("FFT finds the window of an output whose axes interleave", "[window][fft]") {
  const Case c = "size=3x2";
  Values x(c.x_dims());
  x.data = {1, 2, NAN, 4, 5, 6};
  const DeviceTensor input(device, kFloat, x), w(device, kFloat, Values(c.w_dims(), 2));
  const DeviceTensor memory(device, kFloat, Values({1, 1, 8}, 0));
  const TensorDescriptor y = describe_tensor(kFloat, c.y_dims(), {8, 8, 2, 3});
  const Buffer workspace(device, 1 << 23);
  const auto conv = c.with("filter=1").describe();
  ok(convprimConvolutionForward(device, 1, input.descriptor(), input.data(), w.descriptor(), w.data(), conv,
                                CONVPRIM_ALGO_FFT, workspace.data(), workspace.bytes(), 0, y, memory.data()));
  Values expected({1, 1, 8});
  expected.data = {2, 0, NAN, 4, 10, 8, 0, 12};
  CHECK(memory.mismatch(expected, {1e-5}) == "");
}

DEVICE_TEST("odd data stays in its own channel of a depthwise layer", "[window][depthwise]") {
  check_forms(
      device,
      {"n=2 c=16 k=16 groups=16 size=15x18 filter=3 pad=1 beta=1",
       "n=2 c=16 k=16 groups=16 size=18x20 filter=5 stride=2", "n=3 c=8 k=8 groups=8 size=6x8 filter=5 pad=2 beta=-1",
       "n=2 c=8 k=16 groups=8 size=70 filter=4 dilation=2 pad=3 flip",
       "c=16 k=16 groups=16 size=12x16 filter=3 pad=1 bias activation=relu pool_filter=2 pool_stride=2"});
}

DEVICE_TEST("odd data stays in its own group", "[window][groups]") {
  check_forms(
      device,
      {"n=2 c=64 k=64 groups=8 size=9x12 filter=3 pad=1 beta=1", "n=2 c=32 k=64 groups=8 size=12x16 filter=3 stride=2",
       "c=64 k=64 groups=16 size=8x16 filter=3 pad=1 bias activation=relu pool_filter=2 pool_stride=2"});
}

DEVICE_TEST("odd data stays out of the padding of a group's channels", "[window][blocks]") {
  check_forms(device, {"c=48 k=80 groups=2 size=8x12 filter=3 pad=1 beta=1", "n=2 c=144 k=48 groups=2 size=8x8",
                       "c=48 k=48 groups=2 size=10x16 filter=2 stride=2"});
}

DEVICE_TEST("odd data stays in its windows in a thin layer", "[window][thin]") {
  check_forms(device, {"n=2 c=3 k=16 size=22x24 filter=7 stride=2 pad=3 beta=1", "n=2 c=20 k=3 size=11x14 filter=3",
                       "n=2 c=1 k=24 size=203 filter=10 stride=5", "c=2 k=8 size=4x8x10 filter=3 pad=1 flip",
                       "c=3 k=16 size=12x16 filter=3 pad=1 bias activation=relu pool_filter=2 pool_stride=2"});
}

DEVICE_TEST("odd data stays in its windows in a dense layer", "[window][dense]") {
  check_forms(device, {"n=2 c=24 k=40 size=9x12 filter=3 pad=1 beta=1", "n=2 c=32 k=16 size=10x16 filter=3 stride=2",
                       "n=2 c=16 k=16 size=8x8 stride=2"});
}

GPU_TEST("odd data stays in its windows where tiles overhang a row or an image", "[window][resident][sm80]") {
  for (const char* layer : {"n=3 c=24 k=40 size=7x5 beta=1", "n=2 c=8 k=24 size=45 filter=3 dilation=2 pad=1"})
    CHECK(check_oddities(device, Case("type=half layout=nhwc").with(layer), "implicit_gemm.resident").count() > 0);
  const Case strided = "type=bfloat16 layout=nhwc n=2 c=24 k=24 groups=24 size=17x32 filter=3 pad=1 stride=2";
  CHECK(check_oddities(device, strided, "direct.tiled").count() > 0);
}

GPU_TEST("odd data stays in its windows where a filter's rows are bands", "[window][tiled][sm80]") {
  for (const char* layer : {"type=bfloat16 size=17x32 filter=7 pad=3 beta=1", "type=half size=20x13 filter=5 flip"})
    CHECK(check_oddities(device, Case("layout=nhwc n=2 c=24 k=24 groups=24").with(layer), "direct.tiled").count() > 0);
}

DEVICE_TEST("odd data in an average of halves, in a GELU, and in a long sum of doubles", "[window]") {
  for (const char* layer : {"type=half c=2 k=24 size=32x40 filter=2 stride=2 alpha=2 seed=977 pool=average "
                            "pool_filter=2 pool_stride=2 pass=forward",
                            "type=bfloat16 layout=nhwc c=16 k=24 size=6x7 bias activation=gelu pass=forward",
                            "type=double c=256 k=128 size=5x8 filter=3 dilation=2 seed=814"})
    CHECK(check_oddities(device, layer).count() > 0);
}

DEVICE_TEST("odd data stays in its windows on random cases", "[window][sweep]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  Coverage coverage;
  for (int64_t i = from_environment("CONVPRIM_TEST_CASES", device.is_gpu() ? 90 : 45); i > 0; --i)
    coverage +=
        check_oddities(device, generate(Family(i % kFamilies), random, kHostMultiplyAdds / (device.is_gpu() ? 1 : 5)));
  CHECK(coverage.count() > 0);
}
