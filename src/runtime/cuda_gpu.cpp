#include <cuda.h>

#include "runtime/gpu.h"
#include "runtime/launch.h"
#include "runtime/shared_library.h"

namespace convprim::gpu {
namespace {

// Straight from the driver, since a call of the CUDA runtime may start a context on the first GPU.
struct ContextApi {
  SharedLibrary driver{"libcuda.so.1"};
  decltype(cuCtxGetCurrent)* get_current = driver.function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_current = driver.function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(cuCtxGetDevice)* get_device = driver.function<decltype(cuCtxGetDevice)>("cuCtxGetDevice");
};

const ContextApi& context_api() {
  static const ContextApi api;
  return api;
}

// The runtime's error codes have the driver's numbers.
void check_driver(CUresult result, const char* doing) { check_cuda(cudaError_t(result), doing); }

}  // namespace

int count() {
  int driver = 0, devices = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) return 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return 0;
  if (status == cudaErrorInsufficientDriver) {
    fail(CONVPRIM_STATUS_NO_DEVICE, "the NVIDIA driver supports CUDA ", driver / 1000, ".", driver % 1000 / 10,
         ", but this convprim needs CUDA ", CUDART_VERSION / 1000, ": update the driver, or use CONVPRIM_DEVICE_HOST");
  }
  if (status != cudaSuccess) {
    fail(CONVPRIM_STATUS_NO_DEVICE, "the NVIDIA driver did not start (", cudaGetErrorString(status),
         "): check it with nvidia-smi, or use CONVPRIM_DEVICE_HOST");
  }
  return devices;
}

// Not cudaGetDevice, which for a thread without a context gives the GPU that this library entered last.
int current() {
  CUdevice device = 0;
  if (current_context() != nullptr) check_driver(context_api().get_device(&device), "asking for the current GPU");
  return device;
}

void* current_context() {
  CUcontext context = nullptr;
  check_driver(context_api().get_current(&context), "asking for the current context");
  return context;
}

void set_current_context(void* context) noexcept { context_api().set_current(static_cast<CUcontext>(context)); }

void enter_primary_context(int device) { check_cuda(cudaSetDevice(device), "selecting the GPU"); }

Card describe(int device) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device), "describing the GPU");
  // Some cards that share the host's memory, and some virtual ones, have no answer for a clock.
  auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    if (cudaDeviceGetAttribute(&value, name, device) != cudaSuccess) cudaGetLastError();
    return value;
  };
  return {properties.name,
          10 * properties.major + properties.minor,
          properties.multiProcessorCount,
          int(properties.sharedMemPerBlockOptin),
          properties.l2CacheSize,
          attribute(cudaDevAttrClockRate),
          attribute(cudaDevAttrMemoryClockRate),
          properties.memoryBusWidth};
}

void* allocate(size_t bytes) {
  void* pointer = nullptr;
  check_cuda(cudaMalloc(&pointer, bytes), text("allocating ", bytes, " bytes on the GPU").c_str());
  return pointer;
}

void release(void* pointer) { check_cuda(cudaFree(pointer), "freeing GPU memory"); }

void copy(void* to, const void* from, size_t bytes, void* stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)), "copying memory");
  synchronize(stream);
}

void synchronize(void* stream) {
  check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for the stream");
}

}  // namespace convprim::gpu
