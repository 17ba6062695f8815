// Assertions for files that do not include Catch2, which is slow to compile.
#pragma once
#include <cstdint>
#include <functional>
#include <string>

namespace test {

// Records a failure unless `holds`, and lets the test go on. Returns `holds`.
bool expect(bool holds, const std::string& failure);
// Runs `body`. The note is printed with any failure in it, a crash or a timeout included.
void with_note(const std::string& note, const std::function<void()>& body);
// Runs `body` on so many threads, in which these two functions may be used, but not Catch2's own macros.
void on_threads(int count, const std::function<void()>& body);
void count_test(bool skipped);

}  // namespace test
