// Small problems of the kinds on which other convolution libraries have been wrong, on every kernel that takes them.
// huge_test.cpp has the large ones, and pooling_test.cpp those of pooling.
#include <malloc.h>

#include <algorithm>
#include <cmath>

#include "harness/each_kernel.h"
#include "harness/harness.h"
#include "harness/refusals.h"

namespace {

// Between them these reach every solver. The host has no solver that depends on them.
std::vector<const char*> forms_for(const Device& device) {
  if (!device.is_gpu()) return {"type=float layout=nchw", "type=bfloat16 layout=nhwc"};
  return {"type=float layout=nchw", "type=bfloat16 layout=nhwc", "type=half layout=nchw",
          "type=float math=tf32 layout=nhwc"};
}

void check_forms(const Device& device, const std::string& words) {
  for (const char* form : forms_for(device)) {
    INFO(form << " " << words);
    CHECK(check(device, std::string(form) + " " + words).count() > 0);
  }
}

// Calls judge(route) after each route has run on the data that the tensors hold.
void after_each_route(const Convolution& convolution, const std::function<void(const Route&)>& judge) {
  for (const Route& route : routes_of(convolution)) {
    INFO(route.text() << " on '" << convolution.problem().text() << "'");
    ok(convolution.run(route));
    judge(route);
  }
}

bool may_transform(const Route& route) {
  return route.algorithm == CONVPRIM_ALGO_FFT || route.algorithm == CONVPRIM_ALGO_AUTO;
}

// The C API's view of a case, for tests that bring their own strides or memory.
struct Described {
  Case c;
  TensorDescriptor x, w, y;
  Owned<convprimConvolutionDescriptor_t> conv = c.describe();

  Described(const Case& c, const Dims& x_strides, const Dims& w_strides, const Dims& y_strides)
      : c(c),
        x(describe_tensor(c.type, c.x_dims(), x_strides)),
        w(describe_tensor(c.type, c.w_dims(), w_strides)),
        y(describe_tensor(c.type, c.y_dims(), y_strides)) {}
  explicit Described(const Case& c)
      : Described(c, strides_of(c.x_dims(), c.x), strides_of(c.w_dims(), c.w), strides_of(c.y_dims(), c.y)) {}

  std::vector<convprimAlgorithmResult_t> ranking(convprimHandle_t handle, convprimPass_t pass,
                                                 size_t limit = SIZE_MAX) const {
    std::vector<convprimAlgorithmResult_t> results(4);
    int count = 0;
    ok(convprimRankConvolutionAlgorithms(handle, pass, x, w, conv, y, limit, 4, &count, results.data()));
    return results;
  }
  void forward(const Device& device, const Route& route, const void* from, const void* filter, void* to) const {
    const Buffer workspace(device, route.workspace);
    ok(convprimSetConvolutionKernel(conv, route.kernel.c_str()));
    ok(convprimConvolutionForward(device, 1, x, from, w, filter, conv, route.algorithm, workspace.data(),
                                  route.workspace, 0, y, to));
    ok(convprimSynchronize(device));
  }
};

}  // namespace

DEVICE_TEST("hard geometry", "[hard]") {
  check_forms(device, "pass=data c=9 k=3 size=32x32 filter=5 stride=3 pad=1");
  check_forms(device, "pass=data c=128 k=512 size=83x11 filter=5x1 stride=3x1 pad=2x0");
  check_forms(device, "size=100x100 filter=3 pad=0 after=0x1");
  for (const char* channels : {"c=16 k=16", "c=3 k=32", "c=16 k=16 groups=16", "c=32 k=32 groups=4"}) {
    check_forms(device, std::string(channels) + " n=2 size=6x8 filter=3 pad=5");
    check_forms(device, std::string(channels) + " n=2 size=21x24 filter=2 stride=5");
    check_forms(device, std::string(channels) + " n=2 size=8x1 filter=1 stride=2 pad=1");  // no tap meets the input
  }
}

// Tensor maps hold corners and offsets in 8 bits or fewer.
GPU_TEST("hard geometry of a wide image", "[hard]") {
  for (const char* form : {"type=bfloat16 layout=nhwc", "type=float math=tf32"})
    for (const char* pass : {"pass=data", "pass=filter"})
      CHECK(check(device, Case("c=64 k=64 size=128x256 filter=3 pad=1").with(form).with(pass)).count() > 0);
}

DEVICE_TEST("hard geometry of far taps", "[hard]") {
  const std::string channels = device.is_gpu() ? "c=64 k=64 " : "c=4 k=4 ";
  check_forms(device, channels + "size=4x8 filter=3 pad=1x200");
  check_forms(device, channels + "size=8x8 filter=3 pad=200x1");
  check_forms(device, channels + "size=3x256 filter=3 pad=1x200 dilation=1x200");
  check_forms(device, channels + "size=256x8 filter=3 pad=200x1 dilation=200x1");
}

// FFT would work through every position that such a stride or dilation skips.
DEVICE_TEST("hard geometry of steps far beyond the image", "[hard]") {
  for (const char* steps : {"stride=268435458x1 after=268435462x0", "dilation=536870911x1 after=1073741821x0"})
    check_forms(device, std::string("n=2 c=16 k=16 size=3x8 filter=3 ") + steps);
}

DEVICE_TEST("an empty batch leaves beta times dw", "[hard]") {
  for (const char* beta : {"beta=0", "beta=1", "beta=-0.5"})
    check_forms(device, std::string("n=0 c=5 k=3 size=6x8 filter=5x6 ") + beta);
}

TEST_CASE("a filter that overhangs its input by less than a stride is refused", "[hard]") {
  const TensorDescriptor x = describe_tensor(kFloat, {1, 1, 2}, {2, 2, 1});
  const TensorDescriptor w = describe_tensor(kFloat, {1, 1, 3}, {3, 3, 1});
  const TensorDescriptor y = describe_tensor(kFloat, {1, 1, 1}, {1, 1, 1});
  size_t bytes = 0;
  expect_refusal(convprimGetConvolutionWorkspaceSize(Device(CONVPRIM_DEVICE_HOST), kForward, x, w,
                                                     Case("stride=2").describe(), y, CONVPRIM_ALGO_AUTO, &bytes),
                 CONVPRIM_STATUS_BAD_PARAM, "w spans 3", "the query");
}

DEVICE_TEST("hard layouts", "[hard]") {
  CHECK(check(device, "pass=forward n=2 c=3 k=3 size=512x512 x=nhwc w=nchw y=nchw").count() > 0);
  for (const char* storage : {"x=broadcast y=broadcast", "w=nchw,gap3", "w=nhwc,gap8", "x=nhwc w=nchw y=nchw"})
    check_forms(device, std::string("n=3 c=16 k=24 size=8x8 filter=3 pad=1 ") + storage);
}

DEVICE_TEST("hard alignments", "[hard]") {
  for (const char* channels : {"c=3 k=58", "c=58 k=77", "c=64 k=64", "c=58 k=58 groups=58"})
    for (const char* form : forms_for(device))
      for (int shifted = 1; shifted <= 4; ++shifted) {
        Case c = Case("size=5x8 filter=3 pad=1").with(channels).with(form);
        c.x.shift = shifted == 1 || shifted == 4;
        c.w.shift = shifted == 2 || shifted == 4;
        c.y.shift = shifted >= 3;
        if (shifted == 4 || (device.is_gpu() && c.c == 64)) CHECK(check(device, c).count() > 0);
      }
}

DEVICE_TEST("the stride of an axis of size 1 changes neither the kernel nor the result", "[hard]") {
  for (const char* form : forms_for(device)) {
    const Case c = Case("pass=forward n=1 c=64 k=64 size=1x40 filter=1x3").with(form);
    auto altered = [](const Dims& dims, const Storage& storage) {
      Dims strides = strides_of(dims, storage);
      for (size_t i = 0; i < dims.size(); ++i) strides[i] = dims[i] > 1 ? strides[i] : i == 0 ? 0 : 1000003;
      return strides;
    };
    const Described usual(c), odd(c, altered(c.x_dims(), c.x), altered(c.w_dims(), c.w), altered(c.y_dims(), c.y));
    for (const convprimPass_t pass : {kForward, kBackwardData, kBackwardFilter})
      for (int i = 0; i < 4; ++i)
        CHECK(std::string(odd.ranking(device, pass)[i].kernel) == usual.ranking(device, pass)[i].kernel);
    Convolution convolution(device, c);
    convolution.randomize(Data::kReals);
    for (const Route& route : routes_of(convolution)) {
      const Buffer::Image plain = output_of(convolution, route);
      convolution.y.restore();
      odd.forward(device, route, convolution.x.data(), convolution.w.data(), convolution.y.data());
      expect(convolution.y.buffer().download() == plain, route.text() + " gave other bits on '" + c.text() + "'");
    }
  }
}

DEVICE_TEST("x and y as channel slices of one buffer", "[hard]") {
  for (const char* form : forms_for(device))
    for (const char* channels : {"c=64 k=32", "c=16 k=16 groups=16", "c=3 k=5"}) {
      // The buffer's channels are x's, then y's, then some of neither.
      Case c = Case("pass=forward n=2 size=9x7 filter=3 pad=1").with(form).with(channels).with("layout=nhwc");
      const int64_t all = c.c + c.k + 8;
      c.x.gap = all - c.c;
      c.y.gap = all - c.k;
      c.y.shift = c.c % 8;
      Convolution apart(device, c);
      apart.randomize(Data::kReals);
      const Convolution::Expected expected = apart.expected();
      const Values x = apart.x.written();
      Values before({c.n, all, 9, 7}, 3), after = before;
      for (int64_t pixel = 0; pixel < c.n * x.pixels(); ++pixel) {
        for (Values* values : {&before, &after}) std::copy_n(&x.data[pixel * c.c], c.c, &values->data[pixel * all]);
        std::copy_n(&expected.exact.data[pixel * c.k], c.k, &after.data[pixel * all + c.c]);
      }
      const DeviceTensor buffer(device, c.type, before, kNhwc);
      for (const Route& route : routes_of(apart)) {
        INFO(route.text() << " on '" << c.text() << "'");
        if (apart.run(route) != CONVPRIM_STATUS_SUCCESS && c.y.shift != 0 && !route.kernel.empty()) continue;
        buffer.restore();
        Described(c).forward(device, route, buffer.data(), apart.w.data(),
                             static_cast<char*>(buffer.data()) + c.c * bytes_of(c.type));
        CHECK(buffer.mismatch(after, {expected.tolerance.absolute}) == "");
      }
    }
}

DEVICE_TEST("the workspace is in proportion and under the limit", "[hard]") {
  for (const char* form : forms_for(device)) {
    const Case c = Case("c=164 k=256 size=17x201 filter=1x3 pad=0x1").with(form);
    const size_t tensors = (product(c.x_dims()) + product(c.w_dims()) + product(c.y_dims())) * bytes_of(c.type);
    for (const convprimPass_t pass : {kForward, kBackwardData, kBackwardFilter})
      for (const size_t limit : {SIZE_MAX, size_t(1) << 20})
        for (const convprimAlgorithmResult_t& result : Described(c).ranking(device, pass, limit)) {
          INFO(result.kernel << " on '" << c.text() << "', pass " << pass);
          const size_t allowed = result.algorithm == CONVPRIM_ALGO_FFT ? 1 << 30 : tensors + (64 << 20);
          if (result.status == CONVPRIM_STATUS_SUCCESS) CHECK(result.workspace <= std::min(limit, allowed));
        }
  }
}

DEVICE_TEST("an identity filter gives x back", "[hard][numbers]") {
  for (const char* form : {"layout=nchw", "layout=nhwc", "layout=nchw math=strict", "layout=nhwc math=strict"})
    for (const char* pass : {"pass=forward", "pass=data"}) {
      const Case c = Case("n=2 c=64 k=64 size=8x8").with(form).with(pass);
      Convolution convolution(device, c);
      // STRICT keeps all 24 bits.
      const Values x(c.x_dims(), c.math == CONVPRIM_MATH_STRICT ? 2 - 0x1p-23 : 1 + 0x1p-9 + 0x1p-20);
      Values identity(c.w_dims());
      for (int64_t k = 0; k < c.k; ++k) identity.data[k * c.c + k] = 1;
      (c.pass == kForward ? convolution.x : convolution.y).write(x);
      convolution.w.write(identity);
      after_each_route(convolution, [&](const Route& route) {
        const bool rounds = may_transform(route) && c.math != CONVPRIM_MATH_STRICT;
        CHECK(convolution.output().mismatch(x, {rounds ? 5e-6 : 0}) == "");
      });
    }
}

DEVICE_TEST("a sum of 400000 positive terms does not drift", "[hard][numbers]") {
  std::vector<const char*> layers{"c=2 k=2 filter=2"};
  if (device.is_gpu()) layers = {"c=16 k=16 filter=1x2", "c=8 k=8 groups=8 filter=3", "c=3 k=16 filter=3"};
  for (const char* layer : layers)
    for (const char* layout : {"layout=nchw", "layout=nhwc"}) {
      Convolution convolution(device, Case("pass=filter n=10 size=200x208").with(layer).with(layout));
      Random random(1);
      for (DeviceTensor* tensor : {&convolution.x, &convolution.y}) {
        Values values = random_values(tensor->dims(), Data::kReals, kFloat, random);
        for (double& value : values.data) value = std::abs(value);
        tensor->write(values);
      }
      const Values exact = convolution.expected().exact;
      after_each_route(convolution, [&](const Route&) { CHECK(convolution.w.mismatch(exact, {0, 5e-6}) == ""); });
    }
}

DEVICE_TEST("the errors of an image that both operands repeat stay within bounds", "[hard][numbers]") {
  const Case c =
      "pass=filter n=31 c=18 k=42 groups=3 size=40 stride=4 dilation=3 after=0 x=broadcast,gap8,shift1 "
      "w=nhwc,shift2 y=broadcast,gap8 beta=-0.5 seed=953";
  CHECK(check(device, c).count() > 0);
}

DEVICE_TEST("a long reduction keeps its precision", "[hard][numbers]") {
  check_forms(device, "pass=forward c=8192 k=8 size=3x8 filter=3 pad=1");
  check_forms(device, "pass=data c=8 k=8192 size=3x8 filter=3 pad=1");
}

DEVICE_TEST("under STRICT a NaN reaches only the outputs that read it", "[hard][numbers]") {
  for (const char* form : forms_for(device))
    for (const char* pass : {"pass=forward", "pass=data"}) {
      const Case c = Case("size=1000 filter=200 pad=100 after=99").with(form).with(pass).with("math=strict");
      Convolution convolution(device, c);
      convolution.randomize(Data::kIntegers);
      DeviceTensor& input = c.pass == kForward ? convolution.x : convolution.y;
      Values values = input.written();
      values.data[100] = NAN;
      input.write(values);
      const Values exact = convolution.expected().exact;
      CHECK(std::count_if(exact.data.begin(), exact.data.end(), [](double y) { return std::isnan(y); }) == 200);
      after_each_route(convolution, [&](const Route&) { CHECK(convolution.output().mismatch(exact) == ""); });
    }
}

// One handle meets problems that differ in one thing each, and then meets them again.
DEVICE_TEST("a remembered plan serves only its own problem", "[hard][selection]") {
  const Case base = "pass=forward type=half layout=nhwc n=2 c=32 k=32 size=8x8 filter=3 pad=1";
  for (int round = 0; round < 2; ++round)
    for (const char* change : {"",
                               "x=nhwc,shift1",
                               "w=nhwc,shift1",
                               "y=nhwc,shift1",
                               "x=nhwc,gap1",
                               "y=nhwc,gap8",
                               "w=nchw",
                               "n=3",
                               "flip",
                               "pad=0 after=2",
                               "pad=2 dilation=2",
                               "type=bfloat16",
                               "pass=data",
                               "pass=filter",
                               "pass=filter float_dw",
                               "alpha=2 beta=1",
                               "bias activation=relu",
                               "z=nhwc,shift1 beta=1",
                               "pool_filter=1",
                               "pool_filter=2 pool_stride=2",
                               "pool=average pool_filter=2 pool_stride=2",
                               "pool_filter=3 pool_stride=2",
                               "pool_filter=3 pool_stride=2 pool_pad=1",
                               "type=float math=tf32",
                               "type=float"}) {
      Convolution convolution(device, base.with(change));
      convolution.randomize(Data::kReals);
      const Convolution::Expected expected = convolution.expected();
      for (const size_t bytes : {1 << 22, 0}) {
        INFO(change << " in " << bytes << " bytes");
        ok(convolution.run({CONVPRIM_ALGO_AUTO, "", bytes}));
        CHECK(convolution.output().mismatch(expected.exact, expected.tolerance) == "");
      }
    }
}

#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
HOST_TEST("a new size on every call does not grow the handle without bound", "[hard][selection]") {
  constexpr int64_t kSizes = 30000;
  const float x = 1, w = 2;
  float y = 0;
  auto bytes_after = [&](int64_t first, int64_t end) {
    Case c;
    for (c.size[0] = first; c.size[0] < end; ++c.size[0]) {
      c.stride = c.size;
      const Described problem(c, {0, 0, 0}, {0, 0, 0}, {0, 0, 0});
      ok(convprimConvolutionForward(device, 1, problem.x, &x, problem.w, &w, problem.conv, CONVPRIM_ALGO_AUTO, nullptr,
                                    0, 0, problem.y, &y));
    }
    return int64_t(mallinfo2().uordblks);
  };
  const int64_t start = bytes_after(1, 2), early = bytes_after(2, kSizes / 4);
  CHECK(bytes_after(kSizes / 4, kSizes) - start <= 2 * (early - start));
}
#endif
