// convprim._torch: binds to the PyTorch of this process, and registers the operators.
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <string_view>

#include "replace.h"

namespace nb = nanobind;

namespace convprim::pytorch {
namespace {

nb::handle python_side;  // the module convprim.torch._native, which is never released

// The ABI's dispatcher swallows exceptions, so an operator of Python's leaves its own here.
thread_local PyObject* pending_exception = nullptr;

// The stable ABI can raise nothing but RuntimeError. This function of PyTorch's own unpacks a tuple of integers, and
// takes a -1 while a Python exception is pending as a failure: it then throws what carries that exception to the
// caller.
std::vector<int64_t> (*unpack_integers)(PyObject*) = nullptr;

// Raises a Python exception from inside an operator, with its type if this PyTorch allows. The caller holds the GIL.
[[noreturn]] void raise(nb::handle exception) {
  const std::string message = nb::str(exception).c_str();
  if (unpack_integers != nullptr && exception.type().ptr() != PyExc_RuntimeError) {
    const nb::tuple failure = nb::make_tuple(-1);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    unpack_integers(failure.ptr());
    PyErr_Clear();
  }
  throw std::runtime_error(message);
}

void define_operators() {
  shim::Library* definitions = nullptr;
  shim::require(shim::aoti_torch_library_init_fragment("convprim", __FILE__, __LINE__, &definitions));
  for (const auto& [schema, kernel] : Operator::all())
    shim::require(shim::aoti_torch_library_def(definitions, schema.c_str()));
  for (const char* const key : {"CPU", "CUDA"}) {
    shim::Library* kernels = nullptr;
    shim::require(shim::aoti_torch_library_init_impl("convprim", key, __FILE__, __LINE__, &kernels));
    for (const auto& [schema, kernel] : Operator::all()) {
      const std::string name = schema.substr(0, schema.find('('));
      shim::require(shim::torch_library_impl(kernels, name.c_str(), kernel, shim::kVersion));
    }
  }
}

void start(const char* library, nb::handle module) {
  if (python_side) return;
  shim::bind(library);
  void* const unpack = dlsym(dlopen(library, RTLD_LAZY | RTLD_NOLOAD), "_Z20THPUtils_unpackLongsP7_object");
  unpack_integers = reinterpret_cast<decltype(unpack_integers)>(unpack);
  python_side = module.inc_ref();
  define_operators();
}

// Gives the registration's address.
uintptr_t install(const char* key, const std::vector<std::string>& names) {
  shim::Library* kernels = nullptr;
  shim::require(shim::aoti_torch_library_init_impl("aten", key, __FILE__, __LINE__, &kernels));
  for (const std::string& name : names)
    shim::require(shim::torch_library_impl(kernels, name.c_str(), Replacement::all().at(name), shim::kVersion));
  return reinterpret_cast<uintptr_t>(kernels);
}

void uninstall(uintptr_t registration) {
  shim::require(shim::aoti_torch_delete_library_object(reinterpret_cast<shim::Library*>(registration)));
}

void fail_call(nb::handle exception) { pending_exception = exception.inc_ref().ptr(); }

}  // namespace

bool is_tf32_forbidden() {
  static const char* const value = std::getenv("NVIDIA_TF32_OVERRIDE");
  static const bool is_forbidden = value != nullptr && std::string_view(value) == "0";
  return is_forbidden;
}

CudnnSettings cudnn_settings() {
  const nb::gil_scoped_acquire gil;
  const nb::object settings = python_side.attr("cudnn_settings")();
  return {nb::cast<bool>(settings[0]), nb::cast<bool>(settings[1]) && !is_tf32_forbidden(),
          nb::cast<bool>(settings[2])};
}

void call_python_operator(const std::string& name, shim::Value* stack) {
  shim::require(shim::torch_call_dispatcher(("convprim_python::" + name).c_str(), "", stack, shim::kVersion));
  if (pending_exception == nullptr) return;
  const nb::gil_scoped_acquire gil;
  raise(nb::steal(std::exchange(pending_exception, nullptr)));
}

void raise_out_of_memory(const char* message) {
  const nb::gil_scoped_acquire gil;
  raise(nb::module_::import_("torch").attr("OutOfMemoryError")(message));
}

}  // namespace convprim::pytorch

NB_MODULE(_torch, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  using namespace convprim::pytorch;
  module.def("start", start).def("install", install).def("uninstall", uninstall).def("fail_call", fail_call);
}
