// convprim._core: the C API for Python. Shapes, allocation and streams are left to the package's Python code.
#include <convprim.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <memory>
#include <mutex>

namespace nb = nanobind;

namespace {

using Sizes = std::vector<int64_t>;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS) throw Error(convprimGetLastErrorMessage());
}

template <class Object>
std::shared_ptr<Object> create(convprimStatus_t (*make)(Object**), convprimStatus_t (*destroy)(Object*)) {
  Object* object = nullptr;
  check(make(&object));
  return {object, destroy};
}

// The C API reads `count` entries of each list.
void require_lengths(size_t count, std::initializer_list<const Sizes*> lists) {
  for (const Sizes* list : lists)
    if (list->size() != count)
      throw Error("a list has " + std::to_string(list->size()) + " entries, but must have " + std::to_string(count));
}

// Someone else's memory, described.
struct Array {
  std::shared_ptr<convprimTensorDescriptor> descriptor =
      create(convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor);
  void* data;
  int type, device;
  Sizes shape, strides;
  nb::ndarray<nb::ro> owner;

  Array(uintptr_t address, int type, int device, Sizes sizes, Sizes steps)
      : data(reinterpret_cast<void*>(address)),
        type(type),
        device(device),
        shape(std::move(sizes)),
        strides(std::move(steps)) {
    require_lengths(shape.size(), {&strides});
    check(
        convprimSetTensorDescriptor(get(), convprimDataType_t(type), int(shape.size()), shape.data(), strides.data()));
  }
  convprimTensorDescriptor_t get() const { return descriptor.get(); }
};

int type_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  if (type == nb::dtype<float>()) return CONVPRIM_DATA_FLOAT;
  if (type == nb::dtype<double>()) return CONVPRIM_DATA_DOUBLE;
  if (type.bits == 16 && type.code == uint8_t(Code::Float)) return CONVPRIM_DATA_HALF;
  if (type.bits == 16 && type.code == uint8_t(Code::Bfloat)) return CONVPRIM_DATA_BFLOAT16;
  throw Error("its type is not float32, float64, float16 or bfloat16");
}

Array import_array(nb::handle object, bool writable) {
  nb::ndarray<nb::ro> array;
  nb::ndarray<> unlocked;
  if (!nb::try_cast(object, array, false)) throw Error("it is not an array that DLPack can describe");
  if (writable && !nb::try_cast(object, unlocked, false)) throw Error("it is read-only");
  const int kind = array.device_type();
  const bool on_host = kind == nb::device::cpu::value || kind == nb::device::cuda_host::value;
  if (!on_host && kind != nb::device::cuda::value && kind != nb::device::cuda_managed::value)
    throw Error("it is neither on the host nor on a CUDA device");
  Array result(reinterpret_cast<uintptr_t>(array.data()), type_of(array.dtype()),
               on_host ? CONVPRIM_DEVICE_HOST : array.device_id(),
               {array.shape_ptr(), array.shape_ptr() + array.ndim()},
               {array.stride_ptr(), array.stride_ptr() + array.ndim()});
  result.owner = array;
  return result;
}

// Borrows a handle for one call. Handles are never destroyed, because a captured graph may outlive any call or thread.
class Handle {
 public:
  Handle(std::initializer_list<const Array*> arrays, uintptr_t stream) : device_((*arrays.begin())->device) {
    for (const Array* array : arrays)
      if (array != nullptr && array->device != device_) throw Error("the arrays are on different devices");
    const std::lock_guard lock(mutex_);
    std::vector<convprimHandle_t>& idle = idle_[device_];
    if (idle.empty()) {
      check(convprimCreate(&handle_, device_));
    } else {
      handle_ = idle.back();
      idle.pop_back();
    }
    convprimSetStream(handle_, reinterpret_cast<void*>(stream));
  }
  Handle(const Handle&) = delete;
  ~Handle() {
    const std::lock_guard lock(mutex_);
    idle_[device_].push_back(handle_);
  }
  operator convprimHandle_t() const { return handle_; }

 private:
  static inline std::mutex mutex_;
  static inline std::map<int, std::vector<convprimHandle_t>> idle_;
  int device_;
  convprimHandle_t handle_ = nullptr;
};

struct Convolution {
  std::shared_ptr<convprimConvolutionDescriptor> descriptor =
      create(convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor);

  Convolution(const Sizes& before, const Sizes& after, const Sizes& stride, const Sizes& dilation, int64_t groups,
              int math) {
    require_lengths(before.size(), {&after, &stride, &dilation});
    check(convprimSetConvolutionDescriptor(get(), int(before.size()), before.data(), after.data(), stride.data(),
                                           dilation.data(), groups));
    check(convprimSetConvolutionMath(get(), convprimMath_t(math)));
  }
  convprimConvolutionDescriptor_t get() const { return descriptor.get(); }

  Sizes output_shape(const Array& x, const Array& w) const {
    Sizes shape(x.shape.size());
    check(convprimGetConvolutionOutputDims(x.get(), w.get(), get(), shape.data()));
    return shape;
  }
};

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

struct Activation {
  std::shared_ptr<convprimActivationDescriptor> descriptor =
      create(convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor);

  Activation(int mode, double parameter) {
    check(convprimSetActivationDescriptor(get(), convprimActivationMode_t(mode), parameter));
  }
  convprimActivationDescriptor_t get() const { return descriptor.get(); }
};

// `allocate(bytes)` gives the owner of a workspace, its address and its size.
struct Workspace {
  nb::object owner;
  void* data = nullptr;
  size_t bytes = 0;

  Workspace(const nb::callable& allocate, size_t preferred) {
    if (preferred == 0) return;
    owner = allocate(preferred);
    data = reinterpret_cast<void*>(nb::cast<uintptr_t>(owner[1]));
    bytes = nb::cast<size_t>(owner[2]);
  }
};

// The pass writes one of x, w and y.
void convolve(const Convolution& conv, int pass, const Array& x, const Array& w, const Array& y, int algorithm_number,
              const nb::callable& allocate, uintptr_t stream) {
  const auto algorithm = convprimAlgorithm_t(algorithm_number);
  const Handle handle({&x, &w, &y}, stream);
  size_t preferred = 0;
  check(convprimGetConvolutionWorkspaceSize(handle, convprimPass_t(pass), x.get(), w.get(), conv.get(), y.get(),
                                            algorithm, &preferred));
  const Workspace workspace(allocate, preferred);
  const nb::gil_scoped_release released;
  auto call = [&](auto function, const Array& first, const Array& second, const Array& output) {
    check(function(handle, 1, first.get(), first.data, second.get(), second.data, conv.get(), algorithm, workspace.data,
                   workspace.bytes, 0, output.get(), output.data));
  };
  if (pass == CONVPRIM_PASS_FORWARD) call(convprimConvolutionForward, x, w, y);
  if (pass == CONVPRIM_PASS_BACKWARD_DATA) call(convprimConvolutionBackwardData, w, y, x);
  if (pass == CONVPRIM_PASS_BACKWARD_FILTER) call(convprimConvolutionBackwardFilter, x, y, w);
}

void convolve_fused(const Convolution& conv, const Array& x, const Array& w, const Array& y, const Array* bias,
                    const Array* residual, const Activation* activation, int algorithm_number,
                    const nb::callable& allocate, uintptr_t stream) {
  const auto algorithm = convprimAlgorithm_t(algorithm_number);
  const Handle handle({&x, &w, &y, bias, residual}, stream);
  const auto fusion = create(convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor);
  if (bias != nullptr) check(convprimSetFusionBias(fusion.get(), bias->get()));
  if (residual != nullptr) check(convprimSetFusionResidual(fusion.get(), residual->get()));
  if (activation != nullptr) check(convprimSetFusionActivation(fusion.get(), activation->get()));
  size_t preferred = 0;
  check(convprimGetFusedConvolutionWorkspaceSize(handle, x.get(), w.get(), conv.get(), fusion.get(), y.get(), algorithm,
                                                 &preferred));
  const Workspace workspace(allocate, preferred);
  const nb::gil_scoped_release released;
  check(convprimFusedConvolutionForward(handle, 1, x.get(), x.data, w.get(), w.data, conv.get(), algorithm,
                                        workspace.data, workspace.bytes, fusion.get(), residual != nullptr ? 1 : 0,
                                        residual != nullptr ? residual->data : nullptr,
                                        bias != nullptr ? bias->data : nullptr, y.get(), y.data));
}

void bias_backward(const Array& dy, const Array& dbias, uintptr_t stream) {
  check(convprimBiasBackward(Handle({&dy, &dbias}, stream), 1, dy.get(), dy.data, 0, dbias.get(), dbias.data));
}

// `taps` is the address of the winning taps, or 0.
void pool(const Pooling& pooling, const Array& x, const Array& y, uintptr_t taps, uintptr_t stream) {
  const Handle handle({&x, &y}, stream);
  check(taps == 0 ? convprimPoolingForward(handle, pooling.get(), 1, x.get(), x.data, 0, y.get(), y.data)
                  : convprimPoolingForwardWithIndices(handle, pooling.get(), 1, x.get(), x.data, 0, y.get(), y.data,
                                                      reinterpret_cast<int32_t*>(taps)));
}

void pool_backward(const Pooling& pooling, const Array& dy, const Array* x, const Array& dx, uintptr_t taps,
                   uintptr_t stream) {
  const Handle handle({&dy, x, &dx}, stream);
  check(taps == 0 ? convprimPoolingBackward(handle, pooling.get(), 1, dy.get(), dy.data, (x != nullptr ? *x : dx).get(),
                                            x != nullptr ? x->data : nullptr, 0, dx.get(), dx.data)
                  : convprimPoolingBackwardWithIndices(handle, pooling.get(), 1, dy.get(), dy.data,
                                                       reinterpret_cast<const int32_t*>(taps), 0, dx.get(), dx.data));
}

void activate(const Activation& activation, const Array& x, const Array& y, uintptr_t stream) {
  check(convprimActivationForward(Handle({&x, &y}, stream), activation.get(), 1, x.get(), x.data, 0, y.get(), y.data));
}

void activate_backward(const Activation& activation, const Array& dy, const Array& x, const Array& dx,
                       uintptr_t stream) {
  check(convprimActivationBackward(Handle({&dy, &x, &dx}, stream), activation.get(), 1, dy.get(), dy.data, x.get(),
                                   x.data, 0, dx.get(), dx.data));
}

// For `card` if there is one, and else for x's device.
nb::list rank(const Convolution& conv, int pass, const Array& x, const Array& w, const Array& y, size_t limit,
              const std::optional<std::string>& card) {
  convprimHandle_t handle = nullptr;
  check(card ? convprimCreateForCard(&handle, card->c_str()) : convprimCreate(&handle, x.device));
  const std::shared_ptr<convprimHandle> owner(handle, convprimDestroy);
  int count = 0;
  check(convprimRankConvolutionAlgorithms(handle, convprimPass_t(pass), x.get(), w.get(), conv.get(), y.get(), limit, 0,
                                          &count, nullptr));
  std::vector<convprimAlgorithmResult_t> results(count);
  check(convprimRankConvolutionAlgorithms(handle, convprimPass_t(pass), x.get(), w.get(), conv.get(), y.get(), limit,
                                          count, &count, results.data()));
  nb::list lines;
  for (const convprimAlgorithmResult_t& result : results)
    lines.append(nb::make_tuple(int(result.algorithm), &result.kernel[0], result.microseconds, result.workspace,
                                result.leastWorkspace, &result.reason[0]));
  return lines;
}

}  // namespace

NB_MODULE(_core, module) {       // NOLINT(performance-unnecessary-value-param): the macro's own signature
  nb::set_leak_warnings(false);  // PyTorch never frees its operators, nor so the descriptors that they cache
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::call_guard<nb::gil_scoped_release> released;
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  nb::class_<Array>(module, "Array")
      .def(nb::init<uintptr_t, int, int, Sizes, Sizes>())
      .def_prop_ro("address", [](const Array& array) { return reinterpret_cast<uintptr_t>(array.data); })
      .def_ro("type", &Array::type)
      .def_ro("device", &Array::device)
      .def_ro("shape", &Array::shape)
      .def_ro("strides", &Array::strides);
  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<Sizes, Sizes, Sizes, Sizes, int64_t, int>())
      .def("output_shape", &Convolution::output_shape);
  nb::class_<Pooling>(module, "Pooling")
      .def(nb::init<int, Sizes, Sizes, Sizes, Sizes, Sizes, bool>())
      .def("output_shape", &Pooling::output_shape);
  nb::class_<Activation>(module, "Activation").def(nb::init<int, double>());
  module.def("version", convprimGetVersion)
      .def("import_array", import_array, optional, given)
      .def("convolve", convolve)
      .def("convolve_fused", convolve_fused, given, given, given, given, optional, optional, optional, given, given,
           given)
      .def("bias_backward", bias_backward, released)
      .def("pool", pool, released)
      .def("pool_backward", pool_backward, given, given, optional, given, given, given, released)
      .def("activate", activate, released)
      .def("activate_backward", activate_backward, released)
      .def("rank", rank, given, given, given, given, given, given, optional);
}
