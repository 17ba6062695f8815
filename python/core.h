// What the files of convprim._core share. Shapes, allocation and streams are left to the package's Python code.
#pragma once
#include <convprim.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

namespace nb = nanobind;

namespace binding {

using Sizes = std::vector<int64_t>;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS) throw Error(convprimGetLastErrorMessage());
}

template <class Object>
std::shared_ptr<Object> create(convprimStatus_t (*make)(Object**), convprimStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  check(make(&object));
  return {object, destroy};
}

// The C API reads `count` entries of each list.
void require_lengths(size_t count, std::initializer_list<const Sizes*> lists);

// Someone else's memory.
struct Array {
  void* data = nullptr;
  int type = 0, device = 0;
  Sizes shape, strides;
  nb::ndarray<nb::ro> owner;
  std::shared_ptr<convprimTensorDescriptor> descriptor;  // null until the array has a tensor's shape

  // The same memory as a tensor of the C API.
  Array described(const Sizes& sizes, const Sizes& steps) const;
  convprimTensorDescriptor_t get() const { return descriptor.get(); }
};

// For optional arguments.
template <class Object>
auto descriptor_of(const Object* object) {
  return object != nullptr ? object->get() : nullptr;
}
inline void* data_of(const Array* array) { return array != nullptr ? array->data : nullptr; }

// Borrows a handle for one call. Handles are never destroyed, because a captured graph may outlive any call or thread.
class Handle {
 public:
  Handle(const Array& array, uintptr_t stream) : Handle(array.device, stream) {}
  Handle(int device, uintptr_t stream);
  Handle(const Handle&) = delete;
  ~Handle();
  operator convprimHandle_t() const { return handle_; }

 private:
  int device_;
  convprimHandle_t handle_ = nullptr;
};

// `allocate(bytes)` gives a pair: the owner of a workspace and its address. The address is 0 if there is none to be
// had.
struct Workspace {
  nb::object owner;
  void* data = nullptr;
  size_t bytes = 0;

  Workspace(const nb::callable& allocate, size_t preferred) {
    if (preferred == 0) return;
    owner = allocate(preferred);
    data = reinterpret_cast<void*>(nb::cast<uintptr_t>(owner[1]));
    bytes = data != nullptr ? preferred : 0;
  }
};

struct Activation {
  std::shared_ptr<convprimActivationDescriptor> descriptor =
      create(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);

  Activation(int mode, double parameter) {
    check(convprimSetActivationDescriptor(get(), convprimActivationMode_t(mode), parameter));
  }
  convprimActivationDescriptor_t get() const { return descriptor.get(); }
};

struct Norm {
  std::shared_ptr<convprimNormDescriptor> descriptor =
      create(convprimCreateNormDescriptor, convprimDestroyNormDescriptor);

  Norm(int mode, int64_t groups, double epsilon, int parameter_type, const Activation* activation) {
    check(convprimSetNormDescriptor(get(), convprimNormMode_t(mode), groups, epsilon,
                                    convprimDataType_t(parameter_type), descriptor_of(activation)));
  }
  convprimNormDescriptor_t get() const { return descriptor.get(); }
};

void define_convolutions(nb::module_& module);
void define_norms(nb::module_& module);

}  // namespace binding
