// How channels and filters are cut into the boxes that TMA loads.
//
// The part of a box that lies outside its tensor costs as much as the rest, or more. So a short last box has a tensor
// map of its own. Its rows still land 128 bytes apart in shared memory, and the bytes between them stay as they were.
// Whoever multiplies must therefore leave those out of a sum, or leave the sums that they reach unstored.
#pragma once
#include <algorithm>

#include "gpu/sm90/tensor_map.h"
#include "implicit_gemm/wgmma_shared/pixel_tiles.h"

namespace convprim::wgmma_shared {

constexpr int kSlice = 16;    // the channels that one wgmma sums
constexpr int kBoxKinds = 2;  // the first box's, and that of a last one which is shorter

struct BoxCut {
  int first_size = 0, end = 0;
  int short_size = 0;  // of a box that is not whole, be it the first

  BoxCut() = default;
  // The last box has a multiple of `grain`.
  BoxCut(int64_t count, int grain, int whole = kBlock) : end(int(round_up(count, grain))), short_size(end % whole) {
    first_size = std::min(whole, end);
  }

  // Of the box from `start`.
  HOST_DEVICE int kind_at(int start) const { return int(end - start < first_size); }
  HOST_DEVICE int size_at(int start) const { return std::min(end - start, int(first_size)); }
  HOST_DEVICE int kinds() const { return short_size > 0 && end > first_size ? 2 : 1; }
  int size_of(int kind) const { return kind == 0 ? first_size : short_size; }

  // Sets the map of each kind to make(the size of its boxes).
  template <class Make>
  void make_maps(CUtensorMap (&maps)[kBoxKinds], Make make) const {
    for (int kind = 0; kind < kinds(); ++kind) maps[kind] = make(size_of(kind));
  }
};

// A filter's maps, by the kind of box along the sum and then along the outputs. make(channels, filters) gives one.
template <class Make>
void make_maps(CUtensorMap (&maps)[kBoxKinds][kBoxKinds], const BoxCut& channels, const BoxCut& filters, Make make) {
  for (int kind = 0; kind < channels.kinds(); ++kind)
    filters.make_maps(maps[kind], [&](int size) { return make(channels.size_of(kind), size); });
}

}  // namespace convprim::wgmma_shared
