// convprim_host_time: what calls cost the calling thread, apart from the GPU's work. docs/benchmark.md has the method.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "row.h"

#ifdef CONVPRIM_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using bench::check;

constexpr size_t kTensorBytes = size_t(64) << 20, kWorkspaceBytes = size_t(256) << 20;
constexpr int kCalls = 500;  // fewer than the driver queues before a launch waits

template <class Body>
double microseconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

// x, w, y and the workspace. Making them also makes the CUDA context.
std::array<void*, 4> allocate_on_gpu() {
  std::array<void*, 4> memory{};
#ifdef CONVPRIM_WITH_CUDA
  for (void*& pointer : memory)
    if (cudaMalloc(&pointer, kWorkspaceBytes) == cudaSuccess) cudaMemset(pointer, 0, kTensorBytes);
  cudaDeviceSynchronize();
#endif
  if (std::count(memory.begin(), memory.end(), nullptr) > 0) throw std::runtime_error("this needs a GPU");
  return memory;
}

// A forward 3x3 convolution of 64 channels.
struct Call {
  bench::Tensor x, w;
  bench::Convolution conv;
  size_t bytes = 0;

  Call(int64_t height, int64_t width, const bench::Configuration& configuration) {
    bench::Layer layer{"", "", {4, 64, height, width}, {64, 64, 3, 3}};
    bench::complete_layer(layer, {"", "same"}, "");
    x = make_tensor(layer.x, configuration);
    w = make_tensor(layer.w, configuration);
    conv = make_convolution(layer, configuration);
  }
  void query(convprimHandle_t handle) {
    check(convprimGetConvolutionWorkspaceSize(handle, CONVPRIM_PASS_FORWARD, x.get(), w.get(), conv.get(), x.get(),
                                              CONVPRIM_ALGO_AUTO, &bytes));
  }
  void run(convprimHandle_t handle, const std::array<void*, 4>& memory) const {
    check(convprimConvolutionForward(handle, 1, x.get(), memory[0], w.get(), memory[1], conv.get(), CONVPRIM_ALGO_AUTO,
                                     memory[3], std::min(bytes, kWorkspaceBytes), 0, x.get(), memory[2]));
  }
};

// Prints the median over kCalls, each of which `make` prepares untimed.
template <class Make, class Body>
void print_median(const std::string& label, convprimHandle_t handle, const Make& make, const Body& body) {
  std::vector<double> times;
  for (int i = 0; i < kCalls; ++i) {
    Call call = make(i);
    times.push_back(microseconds([&] { body(call); }));
  }
  check(convprimSynchronize(handle));
  std::sort(times.begin(), times.end());
  std::printf("%-56s %9.1f us\n", label.c_str(), times[kCalls / 2]);
}

void run() {
  const std::array<void*, 4> memory = allocate_on_gpu();
  const bench::Configuration bf16{CONVPRIM_DATA_BFLOAT16, CONVPRIM_LAYOUT_NHWC};
  const bench::Configuration tf32{CONVPRIM_DATA_FLOAT, CONVPRIM_LAYOUT_NCHW, CONVPRIM_MATH_TF32};
  bench::Handle owner;
  const auto print_first = [&](const char* label, Call call, const char* kernel) {
    check(convprimSetConvolutionKernel(call.conv.get(), kernel));
    const double time = microseconds([&] {
      if (!owner) owner = bench::open_handle("0");
      call.query(owner.get());
      call.run(owner.get(), memory);
    });
    std::printf("%-56s %9.1f ms\n", label, time / 1e3);
  };
  print_first("handle, size query and first call", Call(56, 56, bf16), "");
  convprimHandle_t handle = owner.get();
  for (const bench::Configuration& configuration : {bf16, tf32}) {
    const std::string name = configuration.name() + ": ";
    const auto new_shape = [&](int first) {
      return [&configuration, first](int i) { return Call(first + i / 25, 16 + i % 25, configuration); };
    };
    print_median(name + "a new shape's size query", handle, new_shape(16), [&](Call& call) { call.query(handle); });
    print_median(name + "a new shape's size query and call", handle, new_shape(36), [&](Call& call) {
      call.query(handle);
      call.run(handle, memory);
    });
    Call same(56, 56, configuration);
    same.query(handle);
    print_median(
        name + "a repeated call", handle, [&](int) { return same; }, [&](Call& call) { call.run(handle, memory); });
  }
  print_first("the first call that loads cuBLAS", Call(56, 56, bf16), "im2col.cublas");
  print_first("the first call that loads cuFFT", Call(56, 56, tf32), "fft.cufft");
  print_first("a later call that plans a cuFFT transform", Call(24, 40, tf32), "fft.cufft");
}

}  // namespace

int main() try {
  run();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "convprim_host_time: %s\n", error.what());
  return 1;
}
