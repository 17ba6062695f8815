// Reads and writes tables as spreadsheets do. A mistake throws std::runtime_error with a line that names it.
#pragma once
#include <cstdint>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "../src/words/text.h"

namespace bench {

using namespace convprim::words;  // NOLINT(google-build-using-namespace): the numbers and words in a table's cells

struct Record {
  int row = 0;  // counted from 1, as a spreadsheet shows it
  std::vector<std::string> cells;
};

struct Table {
  std::vector<std::string> header;  // in lower case
  std::vector<Record> records;

  std::string cell(const Record& record, const std::string& column) const;  // empty where there is none
};

constexpr size_t kMostTableBytes = 16 << 20;

// The header is the first row that names all of `required`, and its separator (comma, semicolon or tab) is the
// table's. Rows above it and empty rows are left out. A column may go by any of its names in `columns`.
Table parse_table(std::string_view text, const std::vector<std::string>& required, const Names& columns = {});

class InputFile {
 public:
  explicit InputFile(const std::string& path);
  // The next part of the file, which is one byte more than a table may have. It is shorter only at the end.
  std::string read();

 private:
  std::unique_ptr<FILE, int (*)(FILE*)> file_;
};

// `other` may be null.
bool is_same_file(const std::string& path, const char* other);
std::string format_number(const char* format, double value, const char* if_not_finite = "-");

// Writes each row through at once, so that a run that is stopped keeps them. Throws std::system_error.
class CsvWriter {
 public:
  // An empty path writes nothing. Refuses to write over the two inputs, or the files that the library's variables name.
  CsvWriter(const std::string& path, const std::string& layers, const std::string& tuning = "");
  // A spreadsheet shows each cell as it is, never as a formula.
  void write(const std::vector<std::string>& cells);

 private:
  std::string path_;
  std::unique_ptr<FILE, int (*)(FILE*)> file_{nullptr, std::fclose};
};

}  // namespace bench
