#include "text.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <map>
#include <set>
#include <system_error>

namespace bench {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool is_utf8(std::string_view text) {
  iconv_t converter = iconv_open("WCHAR_T", "UTF-8");
  std::wstring wide(text.size(), 0);
  char *from = const_cast<char*>(text.data()), *to = reinterpret_cast<char*>(wide.data());
  size_t unread = text.size(), room = sizeof(wchar_t) * wide.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  return unread == 0;
}

struct Cells {
  std::vector<std::string> texts{1};
  bool has_open_quote = false;
};

// Takes one row off the front of `text`. A quotation mark that was left open pairs with the next cell's opening one, or
// with none, so it shows as text after a closing mark, or as a text that ends inside quotes.
Cells take_row(std::string_view& text, char separator) {
  Cells cells;
  enum { kBlank, kPlain, kQuoted, kClosed } state = kBlank;
  auto take = [&](char wanted) {
    const bool found = !text.empty() && text.front() == wanted;
    if (found) text.remove_prefix(1);
    return found;
  };
  while (!text.empty()) {
    const char letter = text.front();
    text.remove_prefix(1);
    if (state == kQuoted) {
      if (letter == '"' && !take('"')) state = kClosed;
      if (state == kQuoted) cells.texts.back() += letter;
    } else if (letter == '\n' || letter == '\r') {
      if (letter == '\r') take('\n');
      break;
    } else if (letter == separator) {
      cells.texts.emplace_back();
      state = kBlank;
    } else if (letter == '"' && state == kBlank) {
      state = kQuoted;
    } else {
      if (state == kClosed && letter != ' ' && cells.texts.back().find_first_of("\r\n") != std::string::npos)
        cells.has_open_quote = true;
      cells.texts.back() += letter;
      if (letter != ' ') state = kPlain;
    }
  }
  cells.has_open_quote = cells.has_open_quote || state == kQuoted;
  for (std::string& cell : cells.texts) cell = trim(cell);
  return cells;
}

// A cell may have line breaks, but one that also has a whole row's separators has swallowed that row.
bool holds_a_row(const std::string& cell, char separator, size_t columns) {
  return cell.find_first_of("\r\n") != std::string::npos &&
         size_t(std::count(cell.begin(), cell.end(), separator)) + 1 >= columns;
}

// A column that has one of the other names gets its own, unless that is taken.
class ColumnNames {
 public:
  explicit ColumnNames(const Names& columns) {
    for (const std::vector<std::string>& names : columns)
      for (const std::string& name : names) own_[plain(name)] = names[0];
  }

  std::vector<std::string> applied_to(std::vector<std::string> header) const {
    std::set<std::string> taken(header.begin(), header.end());
    for (std::string& cell : header)
      if (const auto own = own_.find(plain(cell)); own != own_.end() && taken.insert(own->second).second)
        cell = own->second;
    return header;
  }

 private:
  std::map<std::string, std::string> own_;
};

struct Header {
  std::vector<std::string> names, missing;
  char separator = ',';
  int row = 0;
};

// Takes the rows up to the header off `text`.
Header take_header(std::string_view& text, const std::vector<std::string>& required, const ColumnNames& columns) {
  Header nearest{{}, required};
  for (int row = 1; !text.empty(); ++row) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string line = lower(std::string(text.substr(0, end)));
    text.remove_prefix(std::min(text.size(), end + (text.substr(end, 2) == "\r\n" ? 2 : 1)));
    for (const char separator : {',', ';', '\t'}) {
      if (line.find(separator) == std::string::npos) continue;
      std::string_view rest = line;
      Header header{columns.applied_to(take_row(rest, separator).texts), {}, separator, row};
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

std::string Table::cell(const Record& record, const std::string& column) const {
  const size_t index = std::find(header.begin(), header.end(), column) - header.begin();
  return index < std::min(header.size(), record.cells.size()) ? record.cells[index] : "";
}

Table parse_table(std::string_view text, const std::vector<std::string>& required, const Names& columns) {
  if (text.size() > kMostTableBytes) throw std::runtime_error("the file is larger than the limit of 16 MB");
  if (text.find('\0') != std::string_view::npos)
    throw std::runtime_error("this is not UTF-8 text (a workbook, or UTF-16?): save it as CSV UTF-8");
  if (text.substr(0, kByteOrderMark.size()) == kByteOrderMark) text.remove_prefix(kByteOrderMark.size());
  const Header header = take_header(text, required, ColumnNames(columns));
  Table table{header.names, {}};
  auto fail = [](int row, const std::string& cause) {
    throw std::runtime_error("row " + std::to_string(row) + ": " + cause);
  };
  std::vector<std::string> sorted = header.names;
  std::sort(sorted.begin(), sorted.end());
  const auto twice = std::adjacent_find(std::upper_bound(sorted.begin(), sorted.end(), ""), sorted.end());
  if (twice != sorted.end()) fail(header.row, "two columns are named " + quote(*twice));
  for (int row = header.row + 1; !text.empty(); ++row) {
    const std::string_view before = text;
    auto [cells, has_open_quote] = take_row(text, header.separator);
    for (const std::string& cell : cells)
      has_open_quote = has_open_quote || holds_a_row(cell, header.separator, header.names.size());
    if (has_open_quote) fail(row, "a quotation mark is not closed");
    while (!cells.empty() && cells.back().empty()) cells.pop_back();
    if (cells.size() > header.names.size()) fail(row, "there are more cells than the header has columns");
    if (cells.empty()) continue;
    if (!is_utf8(before.substr(0, before.size() - text.size())))
      fail(row, "the text is not UTF-8: save the file as CSV UTF-8");
    table.records.push_back({row, std::move(cells)});
  }
  return table;
}

InputFile::InputFile(const std::string& path) : file_(std::fopen(path.c_str(), "rb"), std::fclose) {
  if (!file_) throw std::runtime_error(std::strerror(errno));
}

std::string InputFile::read() {
  std::string text(kMostTableBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file_.get()));
  if (std::ferror(file_.get()) != 0) throw std::runtime_error(std::strerror(errno));
  return text;
}

bool is_same_file(const std::string& path, const char* other) {
  std::error_code absent;
  return other != nullptr && std::filesystem::equivalent(path, other, absent);
}

std::string format_number(const char* format, double value, const char* if_not_finite) {
  if (!std::isfinite(value)) return if_not_finite;
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), format, value);
  return text.data();
}

CsvWriter::CsvWriter(const std::string& path, const std::string& layers, const std::string& tuning) : path_(path) {
  if (path.empty()) return;
  for (const auto& [other, role] : {std::pair<const char*, const char*>{layers.c_str(), "the list of problems"},
                                    {tuning.c_str(), "the tuning file"},
                                    {std::getenv("CONVPRIM_TUNING"), "the tuning file that CONVPRIM_TUNING names"},
                                    {std::getenv("CONVPRIM_LOG"), "the log that CONVPRIM_LOG names"}})
    if (is_same_file(path, other))
      throw std::runtime_error("--csv: " + path + " is " + role + ", and would be overwritten");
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
