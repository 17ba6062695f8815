// What the kernels for small groups share: a team's copies of a tile, and a warp's way through its patch.
#pragma once
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/bundled/kernels.h"
#include "parts/load.cuh"

namespace convprim::bundled {

// The first pixel of a team's tile. The last teams may be past the last image.
struct Corner {
  int image, top, left;

  DEVICE Corner(const Arguments& arguments, int rows, int round, int team) : image(round * arguments.teams + team) {
    auto start = [&](int tile, int pixels) {
      const int phase = arguments.dilation.peel(tile);
      return tile * pixels * arguments.dilation.value + phase;
    };
    left = start(arguments.across.peel(image), kColumns);
    top = start(arguments.down.peel(image), rows);
  }
};

// A team's part of a stage has the patch, and in backward-filter then the tile of dy.
template <int kStride, bool kReduces>
struct Loader {
  const Arguments& arguments;
  uint32_t ring;
  int first_channel, team;

  DEVICE uint32_t patch(int stage) const {
    return ring + stage + team * (patch_of(kStride).bytes() + (kReduces ? tile_of(kStride).bytes() : 0));
  }
  DEVICE uint32_t tile(int stage) const { return patch(stage) + patch_of(kStride).bytes(); }
  DEVICE Corner corner(int round) const { return {arguments, tile_of(kStride).rows, round, team}; }

  DEVICE void copy(int round, int stage) const {
    const auto [image, top, left] = corner(round);
    if (image >= int(arguments.tiled.dims[kN])) return;
    copy_square(patch_of(kStride), patch(stage), arguments.patched, arguments.patched_data, image,
                top * kStride - arguments.top_pad, left * kStride - arguments.left_pad);
    if (kReduces) copy_square(tile_of(kStride), tile(stage), arguments.tiled, arguments.dy, image, top, left);
  }
  DEVICE void transform(int /*round*/, int /*stage*/) const {}

 private:
  // A pass takes whole rows if it can, so that a thread stays in its column. Wider rows take one pass each, and a last
  // pass runs down the column that they leave.
  DEVICE void copy_square(const Square& square, uint32_t to, const Tensor& tensor, const uint16_t* data, int image,
                          int top, int left) const {
    constexpr int kPassPixels = kTeamThreads / kOctets;
    const unsigned pixel = threadIdx.x % kTeamThreads / kOctets, octet = threadIdx.x % kOctets;
    const int channel = first_channel + int(octet) * kOctet;
    if (channel >= int(tensor.dims[kC])) return;
    auto copy_pixel = [&](unsigned row, unsigned column) {
      const unsigned y = top + row * arguments.dilation.value, x = left + column * arguments.dilation.value;
      const uint32_t offset = image * uint32_t(tensor.strides[kN]) + channel + x * uint32_t(tensor.strides[kW]) +
                              y * uint32_t(tensor.strides[kH]);
      copy_async<kVectorBytes>(to + square.byte(row, column) + octet * kVectorBytes, data + offset,
                               y < unsigned(tensor.dims[kH]) && x < unsigned(tensor.dims[kW]));
    };
    const int width = square.columns < kPassPixels ? square.columns & -kColumns : kPassPixels;
#pragma unroll
    for (int row = 0; row < square.rows; row += kPassPixels / width) copy_pixel(row + pixel / width, pixel % width);
#pragma unroll
    for (int column = width; column < square.columns; ++column)
      if (pixel < unsigned(square.rows)) copy_pixel(pixel, column);
  }
};

// The 16 pixels of a product are a row of the tile's upper half, and the same row of its lower half. This calls
// multiply(matrices, row, tap, slice) for all that a warp's slices of the patch take part in, and loads each once.
template <int kStride, int kSlices, bool kTransposed, class Multiply>
DEVICE void walk_patch(uint32_t patch, Multiply multiply) {
  constexpr Square kPatch = patch_of(kStride);
  constexpr int kHalf = tile_of(kStride).rows / 2;
  const unsigned lane = threadIdx.x % 32, own_slice = kSlices == 1 ? threadIdx.x % kTeamThreads / 32 : 0;
  patch += kPatch.byte(lane / 8 % 2 * kHalf * kStride, lane % 8 * kStride) + (2 * own_slice + lane / 16) * kVectorBytes;
#pragma unroll
  for (int i = 0; i < kSlices * kSide; ++i)
#pragma unroll
    for (int patch_row = 0; patch_row < (kHalf - 1) * kStride + kSide; ++patch_row) {
      const int slice = i / kSide, column = i % kSide;
      uint32_t matrices[4];
      load_matrices<kTransposed>(matrices, patch + kPatch.byte(patch_row, column) + slice * kSlice * 2);
#pragma unroll
      for (int row = 0; row < kHalf; ++row)
        if (const int tap_row = patch_row - row * kStride; tap_row >= 0 && tap_row < kSide)
          multiply(matrices, row, tap_row * kSide + column, slice);
    }
}

// Calls function(T{}, stride, slices), the last two as std::integral_constant.
template <class Function>
void with_form(const Arguments& arguments, Function function) {
  with_index<3, 1>(arguments.stride, [&](auto stride) {
    with_index<3, 1>(arguments.slices(), [&](auto slices) {
      arguments.tiled.type == DataType::kHalf ? function(Half{}, stride, slices) : function(Bfloat16{}, stride, slices);
    });
  });
}

inline Grid grid_of(const Arguments& arguments, bool reduces) {
  return overlapping(dim3(arguments.walk.blocks()), arguments.teams * kTeamThreads, arguments.shared_bytes(reduces));
}

}  // namespace convprim::bundled
