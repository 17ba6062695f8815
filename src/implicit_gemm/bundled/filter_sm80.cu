// Backward-filter for small groups of channels-last data.
//
// The pixels are the depth of the products, so ldmatrix transposes both operands. A warp sums the gradient of its
// slice's filters over its team's tiles. In the end the block adds its teams' sums, and drops those between groups.
#include "implicit_gemm/bundled/tiles.cuh"

namespace convprim::bundled {
namespace {

template <int kSlices>
using Sums = float[kTaps][2 * kSlices][4];

template <class T, int kStride, int kSlices>
DEVICE void multiply(Sums<kSlices>& sums, uint32_t patch, uint32_t tile) {
  constexpr Square kTile = tile_of(kStride);
  constexpr int kHalf = kTile.rows / 2;
  const unsigned lane = threadIdx.x % 32, slice = threadIdx.x % kTeamThreads / 32;
  tile += kTile.byte(lane / 16 * kHalf, lane % 8) + (2 * slice + lane / 8 % 2) * kVectorBytes;
  uint32_t dy[kHalf][4];
#pragma unroll
  for (int row = 0; row < kHalf; ++row) load_matrices<true>(dy[row], tile + kTile.byte(row, 0));
  walk_patch<kStride, kSlices, true>(patch, [&](const uint32_t(&x)[4], int row, int tap, int x_slice) {
    mma<T>(sums[tap][2 * x_slice], dy[row], x[0], x[1]);
    mma<T>(sums[tap][2 * x_slice + 1], dy[row], x[2], x[3]);
  });
}

// Writes a warp's sums as [filter][tap][channel], with the pitch that the arguments give.
template <int kSlices>
DEVICE void write_sums(const Sums<kSlices>& sums, const Arguments& arguments, float* to) {
  const int group = kSlices > 1 ? kChannels : arguments.group, slice = int(threadIdx.x % kTeamThreads / 32) * kSlice;
#pragma unroll
  for (int i = 0; i < 4 * kSlices; ++i) {
    const int filter = slice + i % 2 * kOctet + int(threadIdx.x % 32 / 4);
    const int channel = (kSlices > 1 ? 0 : slice) + i / 2 * kOctet + int(threadIdx.x % 4) * 2;
    if ((filter ^ channel) >= group) continue;
    float* const first = to + filter * arguments.gradient_pitch() + (channel & (group - 1));
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap)
      *reinterpret_cast<float2*>(first + tap * group) = {sums[tap][i / 2][i % 2 * 2], sums[tap][i / 2][i % 2 * 2 + 1]};
  }
}

template <class T, int kStride, int kSlices>
__global__ void __launch_bounds__(kMostThreads, 1) bundled_filter_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  parts::Walker walker(arguments.walk);
  const Loader<kStride, true> loader{arguments, shared_address(shared), walker.channel_tile * kChannels,
                                     int(uniform(threadIdx.x / kTeamThreads))};
  follow_previous_kernel();

  walker.start(loader);
  Sums<kSlices> sums = {};
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const int stage = walker.receive(loader);
    if (loader.corner(walker.tile()).image < int(arguments.tiled.dims[kN]))
      multiply<T, kStride, kSlices>(sums, loader.patch(stage), loader.tile(stage));
  }

  __syncthreads();
  auto* const totals = reinterpret_cast<float*>(shared);
  const int team_floats = kChannels * arguments.gradient_pitch(), filters = int(arguments.tiled.dims[kC]);
  write_sums<kSlices>(sums, arguments, totals + loader.team * team_floats);
  __syncthreads();
  auto* const to = reinterpret_cast<float4*>(arguments.partials) +
                   (int64_t(walker.share) * filters + loader.first_channel) * arguments.run_vectors.value;
  const int count = min(kChannels, filters - loader.first_channel) * arguments.run_vectors.value;
#pragma unroll 3
  for (int index = int(threadIdx.x); index < count; index += int(blockDim.x)) {
    const float* const from = totals + 4 * index + arguments.run_vectors.quotient(index) * kOctet;
    float4 total{};
#pragma unroll
    for (int team = 0; team < kMostTeams; ++team) {
      const float4 part =
          team < arguments.teams ? *reinterpret_cast<const float4*>(from + team * team_floats) : float4{};
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    to[index] = total;
  }
}

}  // namespace

void launch_filter(Context& context, const Arguments& arguments) {
  with_form(arguments, [&](auto element, auto stride, auto slices) {
    launch(context, bundled_filter_kernel<decltype(element), stride, slices>, grid_of(arguments, true), arguments);
  });
}

}  // namespace convprim::bundled
