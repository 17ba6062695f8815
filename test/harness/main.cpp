// The test program's entry, and the harness's only calls into Catch2.
#define CATCH_CONFIG_RUNNER
#include <cstdio>
#include <future>
#include <mutex>
#include <optional>
#include <utility>

#include "harness/catch.h"
#include "harness/report.h"

namespace test {
namespace {

int tests_run = 0, tests_skipped = 0;

// Catch2 keeps one list of notes, and serves one thread at a time.
thread_local std::optional<std::string> worker_notes;
std::mutex catch_mutex;

}  // namespace

bool expect(bool holds, const std::string& failure) {
  const std::lock_guard lock(catch_mutex);
  if (holds) {
    SUCCEED();
  } else {
    FAIL_CHECK(worker_notes.value_or("") + failure);
  }
  return holds;
}

void with_note(const std::string& note, const std::function<void()>& body) {
  if (worker_notes) {
    const auto outer = std::exchange(worker_notes, *worker_notes + note + "\n");
    body();
    worker_notes = outer;
    return;
  }
  INFO(note);
  // Catch2 files a crash or a timeout under the last assertion, whose notes must therefore be these.
  SUCCEED();
  body();
}

void on_threads(int count, const std::function<void()>& body) {
  std::vector<std::future<void>> workers(count);
  for (std::future<void>& worker : workers)
    worker = std::async(std::launch::async, [&] {
      worker_notes.emplace();
      body();
    });
  for (std::future<void>& worker : workers) worker.get();
}

void count_test(bool skipped) { ++(skipped ? tests_skipped : tests_run); }

}  // namespace test

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;  // CTest's SKIP_RETURN_CODE
  if (Catch::Session().run(argc, argv) != 0) return 1;
  if (test::tests_skipped == 0) return 0;
  std::printf("%d of these tests were skipped, because there is no GPU that can run them.\n", test::tests_skipped);
  return test::tests_run == 0 ? kSkipped : 0;
}
