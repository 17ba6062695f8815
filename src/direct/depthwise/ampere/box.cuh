// Moves tiles between global and shared memory, in the widest chunks that their alignment allows.
#pragma once
#include "direct/depthwise/job.h"
#include "gpu/ampere/async_copy.cuh"

namespace convprim::depthwise {

// NOLINTNEXTLINE(modernize-avoid-c-arrays)
extern __shared__ __align__(128) char shared_memory[];

template <class T>
DEVICE T& shared_at(int offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

// A tile's index along each side.
struct Tile {
  int index[kRank];

  DEVICE static Tile numbered(const Job& job, int number) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < kRank - 1; ++i) tile.index[i] = job.tiles[i].peel(number);
    tile.index[kRank - 1] = number;
    return tile;
  }
};

// A thread's way through a box.
struct Walk {
  int64_t global = 0;
  int shared = 0;
  int position = 0, end = 0;
  unsigned size = 0;  // 0 if the whole walk lies outside the tensor

  DEVICE Walk(const Box& box, const Tile& tile, int start) : shared(box.shared_offset), size(box.walk_size) {
#pragma unroll
    for (int i = 0; i < kRank; ++i) {
      const Side& side = box.sides[i];
      const int origin = tile.index[i] * side.step - side.lead;
      const int digit = i == kRank - 1 ? start : side.spread.peel(start), at = origin + digit;
      global += int64_t(at) * side.global_stride;
      shared += digit * side.shared_stride;
      if (i == box.walk_side) {
        position = at, end = origin + box.walk_extent;
      } else if (unsigned(at) >= unsigned(side.size)) {
        size = 0;
      }
    }
  }
  DEVICE bool goes_on() const { return position < end; }
  DEVICE bool is_inside() const { return unsigned(position) < size; }
  DEVICE void advance(const Box& box) {
    position += box.walk_step, global += box.walk_global_stride, shared += box.walk_shared_stride;
  }
};

template <int kBytes>
DEVICE void load_chunks(const Box& box, Walk walk, const char* tensor) {
  const uint32_t base = shared_address(shared_memory);
  const char* from = tensor + walk.global;
#pragma unroll 1
  for (; walk.goes_on(); walk.advance(box), from += box.walk_global_stride)
    copy_async<kBytes>(base + walk.shared, from, walk.is_inside());
}

// Two bytes cannot be copied asynchronously, so many loads must be in flight before the first is stored.
DEVICE void load_elements(const Box& box, Walk walk, const char* tensor) {
  constexpr int kInFlight = 16;
#pragma unroll 1
  while (walk.goes_on()) {
    Walk behind = walk;
    uint16_t values[kInFlight];
#pragma unroll
    for (uint16_t& value : values) {
      value = walk.goes_on() && walk.is_inside() ? __ldg(reinterpret_cast<const uint16_t*>(tensor + walk.global)) : 0;
      walk.advance(box);
    }
#pragma unroll
    for (const uint16_t value : values) {
      if (behind.goes_on()) shared_at<uint16_t>(behind.shared) = value;
      behind.advance(box);
    }
  }
}

// Starts the copy. What lies outside the tensor becomes zero.
template <class T>
DEVICE void load_box(const Box& box, const Tile& tile, const void* tensor) {
  const auto* bytes = static_cast<const char*>(tensor);
#pragma unroll 1
  for (int start = int(threadIdx.x); start < box.starts; start += int(blockDim.x)) {
    const Walk walk(box, tile, start);
    if (box.chunk == 16) {
      load_chunks<16>(box, walk, bytes);
    } else if (box.chunk == 8) {
      load_chunks<8>(box, walk, bytes);
    } else if (sizeof(T) == 4 || box.chunk == 4) {
      load_chunks<4>(box, walk, bytes);
    } else {
      load_elements(box, walk, bytes);
    }
  }
}

DEVICE void wait_for_boxes() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// An output box has no lead, so only its far end can lie outside the tensor.
template <class Chunk>
DEVICE void store_chunks(const Box& box, Walk walk, char* tensor) {
  walk.end = min(walk.end, int(walk.size));
  char* to = tensor + walk.global;
#pragma unroll 1
  for (; walk.goes_on(); walk.advance(box), to += box.walk_global_stride)
    *reinterpret_cast<Chunk*>(to) = shared_at<Chunk>(walk.shared);
}

template <class T>
DEVICE void store_box(const Box& box, const Tile& tile, void* tensor) {
  auto* bytes = static_cast<char*>(tensor);
#pragma unroll 1
  for (int start = int(threadIdx.x); start < box.starts; start += int(blockDim.x)) {
    const Walk walk(box, tile, start);
    if (box.chunk == 16) {
      store_chunks<uint4>(box, walk, bytes);
    } else if (box.chunk == 8) {
      store_chunks<uint2>(box, walk, bytes);
    } else if (sizeof(T) == 4 || box.chunk == 4) {
      store_chunks<uint32_t>(box, walk, bytes);
    } else {
      store_chunks<uint16_t>(box, walk, bytes);
    }
  }
}

// Zeroes the start of shared memory, ahead of the boxes that fill parts of it.
DEVICE void clear_shared(int bytes) {
  if (bytes == 0) return;
#pragma unroll 2
  for (int offset = int(threadIdx.x) * 16; offset < bytes; offset += int(blockDim.x) * 16)
    shared_at<uint4>(offset) = {};
  __syncthreads();
}

}  // namespace convprim::depthwise
