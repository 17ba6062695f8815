// Backward-filter from two patches in shared memory, on mma.sync.
//
// A block owns a slab of the filter and keeps its sums in registers while it walks over its tiles of pixels. For each
// tile it loads the window tensor's patch and the plain tensor's pixels, both as units of channels. The reduction runs
// over pixels, so fragments are read transposed. At the end each team adds up its warps' sums and writes one partial
// filter, and a second kernel adds those in a fixed order.
#include "gpu/overlap.cuh"
#include "implicit_gemm/thin/formats.cuh"
#include "implicit_gemm/thin/kernels.h"
#include "implicit_gemm/thin/load.cuh"
#include "runtime/launch.h"

namespace convprim::thin {
namespace {

constexpr int kMaxThreads = 512;  // which leaves each 128 registers

// Where a warp's strips begin.
struct Share {
  int bundle, window_element, plain_channel;  // the last two count within the bundle
};

using Sums = float[kMaxWarpTiles][kMaxWarpTiles][4];

// Reads a step's fragments, given the addresses of the lane's units at slot 0. A step has 16 pixels of 16-bit values,
// or 8 of float. ldmatrix cannot transpose floats: there a lane reads two neighbouring elements of the window, which
// stand for rows r and r + 8, at pixels 2 word and 2 word + 1, which keeps a warp's reads in different banks.
template <class Format>
struct StepReader {
  static constexpr bool kFloat = sizeof(typename Format::Element) == 4;
  static constexpr int kPixels = kFloat ? 8 : 16, kTileUnits = kFloat ? 4 : 2;
  using Slots = Words<int, kFloat ? 2 : 1>;

  static DEVICE int window_pixel(int lane) { return kFloat ? lane % 4 * 2 : lane % 8 + lane / 16 * 8; }
  static DEVICE int window_unit(int lane) { return kFloat ? lane / 8 : lane / 8 % 2; }
  static DEVICE int window_byte(int lane) { return kFloat ? lane / 4 % 2 * 8 : 0; }
  static DEVICE int plain_byte(int lane) {
    return kFloat ? lane % 4 * 2 * kUnitBytes + lane / 4 % 4 * 4 : lane % 16 * kUnitBytes;
  }
  // The element of its tile that a lane's sums d[2 half] and d[2 half + 1] belong to.
  static DEVICE int window_element(int lane, int half) { return kFloat ? lane / 4 * 2 + half : lane / 4 + 8 * half; }

  static DEVICE void read_window(uint32_t (&a)[4], uint32_t unit, Slots slots) {
    if constexpr (kFloat) {
      const auto low = *in_shared<const uint2>(unit + slots.at[0]);
      const auto high = *in_shared<const uint2>(unit + slots.at[1]);
      a[0] = low.x;
      a[1] = low.y;
      a[2] = high.x;
      a[3] = high.y;
    } else {
      load_matrices<true>(a, unit + slots.at[0]);
    }
  }
  static DEVICE void read_plain(uint32_t (&b)[2], uint32_t unit) {
    if constexpr (kFloat) {
      b[0] = *in_shared<const uint32_t>(unit);
      b[1] = *in_shared<const uint32_t>(unit + kUnitBytes);
    } else {
      load_matrices<true>(b, unit);
    }
  }
};

// `share` counts from the block's first bundle and first plain channel.
template <class Format>
DEVICE void multiply_tile(Sums& sums, const GradientArguments& gradient, const Share& share, int member, int lane) {
  using Reader = StepReader<Format>;
  constexpr int kUnitElements = kUnitBytes / sizeof(typename Format::Element);
  const Patch &window = gradient.patches[0], &plain = gradient.patches[1];
  const uint32_t shared = kept(shared_address(shared_memory()));
  uint32_t units[kMaxWarpTiles];
#pragma unroll
  for (int i = 0; i < kMaxWarpTiles; ++i) {
    int jump = share.window_element / kUnitElements + i * Reader::kTileUnits + Reader::window_unit(lane);
    const int unit = share.bundle * gradient.point_units.value + gradient.point_units.peel(jump);
    units[i] = shared + gradient.starts[0] + unit * window.plane_bytes() + window.jump_slot(jump) * kUnitBytes +
               Reader::window_byte(lane);
  }
  const int first_unit = (share.bundle * gradient.bundle_channels[1] + share.plain_channel) / kUnitElements;
  const uint32_t channels = shared + gradient.starts[1] + Reader::plain_byte(lane) +
                            (first_unit + (Reader::kFloat ? lane / 16 : 0)) * plain.plane_bytes();
  const int tile_bytes = kPlainTile / kUnitElements * plain.plane_bytes();
  const uint32_t slots = shared + Reader::window_pixel(lane) * 4;
  int pixel = member * Reader::kPixels;
  auto next = *in_shared<const typename Reader::Slots>(slots + min(pixel, gradient.rows) * 4);
  // Left unset, the fragments that a narrow strip never reads would hold their registers through the loaders.
  typename Format::template Fragment<4> a[kMaxWarpTiles] = {};
  typename Format::template Fragment<2> b[kMaxWarpTiles] = {};
#pragma unroll 1
  while (pixel < gradient.rows) {
#pragma unroll
    for (int i = 0; i < kMaxWarpTiles; ++i) {
      if (i == 0 || i < gradient.plain_tiles)
        Reader::read_plain(b[i].words, channels + i * tile_bytes + pixel * kUnitBytes);
      if (i == 0 || i < gradient.window_tiles) Reader::read_window(a[i].words, units[i], next);
    }
    pixel += gradient.team_warps * Reader::kPixels;
    next = *in_shared<const typename Reader::Slots>(slots + min(pixel, gradient.rows) * 4);
#pragma unroll
    for (auto& fragment : b) fragment.prepare(false);
#pragma unroll
    for (int i = 0; i < kMaxWarpTiles; ++i) {
      if (i > 0 && i >= gradient.window_tiles) break;
      a[i].prepare(true);
#pragma unroll
      for (int j = 0; j < kMaxWarpTiles; ++j)
        if (j == 0 || j < gradient.plain_tiles) Format::multiply(sums[i][j], a[i], b[j]);
    }
  }
}

// Leaves the team's sums with its first member.
DEVICE void meet(Sums& sums, const GradientArguments& gradient, int member) {
  auto* mine = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kMaxWarpTiles; ++i) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kMaxWarpTiles; ++j)
      mine[j * blockDim.x] = {sums[i][j][0], sums[i][j][1], sums[i][j][2], sums[i][j][3]};
    __syncthreads();
#pragma unroll 1
    for (int other = 1; member == 0 && other < gradient.team_warps; ++other) {
#pragma unroll
      for (int j = 0; j < kMaxWarpTiles; ++j) {
        const float4 more = mine[j * blockDim.x + other * gradient.teams.value * kWarpLanes];
        sums[i][j][0] += more.x;
        sums[i][j][1] += more.y;
        sums[i][j][2] += more.z;
        sums[i][j][3] += more.w;
      }
    }
  }
}

// Each lane finds two of the strip's window elements in the filter, and hands them to the lanes that hold their sums.
template <class Format>
DEVICE void write_partial(const Sums& sums, const GradientArguments& gradient, const Share& share, float* to,
                          int lane) {
  constexpr int kUnitElements = kUnitBytes / sizeof(typename Format::Element);
  FilterIndex::Side columns[2 * kMaxWarpTiles];
#pragma unroll
  for (int j = 0; j < 2 * kMaxWarpTiles; ++j) {
    const int channel = share.plain_channel + j / 2 * kPlainTile + lane % 4 * 2 + j % 2;
    columns[j] = gradient.filter.output_side(share.bundle * gradient.bundle_channels[1] + channel);
    if (j / 2 >= gradient.plain_tiles || channel >= gradient.bundle_channels[1]) columns[j].group = -2;
  }
#pragma unroll
  for (int pair = 0; pair < kMaxWarpTiles; pair += 2) {
    const int element = share.window_element + pair * kWindowTile + lane;
    int jump = element / kUnitElements;
    const int within = gradient.point_units.peel(jump) * kUnitElements + element % kUnitElements;
    const FilterIndex::Side found = gradient.filter.window_side(share.bundle, jump, within, {});
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const int i = pair + row / 2, half = row % 2;
      if (i >= gradient.window_tiles) break;
      const int finder = row / 2 * kWindowTile + StepReader<Format>::window_element(lane, half);
      const int offset = __shfl_sync(~0U, found.offset, finder), group = __shfl_sync(~0U, found.group, finder);
#pragma unroll
      for (int j = 0; j < 2 * kMaxWarpTiles; ++j)
        if (group == columns[j].group) to[offset + columns[j].offset] = sums[i][j / 2][2 * half + j % 2];
    }
  }
}

template <class Format, class T = typename Format::Element>
__global__ void __launch_bounds__(kMaxThreads) gradient_kernel(const __grid_constant__ GradientArguments gradient,
                                                               const T* window, const T* plain, float* partials) {
  char* shared = shared_memory();
  const int lane = int(threadIdx.x % kWarpLanes);
  int part = int(blockIdx.x), slab = gradient.slabs.peel(part);
  const int first_window_strip = gradient.window_slabs.peel(slab) * gradient.window_strips.value;
  const int first_channel =
      gradient.plain_slabs.peel(slab) * gradient.plain_strips.value * gradient.plain_tiles * kPlainTile;
  const int first_bundle = slab * gradient.block_bundles;
  int member = __shfl_sync(~0U, int(threadIdx.x / kWarpLanes), 0);  // tells the compiler that it is uniform
  Share share{gradient.teams.peel(member)};
  share.window_element =
      (first_window_strip + gradient.window_strips.peel(share.bundle)) * gradient.window_tiles * kWindowTile;
  share.plain_channel = gradient.plain_strips.peel(share.bundle) * gradient.plain_tiles * kPlainTile;

  // Rows that fill up the last step read some point of the window, and zeros of the plain tensor.
#pragma unroll 1
  for (int index = int(threadIdx.x); index < gradient.rows; index += int(blockDim.x)) {
    int row[kAxes];
    split_index(index, gradient.tile_size, row);
    reinterpret_cast<int*>(shared)[index] = gradient.patches[0].row_slot(row) * kUnitBytes;
    for (int unit = 0; index >= gradient.tile_rows && unit < gradient.units[1]; ++unit)
      reinterpret_cast<Unit*>(shared + gradient.starts[1])[unit * gradient.patches[1].plane_slots + index] = {};
  }
  follow_previous_kernel();

  Sums sums = {};
#pragma unroll 1
  for (int index = part; index < gradient.tile_count; index += gradient.parts) {
    int tile[kAxes];
    split_index(index, gradient.tiles, tile);
    __syncthreads();
#pragma unroll 1
    for (int side = 1; side >= 0; --side) {
      const int first = first_bundle * gradient.bundle_channels[side], skipped = side * first_channel;
      const int bundles = min(gradient.block_bundles, gradient.bundles - first_bundle);
      const int channels = min(bundles * gradient.bundle_channels[side] - skipped, gradient.block_channels[side]);
      const Patch& patch = gradient.patches[side];
      const T* from = (side == 0 ? window : plain) + (first + skipped) * patch.strides.channel;
      auto* to = reinterpret_cast<Unit*>(shared + gradient.starts[side]);
      PatchLoader<Format, 16>(patch, tile, from, channels, gradient.units[side], to).start();
    }
    wait_for_patches();
    multiply_tile<Format>(sums, gradient, share, member, lane);
  }

  if (gradient.team_warps > 1) meet(sums, gradient, member);
  share.bundle += first_bundle;
  share.plain_channel += first_channel;
  if (member == 0 && share.bundle < gradient.bundles)
    write_partial<Format>(sums, gradient, share, partials + int64_t(part) * gradient.filter_elements, lane);
}

}  // namespace

void launch_gradient(Context& context, const Problem& problem, const Grid& grid, const GradientArguments& gradient,
                     const void* window, const void* plain, void* partials) {
  with_format(problem.type(), problem.math, [&](auto format) {
    using Format = decltype(format);
    using T = typename Format::Element;
    launch(context, gradient_kernel<Format>, grid, gradient, static_cast<const T*>(window),
           static_cast<const T*>(plain), static_cast<float*>(partials));
  });
}

}  // namespace convprim::thin
