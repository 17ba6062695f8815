// Backward-filter on wgmma. The rows of the product are the elements of a window, and its columns the filters.
//
// A block takes whole tiles. The wide tensor passes through a ring of stages as operand B, each of them 128 bytes'
// worth of the tile's pixels. Threads read operand A from the tile's patch. A *cell* is 16 bytes' worth of pixels, and
// lies in one row of the tile. The block's warpgroups have other elements of the window, and keep their sums to the
// end.
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_stem/patch.cuh"

namespace convprim::wgmma_stem {
namespace {

constexpr int kStageCells = kLineBytes / kVectorBytes;
constexpr int kBlockBytes = 64 * kLineBytes;  // of 64 filters, where lines are pixels

extern __shared__ __align__(16) uint8_t shared[];

DEVICE uint32_t swizzled(int line, int byte) { return line * kLineBytes + (byte ^ line % 8 * kVectorBytes); }

// Copies the block's stages in turn. What lies outside the tensor arrives as zeros.
template <class T, int kFilters, bool kPlanes>
class Copier {
 public:
  DEVICE Copier(const FilterArguments& arguments, int tile, int first_filter)
      : arguments_(arguments), first_filter_(first_filter), tile_(tile) {}

  DEVICE void copy_next(uint32_t slot) {
    if (tile_ < arguments_.geometry.tiles) {
      if constexpr (!kPlanes) {
        copy_pixels(slot);
      } else if (arguments_.copy_bytes == kVectorBytes) {
        copy_planes<kVectorBytes>(slot);
      } else {
        copy_planes<4>(slot);
      }
    }
    commit_copies();
    if (++stage_ < arguments_.tile_stages) return;
    stage_ = 0;
    tile_ += arguments_.shares;
  }

  // Rounds to TF32 what this thread has copied.
  DEVICE void round(uint8_t* slot) const {
    if (arguments_.copy_bytes == kVectorBytes) {
      for_each_line<kVectorBytes>([&](int line, int byte) {
        float4& own = *reinterpret_cast<float4*>(slot + swizzled(line, byte));
        own = {nudge_for_tf32(own.x), nudge_for_tf32(own.y), nudge_for_tf32(own.z), nudge_for_tf32(own.w)};
      });
    } else {
      for_each_line<4>([&](int line, int byte) {
        float& own = *reinterpret_cast<float*>(slot + swizzled(line, byte));
        own = nudge_for_tf32(own);
      });
    }
  }

 private:
  static constexpr int kPixels = kLineBytes / sizeof(T);

  template <int kBytes>
  DEVICE static int own_byte() {
    return int(threadIdx.x) * kBytes % kLineBytes;
  }

  template <int kBytes, class Visit>
  DEVICE static void for_each_line(const Visit& visit) {
    constexpr int kLanes = kLineBytes / kBytes;
#pragma unroll 4
    for (int line = int(threadIdx.x) / kLanes; line < (kPlanes ? kFilters : kPixels); line += int(blockDim.x) / kLanes)
      visit(line, own_byte<kBytes>());
  }

  template <int kBytes>
  DEVICE void copy_planes(uint32_t slot) const {
    const Geometry& geometry = arguments_.geometry;
    const Corner corner(geometry, tile_);
    const Pixel pixel(geometry, corner, stage_ * kPixels + own_byte<kBytes>() / int(sizeof(T)));
    const T* const from =
        static_cast<const T*>(arguments_.wide) +
        (corner.wide_offset(geometry) + pixel.offset(geometry) + first_filter_ * geometry.wide_channel);
    const int lines = pixel.exists ? geometry.filters - first_filter_ : 0;
    for_each_line<kBytes>([&](int line, int byte) {
      copy_async<kBytes>(slot + swizzled(line, byte), strided(from, line, geometry.wide_channel), line < lines);
    });
  }

  DEVICE void copy_pixels(uint32_t slot) const {
    const Geometry& geometry = arguments_.geometry;
    const Corner corner(geometry, tile_);
    const int filter = own_byte<kVectorBytes>() / int(sizeof(T)), left = geometry.filters - first_filter_ - filter;
    const T* const from =
        static_cast<const T*>(arguments_.wide) + (corner.wide_offset(geometry) + first_filter_ + filter);
    for_each_line<kVectorBytes>([&](int line, int byte) {
      const Pixel pixel(geometry, corner, stage_ * kPixels + line);
#pragma unroll
      for (int first = 0; first < kFilters; first += 64) {
        if (first + filter < kFilters)
          copy_async<kVectorBytes>(slot + first / 64 * kBlockBytes + swizzled(line, byte),
                                   from + pixel.offset(geometry) + first, pixel.exists && first < left);
      }
    });
  }

  const FilterArguments& arguments_;
  int first_filter_, tile_, stage_ = 0;
};

// Walks the cells of a tile. Past the last it starts again, where the wide tensor has only zeros for it.
template <class T>
class Cells {
 public:
  DEVICE explicit Cells(const Geometry& geometry) : geometry_(geometry) {}

  // The place of the cell's first window in the patch.
  DEVICE int next() {
    const int bytes = row_ * geometry_.row_bytes() + column_ * geometry_.column_bytes();
    column_ += kVectorBytes / sizeof(T);
    if (column_ == geometry_.tile_columns.value) {
      column_ = 0;
      row_ = row_ + 1 < geometry_.tile_rows ? row_ + 1 : 0;
    }
    return bytes;
  }

 private:
  const Geometry& geometry_;
  int row_ = 0, column_ = 0;
};

// `elements` has the addresses of this thread's elements in the first cell.
template <class T, bool kPlanes, int kParts, int kSums>
DEVICE void multiply(float (&sums)[kParts][kSums], const uint8_t* const (&elements)[kParts][2], Cells<T>& cells,
                     uint32_t slot) {
  constexpr int kSteps = kParts == 1 ? 4 : 2;  // for which the registers hold operands
  constexpr int kStepBytes = kPlanes ? 2 * kVectorBytes : 16 * kLineBytes;
  const uint64_t wide = shared_operand(slot, 8 * kLineBytes, kPlanes ? 0 : kBlockBytes);
#pragma unroll
  for (int first = 0; first < kStageCells / 2; first += kSteps) {
    uint32_t a[kSteps][kParts][4];
#pragma unroll
    for (int cell = 0; cell < 2 * kSteps; ++cell) {
      const int bytes = cells.next();
#pragma unroll
      for (int i = 0; i < 2 * kParts; ++i)
        a[cell / 2][i / 2][cell % 2 * 2 + i % 2] = *reinterpret_cast<const uint32_t*>(elements[i / 2][i % 2] + bytes);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kParts; ++i)
      wgmma<T, !kPlanes>(sums[i % kParts], a[i / kParts][i % kParts], wide + (first + i / kParts) * kStepBytes / 16,
                         true);
    wgmma_commit();
    wgmma_wait<0>();
    pin_sums(sums);
  }
}

template <int kParts, int kSums>
DEVICE void write_sums(const FilterArguments& arguments, const float (&sums)[kParts][kSums], int share,
                       int first_element, int first_filter) {
  const Geometry& geometry = arguments.geometry;
  const int window = geometry.window_rows() * geometry.window_run(), filter = first_filter + int(threadIdx.x % 4) * 2;
  float* const own = arguments.sums + (int64_t(share) * geometry.filters + filter) * window;
#pragma unroll
  for (int i = 0; i < 2 * kParts; ++i) {
    const int element = first_element + i / 2 * kWgmmaRows + i % 2 * 8;
    int tap = element;
    const int channel = geometry.channels.peel(tap);
    const int place = arguments.is_mirrored ? window - (tap + 1) * geometry.channels.value + channel : element;
#pragma unroll
    for (int j = 0; j < kSums / 2; ++j) {
      const int further = j / 2 * 8 + j % 2;
      if (element < window && filter + further < geometry.filters)
        own[further * window + place] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    }
  }
}

template <class T, int kParts, int kFilters, bool kPlanes>
__global__ void __launch_bounds__(GradientTile{kParts, kFilters}.most_groups() * kGroupThreads, 1)
    filter_kernel(const __grid_constant__ FilterArguments arguments) {
  const Geometry& geometry = arguments.geometry;
  const uint32_t ring = round_up(shared_address(shared), kSwizzleAlignment);
  uint8_t* const slots = shared + (ring - shared_address(shared));
  uint8_t* const patch = slots + kStages * arguments.stage_bytes;
  const int warp = warp_index(), lane = int(threadIdx.x % 32);
  int share = int(blockIdx.x);
  const int first_part = (arguments.window_slices.peel(share) * arguments.groups + warp / 4) * kParts;
  const int first_filter = arguments.filter_slices.peel(share) * kFilters;
  const int first_element = first_part * kWgmmaRows + warp % 4 * 16 + lane / 4, run = geometry.window_run();
  const uint8_t* elements[kParts][2];
#pragma unroll
  for (int i = 0; i < 2 * kParts; ++i) {
    const int element = min(first_element + i / 2 * kWgmmaRows + i % 2 * 8, geometry.window_rows() * run - 1);
    elements[i / 2][i % 2] = patch + geometry.bytes_to(element / run, element % run) +
                             lane % 4 * (4 / int(sizeof(T))) * geometry.column_bytes();
  }
  follow_previous_kernel();

  Copier<T, kFilters, kPlanes> copier(arguments, share, first_filter);
#pragma unroll 1
  for (int slot = 0; slot < kStages - 1; ++slot) copier.copy_next(ring + slot * arguments.stage_bytes);
  float sums[kParts][kFilters / 2] = {};
  int slot = 0;
#pragma unroll 1
  for (int tile = share; tile < geometry.tiles; tile += arguments.shares) {
    __syncthreads();
    load_patch<T, 4>(geometry, arguments.narrow, Corner(geometry, tile), patch, int(threadIdx.x), int(blockDim.x));
    Cells<T> cells(geometry);
#pragma unroll 1
    for (int stage = 0; stage < arguments.tile_stages; ++stage, slot = (slot + 1) % kStages) {
      wait_for_copies<kStages - 2>();
      if constexpr (std::is_same_v<T, float>) copier.round(slots + slot * arguments.stage_bytes);
      async_proxy_fence();
      __syncthreads();
      copier.copy_next(ring + (slot + kStages - 1) % kStages * arguments.stage_bytes);
      multiply<T, kPlanes>(sums, elements, cells, ring + slot * arguments.stage_bytes);
    }
  }
  write_sums(arguments, sums, share, first_element, first_filter);
}

}  // namespace

void launch_filter(Context& context, DataType type, const FilterArguments& arguments) {
  const Grid grid = overlapping(arguments.window_slices.value * arguments.filter_slices.value * arguments.shares,
                                arguments.groups * kGroupThreads, arguments.shared_bytes());
  with_operand(type, [&](auto zero) {
    with_index<std::size(kGradientTiles)>(arguments.variant, [&](auto index) {
      using T = decltype(zero);
      constexpr GradientTile kTile = kGradientTiles[index];
      // TF32 has no operand whose lines are pixels.
      launch(context,
             arguments.has_planes ? filter_kernel<T, kTile.parts, kTile.filters, true>
                                  : filter_kernel<T, kTile.parts, kTile.filters, sizeof(T) == 4>,
             grid, arguments);
    });
  });
}

}  // namespace convprim::wgmma_stem
