// Backward-filter on wgmma. The rows of the product are the elements of a window, and its columns the filters.
//
// A block takes whole tiles. The wide tensor passes through a ring of stages as operand B, each of them 128 bytes'
// worth of the tile's pixels. Threads read operand A from the tile's patch. A *cell* is 16 bytes' worth of pixels, and
// lies in one row of the tile. The block's warpgroups have other elements of the window, and keep their sums to the
// end.
#include <array>

#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm90/barriers.cuh"
#include "gpu/sm90/wgmma.cuh"
#include "implicit_gemm/wgmma_stem/patch.cuh"
#include "transform/pack.cuh"

namespace convprim::wgmma_stem {
namespace {

constexpr int kBlockBytes = 64 * kLineBytes;  // of 64 filters, where lines are pixels

extern __shared__ __align__(16) uint8_t shared[];

DEVICE uint32_t swizzled(int line, int byte) { return line * kLineBytes + (byte ^ line % 8 * kVectorBytes); }

// Copies the block's stages in turn. What lies outside the tensor arrives as zeros. The warpgroups take turns too.
template <class T, int kFilters, bool kPlanes>
class Copier {
 public:
  DEVICE Copier(const FilterArguments& arguments, int tile, int first_filter, int group)
      : arguments_(arguments),
        corner_(arguments.geometry, tile),
        first_filter_(first_filter),
        tile_(tile),
        turn_(group) {}

  DEVICE void copy_next(uint32_t slot) {
    const bool copies = turn_ == 0 && tile_ < arguments_.geometry.tiles;
    copied_ = copied_ >> 1 | uint32_t(copies) << (kStages - 2);
    turn_ = (turn_ == 0 ? arguments_.groups : turn_) - 1;
    if (copies) {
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
    corner_ = Corner(arguments_.geometry, tile_);
  }

  // Rounds to TF32 what this thread has copied of the oldest stage.
  DEVICE void round(uint8_t* slot) const {
    if ((copied_ & 1) == 0) return;
    arguments_.copy_bytes == kVectorBytes ? round_lines<kVectorBytes>(slot) : round_lines<4>(slot);
  }

 private:
  static constexpr int kPixels = kLineBytes / sizeof(T);

  // A thread has the same bytes of every kStep-th line.
  template <int kBytes>
  struct Share {
    static constexpr int kLanes = kLineBytes / kBytes, kStep = kGroupThreads / kLanes;
    static constexpr int kCount = (kPlanes ? kFilters : kPixels) / kStep;
    int line = int(threadIdx.x % kGroupThreads / kLanes), byte = int(threadIdx.x % kLanes * kBytes);

    DEVICE uint32_t place(int i) const { return swizzled(line + i * kStep % 8, byte) + i * kStep / 8 * 8 * kLineBytes; }
  };

  template <int kBytes>
  DEVICE static void round_lines(uint8_t* slot) {
    using Pack = gpu::Pack<float, kBytes / 4>;
    const Share<kBytes> share;
#pragma unroll
    for (int i = 0; i < Share<kBytes>::kCount; ++i) {
      auto* const own = reinterpret_cast<float*>(slot + share.place(i));
      Pack pack = Pack::load(own);
#pragma unroll
      for (float& value : pack.lanes) value = nudge_for_tf32(value);
      pack.store(own);
    }
  }

  template <int kBytes>
  DEVICE void copy_planes(uint32_t slot) const {
    const Geometry& geometry = arguments_.geometry;
    const Share<kBytes> share;
    const Pixel pixel(geometry, corner_, stage_ * kPixels + share.byte / int(sizeof(T)));
    const int filter = first_filter_ + share.line, lines = pixel.exists ? geometry.filters - filter : 0;
    const T* const from =
        strided(static_cast<const T*>(arguments_.wide), 1,
                corner_.wide_offset(geometry) + pixel.offset(geometry) + filter * geometry.wide_channel);
#pragma unroll
    for (int i = 0; i < share.kCount; ++i)
      copy_async<kBytes>(slot + share.place(i), strided(from, i * share.kStep, geometry.wide_channel),
                         i * share.kStep < lines);
  }

  DEVICE void copy_pixels(uint32_t slot) const {
    const Geometry& geometry = arguments_.geometry;
    const Share<kVectorBytes> share;
    const int filter = share.byte / int(sizeof(T)), left = geometry.filters - first_filter_ - filter;
    const T* const from =
        strided(static_cast<const T*>(arguments_.wide), 1, corner_.wide_offset(geometry) + first_filter_ + filter);
#pragma unroll
    for (int i = 0; i < share.kCount; ++i) {
      const Pixel pixel(geometry, corner_, stage_ * kPixels + share.line + i * share.kStep);
#pragma unroll
      for (int first = 0; first < kFilters; first += 64) {
        if (first + filter < kFilters)
          copy_async<kVectorBytes>(slot + first / 64 * kBlockBytes + share.place(i),
                                   strided(from, 1, pixel.offset(geometry)) + first, pixel.exists && first < left);
      }
    }
  }

  const FilterArguments& arguments_;
  Corner corner_;
  int first_filter_, tile_, stage_ = 0;
  int turn_;             // the stages until this warpgroup's next
  uint32_t copied_ = 0;  // a bit for each stage in flight, from the oldest
};

// Past the tile's last cell they start again, where the wide tensor has only zeros for them.
template <class T>
DEVICE void fill_cells(const FilterArguments& arguments, int* cells) {
  const Geometry& geometry = arguments.geometry;
#pragma unroll 1
  for (int cell = int(threadIdx.x); cell < arguments.tile_stages * kStageCells; cell += int(blockDim.x)) {
    int row = cell * gpu::kPackLanes<T>;
    const int column = geometry.tile_columns.peel(row);
    cells[cell] = row % geometry.tile_rows * geometry.row_bytes() + column * geometry.column_bytes();
  }
}

struct alignas(kVectorBytes) CellPlaces {
  int lanes[kStageCells];
};

// `elements` has the addresses of this thread's elements in the first cell.
template <class T, bool kPlanes, int kParts, int kSums>
DEVICE void multiply(float (&sums)[kParts][kSums], const uint8_t* const (&elements)[kParts][2], const int* cells,
                     uint32_t slot) {
  constexpr int kSteps = kParts == 1 ? 4 : 2;  // for which the registers hold operands
  constexpr int kStepBytes = kPlanes ? 2 * kVectorBytes : 16 * kLineBytes;
  const auto places = *reinterpret_cast<const CellPlaces*>(cells);
  const uint64_t wide = shared_operand(slot, 8 * kLineBytes, kPlanes ? 0 : kBlockBytes);
#pragma unroll
  for (int first = 0; first < kStageCells / 2; first += kSteps) {
    uint32_t a[kSteps][kParts][4];
#pragma unroll
    for (int cell = 0; cell < 2 * kSteps; ++cell) {
      const int bytes = places.lanes[2 * first + cell];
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
  auto* const cells = reinterpret_cast<int*>(slots + kStages * arguments.stage_bytes);
  const uint8_t* const patch = slots + arguments.patch_start() + geometry.patch_lead();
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
  fill_cells<T>(arguments, cells);
  follow_previous_kernel();

  Copier<T, kFilters, kPlanes> copier(arguments, share, first_filter, warp / 4);
#pragma unroll 1
  for (int slot = 0; slot < kStages - 1; ++slot) copier.copy_next(ring + slot * arguments.stage_bytes);
  float sums[kParts][kFilters / 2] = {};
  int slot = 0;
#pragma unroll 1
  for (int tile = share; tile < geometry.tiles; tile += arguments.shares) {
    __syncthreads();
    load_patch<T, 4>(geometry, arguments.narrow, Corner(geometry, tile), shared_address(patch), int(threadIdx.x),
                     int(blockDim.x));

#pragma unroll 1
    for (int stage = 0; stage < arguments.tile_stages; ++stage, slot = (slot + 1) % kStages) {
      wait_for_copies<kStages - 2>();
      if constexpr (std::is_same_v<T, float>) copier.round(slots + slot * arguments.stage_bytes);
      async_proxy_fence();
      __syncthreads();
      copier.copy_next(ring + (slot + kStages - 1) % kStages * arguments.stage_bytes);
      multiply<T, kPlanes>(sums, elements, cells + stage * kStageCells, ring + slot * arguments.stage_bytes);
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
