// What docs/api.md promises of every call, on every kernel. The sweep covers alpha, beta and unaligned pointers, and
// streams_test_gpu.cpp streams and graphs.
#include <algorithm>
#include <array>
#include <cmath>
#include <future>

#include "harness/each_kernel.h"
#include "harness/harness.h"

namespace {

constexpr convprimAlgorithm_t kAlgorithms[] = {CONVPRIM_ALGO_AUTO, CONVPRIM_ALGO_DIRECT, CONVPRIM_ALGO_IM2COL,
                                               CONVPRIM_ALGO_IMPLICIT_GEMM, CONVPRIM_ALGO_FFT};

convprimAlgorithmResult_t listing_of(const Convolution& convolution, const std::string& kernel) {
  for (const convprimAlgorithmResult_t& result : convolution.kernels())
    if (result.kernel == kernel) return result;
  throw std::runtime_error(kernel + " is not listed");
}

void expect_right(const Convolution& convolution, const Route& route, const Convolution::Expected& expected) {
  ok(convolution.run(route));
  const std::string wrong = convolution.output().mismatch(expected.exact, expected.tolerance);
  expect(wrong.empty(), route.text() + ": " + wrong);
}

}  // namespace

// The shortest run that reaches each kernel, for slow tools.
DEVICE_TEST("each kernel gives the oracle's result once", "[promises][kernels]") {
  for_each_kernel(device, [](Convolution& convolution, const Route& route) {
    expect_right(convolution, route, convolution.expected());
  });
}

DEVICE_TEST("the bits depend on neither the handle nor its threads nor the workspace", "[promises][determinism]") {
  Device other(device.ordinal());
  ok(convprimSetHostThreads(other, 3));
  for_each_kernel(device, [&](Convolution& convolution, const Route& route) {
    Convolution again(other, convolution.problem());
    again.randomize(Data::kReals);
    const Buffer zeros(other, route.workspace, 64);
    zeros.upload(Buffer::Image(zeros.blank_image().size(), 0));
    ok(again.call(route, zeros.data()));
    expect(again.output().buffer().download() == output_of(convolution, route), "the bits differ");
  });
}

DEVICE_TEST("a kernel runs in any workspace down to its least and refuses less", "[promises][workspace]") {
  auto visit = [](Convolution& convolution, Route route) {
    const size_t least = listing_of(convolution, route.kernel).leastWorkspace;
    REQUIRE(least <= route.workspace);
    if (route.workspace - least > 1) {
      route.workspace = least + (route.workspace - least) / 3;
      expect_right(convolution, route, convolution.expected());
    }
    if (least == 0) return;
    route.workspace = least - 1;
    CHECK(convolution.run(route) == CONVPRIM_STATUS_WORKSPACE_TOO_SMALL);
    CHECK(std::string(convprimGetLastErrorMessage()).find(std::to_string(least)) != std::string::npos);
    CHECK(convolution.output().is_unchanged());
  };
  for_each_kernel(device, visit, remove_fusion);
}

DEVICE_TEST("the algorithm that is given for a limit runs within it", "[promises][workspace]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (int i = 0; i < 2 * kFamilies; ++i) {
    Case c = generate(Family(i % kFamilies), random, kHostMultiplyAdds);
    remove_fusion(c);
    INFO(c.text());
    Convolution convolution(device, c);
    convolution.randomize(Data::kReals);
    const Convolution::Expected expected = convolution.expected();
    for (const size_t limit : {0, 1, 300, 5000, 1 << 20}) {
      Route route{CONVPRIM_ALGO_AUTO, "", limit};
      expect_right(convolution, route, expected);
      ok(convprimGetConvolutionAlgorithm(device, *c.pass, convolution.x.descriptor(), convolution.w.descriptor(),
                                         c.describe(), convolution.y.descriptor(), limit, &route.algorithm));
      CHECK(route.algorithm != CONVPRIM_ALGO_AUTO);
      expect_right(convolution, route, expected);
    }
  }
}

DEVICE_TEST("a named algorithm is never replaced", "[promises]") {
  Convolution convolution(device, "pass=forward n=2 c=16 k=16 size=12x12 filter=3");
  convolution.randomize(Data::kReals);
  for (const Route& route : routes_of(convolution)) {
    if (route.kernel.empty()) continue;
    Route other = route;
    other.algorithm = route.algorithm == CONVPRIM_ALGO_DIRECT ? CONVPRIM_ALGO_IM2COL : CONVPRIM_ALGO_DIRECT;
    CHECK(convolution.run(other) == CONVPRIM_STATUS_NOT_SUPPORTED);
  }
  const Convolution strict(device, convolution.problem().with("math=strict"));
  CHECK(strict.run({CONVPRIM_ALGO_FFT, "", 1 << 24}) == CONVPRIM_STATUS_NOT_SUPPORTED);
  CHECK(strict.output().is_unchanged());
}

TEST_CASE("every backend takes every problem on every card", "[promises]") {
  std::vector<Owned<convprimHandle_t>> handles{Device(CONVPRIM_DEVICE_HOST)};
#ifdef CONVPRIM_WITH_CUDA
  for (const char* card : {"h100", "h200", "a100", "rtx4090", "t4", "b200", "rtx5090"})
    handles.emplace_back(convprimCreateForCard, convprimDestroy, card);
#endif
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (int64_t i = from_environment("CONVPRIM_TEST_CASES", 1500); i > 0; --i) {
    Case c = generate(Family(i % kFamilies), random, 1e12);
    c.n *= random.pick({1, 1, 32, 4099});
    auto describe = [](convprimDataType_t type, const Dims& dims, Storage storage) {
      if (storage.layout == Layout::kBroadcast) storage = kOdd;
      return describe_tensor(type, dims, strides_of(dims, storage));
    };
    const TensorDescriptor x = describe(c.type, c.x_dims(), c.x), w = describe(c.w_type(), c.w_dims(), c.w);
    const TensorDescriptor y = describe(c.type, c.y_dims(), c.y);
    const auto& handle = handles[i / kFamilies % handles.size()];
    for (const convprimAlgorithm_t algorithm : kAlgorithms) {
      if (algorithm == CONVPRIM_ALGO_FFT && c.math == CONVPRIM_MATH_STRICT) continue;
      size_t bytes = 0;
      if (convprimGetConvolutionWorkspaceSize(handle, *c.pass, x, w, c.describe(), y, algorithm, &bytes) !=
          CONVPRIM_STATUS_SUCCESS)
        FAIL_CHECK("algorithm " << algorithm << " refuses '" << c.text() << "': " << convprimGetLastErrorMessage());
    }
    convprimAlgorithm_t best = CONVPRIM_ALGO_AUTO;
    CHECK(convprimGetConvolutionAlgorithm(handle, *c.pass, x, w, c.describe(), y, 0, &best) == CONVPRIM_STATUS_SUCCESS);
  }
}

DEVICE_TEST("an output that depends on NaN or infinity is not finite", "[promises][numbers]") {
  Random random(1);
  auto visit = [&](Convolution& convolution, const Route& route) {
    const Case& c = convolution.problem();
    convolution.randomize(Data::kReals);
    DeviceTensor& data = c.pass == kBackwardData ? convolution.y : convolution.x;
    DeviceTensor& input = random.one_in(3) ? (c.pass == kBackwardFilter ? convolution.y : convolution.w) : data;
    Values values = input.written();
    values.data[random.bits() % values.data.size()] = random.pick<double>({NAN, INFINITY, -INFINITY});
    input.write(values);
    ok(convolution.run(route));
    const Values exact = convolution.expected().exact, got = convolution.output().read();
    int lost = 0;
    for (size_t i = 0; i < got.data.size(); ++i) lost += std::isfinite(got.data[i]) && !std::isfinite(exact.data[i]);
    CHECK(lost == 0);
  };
  for_each_kernel(device, visit, remove_fusion);
}

DEVICE_TEST("threads with a handle each share descriptors and inputs", "[promises][threads]") {
  constexpr int kThreads = 4, kRounds = 3;
  for (const char* form : {"type=float", "type=bfloat16 layout=nhwc"}) {
    const Case c = Case("pass=forward n=2 c=16 k=16 size=12x16 filter=3 pad=1").with(form);
    Convolution shared(device, c);
    shared.randomize(Data::kReals);
    const auto conv = c.describe();
    // Catch2's assertions serve one thread, so the others only gather results.
    auto work = [&](std::vector<Buffer::Image>& outputs) {
      const Device own(device.ordinal());
      const DeviceTensor y(own, c.type, c.y_dims(), c.y);
      for (int i = 0; i < kRounds * int(std::size(kAlgorithms)); ++i) {
        const convprimAlgorithm_t algorithm = kAlgorithms[i % std::size(kAlgorithms)];
        size_t bytes = 0;
        ok(convprimGetConvolutionWorkspaceSize(own, kForward, shared.x.descriptor(), shared.w.descriptor(), conv,
                                               shared.y.descriptor(), algorithm, &bytes));
        const Buffer workspace(own, bytes);
        y.restore();
        ok(convprimConvolutionForward(own, 1, shared.x.descriptor(), shared.x.data(), shared.w.descriptor(),
                                      shared.w.data(), conv, algorithm, workspace.data(), bytes, 0,
                                      shared.y.descriptor(), y.data()));
        outputs.push_back(y.buffer().download());
      }
    };
    std::array<std::vector<Buffer::Image>, kThreads> outputs;
    std::vector<std::future<void>> threads;
    threads.reserve(kThreads);
    for (auto& each : outputs) threads.push_back(std::async(std::launch::async, work, std::ref(each)));
    for (auto& thread : threads) thread.get();
    std::vector<Buffer::Image> alone;
    work(alone);
    const Convolution::Expected expected = shared.expected();
    for (const Buffer::Image& image : alone) CHECK(shared.y.mismatch(image, expected.exact, expected.tolerance) == "");
    CHECK(std::count(outputs.begin(), outputs.end(), alone) == kThreads);
  }
}

TEST_CASE("each thread has its own last message", "[promises][threads]") {
  auto message_after = [](int device) {
    convprimHandle_t handle = nullptr;
    convprimCreate(&handle, device);
    return convprimGetLastErrorMessage();
  };
  const char* mine = message_after(-7);
  const std::string theirs = std::async(std::launch::async, [&] { return std::string(message_after(-8)); }).get();
  CHECK(theirs.find("-8") != std::string::npos);
  CHECK(std::string(mine).find("-7") != std::string::npos);
  CHECK(std::string(convprimGetLastErrorMessage()) == mine);
}
