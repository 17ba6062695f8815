// convprim._core: the C API for Python. This file has arrays, handles, pooling, activations and upsampling.
#include "core.h"

#include <pthread.h>

#include <map>
#include <mutex>

namespace binding {
namespace {

std::mutex idle_mutex;
std::map<int, std::vector<convprimHandle_t>> idle_handles;

// Or -1.
int type_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  constexpr uint8_t kFloat8E4M3 = 10;  // kDLFloat8_e4m3fn, of DLPack 1.1
  if (type == nb::dtype<float>()) return CONVPRIM_DATA_FLOAT;
  if (type == nb::dtype<double>()) return CONVPRIM_DATA_DOUBLE;
  if (type.bits == 16 && type.code == uint8_t(Code::Float)) return CONVPRIM_DATA_HALF;
  if (type.bits == 16 && type.code == uint8_t(Code::Bfloat)) return CONVPRIM_DATA_BFLOAT16;
  if (type == nb::dtype<int8_t>()) return CONVPRIM_DATA_INT8;
  if (type == nb::dtype<uint8_t>()) return CONVPRIM_DATA_UINT8;
  if (type.bits == 8 && type.code == kFloat8E4M3) return CONVPRIM_DATA_FP8_E4M3;
  if (type == nb::dtype<int32_t>()) return CONVPRIM_DATA_INT32;
  return -1;
}

// Nothing, if DLPack cannot describe the object. A capsule can be taken only once, so at most one cast succeeds.
std::optional<Array> import_array(nb::handle object, bool writable) {
  nb::ndarray<nb::ro> array;
  nb::ndarray<> unlocked;
  if (writable && nb::try_cast(object, unlocked, false)) {
    array = nb::ndarray<nb::ro>(unlocked);
  } else if (!nb::try_cast(object, array, false)) {
    return std::nullopt;
  } else if (writable) {
    throw Error("it is read-only");
  }
  const int kind = array.device_type();
  const bool on_host = kind == nb::device::cpu::value || kind == nb::device::cuda_host::value;
  if (!on_host && kind != nb::device::cuda::value && kind != nb::device::cuda_managed::value)
    throw Error("it is neither on the host nor on a CUDA device");
  return Array{const_cast<void*>(array.data()),  // NOLINT(cppcoreguidelines-pro-type-const-cast): checked above
               type_of(array.dtype()),
               on_host ? CONVPRIM_DEVICE_HOST : array.device_id(),
               {array.shape_ptr(), array.shape_ptr() + array.ndim()},
               {array.stride_ptr(), array.stride_ptr() + array.ndim()},
               array};
}

// A tensor that is only planned for.
Array imagine_array(int type, int device, const Sizes& shape, const Sizes& strides) {
  return Array{nullptr, type, device}.described(shape, strides);
}

struct Pooling {
  std::shared_ptr<convprimPoolingDescriptor> descriptor =
      create(convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor);

  Pooling(int mode, const Sizes& window, const Sizes& before, const Sizes& after, const Sizes& stride,
          const Sizes& dilation, bool ceil_mode) {
    require_lengths(window.size(), {&before, &after, &stride, &dilation});
    check(convprimSetPoolingDescriptor(get(), convprimPoolingMode_t(mode), int(window.size()), window.data(),
                                       before.data(), after.data(), stride.data(), dilation.data(), int(ceil_mode)));
  }
  convprimPoolingDescriptor_t get() const { return descriptor.get(); }

  Sizes output_shape(const Array& x) const {
    Sizes shape(x.shape.size());
    check(convprimGetPoolingOutputDims(get(), x.get(), shape.data()));
    return shape;
  }
};

void pool(const Pooling& pooling, const Array& x, const Array& y, uintptr_t stream) {
  check(convprimPoolingForward(Handle(x, stream), pooling.get(), 1, x.get(), x.data, 0, y.get(), y.data));
}

void pool_backward(const Pooling& pooling, const Array& dy, const Array& x, const Array& dx, uintptr_t stream) {
  check(convprimPoolingBackward(Handle(x, stream), pooling.get(), 1, dy.get(), dy.data, x.get(), x.data, 0, dx.get(),
                                dx.data));
}

void activate(const Activation& activation, const Array& x, const Array& y, uintptr_t stream) {
  check(convprimActivationForward(Handle(x, stream), activation.get(), 1, x.get(), x.data, 0, y.get(), y.data));
}

void activate_backward(const Activation& activation, const Array& dy, const Array& x, const Array& dx,
                       uintptr_t stream) {
  check(convprimActivationBackward(Handle(x, stream), activation.get(), 1, dy.get(), dy.data, x.get(), x.data, 0,
                                   dx.get(), dx.data));
}

// For the functions whose tensors say all.
template <auto kFunction>
void from_to(const Array& input, const Array& output, uintptr_t stream) {
  check(kFunction(Handle(input, stream), 1, input.get(), input.data, 0, output.get(), output.data));
}

}  // namespace

void require_lengths(size_t count, std::initializer_list<const Sizes*> lists) {
  for (const Sizes* list : lists)
    if (list->size() != count)
      throw Error("a list has " + std::to_string(list->size()) + " entries, but must have " + std::to_string(count));
}

Array Array::described(const Sizes& sizes, const Sizes& steps) const {
  require_lengths(sizes.size(), {&steps});
  Array result{
      data, type, device, sizes, steps, owner, create(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor)};
  check(convprimSetTensorDescriptor(result.get(), convprimDataType_t(type), int(sizes.size()), sizes.data(),
                                    steps.data()));
  return result;
}

Handle::Handle(int device, uintptr_t stream) : device_(device) {
  const std::lock_guard lock(idle_mutex);
  std::vector<convprimHandle_t>& idle = idle_handles[device_];
  if (idle.empty()) {
    check(convprimCreate(&handle_, device_));
  } else {
    handle_ = idle.back();
    idle.pop_back();
  }
  convprimSetStream(handle_, reinterpret_cast<void*>(stream));
}

Handle::~Handle() {
  const std::lock_guard lock(idle_mutex);
  idle_handles[device_].push_back(handle_);
}

}  // namespace binding

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature
  using namespace binding;
  // The child of a fork must not inherit the lock from a thread that it does not have.
  pthread_atfork([] { idle_mutex.lock(); }, [] { idle_mutex.unlock(); }, [] { idle_mutex.unlock(); });
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Array>(module, "Array")
      .def_prop_ro("address", [](const Array& array) { return reinterpret_cast<uintptr_t>(array.data); })
      .def_ro("type", &Array::type)
      .def_ro("device", &Array::device)
      .def_ro("shape", &Array::shape)
      .def_ro("strides", &Array::strides)
      .def("described", &Array::described)
      .def("set_quantization", [](const Array& array, double scale, int zero_point) {
        check(convprimSetTensorQuantization(array.get(), scale, zero_point));
      });
  nb::class_<Pooling>(module, "Pooling")
      .def(nb::init<int, Sizes, Sizes, Sizes, Sizes, Sizes, bool>())
      .def("output_shape", &Pooling::output_shape);
  nb::class_<Activation>(module, "Activation").def(nb::init<int, double>());
  module.def("version", convprimGetVersion)
      .def("capability",
           [](int device) {
             convprimDeviceProperties_t properties;
             check(convprimGetDeviceProperties(Handle(device, 0), &properties));
             return properties.computeCapability;
           })
      .def("import_array", import_array, nb::arg().none(), nb::arg())
      .def("imagine_array", imagine_array)
      .def("pool", pool, released)
      .def("pool_backward", pool_backward, released)
      .def("activate", activate, released)
      .def("activate_backward", activate_backward, released)
      .def("transform", from_to<convprimTransformTensor>, released)
      .def("bias_backward", from_to<convprimBiasBackward>, released)
      .def("upsample", from_to<convprimUpsampleForward>, released)
      .def("upsample_backward", from_to<convprimUpsampleBackward>, released)
      .def("average", from_to<convprimGlobalAveragePoolingForward>, released)
      .def("average_backward", from_to<convprimGlobalAveragePoolingBackward>, released);
  define_norms(module);
  define_convolutions(module);
}
