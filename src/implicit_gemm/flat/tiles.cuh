// What the kernels for flat planes share: the stream of tiles, and how a thread reads pixels from it.
#pragma once
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/flat/kernels.h"

namespace convprim::flat {

extern __shared__ __align__(16) char shared_memory[];

struct Tile {
  int bundle, image, first_pixel;

  DEVICE Tile(const Arguments& arguments, int block_bundle, int number) : bundle(block_bundle), image(number) {
    first_pixel = arguments.image_tiles.peel(image) * arguments.tile_pixels;
  }
  DEVICE int pixels(const Arguments& arguments) const {
    return min(arguments.tile_pixels, arguments.pixels - first_pixel);
  }
  DEVICE int column(const Arguments& arguments, int pixel) const {
    pixel += first_pixel;
    return arguments.width.peel(pixel);
  }
  DEVICE int offset(const Planes& planes) const {
    return image * planes.image_stride + bundle * planes.bundle_channels * planes.channel_stride + first_pixel;
  }
};

// Starts the copy of a tile, a channel to a warp. What lies beyond the plane or the bundle becomes zero.
template <int kChannels, class T>
DEVICE void load_tile(const Arguments& arguments, const Planes& planes, const Tile& tile, const T* tensor,
                      char* stage) {
  const int warp = int(threadIdx.x / 32), first = tile.offset(planes) + warp * planes.channel_stride - planes.halo;
  const uint32_t to = shared_address(stage + warp * planes.pitch);
  auto copy = [&](auto chunk) {
    constexpr int kPixels = sizeof(chunk) / sizeof(T);
#pragma unroll 1
    for (int pixel = int(threadIdx.x % 32) * kPixels; pixel < arguments.tile_pixels + 2 * planes.halo;
         pixel += 32 * kPixels) {
      const bool is_inside = unsigned(tile.first_pixel - planes.halo + pixel) < unsigned(arguments.pixels);
      const int channels = is_inside ? planes.bundle_channels - warp : 0;
      const T* from = tensor + (first + pixel);
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += kWarps, from += kWarps * int64_t(planes.channel_stride))
        copy_async<sizeof(chunk)>(to + channel * planes.pitch + pixel * int(sizeof(T)), from, channel < channels);
    }
  };
  arguments.chunk_bytes == sizeof(uint4) ? copy(uint4{}) : copy(uint2{});
}

// Runs a block's tiles through two stages: load(tile, stage) starts copies, and compute(tile, stage) follows them.
// prepare(bundle) runs while the first are in flight.
template <class Load, class Prepare, class Compute>
DEVICE void stream_tiles(const Arguments& arguments, char* stages, Load load, Prepare prepare, Compute compute) {
  int number = int(blockIdx.x), stage = 0;
  const int bundle = arguments.bundles.peel(number);
  follow_previous_kernel();
  load(Tile(arguments, bundle, number), stages);
  prepare(bundle);
#pragma unroll 1
  for (; number < arguments.tiles; number += arguments.splits, stage ^= arguments.stage_bytes) {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    if (number + arguments.splits < arguments.tiles)
      load(Tile(arguments, bundle, number + arguments.splits), stages + (stage ^ arguments.stage_bytes));
    compute(Tile(arguments, bundle, number), stages + stage);
  }
}

// A lane's place in shared memory, from which it reaches others at offsets that the whole warp shares. A load adds such
// an offset for nothing, if the compiler cannot take the place apart.
struct Place {
  uint32_t address;

  DEVICE explicit Place(const char* place) : address(shared_address(place)) { asm("" : "+r"(address)); }
  DEVICE const char* at(int offset) const { return in_shared<const char>(address + offset); }
};

// Four pixels of a channel: an aligned pair, and a neighbour on each side, which is zero if it is in another row.
template <class T>
struct Window {
  uint32_t words[4];  // each has its pixel, and in 16 bits the other one of that pair too

  Window() = default;
  DEVICE Window(const char* pair, bool has_left, bool has_right) {
    const auto* const from = reinterpret_cast<const uint32_t*>(pair);
    const uint2 own = sizeof(T) == 2 ? uint2{*from, *from} : *reinterpret_cast<const uint2*>(pair);
    words[0] = has_left ? from[-1] : 0;
    words[1] = own.x;
    words[2] = own.y;
    words[3] = has_right ? from[sizeof(T) / 2] : 0;
    if constexpr (sizeof(T) == 4)
#pragma unroll
      for (uint32_t& word : words) word = __float_as_uint(nudge_for_tf32(__uint_as_float(word)));
  }

  // A word of 16-bit pixels, from this window and from another.
  DEVICE uint32_t joined(int pixel, const Window& other, int other_pixel) const {
    return __byte_perm(words[pixel], other.words[other_pixel],
                       (pixel % 2 == 1 ? 0x10 : 0x32) | (other_pixel % 2 == 1 ? 0x5400 : 0x7600));
  }
};

// Calls function(T{}, std::integral_constant<int, octets>, grid).
template <bool kReduces, class Function>
void with_bundle(DataType type, const Arguments& arguments, Function function) {
  const Shape& shape = arguments.shape;
  const Grid grid = overlapping(arguments.bundles.value * arguments.splits, kThreads, arguments.shared_bytes);
  with_operand(type, [&](auto element) {
    constexpr Shape kAny{kReduces, sizeof(element)};
    with_index<kAny.most_octets() + 1, kAny.least_octets()>(shape.octets,
                                                            [&](auto octets) { function(element, octets, grid); });
  });
}

}  // namespace convprim::flat
