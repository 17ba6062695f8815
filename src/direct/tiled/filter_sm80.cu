// Backward-filter of depthwise 3x3 layers on the float units. The patches of x pass through a ring as in data_sm80.cu.
// A thread reads its strip of dy straight from global memory, and keeps the gradients of 4 channels in its registers.
#include "direct/tiled/load.cuh"
#include "gpu/overlap.cuh"

namespace convprim::tiled {
namespace {

constexpr int kTaps = 3, kSums = kTaps * kTaps + 1;  // of a channel: the last is that of dy
constexpr int kThreads = threads_of(Stencil::kSame), kWarps = warps_of(Stencil::kSame);

// The window moves down the strip, so each input is widened once.
template <class T, Stencil kStencil>
DEVICE void multiply(float (&sums)[kSums][kLanes], const Pack<T, kLanes> (&dy)[kStrip], const uint8_t* patch,
                     int present) {
  constexpr int kStride = kStencil == Stencil::kDown ? 2 : 1;
  float window[kTaps][kTaps][kLanes];  // row i of the patch is at i % kTaps
#pragma unroll
  for (int row = 0; row < kStrip; ++row) {
    if (row >= present) break;
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const int r = tap / kTaps, s = tap % kTaps, i = row * kStride + r;
      float(&x)[kLanes] = window[i % kTaps][s];
      if (row == 0 || r >= kTaps - kStride) {
        const auto pack =
            Pack<T, kLanes>::load(reinterpret_cast<const T*>(patch + (i * patch_side(kStencil) + s) * kPixelBytes));
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) x[lane] = pack[lane];
      }
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) sums[tap][lane] += x[lane] * dy[row][lane];
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sums[kSums - 1][lane] += dy[row][lane];
  }
}

// Adds the block's strips through `memory`, and writes its partial results.
DEVICE void write_sums(const float (&sums)[kSums][kLanes], const Arguments& arguments, int share, int first_channel,
                       float* memory) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSums * kLanes; ++i) {
    float sum = sums[i % kSums][i / kSums];
    for (int distance = kPacks; distance < 32; distance *= 2) sum += __shfl_down_sync(~0U, sum, distance);
    if (threadIdx.x % 32 < kPacks) memory[(threadIdx.x / 32 * kPacks + threadIdx.x % 32) * kSums * kLanes + i] = sum;
  }
  __syncthreads();
  for (int i = int(threadIdx.x); i < kChannels * kSums; i += kThreads) {
    const int channel = first_channel + i / kSums, tap = i % kSums;
    if (channel >= arguments.channels) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += memory[warp * kChannels * kSums + i];
    write_gradient<kTaps>(arguments, share, channel, tap, sum);
  }
}

template <class T, Stencil kStencil>
__global__ void __launch_bounds__(kThreads, kResident) filter_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  parts::Walker walker(arguments.walk);
  const Strip<kStencil> strip;
  Loader<T, kStencil> loader{arguments, shared, walker.channel_tile * kChannels};
  follow_previous_kernel();

  walker.start(loader);
  loader.fill_table(walker.set);
  __syncthreads();
  float sums[kSums][kLanes] = {};
#pragma unroll 1
  for (; walker.has_tile(); walker.advance()) {
    const parts::Place place = strip.place(arguments, walker.tile(), loader.first_channel + strip.pack * kLanes);
    Pack<T, kLanes> dy[kStrip];
    place.load(dy, arguments.dy);
    const int stage = walker.receive(loader);
    multiply<T, kStencil>(sums, dy, shared + stage + strip.first_byte(), place.present);
  }
  write_sums(sums, arguments, walker.share, loader.first_channel, reinterpret_cast<float*>(shared));
}

template <class T>
auto kernel_for(Stencil stencil) {
  return stencil == Stencil::kDown ? filter_kernel<T, Stencil::kDown> : filter_kernel<T, Stencil::kSame>;
}

}  // namespace

void launch_filter(Context& context, DataType type, Stencil stencil, const Arguments& arguments) {
  launch(context, type == DataType::kHalf ? kernel_for<Half>(stencil) : kernel_for<Bfloat16>(stencil),
         overlapping(dim3(arguments.walk.blocks()), kThreads, arguments.shared_bytes(stencil, Pass::kBackwardFilter)),
         arguments);
}

}  // namespace convprim::tiled
