#include "text.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <system_error>

namespace bench {
namespace {

constexpr size_t kMostFileBytes = 16 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF", kNoBreakSpace = "\xC2\xA0", kTimesSign = "\xC3\x97";

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos; text.remove_prefix(at + from.size()))
    result.append(text.substr(0, at)).append(to);
  return result.append(text);
}

// Takes one row off the front of `text`. `closed` is false if the text ends inside quotes.
std::vector<std::string> take_row(std::string_view& text, char separator, bool& closed) {
  std::vector<std::string> cells(1);
  bool blank = true;  // the cell has only spaces so far, so a quote may open it
  closed = true;
  auto take = [&](char wanted) {
    const bool found = !text.empty() && text.front() == wanted;
    if (found) text.remove_prefix(1);
    return found;
  };
  while (!text.empty()) {
    const char letter = text.front();
    text.remove_prefix(1);
    if (!closed) {
      closed = letter == '"' && !take('"');
      if (!closed) cells.back() += letter;
    } else if (letter == '\n' || letter == '\r') {
      if (letter == '\r') take('\n');
      break;
    } else if (letter == separator) {
      cells.emplace_back();
      blank = true;
    } else {
      closed = !(letter == '"' && blank);
      if (closed) cells.back() += letter;
      blank = blank && letter == ' ';
    }
  }
  for (std::string& cell : cells) cell = trim(cell);
  return cells;
}

struct Header {
  std::vector<std::string> names, missing;
  char separator = ',';
  int row = 0;
};

// Takes the rows up to the header off `text`.
Header take_header(std::string_view& text, const std::vector<std::string>& required) {
  Header nearest{{}, required};
  for (int row = 1; !text.empty(); ++row) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string line = lower(std::string(text.substr(0, end)));
    text.remove_prefix(std::min(text.size(), end + (text.substr(end, 2) == "\r\n" ? 2 : 1)));
    for (const char separator : {',', ';', '\t'}) {
      std::string_view rest = line;
      bool closed = true;
      Header header{take_row(rest, separator, closed), {}, separator, row};
      for (const std::string& name : required)
        if (std::count(header.names.begin(), header.names.end(), name) == 0) header.missing.push_back(name);
      if (header.missing.empty()) return header;
      if (header.missing.size() < nearest.missing.size()) nearest = header;
    }
  }
  std::string names;
  for (const std::string& name : nearest.missing) names += (names.empty() ? "" : ", ") + name;
  throw std::runtime_error(nearest.row == 0 ? "no row is a header with the columns " + names
                                            : "row " + std::to_string(nearest.row) + ": the header lacks " + names);
}

}  // namespace

std::string lower(std::string text) {
  for (char& letter : text)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  return text;
}

std::string trim(std::string_view text) {
  const std::string plain = replace_all(text, kNoBreakSpace, " ");
  const size_t first = plain.find_first_not_of(" \t\r\n");
  return first == std::string::npos ? "" : plain.substr(first, plain.find_last_not_of(" \t\r\n") - first + 1);
}

std::string quote(const std::string& text) {
  constexpr size_t kLongest = 60;
  std::string shown = text.substr(0, kLongest);
  for (char& letter : shown)
    if (static_cast<unsigned char>(letter) < ' ') letter = ' ';
  return "'" + shown + (text.size() > kLongest ? "...'" : "'");
}

int64_t parse_integer(const std::string& text) {
  const std::string digits = trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc::result_out_of_range) throw std::runtime_error(quote(text) + " is too large");
  const char* last = digits.data() + digits.size();
  if (error == std::errc() && end == last) return value;
  // Programs save whole numbers as 3.0 or 1.28E+03, but 48.000 may have a separator of thousands.
  double real = 0;
  const auto read = std::from_chars(digits.data(), last, real);
  const bool grouped = std::strlen(end) == std::strlen(".000") && std::strpbrk(end, "eE") == nullptr;
  if (read.ec != std::errc() || read.ptr != last || grouped || real != std::floor(real) || std::abs(real) > 0x1p53)
    throw std::runtime_error(quote(text) + " is not a whole number in plain digits");
  return int64_t(real);
}

Sizes parse_sizes(const std::string& text) {
  std::string list = replace_all(lower(trim(text)), kTimesSign, "x");
  if (list.rfind("torch.size(", 0) == 0) list.erase(0, list.find('('));
  while (list.size() > 1 &&
         ((list.front() == '[' && list.back() == ']') || (list.front() == '(' && list.back() == ')')))
    list = trim(list.substr(1, list.size() - 2));
  if (!list.empty() && list.back() == ',') list.pop_back();
  const char* separators = list.find_first_of("x,*") == std::string::npos ? " " : "x,*";
  Sizes sizes;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find_first_of(separators, start), list.size());
    try {
      sizes.push_back(parse_integer(list.substr(start, end - start)));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(quote(text) + " is not a list of sizes such as 3x3: " + error.what());
    }
    start = end < list.size() && list[end] == ' ' ? list.find_first_not_of(' ', end) : end + 1;
  }
  return sizes;
}

std::string join_sizes(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

size_t parse_bytes(const std::string& text) {
  const std::string plain = lower(trim(text));
  if (plain == "unlimited") return SIZE_MAX;
  double value = 0;
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), value);
  std::string unit = trim(end);
  const size_t power = unit.empty() ? std::string_view::npos : std::string_view("kmgt").find(unit.front());
  if (power != std::string_view::npos) {
    value = std::ldexp(value, 10 * int(power + 1));
    unit.erase(0, unit.compare(1, 1, "i") == 0 ? 2 : 1);
  }
  if (error != std::errc() || !(unit.empty() || unit == "b") || !(value >= 0))
    throw std::runtime_error(quote(text) + " is not a size such as 0, 4096 or 64MB");
  return value >= 0x1p63 ? SIZE_MAX : size_t(value);
}

std::string Table::cell(const Record& record, const std::string& column) const {
  const size_t index = std::find(header.begin(), header.end(), column) - header.begin();
  return index < std::min(header.size(), record.cells.size()) ? record.cells[index] : "";
}

Table parse_table(std::string_view text, const std::vector<std::string>& required) {
  if (text.find('\0') != std::string_view::npos)
    throw std::runtime_error("this is not UTF-8 text (a workbook, or UTF-16?): save it as CSV UTF-8");
  if (text.substr(0, kByteOrderMark.size()) == kByteOrderMark) text.remove_prefix(kByteOrderMark.size());
  const Header header = take_header(text, required);
  Table table{header.names, {}};
  auto fail = [](int row, const std::string& cause) {
    throw std::runtime_error("row " + std::to_string(row) + ": " + cause);
  };
  std::vector<std::string> sorted = header.names;
  std::sort(sorted.begin(), sorted.end());
  const auto twice = std::adjacent_find(std::upper_bound(sorted.begin(), sorted.end(), ""), sorted.end());
  if (twice != sorted.end()) fail(header.row, "two columns are named " + quote(*twice));
  for (int row = header.row + 1; !text.empty(); ++row) {
    bool closed = true;
    std::vector<std::string> cells = take_row(text, header.separator, closed);
    if (!closed) fail(row, "a quotation mark is never closed");
    while (!cells.empty() && cells.back().empty()) cells.pop_back();
    if (cells.size() > header.names.size()) fail(row, "there are more cells than the header has columns");
    if (!cells.empty()) table.records.push_back({row, std::move(cells)});
  }
  return table;
}

std::string read_text_file(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw std::runtime_error(std::strerror(errno));
  std::string text(kMostFileBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) throw std::runtime_error(std::strerror(errno));
  if (text.size() > kMostFileBytes) throw std::runtime_error("the file is larger than the limit of 16 MB");
  return text;
}

std::string format_number(const char* format, double value, const char* if_not_finite) {
  if (!std::isfinite(value)) return if_not_finite;
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), format, value);
  return text.data();
}

CsvWriter::CsvWriter(const std::string& path, const std::string& input) : path_(path) {
  if (path.empty()) return;
  std::error_code absent;
  if (std::filesystem::equivalent(path, input, absent))
    throw std::runtime_error("--csv: " + path + " is the layer list, and would be overwritten");
  file_.reset(std::fopen(path.c_str(), "w"));
  if (!file_) throw std::system_error(errno, std::generic_category(), "--csv: " + path);
}

void CsvWriter::write(const std::vector<std::string>& cells) {
  if (!file_) return;
  std::string row;
  for (const std::string& cell : cells) {
    const std::string safe = cell.find_first_of("=+-@\t\r") == 0 ? "'" + cell : cell;
    row += safe.find_first_of(",;\"\t\r\n") == std::string::npos ? safe : '"' + replace_all(safe, "\"", "\"\"") + '"';
    row += &cell == &cells.back() ? '\n' : ',';
  }
  if (std::fputs(row.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0)
    throw std::system_error(errno, std::generic_category(), "--csv: " + path_);
}

}  // namespace bench
