// The timed search, the log, the plan cache, and the cutting of huge problems. cli/test_command.py has tuning files.
#include <malloc.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <set>

#include "harness/harness.h"
#include "harness/shape.h"
#include "select/behind_cudnn.h"
#include "select/cut.h"

namespace {

struct CapturedLog {
  std::vector<std::string> lines;

  CapturedLog() {
    ok(convprimSetLogCallback(
        [](const char* line, void* log) { static_cast<CapturedLog*>(log)->lines.emplace_back(line); }, this));
  }
  ~CapturedLog() { convprimSetLogCallback(nullptr, nullptr); }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
};

// The bytes of the heap after planning for so many more shapes.
size_t heap_after(convprimHandle_t handle, int first, int count) {
  const Case c = "c=8 k=8 size=8x8 filter=1";
  const Shape shape{c};
  for (int i = first; i < first + count; ++i) {
    size_t bytes = 0;
    ok(convprimSetTensor4dDescriptor(shape.x, CONVPRIM_LAYOUT_NCHW, kFloat, 1 + i / 10000, 8, 1 + i / 100 % 100,
                                     1 + i % 100));
    ok(convprimGetConvolutionWorkspaceSize(handle, kForward, shape.x, shape.w, shape.conv, shape.x, CONVPRIM_ALGO_AUTO,
                                           &bytes));
  }
  return mallinfo2().uordblks;
}

void expect_bounded_memory(convprimHandle_t handle, int shapes) {
  constexpr int kFull = 2 * 2048;
  const size_t full = heap_after(handle, 0, kFull);
  heap_after(handle, kFull, shapes);
  // Plans differ in size, so the same ones are compared.
  CHECK(heap_after(handle, 0, kFull) <= full + (1 << 20));
}

}  // namespace

DEVICE_TEST("a search teaches AUTO its winner", "[select]") {
  for (const char* pass : {"pass=forward", "pass=data flip", "pass=filter"}) {
    const Device tuned(device.ordinal());
    const Shape shape{Case("type=half layout=nhwc n=2 c=32 k=32 size=14x14 filter=3 pad=1").with(pass)};
    CHECK(shape.find(tuned, 0)[0].measured == 0);
    const Results found = shape.find(tuned, 60);
    CHECK((found.size() == 4 && found[0].measured == 1 && found[0].microseconds > 0));
    for (size_t i = 1; i < found.size(); ++i) CHECK(found[i - 1].microseconds <= found[i].microseconds);

    Convolution convolution(tuned, shape.c);
    convolution.randomize(Data::kReals);
    Route route;
    ok(convolution.query(route));
    const CapturedLog log;
    ok(convolution.run(route));
    CHECK(log.lines.at(0).find(std::string("# convprim: ") + found[0].kernel + ", tuned") != std::string::npos);
    const Convolution::Expected expected = convolution.expected();
    CHECK(convolution.output().mismatch(expected.exact, expected.tolerance).empty());

    CHECK(shape.rank(device)[0].measured == 0);
    ok(convprimClearTuning(tuned));
    CHECK(shape.rank(tuned)[0].measured == 0);
    const convprimAlgorithmResult_t lean = shape.find(tuned, 60, 0)[0];
    CHECK((lean.measured == 1 && lean.workspace == 0));
  }
}

DEVICE_TEST("a fused call takes the finding of its convolution", "[select]") {
  const Device tuned(device.ordinal());
  const Case c = "pass=forward layout=nhwc n=2 c=32 k=32 size=14x14 filter=3 pad=1";
  CHECK(Shape{c}.find(tuned, 60)[0].measured == 1);
  for (const char* parts : {"bias activation=relu", "bias pool_filter=3 pool_stride=2"}) {
    Convolution convolution(tuned, c.with(parts));
    convolution.randomize(Data::kReals);
    Route route;
    ok(convolution.query(route));
    const CapturedLog log;
    ok(convolution.run(route));
    CHECK(log.lines.at(0).find(", tuned") != std::string::npos);
    const Convolution::Expected expected = convolution.expected();
    CHECK(convolution.output().mismatch(expected.exact, expected.tolerance).empty());
  }
}

HOST_TEST("a search refuses a wrong budget, and a card that is absent", "[select]") {
  const Shape shape{"pass=forward c=4 k=4 size=8"};
  CHECK_THROWS(shape.find(device, -1));
  CHECK_THROWS(shape.find(device, NAN));
  CHECK_THROWS(shape.find(describe_card("h100"), 1));
  CHECK(convprimImportTuning(device, nullptr) == CONVPRIM_STATUS_BAD_PARAM);
  CHECK(convprimExportTuning(device, "") == CONVPRIM_STATUS_BAD_PARAM);
}

HOST_TEST("the log has a line per call, in the command's words", "[select]") {
  const Convolution convolution(device,
                                "pass=data type=half layout=nhwc n=2 c=4 k=6 groups=2 size=9x8 filter=3x2 "
                                "stride=2x1 pad=1x0 after=1x1 dilation=1x2");
  {
    const CapturedLog log;
    ok(convolution.run({CONVPRIM_ALGO_DIRECT}));
    REQUIRE(log.lines.size() == 1);
    CHECK(log.lines[0].rfind("--input 2x4x9x8 --filter 6x2x3x2 --pad 1x0:1x1 --stride 2x1 --dilation 1x2 --groups 2 "
                             "--type f16 --layout nhwc --pass backward_data --workspace 0 --algorithm direct "
                             "--device host # convprim: direct.",
                             0) == 0);
  }
  ok(convolution.run({}));  // with no callback to call
}

HOST_TEST("many shapes leave memory bounded", "[select]") { expect_bounded_memory(device, 5 * 4096); }

TEST_CASE("a million shapes leave memory bounded", "[.][million]") {
  expect_bounded_memory(describe_card("h100"), 1000000);
}

TEST_CASE("the parts of a cut axis hold each product once", "[select]") {
  using convprim::Pass;
  Random random(1);
  int whole_cuts = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    convprim::Axis axis{random.between(8, 40), 1, random.between(1, 4), random.between(1, 5), random.between(1, 2),
                        random.between(0, 3)};
    axis.output = (axis.input + axis.pad + random.between(0, 3) - axis.reach()) / axis.stride + 1;
    const Pass pass = Pass(trial % 3);
    // Each product is an input, an output and a tap.
    std::multiset<std::array<int64_t, 3>> wanted, got;
    const auto add = [](auto& products, const convprim::AxisPart& part) {
      for (int64_t output = 0; output < part.axis.output; ++output)
        for (int64_t tap = 0; tap < part.axis.taps; ++tap)
          if (const int64_t input = part.axis.position(output, tap); input >= 0 && input < part.axis.input)
            products.insert({part.first_input + input, part.first_output + output, tap});
    };
    add(wanted, {axis});
    int64_t written = 0;
    bool is_whole = true;
    for (int64_t first = 0, step = random.between(1, 9); is_whole && first < axis.output; first += step) {
      const auto part = cut_axis(axis, pass, first, std::min(first + step, axis.output));
      is_whole = part.has_value();
      if (!part) break;
      REQUIRE(
          (part->axis.pad >= 0 && (pass == Pass::kBackwardData ? part->first_input : part->first_output) == written));
      written += pass == Pass::kBackwardData ? part->axis.input : part->axis.output;
      add(got, *part);
    }
    if (is_whole) REQUIRE((got == wanted && written == (pass == Pass::kBackwardData ? axis.input : axis.output)));
    whole_cuts += is_whole ? 1 : 0;
  }
  CHECK(whole_cuts > 2000);
}

TEST_CASE("huge problems are planned for the tuned kernels", "[select]") {
  const auto h100 = describe_card("h100");
  const Case layer = "type=bfloat16 c=128 k=128 filter=3 pad=1";
  int kernels = 0;
  const Shape small{layer.with("pass=forward size=8x8")};
  ok(convprimListConvolutionKernels(h100, kForward, small.x, small.w, small.conv, small.y, 0, 0, &kernels, nullptr));
  if (kernels == 0) return;  // a build without CUDA
  for (const char* pass : {"pass=forward", "pass=data", "pass=filter"})
    for (const char* layout : {"layout=nhwc", "layout=nchw"})
      for (const char* size : {"n=3000 size=112x112", "size=24x1008x1792", "size=6000x6000", "size=40000000"}) {
        INFO(pass << " " << layout << " " << size);
        const Shape shape{layer.with(pass).with(layout).with(size)};
        for (const convprimAlgorithmResult_t& result : shape.rank(h100)) {
          if (result.algorithm != CONVPRIM_ALGO_IMPLICIT_GEMM) continue;
          CHECK(std::string(result.kernel).find("/pieces") != std::string::npos);
          CHECK(std::string(result.kernel).find("general") == std::string::npos);
        }
      }
}

TEST_CASE("a GPU kernel is planned in any workspace down to its least, and in no less", "[select][workspace]") {
  const auto h100 = describe_card("h100");
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (int64_t i = from_environment("CONVPRIM_TEST_CASES", 600); i > 0; --i) {
    const Shape shape{plannable_case(i, random)};
    for (const convprimAlgorithmResult_t& free : shape.list(h100, SIZE_MAX)) {
      if (free.status != CONVPRIM_STATUS_SUCCESS) continue;
      const size_t least = free.leastWorkspace;
      INFO(free.kernel << " on '" << shape.c.text() << "' needs " << least << " to " << free.workspace);
      REQUIRE(least <= free.workspace);
      ok(convprimSetConvolutionKernel(shape.conv, free.kernel));
      for (const size_t limit : {least, least + (free.workspace - least) / 3, least - (least > 0 ? 1 : 0)}) {
        const Results limited = shape.list(h100, limit);
        INFO("the limit is " << limit);
        REQUIRE(limited.size() == 1);
        CHECK(limited[0].status == (limit < least ? CONVPRIM_STATUS_WORKSPACE_TOO_SMALL : CONVPRIM_STATUS_SUCCESS));
        if (limit < least) CHECK(limited[0].leastWorkspace == least);
      }
    }
  }
}

// The choice skips solvers that cannot win, by bounds that each must keep in step with its model.
TEST_CASE("the choice is the first of the full ranking", "[select][choice]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (const char* card : {"h100", "a100"}) {
    const auto handle = describe_card(card);
    for (int64_t i = from_environment("CONVPRIM_TEST_CASES", 2000); i > 0; --i) {
      const Shape shape{plannable_case(i, random)};
      if (shape.c.pass == CONVPRIM_PASS_BACKWARD_FILTER) continue;  // which a plan cannot do
      const size_t limit = i % 5 == 0 ? size_t(1) << 16 : SIZE_MAX;
      const Results all = shape.list(handle, limit);
      if (all.empty()) return;  // a build without CUDA
      convprimPlan_t plan = nullptr;
      ok(convprimCreatePlan(handle, *shape.c.pass, shape.x, shape.w, shape.conv, nullptr, shape.y, CONVPRIM_ALGO_AUTO,
                            limit, CONVPRIM_FILTER_AS_GIVEN, &plan));
      convprimAlgorithmResult_t chosen{};
      size_t prepared_bytes = 0;
      ok(convprimGetPlan(plan, &chosen, &prepared_bytes));
      convprimDestroyPlan(plan);
      INFO(card << ": " << shape.c.text());
      REQUIRE(std::string(chosen.kernel) == all[0].kernel);
      REQUIRE(chosen.microseconds == all[0].microseconds);
    }
  }
}

TEST_CASE("a gain of under 5% buys no workspace that is larger than the tensors", "[select][workspace]") {
  const auto h100 = describe_card("h100");
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  int large = 0;
  for (int64_t i = from_environment("CONVPRIM_TEST_CASES", 1000); i > 0; --i) {
    const Shape shape{plannable_case(i, random)};
    const Case& c = shape.c;
    const size_t tensors =
        (product(c.x_dims()) + product(c.y_dims())) * bytes_of(c.type) + product(c.w_dims()) * bytes_of(c.w_type());
    const Results all = shape.list(h100, SIZE_MAX);
    if (all.empty()) return;  // a build without CUDA
    if (all[0].workspace <= tensors + 256) continue;
    ++large;
    INFO(all[0].kernel << " on '" << c.text() << "'");
    for (const convprimAlgorithmResult_t& other : all)
      if (other.status == CONVPRIM_STATUS_SUCCESS && other.workspace == 0)
        REQUIRE(other.microseconds >= 1.05 * all[0].microseconds);
  }
  CHECK(large > 0);
}

TEST_CASE("a layer that is a matrix product as it lies asks for little workspace", "[select][workspace]") {
  const auto h100 = describe_card("h100");
  for (const char* form : {"pass=forward layout=nhwc", "pass=data layout=nchw", "pass=forward type=float"}) {
    const Shape shape{Case("type=bfloat16 n=64 c=64 k=256 size=56x56 filter=1").with(form)};
    for (const convprimAlgorithmResult_t& result : shape.list(h100, SIZE_MAX))
      if (result.algorithm == CONVPRIM_ALGO_IM2COL) CHECK(result.workspace <= size_t(21) << 20);
  }
}

#ifdef CONVPRIM_WITH_CUDA
TEST_CASE("wide layers are left to cuDNN on other cards, unless they were timed near the peak", "[select]") {
  auto is_behind = [](const char* card, const Case& c, double tuned_microseconds = 0) {
    convprimHandle_t handle = nullptr;
    ok(convprimCreateForCard(&handle, card));
    const std::shared_ptr<convprimHandle> owner(handle, convprimDestroy);
    const Shape shape{c};
    if (tuned_microseconds > 0) {
      convprimDeviceProperties_t properties{};
      ok(convprimGetDeviceProperties(handle, &properties));
      const std::shared_ptr<FILE> file(std::tmpfile(), std::fclose);
      std::fprintf(file.get(), R"({"convprim_tuning": 1, "entries": [{"card": "%s", "library": "0.1.0",
        "problem": "--input 64x256x32x32 --filter 256x256x3x3 --pad 1 --type bf16 --layout nhwc --pass forward",
        "kernels": [{"name": "implicit_gemm.ampere", "workspace": 0, "microseconds": %g}]}]})",
                   properties.name, tuned_microseconds);
      std::fflush(file.get());
      ok(convprimImportTuning(handle, ("/dev/fd/" + std::to_string(fileno(file.get()))).c_str()));
    }
    return convprim::is_behind_cudnn(handle, kForward, shape.x, shape.w, shape.conv, shape.y);
  };
  const std::string wide = "n=64 c=256 k=256 size=32x32 filter=3 pad=1 layout=nhwc ";  // 248 us at an A100's peak
  CHECK(is_behind("a100", wide + "type=bfloat16"));
  CHECK(is_behind("a100", wide + "type=bfloat16", 500));
  CHECK_FALSE(is_behind("a100", wide + "type=bfloat16", 300));
  CHECK_FALSE(is_behind("h100", wide + "type=bfloat16"));
  CHECK_FALSE(is_behind("a100", wide + "type=bfloat16 groups=32"));
  CHECK_FALSE(is_behind("a100", wide + "type=double"));
}
#endif
