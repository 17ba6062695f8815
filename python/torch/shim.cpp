#include "shim.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace convprim::pytorch::shim {
namespace {

template <class Function>
bool find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

void bind(const char* library) {
  void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (loaded == nullptr) throw std::runtime_error(std::string(library) + " is not loaded");
#define CONVPRIM_FIND(name, ...) \
  if (!find(loaded, #name, name)) throw std::runtime_error("this PyTorch lacks the function " #name);
  CONVPRIM_TORCH_FUNCTIONS(CONVPRIM_FIND)
#undef CONVPRIM_FIND
  find(loaded, "aoti_torch_get_current_cuda_stream", aoti_torch_get_current_cuda_stream);
}

void require(Status status) {
  if (status != 0) throw std::runtime_error("convprim: a call into PyTorch failed, for the reason written above");
}

}  // namespace convprim::pytorch::shim
