// Kernel launches and CUDA errors.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>
#include <type_traits>

#include "runtime/context.h"

namespace convprim {

// Throws an Error that says what was being done, as in "copying memory".
void check_cuda(cudaError_t status, const char* doing);

struct Grid {
  dim3 blocks;
  int threads = 256;
  int shared_bytes = 0;  // dynamic
  int cluster = 1;       // blocks along x
  // The kernel may start before the one ahead of it has ended, and must call wait_for_previous_kernel() before it
  // touches global memory. Only Hopper does this.
  bool overlaps = false;
};

inline Grid overlapping(dim3 blocks, int threads, int shared_bytes = 0, int cluster = 1) {
  return {blocks, threads, shared_bytes, cluster, true};
}

void launch_untyped(Context& context, const void* kernel, const Grid& grid, void** arguments);

template <class T>
struct Exactly {
  using Type = T;
};

// Launches on the handle's stream.
template <class... Parameters>
void launch(Context& context, void (*kernel)(Parameters...), const Grid& grid,
            const typename Exactly<Parameters>::Type&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_untyped(context, reinterpret_cast<const void*>(kernel), grid, const_cast<void**>(pointers));
}

// Calls function(std::integral_constant<int, index>), which turns a row of a table into a template argument.
template <int kEnd, int kIndex = 0, class Function>
void with_index(int index, Function&& function) {
  if (index == kIndex) return function(std::integral_constant<int, kIndex>{});
  if constexpr (kIndex + 1 < kEnd) with_index<kEnd, kIndex + 1>(index, function);
}

}  // namespace convprim
