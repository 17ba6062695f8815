// The producers' loads of pixels: by TMA from channels-last tensors, by cp.async from channels-first ones.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm90/tma.cuh"
#include "implicit_gemm/wgmma_shared/boxes.h"
#include "implicit_gemm/wgmma_shared/transfers.h"

namespace convprim::wgmma_shared {

// All but the first map, which a kernel prefetches as it starts, before it has read any parameter.
DEVICE void prefetch_last_map(const CUtensorMap (&maps)[kBoxKinds], const BoxCut& cut) {
  if (cut.kinds() > 1) prefetch_map(maps[1]);
}
DEVICE void prefetch_last_maps(const CUtensorMap (&maps)[kBoxKinds][kBoxKinds], const BoxCut& channels,
                               const BoxCut& filters) {
  prefetch_last_map(maps[0], filters);
  if (channels.kinds() == 1) return;
  prefetch_map(maps[1][0]);
  prefetch_last_map(maps[1], filters);
}

// Calls body(rank) with a constant.
template <class Body>
DEVICE void with_im2col_rank(int rank, Body body) {
  if (rank == 4) return body(std::integral_constant<int, 4>());
  rank == 3 ? body(std::integral_constant<int, 3>()) : body(std::integral_constant<int, 5>());
}

// `start` is the first position of the traversal, and d, h and w are the tap's offsets.
template <class To>
DEVICE void load_im2col(uint32_t to, const CUtensorMap& map, int rank, uint32_t barrier, int channel,
                        const Pixel& start, int d, int h, int w, To receivers) {
  with_im2col_rank(rank, [&](auto known) {
    if constexpr (known == 3) tma_load_im2col(to, map, barrier, {channel, start.at[2], start.n}, receivers, w);
    if constexpr (known == 4)
      tma_load_im2col(to, map, barrier, {channel, start.at[2], start.at[1], start.n}, receivers, w, h);
    if constexpr (known == 5)
      tma_load_im2col(to, map, barrier, {channel, start.at[2], start.at[1], start.at[0], start.n}, receivers, w, h, d);
  });
}

// A warp fills `rows` swizzled rows, a multiple of 32: row i gets 64 columns of a tile from channel first_channel + i.
// Pixels outside the tensor, and channels from end_channel on, become zeros.
template <int kVector>
DEVICE void load_plane_rows(uint32_t to, const Planes& planes, const PixelTiles& tiles, int tile, int first_column,
                            int first_channel, int end_channel, int rows) {
  constexpr int kRowLanes = kBlock / kVector, kPassRows = 32 / kRowLanes, kBatchRows = 32;
  const int lane = int(threadIdx.x % 32), column = lane % kRowLanes * kVector, row = lane / kRowLanes;
  const Pixel pixel = tiles.pixel(tile, first_column + column);
  const bool inside = planes.tensor.contains(pixel) && first_column + column < tiles.pixels;
  const int64_t stride = planes.tensor.strides[kC];
  const uint16_t* from = planes.data + planes.tensor.offset(pixel) + (first_channel + row) * stride;
  int channels = inside ? end_channel - first_channel - row : 0;
  to += row * kRowBytes + (2 * column ^ row * 16);
#pragma unroll 1
  for (; rows > 0; rows -= kBatchRows, channels -= kBatchRows, to += kBatchRows * kRowBytes)
#pragma unroll
    for (int i = 0; i < kBatchRows; i += kPassRows, from += kPassRows * stride)
      copy_async<2 * kVector>((to ^ i % 8 * 16) + i * kRowBytes, from, i < channels);
}

DEVICE void load_planes(uint32_t to, const Planes& planes, const PixelTiles& tiles, int tile, int first_column,
                        int first_channel, int end_channel, int rows) {
  if (planes.vector == 8) {
    load_plane_rows<8>(to, planes, tiles, tile, first_column, first_channel, end_channel, rows);
  } else {
    load_plane_rows<4>(to, planes, tiles, tile, first_column, first_channel, end_channel, rows);
  }
}

}  // namespace convprim::wgmma_shared
