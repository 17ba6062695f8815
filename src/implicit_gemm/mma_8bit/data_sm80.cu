// 8-bit layers on mma.sync, for any card from sm_80 on, and for groups too narrow for wgmma.
//
// A block owns 128 pixels by one or two slices of 32 filters, and a warp 32 of the pixels. The depth runs over the taps
// and then the channels, in vectors of 16 that cp.async gathers into a ring. As in implicit_gemm/resident, the filters
// of a slice are shuffled so that a thread's sums of a pixel are 8 neighbouring channels.
#include "gpu/overlap.cuh"
#include "gpu/sm80/async_copy.cuh"
#include "gpu/sm80/mma.cuh"
#include "implicit_gemm/mma_8bit/kernels.h"
#include "quantized/fragment.cuh"

namespace convprim::mma_8bit {
namespace {

using quantized::Gather;

constexpr int kStepVectors = kStepBytes / kVectorBytes, kPassLines = kThreads / kStepVectors;

// The pixels are A, whose elements are T.
template <class T, class Sum>
DEVICE void multiply(Sum (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define CONVPRIM_MMA(TYPES, KIND)                                                                                   \
  asm("mma.sync.aligned.m16n8k32.row.col." TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : KIND(d[0]), KIND(d[1]), KIND(d[2]), KIND(d[3])                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, int8_t>) {
    CONVPRIM_MMA("s32.s8.s8.s32", "+r");
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    CONVPRIM_MMA("s32.u8.s8.s32", "+r");
  } else {
    // Through halves, which hold fp8 exactly, and whose sums keep all the bits of a float.
    auto halves = [](uint32_t word, int high) { return quantized::float8_as_halves(word, high); };
#pragma unroll
    for (int high = 0; high < 2; ++high) {
      mma<Half>(d, {halves(a[0], high), halves(a[1], high), halves(a[2], high), halves(a[3], high)}, halves(b0, high),
                halves(b1, high));
    }
  }
#undef CONVPRIM_MMA
}

// Eight lines of 64 bytes reach all the banks when every second one turns its vectors further.
DEVICE int swizzled(int line, int vector) {
  return line * kStepBytes + (vector ^ line / 2 % kStepVectors) * kVectorBytes;
}

template <int kSlices>
class Loader {
 public:
  DEVICE Loader(const Arguments& arguments, int first_pixel, int group, int first_filter) : arguments_(arguments) {
    const int line = int(threadIdx.x / kStepVectors);
#pragma unroll
    for (int i = 0; i < kTilePixels / kPassLines; ++i) {
      pixels_[i] = arguments.gather.pixel(first_pixel + i * kPassLines + line);
      pixels_[i].input += group * arguments.vectors.value * kVectorBytes;
    }
    filter_ = first_filter + line % 8 / 2 * 8 + line / 8 * 2 + line % 2;
    filter_offset_ = (group * arguments.group_filters + filter_) * uint32_t(arguments.filter_stride);
  }

  DEVICE void copy(int step, uint32_t stage) const {
    int index = step * kStepVectors + int(threadIdx.x % kStepVectors);
    const int channel = arguments_.vectors.peel(index) * kVectorBytes;
    const bool exists = index < arguments_.gather.taps;
    const Gather::Tap tap = arguments_.gather.tap(index);
    stage += swizzled(int(threadIdx.x / kStepVectors), int(threadIdx.x % kStepVectors));
#pragma unroll
    for (int i = 0; i < kTilePixels / kPassLines; ++i) {
      copy_async<kVectorBytes, true>(stage + i * kPassLines * kStepBytes,
                                     arguments_.input + (pixels_[i].input + tap.input + channel),
                                     exists && tap.meets(pixels_[i]));
    }
    const uint32_t offset = filter_offset_ + tap.filter * arguments_.vectors.value * kVectorBytes + channel;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      copy_async<kVectorBytes, true>(stage + (kTilePixels + slice * kSlice) * kStepBytes,
                                     arguments_.filter + (offset + slice * kSlice * uint32_t(arguments_.filter_stride)),
                                     exists && filter_ + slice * kSlice < arguments_.group_filters);
    }
  }

 private:
  const Arguments& arguments_;
  Gather::Pixel pixels_[kTilePixels / kPassLines];
  int filter_;
  uint32_t filter_offset_;
};

template <class T, int kSlices, class Sum>
DEVICE void multiply_step(Sum (&d)[kSlices][2][4][4], uint32_t stage) {
  const int lane = int(threadIdx.x % 32), first_line = int(threadIdx.x / 32) * 32;
#pragma unroll
  for (int vector = 0; vector < kStepVectors; vector += 2) {
    uint32_t a[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_matrices(a[half], stage + swizzled(first_line + lane % 16, vector + lane / 16) + half * 16 * kStepBytes);
#pragma unroll
    for (int pair = 0; pair < 2 * kSlices; ++pair) {
      uint32_t b[4];
      load_matrices(b, stage + swizzled(lane / 16 * 8 + lane % 8, vector + lane / 8 % 2) +
                           (kTilePixels + pair * 16) * kStepBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        multiply<T>(d[pair / 2][i % 2][pair % 2 * 2 + i / 2], a[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
    }
  }
}

constexpr int shared_bytes(int slices) {
  return kStages * (kTilePixels + slices * kSlice) * kStepBytes +
         slices * kSlice * int(sizeof(quantized::ChannelTerms));
}

template <class Sum, int kSlices>
__global__ void __launch_bounds__(kThreads, 4) tile_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kFilters = kSlices * kSlice, kStageBytes = (kTilePixels + kFilters) * kStepBytes, kPacks = kFilters / 8;
  extern __shared__ __align__(128) uint8_t shared[];
  const quantized::Target& target = arguments.target;
  int tile = int(blockIdx.x);
  const int first_filter = arguments.filter_tiles.peel(tile) * kFilters, group = arguments.groups.peel(tile);
  const int first_pixel = tile * kTilePixels, first_channel = group * arguments.group_filters + first_filter;
  const int steps = ceil_div(arguments.gather.taps * arguments.vectors.value, kStepVectors);
  const int filters = arguments.group_filters - first_filter, thread = int(threadIdx.x);
  const Loader<kSlices> loader(arguments, first_pixel, group, first_filter);
  auto* const table = reinterpret_cast<quantized::ChannelTerms*>(shared + kStages * kStageBytes);
  auto stage = [&](int step) { return shared_address(shared) + step % kStages * kStageBytes; };
  auto copy = [&](int step) {
    if (step < steps) loader.copy(step, stage(step));
    commit_copies();
  };
  follow_previous_kernel();

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) copy(step);
  if (thread < kFilters) {
    const int channel = first_channel + min(thread, filters - 1);
    table[thread % 8 * kPacks + thread / 8] = {target.terms(channel),
                                               target.corrections != nullptr ? target.corrections[channel] : 0};
  }
  __syncthreads();
  Sum d[kSlices][2][4][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    copy(step + kStages - 1);
    if constexpr (std::is_same_v<Sum, float>) {
      multiply_step<Float8>(d, stage(step));
    } else if (target.input_type == DataType::kInt8) {
      multiply_step<int8_t>(d, stage(step));
    } else {
      multiply_step<uint8_t>(d, stage(step));
    }
  }

  const int pixel = first_pixel + thread / 32 * 32 + thread % 32 / 4;
  uint32_t offsets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) offsets[i] = arguments.gather.pixel(pixel + 8 * i).output;
  float largest = 0;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const int pack = slice * 4 + thread % 4,
              present = 8 * pack < filters ? (arguments.gather.pixels - pixel + 7) >> 3 : 0;
    quantized::PixelFragment<4, 8> fragment{target, table + pack, kPacks, offsets, first_channel + 8 * pack, present};
    fragment.finish([&](int i, int lane) { return d[slice][i / 2][lane / 2][i % 2 * 2 + lane % 2]; },
                    filters - 8 * pack, largest);
  }
  quantized::raise_largest(target.largest, target.real_magnitude(largest));
}

template <class Sum>
auto kernel_for(int slices) {
  return slices == 1 ? tile_kernel<Sum, 1> : tile_kernel<Sum, 2>;
}

}  // namespace

void launch_tiles(Context& context, int slices, const Arguments& arguments) {
  const int blocks =
      ceil_div(arguments.gather.pixels, kTilePixels) * arguments.groups.value * arguments.filter_tiles.value;
  launch(context,
         arguments.target.input_type == DataType::kFloat8 ? kernel_for<float>(slices) : kernel_for<int>(slices),
         overlapping(dim3(blocks), kThreads, shared_bytes(slices)), arguments);
}

}  // namespace convprim::mma_8bit
