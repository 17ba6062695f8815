// cuBLAS and cuFFT are opened when a backend first needs them, so the library loads without them.
#pragma once
#include <string>

#include "core/error.h"

namespace convprim {

// A library, or an ability of the card, turns out to be missing before a run has written any result. Whoever throws
// this corrects the context's facts, so that AUTO can plan again.
struct MissingLibrary : Error {
  explicit MissingLibrary(const std::string& message) : Error(CONVPRIM_STATUS_NOT_SUPPORTED, message) {}
};

// Never closed: other handles, and captured graphs, may still use it.
class SharedLibrary {
 public:
  // Throws MissingLibrary.
  explicit SharedLibrary(const std::string& file);

  // For `auto* create = library.function<decltype(cublasCreate_v2)>("cublasCreate_v2")`.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string file_;
  void* handle_;
};

}  // namespace convprim
