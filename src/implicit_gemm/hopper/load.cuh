// The producers' loads of pixels: by the copy engine from channels-last tensors, by cp.async from channels-first ones.
#pragma once
#include "gpu/ampere/async_copy.cuh"
#include "gpu/hopper/tma.cuh"
#include "implicit_gemm/hopper/transfers.h"

namespace convprim::hopper {

// `start` is the first position of the traversal, and d, h and w are the tap's offsets.
DEVICE void load_im2col(uint32_t to, const CUtensorMap& map, int rank, uint32_t barrier, int channel,
                        const Pixel& start, int d, int h, int w) {
  if (rank == 4) {
    tma_load_im2col(to, map, barrier, {channel, start.at[2], start.at[1], start.n}, w, h);
  } else if (rank == 3) {
    tma_load_im2col(to, map, barrier, {channel, start.at[2], start.n}, w);
  } else {
    tma_load_im2col(to, map, barrier, {channel, start.at[2], start.at[1], start.at[0], start.n}, w, h, d);
  }
}

// kThreads threads, of which this is number `thread`, fill `rows` swizzled rows: row i gets 64 columns of a tile from
// channel first_channel + i. Pixels outside the tensor, and channels from end_channel on, become zeros.
template <int kThreads, int kVector>
DEVICE void load_plane_rows(uint32_t to, const Planes& planes, const PixelTiles& tiles, int tile, int first_column,
                            int first_channel, int end_channel, int rows, int thread) {
  constexpr int kRowThreads = kBlock / kVector, kPassRows = kThreads / kRowThreads;
  const int column = thread % kRowThreads * kVector;
  const Pixel pixel = tiles.pixel(tile, first_column + column);
  const bool inside = planes.tensor.contains(pixel) && first_column + column < tiles.pixels;
  const int channels = inside ? end_channel - first_channel : 0, stride = planes.tensor.strides[kC];
  int row = thread / kRowThreads;
  const uint16_t* from = planes.data + planes.tensor.offset(pixel) + int64_t(first_channel + row) * stride;
#pragma unroll 4
  for (; row < rows; row += kPassRows, from += int64_t(kPassRows) * stride)
    copy_async<2 * kVector>(to + row * kRowBytes + (2 * column ^ row % 8 * 16), from, row < channels);
}

template <int kThreads, class... Arguments>
DEVICE void load_planes(uint32_t to, const Planes& planes, const Arguments&... arguments) {
  if (planes.vector == 8) {
    load_plane_rows<kThreads, 8>(to, planes, arguments...);
  } else {
    load_plane_rows<kThreads, 4>(to, planes, arguments...);
  }
}

}  // namespace convprim::hopper
