#include "api/tuning_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "runtime/files.h"
#include "words/text.h"

namespace convprim {
namespace {

using Json = nlohmann::json;

constexpr int kFormat = 1;
constexpr size_t kMostBytes = size_t(16) << 20;
// An array or object takes far more memory than its brackets. An entry has a few, in 200 bytes or more.
constexpr ptrdiff_t kMostBrackets = kMostBytes / 32;

constexpr int kMostDepth = 64;  // copying and writing a value recurse

struct Entry {
  std::string card, library, problem;  // the problem is a tuning_key
  Json object;                         // with whatever its owner has added
  Finding finding;

  auto key() const { return std::tie(card, library, problem); }
};

struct Contents {
  Json others = Json::object();  // the owner's keys
  std::vector<Entry> entries;
};

std::string library_version() {
  return text(CONVPRIM_VERSION_MAJOR, ".", CONVPRIM_VERSION_MINOR, ".", CONVPRIM_VERSION_PATCH);
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(CONVPRIM_STATUS_BAD_PARAM, parts...);
}

std::array<int64_t, 3> version_numbers(const std::string& version) {
  std::array<int64_t, 3> numbers{};
  const char* next = version.c_str();
  for (int64_t& number : numbers) {
    char* end = nullptr;
    number = std::strtol(next, &end, 10);
    next = *end == '.' ? end + 1 : end;
  }
  return numbers;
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
    finding.winners.push_back(
        {words::trim(kernel.string("name")), kernel.whole("workspace", 0), kernel.positive("microseconds")});
  }
  return finding;
}

bool is_deeper_than(const Json& value, int depth) {
  return value.is_structured() && (depth == 0 || std::any_of(value.begin(), value.end(), [&](const Json& part) {
                                     return is_deeper_than(part, depth - 1);
                                   }));
}

Entry parse_entry(const Fields& fields) {
  Entry entry{fields.string("card"), fields.string("library"), fields.string("problem"), fields.object,
              parse_finding(fields)};
  try {
    entry.problem = tuning_key_of(entry.problem);
  } catch (const std::runtime_error& error) {
    // A later version may have problems that this one lacks. Such an entry is kept, and matches nothing.
    if (version_numbers(entry.library) <= version_numbers(library_version()))
      refuse("is damaged: in the \"problem\" of ", fields.place, ", ", error.what());
  }
  return entry;
}

// An empty file, as `touch` or `mktemp` leaves it, has no entries.
Contents parse(const std::string& bytes) {
  if (bytes.find_first_not_of(" \t\r\n") == std::string::npos) return {};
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
  if (is_deeper_than(root, kMostDepth)) refuse("is damaged: it nests more than ", kMostDepth, " arrays and objects");
  const Fields file{root, "it"};
  const size_t format = file.whole("convprim_tuning", 1);
  if (format > kFormat) {
    fail(CONVPRIM_STATUS_NOT_SUPPORTED, "has the newer format ", format, ", but this convprim reads ", kFormat,
         ": update convprim, or name another file");
  }
  Contents contents;
  for (const Json& object : file.array("entries"))
    contents.entries.push_back(parse_entry({object, text("entry ", contents.entries.size() + 1)}));
  root.erase("convprim_tuning");
  root.erase("entries");
  contents.others = std::move(root);
  return contents;
}

Entry entry_for(const std::string& card, const std::string& problem, const Finding& finding) {
  if (!finding.entry.empty()) {
    const Json object = Json::parse(finding.entry);
    return {card, object["library"], problem, object};
  }
  Json object = {{"card", card}, {"library", library_version()}, {"problem", problem}, {"kernels", Json::array()}};
  if (finding.workspace_limit < size_t(1) << 53) object["workspace_limit"] = finding.workspace_limit;
  if (finding.threads > 1) object["threads"] = finding.threads;
  for (const auto& [kernel, workspace, microseconds] : finding.winners)
    object["kernels"].push_back({{"name", kernel}, {"workspace", workspace}, {"microseconds", microseconds}});
  return {card, library_version(), problem, object};
}

// The owner's keys stay: those of the entry, and those of each kernel that is still in it.
void update(Json& old, Json fresh) {
  for (Json& kernel : fresh["kernels"])
    for (const Json& old_kernel : old["kernels"])
      if (old_kernel["name"] == kernel["name"]) kernel.insert(old_kernel.begin(), old_kernel.end());
  old.erase("workspace_limit");
  old.erase("threads");
  old.update(fresh);
}

bool comes_before(const Entry& a, const Entry& b) { return a.key() < b.key(); }

// Where a file has a key twice, the last entry counts, here as in an import.
void add(std::vector<Entry>& entries, const std::string& card, const Findings& findings) {
  std::stable_sort(entries.begin(), entries.end(), comes_before);
  const auto old = ptrdiff_t(entries.size());
  for (const auto& [problem, finding] : findings) {
    Entry fresh = entry_for(card, problem, finding);
    const auto [first, end] = std::equal_range(entries.begin(), entries.begin() + old, fresh, comes_before);
    if (first == end) {
      entries.push_back(std::move(fresh));
    } else {
      update(std::prev(end)->object, std::move(fresh.object));
    }
  }
  std::stable_sort(entries.begin(), entries.end(), comes_before);
}

// An entry to a line, so that files compare well.
std::string format(const Contents& contents) {
  std::string others, lines;
  for (const auto& other : contents.others.items())
    others += text(Json(other.key()).dump(), ": ", other.value().dump(), ", ");
  for (const Entry& entry : contents.entries) lines += text(lines.empty() ? "\n" : ",\n", entry.object.dump());
  return text("{\"convprim_tuning\": ", kFormat, ", ", others, "\"entries\": [", lines, "\n]}\n");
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

// Of several entries for one problem, this version's own counts, and otherwise the latest version's.
Findings read_tuning_file(const std::string& path, const std::string& card) {
  std::vector<Entry> entries = naming_file(path, [&] { return parse(read_file(path, kMostBytes)); }).entries;
  const std::string own = library_version();
  auto rank = [&](const Entry& entry) { return std::pair(entry.library == own, version_numbers(entry.library)); };
  std::stable_sort(entries.begin(), entries.end(), [&](const Entry& a, const Entry& b) { return rank(a) < rank(b); });
  Findings findings;
  for (Entry& entry : entries) {
    if (words::plain(entry.card) != words::plain(card)) continue;
    entry.finding.entry = entry.object.dump();
    findings[entry.problem] = std::move(entry.finding);
  }
  return findings;
}

void write_tuning_file(const std::string& path, const std::string& card, const Findings& findings) {
  naming_file(path, [&] {
    rewrite_file(path, kMostBytes, [&](const std::string& old) {
      Contents contents = parse(old);
      add(contents.entries, card, findings);
      return format(contents);
    });
  });
}

}  // namespace convprim
