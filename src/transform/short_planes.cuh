// Copies between the two packed layouts where planes are short, as those of a filter or of a late layer are.
//
// A bundle is as many neighbouring planes as a pack has lanes. It is a whole number of packs in both layouts, whatever
// the size of a plane. A block holds some bundles in shared memory, in the order of channels first.
#pragma once
#include <algorithm>

#include "transform/pack.cuh"
#include "transform/short_planes.h"

namespace convprim::gpu {

struct ShortPlanes {
  static constexpr int kThreads = 256, kPacksInFlight = 4;
  static constexpr int kWantedBlocks = 256;  // a small tensor takes smaller blocks, so that they fill the card
  static constexpr int kLineBundles = 8;     // neighbouring lanes take one pixel of so many: 128 bytes of channels

  Divisor pixels, image_bundles;
  int bundles = 0, block_bundles = kLineBundles;

  ShortPlanes() = default;
  // It has no blocks unless the tensors suit.
  ShortPlanes(const Tensor& first, const void* first_data, const Tensor& last, const void* last_data) {
    const int lanes = kPackBytes / int(element_bytes(first.type));
    if (!has_short_planes(first) || first.type != last.type || !last.is_packed(Layout::kChannelsLast) ||
        !is_aligned(first_data, kPackBytes) || !is_aligned(last_data, kPackBytes))
      return;
    pixels = Divisor(first.pixels());
    image_bundles = Divisor(first.dims[kC] / lanes);
    bundles = int(first.dims[kN]) * image_bundles.value;
    const int block_packs = std::clamp(bundles * pixels.value / kWantedBlocks, +kThreads, kThreads * kPacksInFlight);
    block_bundles = kLineBundles * std::max(1, block_packs / kLineBundles / pixels.value);
  }

  int blocks() const { return ceil_div(bundles, block_bundles); }
  int shared_bytes() const { return bundles > 0 ? block_bundles * pitch() * kPackBytes : 0; }
  // The packs from one bundle to the next in shared memory: odd, against bank conflicts.
  HOST_DEVICE int pitch() const { return pixels.value | 1; }

  // T is any type of the elements' size.
  template <class T, bool kToChannelsLast>
  DEVICE void copy(int block, const void* from, void* to, void* memory) const {
    constexpr int kLanes = kPackLanes<T>;
    const int start = block * block_bundles, count = min(block_bundles, bundles - start);
    // Pack `index` of the block: its offset in the tensor, or -1, and that of its first lane in shared memory.
    auto in_planes = [&](int index) {
      int bundle = index;
      const int pack = pixels.peel(bundle);
      return int2{bundle < count ? (start * pixels.value + index) * kLanes : -1, (bundle * pitch() + pack) * kLanes};
    };
    auto in_pixels = [&](int index) {
      int line = index / kLineBundles;
      const int pixel = pixels.peel(line), bundle = line * kLineBundles + index % kLineBundles;
      int image = start + bundle;
      const int within = image_bundles.peel(image);
      return int2{bundle < count ? ((image * pixels.value + pixel) * image_bundles.value + within) * kLanes : -1,
                  bundle * pitch() * kLanes + pixel};
    };
    T* const shared = static_cast<T*>(memory);
    const int packs = block_bundles * pixels.value;
    for (int first = int(threadIdx.x); first < packs; first += kThreads * kPacksInFlight) {
      int2 places[kPacksInFlight];
      Pack<T> loaded[kPacksInFlight];
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        places[i] = kToChannelsLast ? in_planes(first + i * kThreads) : in_pixels(first + i * kThreads);
        loaded[i] = Pack<T>::load_if(places[i].x >= 0, static_cast<const T*>(from) + places[i].x);
      }
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        if (places[i].x < 0) continue;
        if constexpr (kToChannelsLast) {
          loaded[i].store(shared + places[i].y);
        } else {
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) shared[places[i].y + lane * pixels.value] = loaded[i].lanes[lane];
        }
      }
    }
    __syncthreads();
#pragma unroll 2
    for (int index = int(threadIdx.x); index < packs; index += kThreads) {
      const int2 place = kToChannelsLast ? in_pixels(index) : in_planes(index);
      if (place.x < 0) continue;
      Pack<T> pack;
      if constexpr (kToChannelsLast) {
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) pack.lanes[lane] = shared[place.y + lane * pixels.value];
      } else {
        pack = Pack<T>::load(shared + place.y);
      }
      pack.store(static_cast<T*>(to) + place.x);
    }
  }
};

}  // namespace convprim::gpu
