// Depthwise layers of 16-bit channels-last data, 5 or 7 taps wide, at a stride of 1. Its code is short and rolled, so
// it starts quickly, which is what small images and batches need.
//
// A block owns a tile of pixels in 32 channels, and has its patch and its filters in shared memory. Half a warp takes a
// strip of outputs beside each other, two channels to a lane, and goes through the filter row by row. The halves of a
// warp take neighbouring rows, which an odd pitch puts in different banks.
#include "direct/small_window/strip.cuh"
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"

namespace convprim::small_window {
namespace {

constexpr int kOctets = kPatchChannels / kOctet, kPixelBytes = 2 * kPatchChannels;

template <class T>
DEVICE float2 widen(uint32_t word) {
  if constexpr (std::is_same_v<T, Bfloat16>) return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  const auto pair = bit_cast<Pack<T, 2>>(word);
  return {pair[0], pair[1]};
}

template <class T, int kWidth>
__global__ void __maxnreg__(72)
    patch_kernel(const __grid_constant__ PatchArguments arguments, const T* in, const T* filter, T* out,
                 const __grid_constant__ Epilogue<float> epilogue) {
  extern __shared__ float4 shared_vectors[];
  char* const shared = reinterpret_cast<char*>(shared_vectors);
  const int thread = int(threadIdx.x), threads = int(blockDim.x), taps = arguments.taps();
  int image = int(arguments.call.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int first_channel = arguments.channel_tiles.peel(image) * kPatchChannels;
  const int first_column = arguments.across.peel(image) * arguments.strips * kStrip;
  const int first_row = arguments.down.peel(image) * arguments.rows.value;
  const int channels = min(kPatchChannels, arguments.channels - first_channel);
  const int top = first_row - arguments.top_pad, left = first_column - arguments.left_pad;
  if (thread < 32) prefetch(arguments.call.lookahead);
  follow_previous_kernel();

  filter += first_channel * taps;
#pragma unroll 1
  for (int at = thread * kOctet; at < channels * taps; at += threads * kOctet)
    copy_async<kVectorBytes>(shared_address(shared + arguments.given_start() + 2 * at), filter + at);
  commit_copies();
  const int octet = thread % kOctets * kOctet;
  in += image * arguments.in.n + first_channel + octet;
#pragma unroll 1
  for (int pixel = thread / kOctets; pixel < arguments.patch_pixels(); pixel += threads / kOctets) {
    int row = pixel;
    const int column = left + arguments.pitch.peel(row);
    row += top;
    const bool exists = unsigned(column) < unsigned(arguments.in.width) && octet < channels;
    if (unsigned(row) < unsigned(arguments.in.height))
      copy_async<kVectorBytes>(shared_address(shared + arguments.patch_start() + pixel * kPixelBytes + 2 * octet),
                               exists ? in + (row * arguments.in.h + column * arguments.in.w) : filter, exists);
  }
  commit_copies();
  const int lane = thread % kPatchLanes;
  Terms<T, 2> terms{};
  if (!arguments.call.is_plain && 2 * lane < channels)
    terms.load(epilogue, arguments.call.has_packed_terms, first_channel + 2 * lane);

  // The filters become [tap][channel], and for backward-data are reversed.
  wait_for_copies<1>();
  __syncthreads();
  const T* const given = reinterpret_cast<const T*>(shared + arguments.given_start()) + thread % 32 * taps;
#pragma unroll 4
  for (int tap = thread / 32; tap < taps; tap += threads / 32)
    reinterpret_cast<float*>(shared)[tap * kPatchChannels + thread % 32] =
        float(given[arguments.is_backward ? taps - 1 - tap : tap]);
  wait_for_copies<0>();
  __syncthreads();
  if (2 * lane >= channels) return;

#pragma unroll 1
  for (int item = thread / kPatchLanes; item < arguments.items(); item += threads / kPatchLanes) {
    int column = item;
    const int row = arguments.rows.peel(column);
    column *= kStrip;
    const int present = arguments.out.width - first_column - column;
    if (first_row + row >= arguments.out.height || present <= 0) continue;
    // Rows of padding are left out.
    const int first = max(0, -(top + row)), end = min(arguments.filter_height, arguments.in.height - (top + row));
    const auto* weights = reinterpret_cast<const float2*>(shared) + first * kWidth * kPatchLanes + lane;
    const auto* pixels = reinterpret_cast<const uint32_t*>(shared + arguments.patch_start()) +
                         ((row + first) * arguments.pitch.value + column) * kPatchLanes + lane;
    float sums[kStrip][2] = {};
#pragma unroll 1
    for (int r = first; r < end; ++r, weights += kWidth * kPatchLanes, pixels += arguments.pitch.value * kPatchLanes) {
      float2 row_weights[kWidth];
#pragma unroll
      for (int s = 0; s < kWidth; ++s) row_weights[s] = weights[s * kPatchLanes];
#pragma unroll
      for (int i = 0; i < kStrip + kWidth - 1; ++i) {
        const float2 value = widen<T>(pixels[i * kPatchLanes]);
#pragma unroll
        for (int s = 0; s < kWidth; ++s) {
          if (i - s < 0 || i - s >= kStrip) continue;
          sums[i - s][0] += value.x * row_weights[s].x;
          sums[i - s][1] += value.y * row_weights[s].y;
        }
      }
    }
    const int offset = image * arguments.out.n + (first_row + row) * arguments.out.h +
                       (first_column + column) * arguments.out.w + first_channel + 2 * lane;
    Strip<T, 2> strip{sums, terms, offset, arguments.out.w, present};
    if (!arguments.call.is_plain) apply_epilogue(epilogue, strip);
    strip.store(out);
  }
}

}  // namespace

void launch_patch(Context& context, const Problem& problem, PatchArguments arguments, int blocks, int threads,
                  const Buffers& buffers) {
  arguments.call = Call(context, problem, buffers);
  auto launch_as = [&](auto zero) {
    using T = decltype(zero);
    launch(context, arguments.filter_width == 5 ? patch_kernel<T, 5> : patch_kernel<T, 7>,
           overlapping(blocks, threads, arguments.shared_bytes()), arguments,
           static_cast<const T*>(arguments.is_backward ? buffers.y : buffers.x), static_cast<const T*>(buffers.w),
           static_cast<T*>(buffers.output(problem.pass)), buffers.epilogue.as<float>());
  };
  problem.type() == DataType::kHalf ? launch_as(Half{}) : launch_as(Bfloat16{});
}

}  // namespace convprim::small_window
