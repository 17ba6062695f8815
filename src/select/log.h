// The process's log: the callback if one is set, else where CONVPRIM_LOG says.
#pragma once
#include "select/candidates.h"

namespace convprim {

void set_log_callback(convprimLogCallback_t callback, void* user);
bool is_logging();

// A remark: a line that begins with "# convprim: ".
void log_remark(const std::string& remark);
// A line that begins with the call's arguments for `convprim query`, and ends with a remark that names the kernel.
void log_call(const Query& query, const Candidate& candidate, bool on_gpu);

}  // namespace convprim
