// The Hopper kernels for float data, at the edges of their tiles, patches and phases.
#include <cfloat>
#include <cmath>

#include "fused_parts.h"
#include "harness/harness.h"
#include "harness/oddities.h"
#include "implicit_gemm/wgmma_gathered/pixel_map.h"

namespace {

constexpr const char* kKernels = "implicit_gemm.float";

void check_both_maths(Device& device, std::initializer_list<const char*> cases, const char* kernels = kKernels) {
  Coverage coverage;
  for (const Case c : cases)
    for (const char* math : {"math=tf32", "math=default"}) coverage += check(device, c.with(math), kernels);
  expect_every_solver_ran(coverage, kernels);
}

size_t least_workspace(const Device& device, const Case& c) {
  size_t least = SIZE_MAX;
  for (const Route& route : routes_of(Convolution(device, c), kKernels)) least = std::min(least, route.workspace);
  REQUIRE(least < SIZE_MAX);
  return least;
}

// Neither the input nor the output has to pass through the workspace, which so does not grow with the batch.
void check_without_copies(Device& device, std::initializer_list<const char*> cases) {
  check_both_maths(device, cases, "implicit_gemm.float_data");
  for (Case c : cases) {
    INFO(c.text());
    c.n = 256;  // with which a copy would be larger than any packed filter
    const size_t workspace = least_workspace(device, c);
    c.n *= 2;
    CHECK(least_workspace(device, c) == workspace);
  }
}

// Runs every kernel on the convolution's own values.
void expect_within(const Convolution& convolution, const Values& exact, const Tolerance& tolerance) {
  for (const Route& route : routes_of(convolution, kKernels)) {
    INFO(route.text());
    ok(convolution.run(route));
    CHECK(convolution.output().mismatch(exact, tolerance) == "");
  }
}

}  // namespace

TEST_CASE("a run of pixels stays within its planned span", "[float_gemm][host]") {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    convprim::Axis axes[convprim::kSpatialRank];
    for (convprim::Axis& axis : axes)
      if (!random.one_in(3)) axis = {random.between(1, 9), random.between(1, 9), 1, random.between(1, 3)};
    const int images = int(random.between(1, 3)), run = random.pick({4, 32, 192});
    const convprim::wgmma_gathered::PixelMap map(axes, images);
    const int64_t slack = map.slack(images > 1), span = map.span(run, images > 1);
    int outside = 0;
    for (int index = 0; index < map.pixels; ++index) {
      const int distance = map.home(map.pixel(index)) - map.home(map.pixel(index / run * run));
      outside += int(distance < -slack || distance > span + slack);
    }
    CHECK(outside == 0);
  }
}

GPU_TEST("float kernels read planes where they lie", "[float_gemm][planes][hopper]") {
  check_both_maths(device,
                   {"n=3 c=64 k=128 size=14x14 filter=3 pad=1", "n=2 c=40 k=136 size=10x12 filter=3",
                    "n=1 c=32 k=32 size=6x300 filter=3 pad=1", "n=5 c=80 k=264 size=8x8", "n=2 c=272 k=48 size=12x12",
                    "n=2 c=96 k=64 groups=2 size=12x10 filter=5 pad=2 flip", "n=2 c=32 k=32 size=4x6x10 filter=3 pad=1",
                    "n=2 c=32 k=48 size=700 filter=7 dilation=5 pad=15", "n=3 c=16 k=16 size=6x6 filter=3 pad=4",
                    "n=40 c=32 k=32 size=2x2 filter=3 pad=1"});
}

GPU_TEST("float kernels follow strides and dilations", "[float_gemm][strides][hopper]") {
  check_both_maths(
      device,
      {"n=3 c=48 k=64 size=20x20 filter=3 stride=2 pad=1", "n=2 c=32 k=32 size=15x13 filter=3 stride=2",
       "n=4 c=32 k=80 size=12x12 stride=2", "n=2 c=32 k=32 size=16x16 filter=4 stride=2 pad=1",
       "n=2 c=16 k=24 size=17x20 filter=2x5 stride=4x3 dilation=1x2 pad=0x3",
       "n=2 c=32 k=32 size=33x33 filter=3 dilation=12 pad=12", "n=1 c=32 k=32 size=8x8 filter=3 dilation=200 pad=200",
       "n=2 c=32 k=32 size=600 filter=3 stride=2 pad=1"});
}

GPU_TEST("float kernels store both phases of a stride together", "[float_gemm][phases][hopper]") {
  check_without_copies(device, {"pass=data n=3 c=72 k=40 size=20x24 filter=3 stride=2 pad=1",
                                "pass=data n=2 c=136 k=32 size=15x12 filter=4 stride=2 pad=1 flip alpha=2 beta=-0.5",
                                "pass=data n=2 c=34 k=48 groups=2 size=14x28 filter=2 stride=2 beta=1",
                                "pass=data n=2 c=16 k=16 size=10x16 filter=5x7 stride=1x2 pad=2x4 w=nhwc",
                                "pass=data n=2 c=32 k=16 size=600 filter=3 stride=2",
                                "pass=data n=5 c=136 k=32 size=12x20 stride=2 alpha=2",
                                "pass=data n=2 c=17 k=32 size=9x8 stride=2 beta=1",
                                "pass=data n=2 c=32 k=16 size=4x6x8 filter=3x1x1 stride=2 pad=1x0x0",
                                "pass=data n=3 c=33 k=32 size=8x12 stride=2 beta=1"});
  for (const std::string layer :
       {"c=72 groups=2 filter=3 pad=1", "c=34 filter=2 activation=silu", "c=33 activation=relu z=nchw beta=1"})
    CHECK(check_fused(device, "pass=data math=tf32 n=2 k=32 size=10x12 stride=2 " + layer, "scale bias", kKernels)
              .count() > 0);
}

GPU_TEST("float kernels read planes of odd sizes", "[float_gemm][odd][hopper]") {
  check_without_copies(
      device, {"pass=forward n=9 c=128 k=136 size=7x7", "pass=data n=11 c=32 k=44 size=7x7 filter=3 pad=1",
               "pass=forward n=30 c=32 k=36 size=3x3", "pass=forward n=7 c=72 k=40 groups=2 size=6x9 filter=3 pad=2",
               "pass=data n=200 c=32 k=32 size=1x1", "pass=forward n=5 c=64 k=32 size=9x7 filter=3 stride=2 pad=1",
               "pass=data n=3 c=32 k=128 size=17x17 filter=1x7 pad=0x3",
               "pass=forward n=2 c=132 k=16 size=33x33 filter=3 dilation=6 pad=6",
               "pass=forward n=2 c=128 k=16 size=3x5x6 filter=3 pad=1",
               "pass=forward n=1 c=256 k=64 groups=2 size=301 filter=3 beta=1"});
}

GPU_TEST("float kernels write a large filter's gradient in its own order", "[float_gemm][order][hopper]") {
  check_both_maths(
      device,
      {"pass=filter n=2 c=200 k=264 size=8x8 filter=3 pad=1 alpha=2 beta=-0.5",
       "pass=filter n=3 c=131 k=136 size=7x7 filter=3 pad=1",
       "pass=filter n=9 c=96 k=160 groups=2 size=16x16 filter=4 stride=2 pad=1 flip",
       "pass=filter n=2 c=260 k=128 size=40 filter=2", "pass=filter n=2 c=36 k=128 size=9x8 filter=5x7 pad=3"},
      "implicit_gemm.float_filter");
  // Rows in another order would reach such a dw only by way of partial results.
  const Convolution large(device, "pass=filter math=tf32 c=1280 k=1280 size=16x16 filter=3 pad=1");
  CHECK(routes_of(large, "implicit_gemm.float_filter/192x160x32").at(0).workspace == 0);
}

GPU_TEST("odd data stays out of a pair's other phase, and of the planes beside it", "[float_gemm][window][hopper]") {
  for (const char* layer :
       {"pass=data n=2 c=24 k=16 size=10x12 filter=3 stride=2 pad=1", "n=3 c=16 k=20 size=7x7 filter=3 pad=1",
        "pass=forward n=2 c=128 k=16 size=9x9 filter=3 pad=1"})
    CHECK(check_oddities(device, Case("math=tf32").with(layer), kKernels).count() > 0);
}

GPU_TEST("float kernels copy other layouts and apply the epilogue", "[float_gemm][layouts][hopper]") {
  check_both_maths(
      device, {"n=9 c=72 k=136 size=7x7 filter=3 pad=1 alpha=2 beta=-0.5",
               "layout=nhwc n=3 c=64 k=128 size=9x11 filter=3 pad=1",
               "layout=nhwc n=3 c=58 k=77 size=9x11 filter=3 stride=2 beta=1",
               "layout=nchw,shift1 n=2 c=32 k=32 size=8x8 filter=3", "layout=nhwc n=2 c=96 k=160 groups=2 size=12x12",
               "n=1 c=640 k=32 size=6x6 filter=3 pad=1 alpha=0.5 beta=2",
               "n=40 c=32 k=136 size=28x28 bias z=nchw beta=1 activation=relu",
               "n=2 c=32 k=72 size=12x12 filter=3 bias activation=gelu"});
}

GPU_TEST("float kernels take random layers", "[float_gemm][random][hopper]") {
  const auto as_float = [](Case& c, Random&) {
    if (c.type != kFloat) c.math = c.type == CONVPRIM_DATA_HALF ? CONVPRIM_MATH_TF32 : CONVPRIM_MATH_DEFAULT;
    c.type = kFloat;
    c.float_dw = false;
    return c.math != CONVPRIM_MATH_STRICT && std::min(c.c, c.k) >= 16 * c.groups;
  };
  const Sweep options{60, {Family::kDense, Family::kPointwise, Family::kSequence, Family::kVolume}, kKernels, as_float};
  expect_every_solver_ran(sweep(device, options), kKernels);
}

GPU_TEST("float kernels that pool", "[float_gemm][pooled][hopper]") {
  for (const char* layer : {
           "n=3 c=16 k=72 size=36x40 filter=3 pad=1 bias activation=relu",
           "n=2 c=40 k=270 size=13x15 filter=3 bias alpha=-1",
           "n=2 c=16 k=24 size=21x230 filter=3 pad=2 activation=leaky parameter=0.25",
           "n=5 c=32 k=48 groups=2 size=17x12 filter=3x2 stride=2x1 dilation=2 pad=3 y=odd",
           "n=2 c=16 k=16 size=3x9x8 filter=3 pad=1 pool_filter=1x2x2 pool_stride=1x2x2",
           "n=9 c=80 k=16 size=8x8 stride=2",
           "n=70 c=16 k=16 size=2x3 filter=5 pad=2",
       })
    for (const char* form : {"layout=nhwc", "layout=nchw", "math=tf32"}) {
      const Case c = Case("pool=max pool_filter=2 pool_stride=2").with(form).with(layer);
      INFO(c.text());
      CHECK(check(device, c, kKernels).count("implicit_gemm.float_data/pooled") > 0);
    }
}

GPU_TEST("split products keep the largest floats finite", "[float_gemm][numbers][hopper]") {
  for (const bool in_filter : {false, true}) {
    Convolution convolution(device, "pass=forward c=16 k=16 size=4x4");
    const double x = in_filter ? 0x1p-6 : FLT_MAX, w = in_filter ? FLT_MAX : 0x1p-6;
    convolution.x.write(Values(convolution.x.dims(), x));
    convolution.w.write(Values(convolution.w.dims(), w));
    expect_within(convolution, Values(convolution.y.dims(), 16 * x * w), {0, 5e-6});
  }
}

GPU_TEST("split products do not drift on positive terms", "[float_gemm][numbers][hopper]") {
  Random random(2);
  for (const Case c : {"pass=filter n=100 c=16 k=16 size=64x64", "pass=forward c=4096 k=16 size=4x4 filter=3"}) {
    Convolution convolution(device, c);
    for (DeviceTensor* tensor : {&convolution.x, &convolution.w, &convolution.y}) {
      Values values = random_values(tensor->dims(), Data::kReals, kFloat, random);
      for (double& value : values.data) value = std::abs(value);
      tensor->write(values);
    }
    expect_within(convolution, convolution.expected().exact, {0, 5e-6});
  }
}
