// Stands in for tuning_file.cpp where nlohmann/json is not installed.
#include "api/tuning_file.h"
#include "core/error.h"

namespace convprim {
namespace {

[[noreturn]] void absent() {
  fail(CONVPRIM_STATUS_NOT_SUPPORTED, "this convprim has no tuning files: install nlohmann/json and build it again");
}

}  // namespace

Findings read_tuning_file(const std::string& /*path*/, const std::string& /*card*/) { absent(); }
void write_tuning_file(const std::string& /*path*/, const std::string& /*card*/, const Findings& /*findings*/) {
  absent();
}

}  // namespace convprim
