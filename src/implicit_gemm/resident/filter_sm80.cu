// Backward-filter for the layers of data_sm80.cu: dw stays in a block's registers, and x and dy pass through a ring.
//
// The pixels are the depth of the products, so ldmatrix transposes both operands. A warp owns 32 filters by a few
// units. Where dw needs fewer warps than a block has, several lanes of warps share out the pixels.
#include "gpu/overlap.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/resident/load.cuh"

namespace convprim::resident {
namespace {

template <class T>
struct Loader {
  const FilterArguments& arguments;
  uint8_t* shared;
  int first_filter;

  DEVICE uint8_t* ring() const { return shared + arguments.ring_start(); }
  DEVICE float2* table() const { return reinterpret_cast<float2*>(shared); }
  DEVICE void copy(int tile, int stage) const {
    const Start start(arguments.tiles, tile);
    Octets(arguments.x, start).copy(shared_address(ring()) + stage);
    Octets(arguments.dy, start, first_filter).copy(shared_address(ring()) + stage + arguments.x.bytes());
  }
  DEVICE void transform(int tile, int stage) const {
    if (!arguments.input.is_present) return;
    Octets(arguments.x, Start(arguments.tiles, tile)).transform<T>(ring() + stage, arguments.input, table());
  }
};

struct Sums {
  float units[kUnits][2][4][4];
  float biases[2][4];
};

// One step of 16 pixels, of which `present` exist. The others hold zeros in dy, but x may hold anything there.
template <class T>
DEVICE void multiply(Sums& sums, uint32_t dy, uint32_t x, const int (&offsets)[kUnits], int units, bool sums_dy,
                     int present) {
  uint32_t a[2][4];
  load_matrices<true>(a[0], dy);
  load_matrices<true>(a[1], dy + 32);
  if (sums_dy) {
    const uint32_t ones = pack_pair<T>(1, 1);
    mma<T>(sums.biases[0], a[0], ones, ones);
    mma<T>(sums.biases[1], a[1], ones, ones);
  }
  auto multiply_units = [&](auto masked) {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit >= units) break;
      uint32_t b[2][4];
      load_matrices<true>(b[0], x + offsets[unit]);
      load_matrices<true>(b[1], x + offsets[unit] + 32);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t low = masked(b[j / 2][j % 2 * 2], 0), high = masked(b[j / 2][j % 2 * 2 + 1], 8);
        mma<T>(sums.units[unit][0][j], a[0], low, high);
        mma<T>(sums.units[unit][1][j], a[1], low, high);
      }
    }
  };
  if (present >= kFilterStepPixels) return multiply_units([](uint32_t word, int) { return word; });
  multiply_units([&](uint32_t word, int first) {
    const int left = present - first - int(threadIdx.x % 4) * 2;
    return left > 1 ? word : left > 0 ? word & 0xffff : 0;
  });
}

// The lanes add their sums from the last to the first, which ends with the total.
DEVICE void add_lanes(Sums& sums, const FilterArguments& arguments, int pixel_lane, uint8_t* memory) {
  constexpr int kQuads = sizeof(Sums) / sizeof(float4);
  const int threads = arguments.lane_threads();
  float4* const own = reinterpret_cast<float4*>(memory) + threadIdx.x - pixel_lane * threads;
  auto quad = [&](int i) -> float(&)[4] {
    return i < kQuads - 2 ? sums.units[i / 8][i / 4 % 2][i % 4] : sums.biases[i % 2];
  };
#pragma unroll 1
  for (int lane = arguments.tiles.lanes - 1; lane >= 0; --lane) {
    __syncthreads();
    if (lane != pixel_lane) continue;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      float(&values)[4] = quad(i);
      const float4 other = lane + 1 < arguments.tiles.lanes ? own[i * threads] : float4{};
      values[0] += other.x;
      values[1] += other.y;
      values[2] += other.z;
      values[3] += other.w;
      if (lane > 0) own[i * threads] = {values[0], values[1], values[2], values[3]};
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kFilterWarps, 1)
    filter_kernel(const __grid_constant__ FilterArguments arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Tiles& tiles = arguments.tiles;
  parts::Walker walker(tiles.walk);
  int pixel_lane = __shfl_sync(~0U, int(threadIdx.x / 32), 0);
  const int slice = tiles.slices.peel(pixel_lane), first_unit = arguments.groups.peel(pixel_lane) * arguments.units;
  const int units = min(arguments.units, tiles.taps.value * arguments.channel_slices.value - first_unit);
  const int lane = int(threadIdx.x % 32), x_pitch = arguments.x.pitch(), dy_pitch = arguments.dy.pitch();
  const Loader<T> loader{arguments, shared, walker.channel_tile * tiles.slices.value * kSlice};
  const uint32_t x = shared_address(loader.ring()) + lane % 16 * x_pitch + lane / 16 * kVectorBytes;
  const uint32_t dy = shared_address(loader.ring()) + arguments.x.bytes() + (lane / 16 * 8 + lane % 8) * dy_pitch +
                      lane / 8 % 2 * kVectorBytes + slice * kSlice * 2;
  int offsets[kUnits];
#pragma unroll
  for (int unit = 0; unit < kUnits; ++unit) {
    int tap = first_unit + unit;
    offsets[unit] = arguments.channel_slices.peel(tap) * kSlice * 2;
    offsets[unit] += tap * tiles.dilation * x_pitch;
  }
  const bool sums_dy = arguments.biases != nullptr && first_unit == 0;
  follow_previous_kernel();

  walker.start(loader);
  parts::fill_input_table<T>(arguments.input, loader.table(), walker.set, 0, arguments.x.rows.channels);
  __syncthreads();
  Sums sums{};
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const int stage = walker.receive(loader);
    const int present = min(tiles.pixels, arguments.dy.rows.length - Start(tiles, walker.tile()).pixel);
#pragma unroll 1
    for (int line = pixel_lane * kFilterStepPixels; line < present; line += tiles.lanes * kFilterStepPixels)
      multiply<T>(sums, dy + stage + line * dy_pitch, x + stage + line * x_pitch, offsets, units, sums_dy,
                  present - line);
  }
  add_lanes(sums, arguments, pixel_lane, loader.ring());
  if (pixel_lane > 0) return;

  const int filters = arguments.dy.rows.channels, channels = arguments.x.rows.channels;
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const int filter = loader.first_filter + slice * kSlice + row * 8 + lane / 4;
    if (filter >= filters) break;
    const int64_t result = int64_t(walker.share) * filters + filter;
    if (sums_dy && lane % 4 == 0) arguments.biases[result] = sums.biases[row / 2][row % 2 * 2];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      int tap = first_unit + unit;
      const int first = arguments.channel_slices.peel(tap) * kSlice + lane % 4 * 2;
      float* const to = arguments.filters + (result * tiles.taps.value + tap) * channels;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* const pair = &sums.units[unit][row / 2][j][row % 2 * 2];
        if (unit < units && first + 8 * j < channels)
          *reinterpret_cast<float2*>(to + first + 8 * j) = {pair[0], pair[1]};
      }
    }
  }
}

}  // namespace

void launch_filter(Context& context, DataType type, const FilterArguments& arguments) {
  launch(context, type == DataType::kHalf ? filter_kernel<Half> : filter_kernel<Bfloat16>,
         overlapping(dim3(arguments.tiles.walk.blocks()), arguments.lane_threads() * arguments.tiles.lanes,
                     arguments.shared_bytes()),
         arguments);
}

}  // namespace convprim::resident
