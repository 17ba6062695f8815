// What the fuzzers hold the library to.
#pragma once
#include <convprim.h>

#include <cstdio>
#include <cstdlib>

namespace fuzz {

inline void verify(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s (the last message: %s)\n", promise, convprimGetLastErrorMessage());
  std::abort();
}

// Whether the call succeeded. Any failure must be a refusal with a message.
inline bool accepted(convprimStatus_t status) {
  verify(status <= CONVPRIM_STATUS_WORKSPACE_TOO_SMALL, "bad input is refused, and is no fault of the library");
  verify(status == CONVPRIM_STATUS_SUCCESS || *convprimGetLastErrorMessage() != '\0', "a refusal has a message");
  return status == CONVPRIM_STATUS_SUCCESS;
}

}  // namespace fuzz
