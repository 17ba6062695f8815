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

template <class T>
DEVICE void store_element(uint32_t to, uint32_t value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "r"(value) : "memory");
  } else {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(nudge_for_tf32(__uint_as_float(value))) : "memory");
  }
}

// Each of the threads has loads from kRows rows at four places of the run in flight. Floats are rounded to TF32.
//
// Few warps share a scheduler, so a branch or a test for each element would cost more than the rest. Padding is loaded
// from the nearest element instead, and masked. Past the patch's last row a thread does that row again.
template <class T, int kRows>
DEVICE void load_patch(const Geometry& geometry, const void* narrow, const Corner& corner, uint32_t patch, int thread,
                       int threads) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  constexpr int kPlaces = 4;
  const WindowAxis &depth = geometry.depth, &rows = geometry.rows, &columns = geometry.columns;
  const int top = corner.top * rows.stride - rows.pad, left = corner.left * columns.stride - columns.pad;
  auto nearest = [](int position, const WindowAxis& axis) { return max(min(position, axis.narrow - 1), 0); };
#pragma unroll 1
  for (int first = 0; first < geometry.patch_run; first += kPlaces * threads) {
    const Bits* from[kPlaces];
    uint32_t to[kPlaces], masks[kPlaces];
    bool exists[kPlaces];
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      int column = first + i * threads + thread;
      exists[i] = column < geometry.patch_run;
      to[i] = patch + column * geometry.element_step;
      const int channel = geometry.channels.peel(column), real = nearest(left + column, columns);
      masks[i] = real == left + column ? ~0U : 0;
      from[i] = strided(
          static_cast<const Bits*>(narrow), 1,
          corner.image * geometry.narrow_image + channel * geometry.narrow_channel + real * columns.narrow_stride);
    }
#pragma unroll 1
    for (int tap = 0; tap < depth.taps; ++tap) {
      const int plane = corner.plane * depth.stride - depth.pad + tap, real_plane = nearest(plane, depth);
#pragma unroll 1
      for (int first_line = 0; first_line < geometry.patch_rows; first_line += kRows) {
        uint32_t values[kRows][kPlaces], row_masks[kRows], starts[kRows];
#pragma unroll
        for (int j = 0; j < kRows; ++j) {
          const int line = min(first_line + j, geometry.patch_rows - 1), real = nearest(top + line, rows);
          row_masks[j] = real == top + line && real_plane == plane ? ~0U : 0;
          starts[j] = (tap * geometry.patch_rows + line) * geometry.patch_pitch;
#pragma unroll
          for (int i = 0; i < kPlaces; ++i)
            values[j][i] = *strided(from[i], 1, real_plane * depth.narrow_stride + real * rows.narrow_stride);
        }
        auto store = [&](int bytes) {
#pragma unroll
          for (int j = 0; j < kRows; ++j)
#pragma unroll
            for (int i = 0; i < kPlaces; ++i)
              if (exists[i]) store_element<T>(to[i] + (starts[j] + bytes), values[j][i] & masks[i] & row_masks[j]);
        };
        store(0);
        // The run's first elements land in the words before it, whose second halves nothing needs.
        if (sizeof(T) == 2 && geometry.partner > 0) store(2 - 4 * geometry.partner);
      }
    }
  }
}

}  // namespace convprim::wgmma_stem
