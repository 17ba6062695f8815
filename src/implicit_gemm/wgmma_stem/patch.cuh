// Loads the narrow tensor under a tile: by vectors where its rows allow that, and else element by element.
#pragma once
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "gpu/strided.cuh"
#include "implicit_gemm/wgmma_stem/kernels.h"

namespace convprim::wgmma_stem {

// A tile's first pixel.
struct Corner {
  int image, plane, top, left;

  DEVICE Corner(const Geometry& geometry, int tile) : image(tile) {
    left =
        geometry.first_column + geometry.across.peel(image) * (geometry.tile_columns.value - geometry.shared_columns);
    top = geometry.first_row + geometry.down.peel(image) * (geometry.tile_rows - geometry.shared_rows);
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

// A Source says what the narrow tensor and the filter hold. This one has the operands themselves.
template <class T>
struct AsTheyAre {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

  DEVICE uint32_t operand(uint32_t bits) const { return bits; }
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
template <class T, int kRows, class Source = AsTheyAre<T>>
DEVICE void load_patch(const Geometry& geometry, const void* narrow, const Corner& corner, uint32_t patch, int thread,
                       int threads, const Source& source = {}) {
  using Bits = typename Source::Bits;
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
              if (exists[i])
                store_element<T>(to[i] + (starts[j] + bytes), source.operand(values[j][i]) & masks[i] & row_masks[j]);
        };
        store(0);
        // The run's first elements land in the words before it, whose second halves nothing needs.
        if (sizeof(T) == 2 && geometry.partner > 0) store(2 - 4 * geometry.partner);
      }
    }
  }
}

// The same for a warpgroup, with Geometry::copies_vectors. It returns the bytes from the patch's start to the word in
// which the tile's first window begins.
template <class Source>
DEVICE int copy_patch(const Geometry& geometry, const void* narrow, const Corner& corner, uint32_t patch, int thread,
                      const Source& source) {
  using Bits = typename Source::Bits;
  constexpr int kLanes = kVectorBytes / 2, kBatch = sizeof(Bits) == 1 ? 8 : 2;
  const WindowAxis &depth = geometry.depth, &rows = geometry.rows, &columns = geometry.columns;
  const int top = corner.top * rows.stride - rows.pad, row_length = columns.narrow * geometry.channels.value;
  const int start = (corner.left * columns.stride - columns.pad) * geometry.channels.value - geometry.skew;
  const int first = start & -kLanes, vectors = geometry.patch_rows * geometry.row_vectors.value;
#pragma unroll 1
  for (int tap = 0; tap < depth.taps; ++tap, patch += vectors * kVectorBytes) {
    const int plane = corner.plane * depth.stride - depth.pad + tap;
    const unsigned height = unsigned(plane) < unsigned(depth.narrow) ? rows.narrow : 0;
    const unsigned origin = corner.image * geometry.narrow_image + plane * unsigned(depth.narrow_stride);
#pragma unroll 1
    for (int batch = thread; batch < vectors; batch += kBatch * kGroupThreads) {
      [[maybe_unused]] uint2 bytes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = batch + i * kGroupThreads;
        int line = index;
        const unsigned place = first + geometry.row_vectors.peel(line) * kLanes, row = top + line;
        const Bits* const from = static_cast<const Bits*>(narrow) + (origin + row * rows.narrow_stride + place);
        const bool exists = row < height && place < unsigned(row_length);
        if constexpr (sizeof(Bits) == 1) {
          bytes[i] = exists && index < vectors ? *reinterpret_cast<const uint2*>(from) : source.zeros();
        } else if (index < vectors) {
          copy_async<kVectorBytes>(patch + index * kVectorBytes, from, exists);
        }
      }
      if constexpr (sizeof(Bits) == 1) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          if (const int index = batch + i * kGroupThreads; index < vectors)
            *in_shared<uint4>(patch + index * kVectorBytes) = source.operands(bytes[i]);
      }
    }
  }
  commit_copies();
  wait_for_copies<0>();
  return 2 * (start - first);
}

}  // namespace convprim::wgmma_stem
