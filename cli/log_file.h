// Reads the library's log: the problems that a program ran, and how often.
#pragma once
#include <functional>

#include "layer.h"

namespace cli {

struct LoggedLine {
  bench::ProblemText problem;
  int64_t first_line = 0;  // counted from 1
  int64_t calls = 0;
};

// By the start of a file.
bool is_log(std::string_view text);

// Each distinct line once, in the order of their first calls. `text` is what has been read of the file, and `more`
// gives the next part, or nothing at the end. A program's other output may lie between the lines, and before each.
std::vector<LoggedLine> read_log(std::string text, const std::function<std::string()>& more);

}  // namespace cli
