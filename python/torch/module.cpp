// convprim._torch: binds to the PyTorch of this process, and registers the operators.
#include <dlfcn.h>
#include <nanobind/nanobind.h>

#include "operator.h"

namespace nb = nanobind;

namespace convprim::pytorch {
namespace {

nb::handle python_side;  // the module convprim.torch._native, which is never released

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

}  // namespace

bool allows_tf32() {
  const nb::gil_scoped_acquire gil;
  return nb::cast<bool>(python_side.attr("allows_tf32")());
}

void raise_out_of_memory(const char* message) {
  const nb::gil_scoped_acquire gil;
  raise(nb::module_::import_("torch").attr("OutOfMemoryError")(message));
}

}  // namespace convprim::pytorch

NB_MODULE(_torch, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  module.def("start", convprim::pytorch::start);
}
