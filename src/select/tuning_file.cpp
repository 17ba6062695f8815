#include "select/tuning_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "select/log.h"

namespace convprim {
namespace {

using Json = nlohmann::json;

constexpr int kFormat = 1;
constexpr size_t kMostBytes = size_t(16) << 20;
// An array or object takes far more memory than its brackets. An entry has a few, in 200 bytes or more.
constexpr ptrdiff_t kMostBrackets = kMostBytes / 32;

using Key = std::tuple<std::string, std::string, std::string>;  // the card, the library's version and the problem
using Entries = std::map<Key, Finding>;

std::string library_version() {
  return text(CONVPRIM_VERSION_MAJOR, ".", CONVPRIM_VERSION_MINOR, ".", CONVPRIM_VERSION_PATCH);
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(CONVPRIM_STATUS_BAD_PARAM, parts...);
}

void check_system(bool succeeded, const char* what) {
  if (!succeeded) refuse(what, ": ", std::strerror(errno));
}

class File {
 public:
  File(const std::string& path, int flags, const char* what) : number_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    check_system(number_ >= 0, what);
  }
  ~File() { close(number_); }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  int number() const { return number_; }

 private:
  int number_;
};

std::string read_bytes(const std::string& path) {
  const File file(path, O_RDONLY | O_NONBLOCK, "cannot be read");  // or opening a pipe would wait for its writer
  struct stat status {};
  check_system(fstat(file.number(), &status) == 0, "cannot be read");
  if (!S_ISREG(status.st_mode)) refuse("is not a regular file");
  if (size_t(status.st_size) > kMostBytes) refuse("has ", status.st_size, " bytes, but the limit is 16 MB");
  std::string bytes(size_t(status.st_size), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = read(file.number(), &bytes[done], bytes.size() - done);
    check_system(count >= 0, "cannot be read");
    if (count == 0) bytes.resize(done);
    done += size_t(count);
  }
  return bytes;
}

// One object of the file, which names itself in what it throws.
struct Fields {
  const Json& object;
  std::string place;

  template <class Test>
  const Json& get(const char* name, const char* kind, Test is_valid) const {
    const auto found = object.find(name);
    if (found == object.end() || !is_valid(*found)) refuse("is damaged: ", place, " needs \"", name, "\" as ", kind);
    return *found;
  }
  std::string string(const char* name) const {
    return get(name, "a string", [](const Json& value) { return value.is_string(); });
  }
  const Json& array(const char* name) const {
    return get(name, "an array", [](const Json& value) { return value.is_array(); });
  }
  double positive(const char* name) const {
    return get(name, "a positive number", [](const Json& value) { return value.is_number() && double(value) > 0; });
  }
  // Programs that keep every number as a double write 2 as 2.0.
  size_t whole(const char* name, double least, double most = 0x1p53) const {
    return size_t(double(get(name, "a whole number in its range", [&](const Json& value) {
      return value.is_number() && double(value) >= least && double(value) <= most &&
             double(value) == std::floor(double(value));
    })));
  }
  bool has(const char* name) const { return object.contains(name) && !object[name].is_null(); }
};

Finding parse_finding(const Fields& entry) {
  Finding finding;
  if (entry.has("workspace_limit")) finding.workspace_limit = entry.whole("workspace_limit", 0);
  if (entry.has("threads")) finding.threads = int(entry.whole("threads", 1, 1 << 20));
  for (const Json& object : entry.array("kernels")) {
    const Fields kernel{object, "a kernel of " + entry.place};
    finding.winners.push_back({kernel.string("name"), kernel.whole("workspace", 0), kernel.positive("microseconds")});
  }
  return finding;
}

// An edited problem would otherwise match nothing, unnoticed.
bool is_problem_text(const std::string& words) {
  return words.rfind("--input ", 0) == 0 && words.back() != ' ' && words.find("  ") == std::string::npos &&
         words.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789 -_:,") == std::string::npos;
}

Entries parse(const std::string& bytes) {
  if (std::count_if(bytes.begin(), bytes.end(), [](char c) { return c == '[' || c == '{'; }) > kMostBrackets)
    refuse("is damaged: it has more than ", kMostBrackets, " arrays and objects");
  Json root;
  try {
    root = Json::parse(bytes);
  } catch (const Json::exception& error) {
    const std::string cause = error.what();
    const size_t start = cause.find(' ') + 1;  // after the exception's name
    refuse("is damaged, or not JSON in UTF-8: ", cause.substr(start, cause.find("; last read") - start));
  }
  if (!root.contains("convprim_tuning")) refuse("is not a tuning file: it has no \"convprim_tuning\"");
  const Fields file{root, "it"};
  const size_t format = file.whole("convprim_tuning", 1);
  if (format > kFormat) {
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, "has the newer format ", format, ", but this convprim reads ", kFormat,
         ": update convprim, or name another file");
  }
  Entries entries;
  int number = 0;
  for (const Json& object : file.array("entries")) {
    const Fields entry{object, text("entry ", ++number)};
    if (!is_problem_text(entry.string("problem")))
      refuse("is damaged: ", entry.place, " needs \"problem\" exactly as the log writes it");
    entries[{entry.string("card"), entry.string("library"), entry.string("problem")}] = parse_finding(entry);
  }
  return entries;
}

// An entry to a line, sorted, so that files compare well.
std::string format(const Entries& entries) {
  std::string lines;
  for (const auto& [key, finding] : entries) {
    const auto& [card, library, problem] = key;
    Json entry = {{"card", card}, {"library", library}, {"problem", problem}, {"kernels", Json::array()}};
    if (finding.workspace_limit < size_t(1) << 53) entry["workspace_limit"] = finding.workspace_limit;
    if (finding.threads > 1) entry["threads"] = finding.threads;
    for (const auto& [kernel, workspace, microseconds] : finding.winners)
      entry["kernels"].push_back({{"name", kernel}, {"workspace", workspace}, {"microseconds", microseconds}});
    lines += text(lines.empty() ? "\n" : ",\n", entry.dump());
  }
  return text("{\"convprim_tuning\": ", kFormat, ", \"entries\": [", lines, "\n]}\n");
}

void replace(const std::string& path, const std::string& bytes) {
  const std::string scratch = text(path, ".", getpid(), ".tmp");
  const File file(scratch, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, "cannot be written");
  try {
    struct stat old {};
    if (stat(path.c_str(), &old) == 0) fchmod(file.number(), old.st_mode & 0777);
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = write(file.number(), &bytes[done], bytes.size() - done);
      check_system(count > 0, "cannot be written");
      done += size_t(count);
    }
    check_system(fsync(file.number()) == 0 && rename(scratch.c_str(), path.c_str()) == 0, "cannot be written");
  } catch (...) {
    unlink(scratch.c_str());
    throw;
  }
}

template <class Body>
auto naming_file(const std::string& path, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    fail(error.status(), "the tuning file ", path, " ", error.what());
  }
}

}  // namespace

bool tuning_file_exists(const std::string& path) { return access(path.c_str(), F_OK) == 0 || errno != ENOENT; }

Findings read_tuning_file(const std::string& path, const std::string& card) {
  Findings findings;
  for (auto& [key, finding] : naming_file(path, [&] { return parse(read_bytes(path)); })) {
    const auto& [its_card, library, problem] = key;
    if (its_card != card) continue;
    if (library == library_version()) {
      findings[problem] = std::move(finding);
    } else {
      log_remark(text("a stale entry of ", path, " is ignored: convprim ", library, " tuned ", problem));
    }
  }
  return findings;
}

void write_tuning_file(const std::string& path, const std::string& card, const Findings& findings) {
  naming_file(path, [&] {
    std::error_code error;
    const auto target = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
    if (error) refuse("cannot be written: ", error.message());
    // The lock is on the folder, since the file is replaced. A file system without locks still gets whole files.
    const File folder(target.parent_path(), O_RDONLY | O_DIRECTORY, "cannot be written");
    flock(folder.number(), LOCK_EX);
    Entries entries = tuning_file_exists(target) ? parse(read_bytes(target)) : Entries();
    for (const auto& [problem, finding] : findings) entries[{card, library_version(), problem}] = finding;
    const std::string bytes = format(entries);
    if (bytes.size() > kMostBytes) refuse("would have ", bytes.size(), " bytes, but the limit is 16 MB");
    replace(target, bytes);
  });
}

}  // namespace convprim
