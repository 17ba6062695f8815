// Part of convprim.hpp: exceptions, and owners of the C API's handles, descriptors and memory.
#pragma once
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "../convprim.h"

namespace convprim {
inline namespace v1 {

constexpr int kHost = CONVPRIM_DEVICE_HOST;

class Error : public std::runtime_error {
 public:
  Error(convprimStatus_t status, const std::string& message) : std::runtime_error(message), status_(status) {}
  convprimStatus_t status() const { return status_; }

 private:
  convprimStatus_t status_;
};

// Throws the library's message unless a call of the C API succeeded.
inline void check(convprimStatus_t status) {
  if (status != CONVPRIM_STATUS_SUCCESS) throw Error(status, convprimGetLastErrorMessage());
}

// Owns an object of the C API, and converts to it. It moves, and is not copied.
template <class Object, auto kCreate, auto kDestroy>
class Owner {
 public:
  template <class... Arguments, class = std::enable_if_t<std::is_invocable_v<decltype(kCreate), Object*, Arguments...>>>
  explicit Owner(Arguments... arguments) {
    Object object = nullptr;
    check(kCreate(&object, arguments...));
    object_.reset(object);
  }
  operator Object() const { return object_.get(); }

 private:
  struct Destroy {
    void operator()(Object object) const { kDestroy(object); }
  };
  std::unique_ptr<std::remove_pointer_t<Object>, Destroy> object_;
};

using TensorDescriptor =
    Owner<convprimTensorDescriptor_t, convprimCreateTensorDescriptor, convprimDestroyTensorDescriptor>;
using ConvolutionDescriptor =
    Owner<convprimConvolutionDescriptor_t, convprimCreateConvolutionDescriptor, convprimDestroyConvolutionDescriptor>;
using PoolingDescriptor =
    Owner<convprimPoolingDescriptor_t, convprimCreatePoolingDescriptor, convprimDestroyPoolingDescriptor>;
using ActivationDescriptor =
    Owner<convprimActivationDescriptor_t, convprimCreateActivationDescriptor, convprimDestroyActivationDescriptor>;
using NormDescriptor = Owner<convprimNormDescriptor_t, convprimCreateNormDescriptor, convprimDestroyNormDescriptor>;
using FusionDescriptor =
    Owner<convprimFusionDescriptor_t, convprimCreateFusionDescriptor, convprimDestroyFusionDescriptor>;

// A handle with a workspace. It serves one thread at a time.
class Handle : public Owner<convprimHandle_t, convprimCreate, convprimDestroy> {
 public:
  explicit Handle(int device = CONVPRIM_DEVICE_AUTO) : Owner(device) { check(convprimGetDevice(*this, &device_)); }

  // The handle through which this thread's operations on tensors reach a device.
  static Handle& of(int device) {
    thread_local std::map<int, Handle> handles;
    if (device == CONVPRIM_DEVICE_AUTO) device = Handle().device();
    return handles.try_emplace(device, device).first->second;
  }

  int device() const { return device_; }
  std::string device_name() const {
    convprimDeviceProperties_t properties;
    check(convprimGetDeviceProperties(*this, &properties));
    return properties.name;
  }
  void set_stream(void* cuda_stream) { check(convprimSetStream(*this, cuda_stream)); }
  void set_host_threads(int threads) { check(convprimSetHostThreads(*this, threads)); }
  void synchronize() { check(convprimSynchronize(*this)); }

  // The memory may outlive the handle, and be released by any thread.
  std::shared_ptr<void> allocate(size_t bytes) {
    void* memory = nullptr;
    check(convprimMalloc(*this, &memory, bytes));
    return {memory, [device = device_](void* pointer) {
              convprimHandle_t handle = nullptr;
              if (convprimCreate(&handle, device) != CONVPRIM_STATUS_SUCCESS) return;
              convprimFree(handle, pointer);
              convprimDestroy(handle);
            }};
  }

  // Valid until more is asked for. Each stream has its own, because calls on two streams may run at once.
  void* workspace(size_t bytes) {
    void* stream = nullptr;
    check(convprimGetStream(*this, &stream));
    Workspace& kept = workspaces_[stream];
    if (bytes > kept.bytes) {
      kept = {};  // first, so that the old and the new need not both fit
      kept = {allocate(bytes), bytes};
    }
    return kept.memory.get();
  }

 private:
  struct Workspace {
    std::shared_ptr<void> memory;
    size_t bytes = 0;
  };

  int device_ = kHost;
  std::map<void*, Workspace> workspaces_;
};

}  // namespace v1
}  // namespace convprim
