#include "core/error.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace convprim::gpu {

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

int current() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "asking for the current GPU");
  return device;
}

void make_current(int device) { check_cuda(cudaSetDevice(device), "selecting the GPU"); }
void restore_current(int device) noexcept { cudaSetDevice(device); }

Card describe(int device) {
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device), "describing the GPU");
  auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, device), "describing the GPU");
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
