// Winograd on an H100, at the edges of its squares, boxes, tiles and parts, and its guard.
#include <cmath>
#include <cstring>

#include "fused_parts.h"
#include "harness/oddities.h"

namespace {

constexpr const char* kSolver = "fft.hopper_winograd";

// Both data passes must run on every width of tile.
void check_layers(Device& device, const char* common, std::initializer_list<const char*> layers) {
  for (const char* layer : layers)
    for (const char* pass : {"pass=forward", "pass=data"}) {
      INFO(layer << " " << pass);
      CHECK(check(device, Case("filter=3").with(common).with(layer).with(pass), kSolver).runs.size() == 3);
    }
}

// Whether the kernel left any output to the direct kernels. The workspace starts with the flag of plain/marks.h.
bool leaves_marks(const Device& device, const Convolution& convolution, const Route& route) {
  constexpr uintptr_t kAlignment = 256;
  const Buffer workspace(device, route.workspace);
  workspace.fill_with_nan();
  convolution.output().restore();
  ok(convolution.call(route, workspace.data()));
  uint32_t flag = 0;
  const size_t start = workspace.start() + -reinterpret_cast<uintptr_t>(workspace.data()) % kAlignment;
  std::memcpy(&flag, workspace.download().data() + start, sizeof(flag));
  return flag != 0;
}

// Replaces each value with change(value, its coordinates).
void change_all(DeviceTensor& tensor, const std::function<double(double, const Dims&)>& change) {
  Values values = tensor.written();
  for (size_t i = 0; i < values.data.size(); ++i)
    values.data[i] = change(values.data[i], values.coordinates(int64_t(i)));
  tensor.write(values);
}

}  // namespace

GPU_TEST("Winograd's squares meet any padding up to 2", "[fft][winograd][hopper]") {
  check_layers(
      device, "n=3 c=16 k=24",
      {"size=8x12 pad=1", "size=8x12", "size=8x12 pad=2 flip", "size=7x12 pad=0x1 after=2x1",
       "size=6x10 pad=1x2 after=1x0", "size=10x6 pad=2x0 after=0x2", "size=1x4 pad=1", "size=4x4", "size=4x2 pad=2"});
  for (const char* layer : {"size=2x2 pad=1", "size=6x10 pad=1 after=0", "size=5x8 pad=0x2 after=1x1"})
    CHECK(check(device, Case("pass=forward n=2 c=16 k=16 filter=3").with(layer), kSolver).count() > 0);
}

GPU_TEST("Winograd's tiles cross rows, panels and images", "[fft][winograd][hopper]") {
  check_layers(device, "c=16 k=16 pad=1",
               {"n=37 size=4x4", "n=7 size=14x14", "n=3 size=28x28", "n=2 size=18x56", "n=2 size=6x42",
                "n=2 size=11x132", "size=19x256", "n=2 size=9x12 layout=nchw,gap4", "n=2 size=300x2"});
  for (const char* layer : {"size=6x90 pad=1", "size=9x140 pad=0", "size=6x128 pad=2", "size=5x200 pad=1x0 after=0x1"})
    CHECK(check(device, Case("pass=forward n=2 c=16 k=16 filter=3").with(layer), kSolver).count() > 0);
}

GPU_TEST("Winograd takes ragged channels, and long sums in parts", "[fft][winograd][hopper]") {
  check_layers(device, "n=2 size=6x8 pad=1",
               {"c=17 k=19", "c=63 k=89 w=nhwc", "c=97 k=161 w=odd flip", "c=300 k=65", "c=4096 k=16 n=1 size=2x4"});
}

GPU_TEST("Winograd's blocks take several tiles each", "[fft][winograd][hopper]") {
  for (const char* layer :
       {"pass=forward n=5 c=16 k=180 size=64x64 bias beta=1", "pass=data n=140 c=17 k=100 size=16x16"})
    CHECK(check(device, Case("filter=3 pad=1").with(layer), kSolver).count() > 0);
}

GPU_TEST("Winograd on a GPU applies the whole epilogue", "[fft][winograd][hopper]") {
  check_layers(device, "n=2 c=24 k=91 size=10x12 pad=1", {"alpha=0.5 beta=-2", "pad=0 beta=1", "math=tf32 alpha=2"});
  for (const char* form : {"bias activation=relu", "bias activation=gelu beta=0.5 z=nchw", "activation=silu pad=2",
                           "y=nchw,shift1 beta=1 activation=leaky parameter=0.25", "y=nchw,gap1 bias beta=-1"})
    CHECK(check(device, Case("n=2 c=104 k=91 size=9x12 filter=3 pad=1").with(form), kSolver).count() > 0);
  for (const char* pass : {"pass=forward", "pass=data"}) {
    const std::string layer = "n=2 c=90 k=70 size=8x12 filter=3 pad=1 alpha=0.5 activation=relu z=nchw beta=-1 ";
    CHECK(check_fused(device, layer + pass, "scale bias", kSolver).count() > 0);
  }
}

GPU_TEST("Winograd on a GPU matches the oracle on random layers", "[fft][winograd][hopper]") {
  auto adjust = [](Case& c, Random& random) {
    auto draw = [&](int64_t count) { return int64_t(random.bits() % count); };
    if (c.pool) return false;
    c = c.with("type=float math=default groups=1 filter=3 stride=1 dilation=1 x=nchw y=nchw");
    c.float_dw = false;
    if (c.pass == kBackwardFilter) c.pass = kBackwardData;
    c.n = 1 + draw(4);
    c.c = 16 + draw(100);
    c.k = 16 + draw(100);
    c.size = {3 + draw(12), 4 + 2 * draw(draw(8) == 0 ? 70 : 14)};
    c.pad = {draw(3), draw(3)};
    c.after = {draw(3), draw(4) == 0 ? draw(3) : c.pad[1]};
    return true;
  };
  expect_every_solver_ran(sweep(device, {60, {Family::kDense}, kSolver, adjust}), kSolver);
}

GPU_TEST("odd data stays in its windows through Winograd on a GPU", "[window][winograd][hopper]") {
  for (const char* layer : {"n=2 c=16 k=16 size=18x32 pad=1", "c=140 k=20 size=6x14 pad=1 beta=1",
                            "c=17 k=90 size=6x8 pad=2 flip beta=-0.5", "c=16 k=16 size=3x136 pad=1",
                            "c=24 k=24 size=8x12 bias beta=1 activation=silu"})
    CHECK(check_oddities(device, Case("filter=3").with(layer), kSolver).count() > 0);
}

// Each marked output costs a whole direct sum's latency, so the data of a trained network must not lead to any.
GPU_TEST("Winograd's guard sees past dead channels and sparse data", "[fft][winograd][hopper]") {
  Convolution convolution(device, "pass=forward n=2 c=128 k=64 size=16x16 filter=3 pad=1");
  const std::function<bool(double, int64_t)> keepers[] = {[](double, int64_t channel) { return channel >= 100; },
                                                          [](double, int64_t channel) { return channel / 8 == 5; },
                                                          [](double x, int64_t) { return x > 1.3; }};
  for (const auto& keeps : keepers) {
    convolution.randomize(Data::kReals);
    change_all(convolution.x, [&](double x, const Dims& at) { return keeps(x, at[1]) ? x : 0; });
    const Convolution::Expected expected = convolution.expected();
    for (const Route& route : routes_of(convolution, kSolver)) {
      CHECK(!leaves_marks(device, convolution, route));
      CHECK(convolution.output().mismatch(expected.exact, expected.tolerance) == "");
    }
  }
}

// With only the filter's left column, an output is exactly 0 beside a loud pixel that m1 and m2 both multiply.
GPU_TEST("Winograd leaves a quiet output beside a loud one to the direct kernels", "[window][winograd][hopper]") {
  for (const char* form : {"beta=1", "beta=1 pad=2 bias activation=relu", "beta=-2 c=200"}) {
    Convolution convolution(device, Case("pass=forward n=2 c=24 k=70 size=6x12 filter=3 pad=1").with(form));
    convolution.randomize(Data::kReals);
    change_all(convolution.x, [](double x, const Dims& at) { return at[3] % 3 == 0 ? 1e8 * x : 0; });
    change_all(convolution.w, [](double w, const Dims& at) { return at[3] == 0 ? w : 0; });
    const Values exact = convolution.expected().exact;
    for (const Route& route : routes_of(convolution, kSolver)) {
      CHECK(leaves_marks(device, convolution, route));
      Values got = convolution.output().read();
      for (size_t i = 0; i < got.data.size(); ++i) {
        const bool is_loud = (got.coordinates(int64_t(i))[3] - convolution.problem().pad.back()) % 3 == 0;
        if (std::abs(got.data[i] - exact.data[i]) <= (is_loud ? 1e5 : 1e-6)) got.data[i] = exact.data[i];
      }
      CHECK(mismatch(got, exact, kDouble) == "");
    }
  }
}

// The sums m1 and m2 may cancel, by chance or as under a derivative, and leave the noise of their loud terms behind.
GPU_TEST("Winograd keeps its bound where the products of loud stripes cancel", "[window][winograd][hopper]") {
  const Case c = "pass=forward n=2 c=48 k=64 size=12x28 filter=3 pad=1";
  auto sizes_of = [](Values values) {
    for (double& value : values.data) value = std::abs(value);
    return values;
  };
  for (const bool is_derivative : {false, true}) {
    Convolution convolution(device, c);
    convolution.randomize(Data::kReals);
    change_all(convolution.x, [&](double x, const Dims& at) {
      return at[3] % 3 != 0 ? x : is_derivative ? 1e6 : 1e5 * x;
    });
    change_all(convolution.w, [&](double w, const Dims& at) {
      return at[3] != 0 ? 0 : is_derivative ? double(at[2] - 1) : w;
    });
    const Values exact = convolution.expected().exact;
    const Values sizes = oracle::forward(c, sizes_of(convolution.x.written()), sizes_of(convolution.w.written()));
    for (const Route& route : routes_of(convolution, kSolver)) {
      ok(convolution.run(route));
      Values got = convolution.output().read();
      for (size_t i = 0; i < got.data.size(); ++i)
        if (std::abs(got.data[i] - exact.data[i]) <= 0x1p-8 * sizes.data[i]) got.data[i] = exact.data[i];
      CHECK(mismatch(got, exact, kDouble) == "");
    }
  }
}
