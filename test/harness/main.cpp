// The test program's entry, and the harness's only calls into Catch2.
#define CATCH_CONFIG_RUNNER
#include <cstdio>

#include "harness/catch.h"
#include "harness/report.h"

namespace test {
namespace {

int tests_run = 0, tests_skipped = 0;

}  // namespace

bool expect(bool holds, const std::string& failure) {
  if (holds) {
    SUCCEED();
  } else {
    FAIL_CHECK(failure);
  }
  return holds;
}

void with_note(const std::string& note, const std::function<void()>& body) {
  INFO(note);
  // Catch2 files a crash or a timeout under the last assertion, whose notes must therefore be these.
  SUCCEED();
  body();
}

void count_test(bool skipped) { ++(skipped ? tests_skipped : tests_run); }

}  // namespace test

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;  // CTest's SKIP_RETURN_CODE
  if (Catch::Session().run(argc, argv) != 0) return 1;
  if (test::tests_skipped == 0) return 0;
  std::printf("%d of these tests were skipped, because there is no GPU.\n", test::tests_skipped);
  return test::tests_run == 0 ? kSkipped : 0;
}
