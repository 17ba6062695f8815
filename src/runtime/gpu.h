// The CUDA calls behind device.h. A build without CUDA links no_cuda.cpp, which finds no GPU.
#pragma once
#include <cstddef>
#include <string>

namespace convprim::gpu {

// What the driver tells of a card.
struct Card {
  std::string name;
  int capability = 0, multiprocessors = 0, shared_bytes = 0, l2_bytes = 0;
  int clock_khz = 0, memory_clock_khz = 0, memory_bus_bits = 0;
};

// 0 where there is no driver or no GPU. A broken or old driver throws.
int count();
Card describe(int device);

// Contexts are CUcontexts. A thread may have none, which is null, and its GPU is then 0.
int current();
void* current_context();
void set_current_context(void* context) noexcept;
// Starts the context that the CUDA runtime uses for a GPU, and makes it current.
void enter_primary_context(int device);

void* allocate(size_t bytes);
void release(void* pointer);
void copy(void* to, const void* from, size_t bytes, void* stream);
void synchronize(void* stream);

}  // namespace convprim::gpu
