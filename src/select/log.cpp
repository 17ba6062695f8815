#include "select/log.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "core/error.h"
#include "select/problem_text.h"

namespace convprim {
namespace {

// The file stays open for the life of the process. Appending lets several processes share it.
FILE* open_requested_file() {
  const char* const value = secure_getenv("CONVPRIM_LOG");
  const std::string_view name = value != nullptr ? value : "";
  if (name.empty() || name == "0") return nullptr;
  if (name == "1" || name == "stderr") return stderr;
  if (name == "stdout") return stdout;
  if (FILE* const file = std::fopen(value, "ae")) return file;
  std::fprintf(stderr, "# convprim: the log goes here, since %s cannot be written: %s\n", value, std::strerror(errno));
  return stderr;
}

struct Log {
  FILE* const file = open_requested_file();
  std::atomic<bool> is_on{file != nullptr};
  std::recursive_mutex mutex;  // a callback may call the library
  convprimLogCallback_t callback = nullptr;
  void* user = nullptr;
};

Log& the_log() {
  static Log log;
  return log;
}

void write_line(const std::string& line) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  if (log.callback != nullptr) return log.callback(line.c_str(), log.user);
  if (log.file == nullptr) return;
  std::fprintf(log.file, "%s\n", line.c_str());
  std::fflush(log.file);
}

std::string fusion_items(const Fusion& fusion) {
  const std::pair<bool, const char*> parts[] = {{fusion.transforms_input(), "a transformed input"},
                                                {!fusion.resampling.is_identity(), "resampling"},
                                                {fusion.preactivation.has_value(), "preactivation"},
                                                {fusion.residual_is_late, "a late residual"},
                                                {fusion.finds_statistics(), "statistics"},
                                                {fusion.differentiates(), "a gradient"},
                                                {fusion.bias_gradient.has_value(), "the bias's gradient"}};
  std::string items;
  for (const auto& [is_present, name] : parts)
    if (is_present) items += text(", with ", name);
  return items;
}

}  // namespace

void set_log_callback(convprimLogCallback_t callback, void* user) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  log.callback = callback;
  log.user = user;
  log.is_on = callback != nullptr || log.file != nullptr;
}

bool is_logging() { return the_log().is_on; }

void log_remark(const std::string& remark) {
  if (is_logging()) write_line("# convprim: " + remark);
}

void log_call(const Query& query, const Candidate& candidate, bool on_gpu) {
  if (!is_logging()) return;
  constexpr const char* kAlgorithms[] = {"", "direct", "im2col", "implicit_gemm", "fft"};
  const Problem problem = query.fusion ? query.fusion->resampled(query.problem) : query.problem;
  std::string line = problem_arguments(problem);
  if (query.workspace_limit < kNoLimit) line += text(" --workspace ", query.workspace_limit);
  if (query.algorithm != Algorithm::kAuto) line += text(" --algorithm ", kAlgorithms[int(query.algorithm)]);
  line += text(on_gpu ? "" : " --device host", " # convprim: ", candidate.kernel());
  if (candidate.measured) line += ", tuned";
  if (query.pooling) line += ", with pooling";
  if (query.fusion) line += fusion_items(*query.fusion);
  if (query.prepares_filter) line += ", prepared filter";
  const auto [x, w, y] = query.alignment;
  if (std::min({x, w, y}) < kVectorBytes) line += text(", x w y aligned to ", x, " ", w, " ", y, " bytes");
  write_line(line + problem_oddities(problem));
}

}  // namespace convprim
