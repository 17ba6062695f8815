// Moves tiles between global and shared memory, in the widest chunks that their alignment allows.
#pragma once
#include "direct/depthwise/job.h"
#include "gpu/ampere/async_copy.cuh"

namespace convprim::depthwise {

extern __shared__ __align__(128) char shared_memory[];

template <class T>
DEVICE T& shared_at(int offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

// Where a walk begins, relative to its tile.
struct alignas(kStartBytes) Start {
  int global;
  uint32_t shared;  // with the position along the walk above kOffsetBits, and the top bit set past the last channel
  uint64_t pixel;   // 16 bits for the position along each side but that of the channels
};

// Where a tile lies in its tensor.
struct alignas(16) Origin {
  int64_t global;
  int walk;
  alignas(16) int pixel[kRank - 1];  // 0 along the walk, which has its own test
};
static_assert(sizeof(Start) == kStartBytes && sizeof(Origin) == kOriginBytes);

DEVICE Start find_start(const Job& job, const Box& box, int channel_tile, int number) {
  Start start{0, uint32_t(box.shared_offset), 0};
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const Side& side = box.sides[i];
    const int at = side.spread.peel(number);
    start.global += at * side.global_stride, start.shared += at * side.shared_stride;
    if (i == box.walk_side) {
      start.shared += at << kOffsetBits;
    } else if (i != job.channel_side) {
      start.pixel |= uint64_t(at) << 16 * (i - int(i > job.channel_side));
    } else if (channel_tile * side.step + at >= side.size) {
      start.shared |= 1U << 31;
    }
  }
  return start;
}

DEVICE void find_origin(const Job& job, const Box& box, int channel_tile, int number, Origin& origin) {
  int64_t global = 0;
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const Side& side = box.sides[i];
    const int at = (i == job.channel_side ? channel_tile : job.tiles[i].peel(number)) * side.step - side.lead;
    global += int64_t(at) * side.global_stride;
    if (i == box.walk_side) origin.walk = at;
    if (i != job.channel_side) origin.pixel[i - int(i > job.channel_side)] = i == box.walk_side ? 0 : at;
  }
  origin.global = global;
}

// A thread's way through a box.
template <class Byte>
struct Walk {
  Byte* global;
  int shared, position, end;
  unsigned size;  // 0 if the whole walk lies outside the tensor

  DEVICE Walk(const Box& box, const Origin& origin, const Start& start, Byte* tensor, int stage)
      : global(tensor + origin.global + start.global),
        shared(stage + int(start.shared % (1U << kOffsetBits))),
        position(origin.walk + int(start.shared >> kOffsetBits) % kMostSpread),
        end(origin.walk + box.walk_extent) {
    bool inside = int(start.shared) >= 0;
#pragma unroll
    for (int i = 0; i < kRank - 1; ++i)
      inside &= unsigned(origin.pixel[i] + uint16_t(start.pixel >> 16 * i)) < unsigned(box.pixel_sizes[i]);
    size = inside ? box.walk_size : 0;
  }
  DEVICE bool goes_on() const { return position < end; }
  DEVICE bool is_inside() const { return unsigned(position) < size; }
  DEVICE void advance(const Box& box) {
    position += box.walk_step, global += box.walk_global_stride, shared += box.walk_shared_stride;
  }
};

// Calls move(walk, Chunk{}) for each of this thread's walks through the block's tile number `tile`.
template <class T, class Byte, class Move>
DEVICE void walk_box(const Box& box, int tile, Byte* tensor, int stage, Move&& move) {
  const Origin origin = shared_at<Origin>(box.origin_table + tile * kOriginBytes);
#pragma unroll 1
  for (int number = int(threadIdx.x); number < box.starts; number += int(blockDim.x)) {
    const auto start = bit_cast<Start>(uint4(shared_at<uint4>(box.start_table + number * kStartBytes)));
    const Walk<Byte> walk(box, origin, start, tensor, stage);
    if (box.chunk == 16) {
      move(walk, uint4{});
    } else if (box.chunk == 8) {
      move(walk, uint2{});
    } else if (sizeof(T) == 4 || box.chunk == 4) {
      move(walk, uint32_t{});
    } else {
      move(walk, uint16_t{});
    }
  }
}

// Starts the copy. What lies outside the tensor becomes zero. kUnroll trades code for speed.
template <class T, int kUnroll = 4>
DEVICE void load_box(const Box& box, int tile, const void* tensor, int stage) {
  walk_box<T>(box, tile, static_cast<const char*>(tensor), stage, [&](Walk<const char> walk, auto chunk) {
    if constexpr (sizeof(chunk) > 2) {
      walk.shared += int(shared_address(shared_memory));
#pragma unroll 1
      do {
#pragma unroll
        for (int i = 0; i < kUnroll; ++i, walk.advance(box))
          if (walk.goes_on()) copy_async<sizeof(chunk)>(walk.shared, walk.global, walk.is_inside());
      } while (walk.goes_on());
    } else {
      // Two bytes cannot be copied asynchronously, so many loads must be in flight before the first is stored.
      walk.size = max(min(int(walk.size), walk.end), 0);
#pragma unroll 1
      do {
        Walk behind = walk;
        uint16_t values[4 * kUnroll];
#pragma unroll
        for (int i = 0; i < 4 * kUnroll; ++i, walk.advance(box))
          values[i] = walk.is_inside() ? __ldg(reinterpret_cast<const uint16_t*>(walk.global)) : 0;
#pragma unroll
        for (int i = 0; i < 4 * kUnroll; ++i, behind.advance(box))
          if (behind.goes_on()) shared_at<uint16_t>(behind.shared) = values[i];
      } while (walk.goes_on());
    }
  });
}

template <class T>
DEVICE void store_box(const Box& box, int tile, void* tensor) {
  walk_box<T>(box, tile, static_cast<char*>(tensor), 0, [&](Walk<char> walk, auto chunk) {
    using Chunk = decltype(chunk);
    constexpr int kUnroll = 4;
    walk.end = min(walk.end, int(walk.size));  // an output has no lead, so only its far end can lie outside
#pragma unroll 1
    while (walk.goes_on()) {
      Walk ahead = walk;
      Chunk chunks[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i, ahead.advance(box))
        chunks[i] = shared_at<Chunk>(ahead.goes_on() ? ahead.shared : 0);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i, walk.advance(box))
        if (walk.goes_on()) __stwb(reinterpret_cast<Chunk*>(walk.global), chunks[i]);
    }
  });
}

}  // namespace convprim::depthwise
