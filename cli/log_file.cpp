#include "log_file.h"

#include <unordered_map>

namespace cli {
namespace {

constexpr std::string_view kStart = "--input", kRemark = "# convprim:";
constexpr size_t kMostDistinctLines = 100000;
constexpr size_t kNowhere = std::string_view::npos;

// Empty if the line has no call. Without the library's remark, it must have nothing before the arguments.
std::string_view call_in(std::string_view line) {
  const size_t remark = line.find(kRemark), start = line.substr(0, remark).rfind(kStart);
  if (start == kNowhere || (remark == kNowhere && start != line.find_first_not_of(" \t\xEF\xBB\xBF"))) return {};
  return line.substr(start);
}

class Tally {
 public:
  void add(std::string_view line) {
    ++number_;
    const std::string_view call = call_in(line);
    if (call.empty()) return;
    const auto [entry, is_new] = places_.try_emplace(std::string(call), lines.size());
    if (is_new) {
      if (lines.size() == kMostDistinctLines)
        throw std::runtime_error("there are more than the limit of " + std::to_string(kMostDistinctLines) +
                                 " distinct lines");
      lines.push_back(
          {bench::naming("line " + std::to_string(number_), [&] { return bench::split_problem(call); }), number_});
    }
    ++lines[entry->second].calls;
  }

  std::vector<LoggedLine> lines;

 private:
  std::unordered_map<std::string, size_t> places_;
  int64_t number_ = 0;
};

}  // namespace

bool is_log(std::string_view text) {
  return text.find(kRemark) != kNowhere || !call_in(text.substr(0, text.find('\n'))).empty();
}

std::vector<LoggedLine> read_log(std::string text, const std::function<std::string()>& more) {
  Tally tally;
  for (;;) {
    size_t start = 0;
    for (size_t end = 0; (end = text.find('\n', start)) != kNowhere; start = end + 1) {
      // Old editors end lines with a carriage return alone, as do progress bars that share the log's stream.
      std::string_view line = std::string_view(text).substr(start, end - start);
      for (size_t cut = 0; (cut = line.find('\r')) != kNowhere && cut + 1 < line.size(); line.remove_prefix(cut + 1))
        tally.add(line.substr(0, cut));
      tally.add(line);
    }
    text.erase(0, start);
    if (text.size() > bench::kMostTableBytes) throw std::runtime_error("a line is longer than the limit of 16 MB");
    const std::string next = more();
    if (next.empty() && text.empty()) return std::move(tally.lines);
    text += next.empty() ? "\n" : next;
  }
}

}  // namespace cli
