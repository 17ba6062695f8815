// The cuDNN that the program would have called.
#pragma once
#include <cudnn.h>

namespace compat {

// Null if cuDNN or the function is missing.
void* find_in_cudnn(const char* name);

// cuDNN's libraries may call each other through the names that this library takes over. Such calls must stay in cuDNN.
inline thread_local bool is_inside_cudnn = false;

template <class Function>
struct Real {
  const char* name;
  Function* function = reinterpret_cast<Function*>(find_in_cudnn(name));

  template <class... Arguments>
  cudnnStatus_t operator()(Arguments... arguments) const {
    if (function == nullptr) return CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED;
    const bool was_inside = is_inside_cudnn;
    is_inside_cudnn = true;
    const cudnnStatus_t status = function(arguments...);
    is_inside_cudnn = was_inside;
    return status;
  }
};

// Adds a remark to the log that CONVPRIM_LOG names, beside the library's own lines.
void log_remark(const char* function, const char* outcome, const char* reason);

}  // namespace compat

#define REAL(function)                                             \
  []() -> const auto& {                                            \
    static const compat::Real<decltype(function)> real{#function}; \
    return real;                                                   \
  }                                                                \
  ()
