// What a test file includes.
//
//   GPU_TEST("depthwise kernels at their edges", "[direct]") {  // or HOST_TEST, or DEVICE_TEST for one of each
//     // All three passes, on every kernel whose name starts with the prefix. case.h lists the words.
//     CHECK(check(device, "type=half layout=nhwc c=24 k=24 groups=24 size=9x17 filter=3", "direct.").count() > 0);
//
//     Case c = "pass=forward type=bfloat16 c=8 k=8 size=5x5 bias activation=relu";  // a struct with those fields
//     c.stride = {2, 1};
//     check(device, c.with("beta=1"));
//
//     expect_every_solver_ran(sweep(device, {100, {Family::kDepthwise}, "direct.depthwise"}), "direct.depthwise");
//   }
//
// docs/testing.md says how to run tests, replay a failure and steer the random cases.
#pragma once
#include "harness/catch.h"
#include "harness/generate.h"
#include "harness/oracle.h"
#include "harness/report.h"

#define CONVPRIM_JOIN(a, b) a##b
#define CONVPRIM_TEST_BODY(line) CONVPRIM_JOIN(test_body_, line)
#define CONVPRIM_DECLARE_BODY static void CONVPRIM_TEST_BODY(__LINE__)([[maybe_unused]] ::test::Device & device)
#define CONVPRIM_ON_HOST(name, tags) \
  TEST_CASE(name " (host)", tags "[host]") { ::test::on_host(CONVPRIM_TEST_BODY(__LINE__)); }
#define CONVPRIM_ON_GPU(name, tags) \
  TEST_CASE(name " (GPU)", tags "[gpu]") { ::test::on_gpu(CONVPRIM_TEST_BODY(__LINE__), tags); }

// The body that follows has `device`, which converts to a handle. A GPU test that is tagged [sm80] is skipped on older
// cards, and one that is tagged [hopper] or [turing] on all other cards.
#define HOST_TEST(name, tags) \
  CONVPRIM_DECLARE_BODY;      \
  CONVPRIM_ON_HOST(name, tags) CONVPRIM_DECLARE_BODY
#define GPU_TEST(name, tags) \
  CONVPRIM_DECLARE_BODY;     \
  CONVPRIM_ON_GPU(name, tags) CONVPRIM_DECLARE_BODY
#define DEVICE_TEST(name, tags) \
  CONVPRIM_DECLARE_BODY;        \
  CONVPRIM_ON_HOST(name, tags) CONVPRIM_ON_GPU(name, tags) CONVPRIM_DECLARE_BODY

using namespace test;  // NOLINT(google-build-using-namespace)
using Strings = std::vector<std::string>;
