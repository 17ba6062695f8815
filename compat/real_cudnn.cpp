#include "real_cudnn.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace compat {
namespace {

FILE* open_log() {
  const char* const value = secure_getenv("CONVPRIM_LOG");
  const std::string name = value == nullptr || *value == '\0' ? "0" : value;
  if (name == "0") return nullptr;
  FILE* const file = name == "1" || name == "stderr" ? stderr : name == "stdout" ? stdout : std::fopen(value, "ae");
  return file != nullptr ? file : stderr;
}

}  // namespace

// By name, since RTLD_NEXT does not see a cuDNN that came in with a Python module. A loaded one is found wherever it
// is.
void* find_in_cudnn(const char* name) {
  static void* const library = dlopen(("libcudnn.so." + std::to_string(CUDNN_MAJOR)).c_str(), RTLD_LAZY);
  return library != nullptr ? dlsym(library, name) : nullptr;
}

void log_remark(const char* function, const char* outcome, const char* reason) {
  static FILE* const log = open_log();
  if (log == nullptr) return;
  std::fprintf(log, "# convprim: %s %s: %s\n", function, outcome, reason);
  std::fflush(log);
}

}  // namespace compat
