// The FFT backend at its edges: tiles, splits, phases, every butterfly, and chunks.
#include "harness/harness.h"

DEVICE_TEST("FFT solvers match the oracle on random cases", "[fft]") {
  Coverage coverage = sweep(device, {device.is_gpu() ? 180 : 45, {}, "fft."});
  coverage += check(device, "c=16 k=16 size=6x8 filter=3 pad=1", "fft.");  // the families seldom suit Winograd
  expect_every_solver_ran(coverage, "fft.");
}

DEVICE_TEST("FFT strides and dilations, with and without a common factor", "[fft]") {
  for (const char* window : {"stride=2", "dilation=3", "stride=2 dilation=3", "stride=4x6 dilation=6x4",
                             "stride=7 dilation=1x2", "stride=3 pad=11x0 after=0x9 flip", "dilation=9 pad=20"}) {
    const Case c = Case("n=2 c=2 k=3 size=29x31 filter=4x5 pad=2 alpha=0.5 beta=-2").with(window);
    CHECK(check(device, c, "fft.").count() > 0);
  }
}

DEVICE_TEST("FFT keeps its accuracy where most windows meet only padding", "[fft]") {
  const Case c = "c=96 k=96 groups=3 size=1x9 filter=5x5 stride=2 pad=255x0 after=0x0 beta=-0.5 seed=691";
  for (const char* pass : {"pass=data", "pass=filter"}) CHECK(check(device, c.with(pass), "fft.").count() > 0);
}

DEVICE_TEST("FFT along any choice of axes", "[fft]") {
  for (const char* filter : {"1x1x1", "5x1x1", "1x5x1", "1x1x5", "4x3x1", "4x1x3", "1x4x3", "2x4x3"})
    CHECK(check(device, Case("n=2 c=4 k=2 groups=2 size=9x11x13 pad=1").with(std::string("filter=") + filter), "fft.")
              .count() > 0);
}

// A filter nearly as long as the input leaves one tile, of about the input's length.
GPU_TEST("FFT butterflies of every radix", "[fft][sm80]") {
  for (const int64_t length : {4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18, 20, 35, 72}) {
    Case c = "n=3 c=2 k=2 groups=2";
    c.size = {2 * length, length};
    c.filter = {2 * length - 1, length - 1};
    CHECK(check(device, c, "fft.fused").count() > 0);
    c = c.with("c=6 k=5 groups=1 n=4 type=bfloat16");
    const bool fits_every_card = length < 72;
    CHECK((check(device, c, "fft.shared").count() > 0 || (!fits_every_card && capability_of(device) != 90)));
  }
  for (const char* line : {"size=5000 filter=1000 pad=999", "size=30000 filter=3000 type=half"})
    CHECK(check(device, Case("n=1 c=2 k=2").with(line), "fft.").count("fft.fused") > 0);
}

GPU_TEST("FFT products off the grid of the tensor cores", "[fft][sm80]") {
  for (const char* sizes :
       {"n=131 c=17 k=65", "n=33 c=130 k=129 math=tf32", "n=70 c=66 k=10 groups=2 math=tf32", "n=9 c=2100 k=5"})
    CHECK(check(device, Case("size=6x7 filter=3").with(sizes), "fft.").count("fft.shared") > 0);
}

// The least workspace holds a small part of these.
DEVICE_TEST("FFT chunks round once and apply the whole epilogue", "[fft]") {
  for (const char* line : {"n=9 c=21 k=19 type=half float_dw beta=1", "n=2 c=120 k=120 groups=120 type=double",
                           "n=9 c=21 k=19 type=bfloat16 layout=nhwc float_bias activation=gelu beta=0.5 z=nhwc",
                           "n=3 c=6 k=12 groups=3 bias activation=relu", "n=3 c=6 k=6 groups=6 type=half bias"})
    CHECK(check(device, Case("size=20x23 filter=5x4 pad=2").with(line), "fft.").count() > 0);
}
