// Plans for the largest and the smallest problems. UndefinedBehaviorSanitizer makes these tests much stronger.
#include <algorithm>
#include <cmath>

#include "harness/harness.h"
#include "harness/refusals.h"
#include "harness/shape.h"

namespace {

constexpr int64_t kRange = int64_t(1) << 31, kOverhang = 1 << 24;

using Growth = void (*)(Case&, int64_t);
constexpr Growth kGrowths[] = {
    [](Case& c, int64_t more) { c.n += more; },
    [](Case& c, int64_t more) { c.size.front() += more; },
    [](Case& c, int64_t more) { c.size.back() += more; },
    [](Case& c, int64_t more) { c.c += more * c.groups; },
    [](Case& c, int64_t more) { c.k += more * c.groups; },
    [](Case& c, int64_t more) {
      c.c += more * (c.c / c.groups);
      c.k += more * (c.k / c.groups);
      c.groups += more;
    },
};

// As far as no tensor has more than `most` elements.
Case grown(const Case& start, Growth grow, int64_t most) {
  Case c = start;
  for (int64_t more = int64_t(1) << 30; more > 0; more /= 2) {
    Case next = c;
    grow(next, more);
    if (std::max({product(next.x_dims()), product(next.w_dims()), product(next.y_dims())}) <= most) c = next;
  }
  return c;
}

// A count that has wrapped shows as a time in which no card could write the output, or as an absurd workspace.
void expect_sound_plans(convprimHandle_t card, const Case& c) {
  constexpr double kMostElementsPerMicrosecond = 1e7;
  const Dims output = c.pass == kForward ? c.y_dims() : c.pass == kBackwardData ? c.x_dims() : c.w_dims();
  const double least = double(product(output)) / kMostElementsPerMicrosecond;
  for (const convprimAlgorithmResult_t& result : Shape{c}.list(card, SIZE_MAX)) {
    if (result.status != CONVPRIM_STATUS_SUCCESS) continue;
    INFO(result.kernel << " on '" << c.text() << "': " << result.microseconds << " us, " << result.workspace << " B");
    REQUIRE((std::isfinite(result.microseconds) && result.microseconds >= least && result.workspace < size_t(1) << 48));
  }
}

void expect_sound_growth(convprimHandle_t card, const Case& start) {
  for (const Growth grow : kGrowths)
    for (const int64_t end : {kRange / 8, kRange / 2, kRange - kOverhang - 1, kRange - 1})
      expect_sound_plans(card, grown(start, grow, end));
}

}  // namespace

TEST_CASE("single pixels up to the ends of 32 bits are planned soundly", "[limits]") {
  const auto h100 = describe_card("h100");
  for (const char* pass : {"pass=forward", "pass=data", "pass=filter"})
    for (const char* form : {"type=float", "type=half", "type=bfloat16 layout=nhwc"})
      for (const char* layer : {"size=1", "size=1x1x1 filter=3 pad=1", "c=8 k=8 size=1x1"})
        expect_sound_growth(h100, Case(layer).with(pass).with(form));
}

TEST_CASE("random layers grown to the ends of 32 bits are planned soundly", "[limits]") {
  Random random(from_environment("CONVPRIM_TEST_SEED", 1));
  for (const char* name : {"h100", "a100"}) {
    const auto card = describe_card(name);
    for (int64_t i = from_environment("CONVPRIM_TEST_CASES", 45); i > 0; --i)
      expect_sound_growth(card, plannable_case(2 * i, random));
  }
}

TEST_CASE("a count with no room for a tile's overhang is cut into pieces", "[limits]") {
  const auto h100 = describe_card("h100");
  if (Shape{"pass=forward"}.list(h100, SIZE_MAX).empty()) return;  // a build without CUDA
  for (const int64_t batch : {kRange - kOverhang - 1, kRange - kOverhang, kRange - 1}) {
    Case c = "pass=forward type=half";
    c.n = batch;
    std::vector<std::string> offered;
    for (const convprimAlgorithmResult_t& result : Shape{c}.list(h100, SIZE_MAX)) {
      const std::string name = result.kernel;
      if (name.find("implicit_gemm.thin") == 0 && result.status == CONVPRIM_STATUS_SUCCESS) offered.push_back(name);
    }
    REQUIRE(offered.size() == 1);
    CHECK(offered[0] == (batch < kRange - kOverhang ? "implicit_gemm.thin" : "implicit_gemm.thin/pieces"));
  }
}

// Many of these windows meet only padding.
TEST_CASE("the shortest axes are planned soundly", "[limits]") {
  const auto h100 = describe_card("h100");
  for (const char* pass : {"pass=forward", "pass=data", "pass=filter"})
    for (const char* form : {"type=float", "math=tf32 layout=nhwc", "type=half", "type=bfloat16 layout=nhwc"})
      for (const char* channels : {"c=16 k=16", "c=3 k=32", "c=16 k=16 groups=16", "c=32 k=32 groups=8"})
        for (int i = 0; i < 2 * 2 * 3 * 3; ++i) {
          Case c = Case(pass).with(form).with(channels);
          c.size = {8, 1 + i % 2};
          c.filter = {1, 1 + i / 2 % 2};
          c.stride = {1, 1 + i / 4 % 3};
          c.pad = {0, i / 12};
          c.after = {0, 2};
          expect_sound_plans(h100, c);
        }
}

TEST_CASE("backward-data refuses a stride and a filter that are both very long", "[limits]") {
  const auto h100 = describe_card("h100");
  const Case c = "pass=data size=4000000000000 filter=1000000000000";
  expect_sound_plans(h100, c.with("stride=65536"));
  const Shape shape{c.with("stride=65537")};
  size_t bytes = 0;
  expect_refusal(convprimGetConvolutionWorkspaceSize(h100, kBackwardData, shape.x, shape.w, shape.conv, shape.y,
                                                     CONVPRIM_ALGO_AUTO, &bytes),
                 CONVPRIM_STATUS_BAD_PARAM, "stride of 65537", "the query");
}
