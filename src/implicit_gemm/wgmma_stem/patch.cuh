// Loads the narrow tensor under a tile, whatever its strides. It is small beside the wide one, so elements go one by
// one.
#pragma once
#include "gpu/sm80/mma.cuh"
#include "gpu/strided.cuh"
#include "implicit_gemm/wgmma_stem/kernels.h"

namespace convprim::wgmma_stem {

// A tile's first pixel.
struct Corner {
  int image, plane, top, left;

  DEVICE Corner(const Geometry& geometry, int tile) : image(tile) {
    left = geometry.across.peel(image) * geometry.tile_columns.value;
    top = geometry.down.peel(image) * geometry.tile_rows;
    plane = geometry.planes.peel(image);
  }

  DEVICE int wide_offset(const Geometry& geometry) const {
    return image * geometry.wide_image + plane * geometry.depth.wide_stride + top * geometry.rows.wide_stride +
           left * geometry.columns.wide_stride;
  }
};

// A pixel of a tile, from its number along the rows.
struct Pixel {
  int row, column;
  bool exists;

  DEVICE Pixel(const Geometry& geometry, const Corner& corner, int number) : row(number) {
    column = geometry.tile_columns.peel(row);
    exists =
        row < min(geometry.tile_rows, geometry.rows.wide - corner.top) && column < geometry.columns.wide - corner.left;
  }

  // From the corner's. It means nothing unless the pixel exists.
  DEVICE int offset(const Geometry& geometry) const {
    return int(unsigned(row) * geometry.rows.wide_stride + unsigned(column) * geometry.columns.wide_stride);
  }
};

// Each of the threads has loads from kRows rows at four places of the run in flight. Floats are rounded to TF32.
template <class T, int kRows>
DEVICE void load_patch(const Geometry& geometry, const void* narrow, const Corner& corner, uint8_t* patch, int thread,
                       int threads) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  constexpr int kPlaces = 4;
  const WindowAxis &depth = geometry.depth, &rows = geometry.rows, &columns = geometry.columns;
  const int top = corner.top * rows.stride - rows.pad, left = corner.left * columns.stride - columns.pad;
#pragma unroll 1
  for (int first = thread; first < geometry.patch_run; first += kPlaces * threads) {
    const Bits* places[kPlaces];
    bool inside[kPlaces];
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      int column = first + i * threads;
      const int channel = geometry.channels.peel(column);
      inside[i] = first + i * threads < geometry.patch_run && unsigned(left + column) < unsigned(columns.narrow);
      places[i] =
          static_cast<const Bits*>(narrow) + (corner.image * geometry.narrow_image + channel * geometry.narrow_channel +
                                              unsigned(left + column) * columns.narrow_stride);
    }
#pragma unroll 1
    for (int tap = 0; tap < depth.taps; ++tap) {
      const unsigned plane = corner.plane * depth.stride - depth.pad + tap;
      const unsigned height = plane < unsigned(depth.narrow) ? rows.narrow : 0;
#pragma unroll 1
      for (int line = 0; line < geometry.patch_rows; line += kRows) {
        const int count = geometry.patch_rows - line;
        uint32_t values[kRows][kPlaces] = {};
#pragma unroll
        for (int j = 0; j < kRows; ++j) {
          const unsigned row = top + line + j, offset = plane * depth.narrow_stride + row * rows.narrow_stride;
          if (j >= count) break;
          if (row >= height) continue;
#pragma unroll
          for (int i = 0; i < kPlaces; ++i)
            if (inside[i]) values[j][i] = *strided(places[i], 1, offset);
        }
        // Stores each value from the place `least` on, so many bytes from its own word.
        auto store = [&](int least, int bytes) {
#pragma unroll
          for (int j = 0; j < kRows; ++j) {
            if (j >= count) break;
            uint8_t* const to = patch + ((tap * geometry.patch_rows + line + j) * geometry.patch_pitch + bytes);
#pragma unroll
            for (int i = 0; i < kPlaces; ++i) {
              const int place = first + i * threads;
              const uint32_t value =
                  sizeof(T) == 2 ? values[j][i] : __float_as_uint(nudge_for_tf32(__uint_as_float(values[j][i])));
              if (place >= least && place < geometry.patch_run)
                *reinterpret_cast<Bits*>(to + place * geometry.element_step) = Bits(value);
            }
          }
        };
        store(0, 0);
        if (sizeof(T) == 2 && geometry.partner > 0) store(geometry.partner, 2 - 4 * geometry.partner);
      }
    }
  }
}

}  // namespace convprim::wgmma_stem
