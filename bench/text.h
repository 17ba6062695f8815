// Reads what people type and what spreadsheets save. A mistake throws std::runtime_error with a line that names it.
#pragma once
#include <cstdint>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace bench {

using Sizes = std::vector<int64_t>;

std::string lower(std::string text);
std::string trim(std::string_view text);
std::string quote(const std::string& text);  // for a message: shortened, and on one line

// Calls `function`, and puts `place` before the message of what it throws.
template <class Function>
auto naming(const std::string& place, Function function) {
  try {
    return function();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(place + ": " + error.what());
  }
}

int64_t parse_integer(const std::string& text);
// 32x3x224x224, 32,3,224,224, [32, 3, 224, 224] or (3,).
Sizes parse_sizes(const std::string& text);
std::string join_sizes(const Sizes& sizes);
// 0, 4096, 64MB, 1.5 GiB. A kilobyte is 1024 bytes.
size_t parse_bytes(const std::string& text);

struct Record {
  int row = 0;  // counted from 1, as a spreadsheet shows it
  std::vector<std::string> cells;
};

struct Table {
  std::vector<std::string> header;  // in lower case
  std::vector<Record> records;

  std::string cell(const Record& record, const std::string& column) const;  // empty where there is none
};

// The header is the first row that names all of `required`, and its separator (comma, semicolon or tab) is the
// table's. Rows above it and empty rows are left out.
Table parse_table(std::string_view text, const std::vector<std::string>& required);
std::string read_text_file(const std::string& path);
std::string format_number(const char* format, double value, const char* if_not_finite = "-");

// Writes each row through at once, so that a run that is stopped keeps them. Throws std::system_error.
class CsvWriter {
 public:
  // An empty path writes nothing. Refuses to write over `input`.
  CsvWriter(const std::string& path, const std::string& input);
  // A spreadsheet shows each cell as it is, never as a formula.
  void write(const std::vector<std::string>& cells);

 private:
  std::string path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_{nullptr, std::fclose};
};

}  // namespace bench
