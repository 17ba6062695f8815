#include "runtime/shared_library.h"

#include <dlfcn.h>

namespace convprim {

SharedLibrary::SharedLibrary(const std::string& file) : file_(file), handle_(dlopen(file.c_str(), RTLD_LAZY)) {
  if (handle_ == nullptr) {
    throw MissingLibrary(text("this kernel needs ", file, ", which did not load (", dlerror(),
                              "): add its folder to LD_LIBRARY_PATH, or use CONVPRIM_ALGO_AUTO"));
  }
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw MissingLibrary(text(file_, " lacks ", name, ": update it, or use CONVPRIM_ALGO_AUTO"));
  return address;
}

}  // namespace convprim
