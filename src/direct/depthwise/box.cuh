// Moves tiles between global and shared memory, in the widest chunks that their alignment allows.
#pragma once
#include "direct/depthwise/arguments.h"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "gpu/sm80/ramp.cuh"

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

DEVICE Start find_start(const Arguments& arguments, const Box& box, int channel_tile, int number) {
  Start start{0, uint32_t(box.shared_offset), 0};
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const Side& side = box.sides[i];
    const int at = side.spread.peel(number);
    start.global += at * side.global_stride;
    start.shared += at * side.shared_stride;
    if (i == box.walk_side) {
      start.shared += at << kOffsetBits;
    } else if (i != arguments.channel_side) {
      start.pixel |= uint64_t(at) << 16 * (i - int(i > arguments.channel_side));
    } else if (channel_tile * side.step + at >= side.size) {
      start.shared |= 1U << 31;
    }
  }
  return start;
}

DEVICE void find_origin(const Arguments& arguments, const Box& box, int channel_tile, int number, Origin& origin) {
  int64_t global = 0;
#pragma unroll
  for (int i = 0; i < kRank; ++i) {
    const Side& side = box.sides[i];
    const int at =
        (i == arguments.channel_side ? channel_tile : arguments.tiles[i].peel(number)) * side.step - side.lead;
    global += int64_t(at) * side.global_stride;
    if (i == box.walk_side) origin.walk = at;
    if (i != arguments.channel_side) origin.pixel[i - int(i > arguments.channel_side)] = i == box.walk_side ? 0 : at;
  }
  origin.global = global;
}

// A lane's place in shared memory, from which it reaches rows at offsets that the whole warp shares. An access adds
// such an offset for nothing, if the compiler cannot take the place apart.
class Rows {
 public:
  DEVICE explicit Rows(int offset) : address_(shared_address(shared_memory) + offset) { asm("" : "+r"(address_)); }

  DEVICE uint32_t address(int row) const { return address_ + row; }
  DEVICE void advance(int bytes) { address_ += bytes; }
  template <class T>
  DEVICE T& at(int row) const {
    return *in_shared<T>(address(row));
  }
  template <bool kTransposed = false, int kCount>
  DEVICE void load(uint32_t (&matrices)[kCount], int row) const {
    load_matrices<kTransposed>(matrices, address(row));
  }

 private:
  uint32_t address_;
};

// A thread's way through a box.
struct BoxCursor {
  const Box& box;
  uint64_t global;
  Rows shared;
  int position, end;
  unsigned size;  // 0 if the whole walk lies outside the tensor

  DEVICE BoxCursor(const Box& box, const Origin& origin, const Start& start, const void* tensor, int stage)
      : box(box),
        global(uint64_t(tensor) + origin.global + start.global),
        shared(stage + int(start.shared % (1U << kOffsetBits))),
        position(origin.walk + int(start.shared >> kOffsetBits) % kMostSpread),
        end(origin.walk + box.walk_extent) {
    bool inside = int(start.shared) >= 0;
#pragma unroll
    for (int i = 0; i < kRank - 1; ++i)
      inside &= unsigned(origin.pixel[i] + uint16_t(start.pixel >> 16 * i)) < unsigned(box.pixel_sizes[i]);
    size = inside ? box.walk_size : 0;
  }
  DEVICE bool has_steps(int steps) const { return position < end - (steps - 1) * box.walk_step; }
  DEVICE bool is_inside() const { return unsigned(position) < size; }
  template <class Chunk>
  DEVICE Chunk* in_global() const {
    return static_cast<Chunk*>(__cvta_global_to_generic(global));
  }
  DEVICE void advance() {
    position += box.walk_step;
    global += box.walk_global_stride;
    shared.advance(box.walk_shared_stride);
    asm("" : "+l"(global));  // or the compiler multiplies for each step
  }
};

// Calls visit(walk) for each of this thread's walks through the block's tile number `tile`.
template <class Visit>
DEVICE void for_each_walk(const Box& box, int tile, const void* tensor, int stage, Visit&& visit) {
  const Origin origin = shared_at<Origin>(box.origin_table + tile * kOriginBytes);
#pragma unroll 1
  for (int number = int(threadIdx.x); number < box.starts; number += int(blockDim.x)) {
    const auto start = bit_cast<Start>(uint4(shared_at<uint4>(box.start_table + number * kStartBytes)));
    visit(BoxCursor(box, origin, start, tensor, stage));
  }
}

// The same with move(walk, Chunk{}).
template <class T, class Move>
DEVICE void walk_box(const Box& box, int tile, const void* tensor, int stage, Move&& move) {
  for_each_walk(box, tile, tensor, stage, [&](const BoxCursor& walk) {
    if (box.chunk == 16) {
      move(walk, uint4{});
    } else if (box.chunk == 8) {
      move(walk, uint2{});
    } else if (sizeof(T) == 4 || box.chunk == 4) {
      move(walk, uint32_t{});
    } else {
      move(walk, uint16_t{});
    }
  });
}

// Starts the copy. What lies outside the tensor becomes zero. kUnroll trades code for speed.
template <class T, int kUnroll = 4>
DEVICE void load_box(const Box& box, int tile, const void* tensor, int stage) {
  walk_box<T>(box, tile, tensor, stage, [&](BoxCursor walk, auto chunk) {
    if constexpr (sizeof(chunk) > 2) {
      auto copy = [&] {
        copy_async<sizeof(chunk)>(walk.shared.address(0), walk.in_global<char>(), walk.is_inside());
        walk.advance();
      };
#pragma unroll 1
      while (kUnroll > 1 && walk.has_steps(kUnroll)) {
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) copy();
      }
#pragma unroll 1
      while (walk.has_steps(1)) copy();
    } else {
      // Two bytes cannot be copied asynchronously, so many loads must be in flight before the first is stored.
      walk.size = max(min(int(walk.size), walk.end), 0);
#pragma unroll 1
      do {
        BoxCursor behind = walk;
        uint16_t values[4 * kUnroll];
#pragma unroll
        for (int i = 0; i < 4 * kUnroll; ++i, walk.advance())
          values[i] = walk.is_inside() ? __ldg(walk.in_global<uint16_t>()) : 0;
#pragma unroll
        for (int i = 0; i < 4 * kUnroll; ++i, behind.advance())
          if (behind.has_steps(1)) behind.shared.at<uint16_t>(0) = values[i];
      } while (walk.has_steps(1));
    }
  });
}

template <int kSteps, class Chunk>
DEVICE void store_steps(BoxCursor& walk) {
#pragma unroll 1
  while (walk.has_steps(kSteps)) {
    Chunk chunks[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) chunks[i] = walk.shared.at<Chunk>(i * walk.box.walk_shared_stride);
#pragma unroll
    for (int i = 0; i < kSteps; ++i, walk.advance()) *walk.in_global<Chunk>() = chunks[i];
  }
}

template <class T>
DEVICE void store_box(const Box& box, int tile, void* tensor) {
  walk_box<T>(box, tile, tensor, 0, [&](BoxCursor walk, auto chunk) {
    walk.end = min(walk.end, int(walk.size));  // an output has no lead, so only its far end can lie outside
    store_steps<4, decltype(chunk)>(walk);
    store_steps<1, decltype(chunk)>(walk);
  });
}

template <class T>
DEVICE void store_maxima(const Arguments& arguments, int tile, void* tensor) {
  for_each_walk(arguments.boxes[1], tile, tensor, 0, [&](BoxCursor walk) {
    walk.end = min(walk.end, int(walk.size));
#pragma unroll 2
    for (; walk.has_steps(1); walk.advance()) {
      auto pair = [&](int left) {
        return larger(walk.shared.at<T>(left), walk.shared.at<T>(left + arguments.corner_right));
      };
      *walk.in_global<T>() = larger(pair(0), pair(arguments.corner_below));
    }
  });
}

}  // namespace convprim::depthwise
