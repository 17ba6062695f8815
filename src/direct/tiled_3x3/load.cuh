// A tile's patch in shared memory: [row][column][channel], with zeros for the padding.
#pragma once
#include "direct/tiled_3x3/kernels.h"
#include "parts/store.cuh"

namespace convprim::tiled_3x3 {

using gpu::Pack;

using Corner = parts::Corner<kSide>;

// The patch's first position along an axis, for a tile that starts at `first`.
template <Scale kScale>
DEVICE int patch_start(int first, int pad) {
  return kScale == Scale::kUp ? first / 2 + ((pad - 1) >> 1) : first * (kScale == Scale::kDown ? 2 : 1) - pad;
}

template <class T, Scale kScale>
struct Loader {
  static constexpr int kPatchSide = patch_side(kScale), kRowBytes = kPatchSide * kPixelBytes;
  static constexpr int kOctets = kChannels / parts::kOctet, kPassPixels = kThreads / kOctets;
  static constexpr int kPasses = ceil_div(kPatchSide * kPatchSide, kPassPixels);
  using Masks = std::conditional_t<kPasses * parts::kMostStages <= 32, uint32_t, uint64_t>;

  const Arguments& arguments;
  uint8_t* shared;
  int first_channel;
  Masks pending = 0;  // a bit for each pass of each tile that is on its way, the oldest first
  int pending_count = 0;

  DEVICE float2* table() const { return reinterpret_cast<float2*>(shared + arguments.input_start()); }
  DEVICE int own_channel() const { return int(threadIdx.x % kOctets) * parts::kOctet; }

  // It notes which of this thread's octets are no padding, for `transform`.
  DEVICE void copy(int tile, int stage) {
    const Image& image = arguments.patched;
    const Corner corner(arguments, tile);
    const int channel = first_channel + own_channel();
    if (channel >= arguments.channels) return;
    const int top = patch_start<kScale>(corner.top, arguments.top_pad);
    const int left = patch_start<kScale>(corner.left, arguments.left_pad);
    const uint32_t offset = corner.image * image.n + channel,
                   to = shared_address(shared) + stage + threadIdx.x * kVectorBytes;
    uint32_t present = 0;
    constexpr int kUnrolled = kScale == Scale::kDown ? 4 : kPasses;
#pragma unroll kUnrolled
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned pixel = threadIdx.x / kOctets + pass * kPassPixels;
      const unsigned row = top + pixel / kPatchSide, column = left + pixel % kPatchSide;
      const bool exists = row < unsigned(image.height) && column < unsigned(image.width);
      if (pixel >= kPatchSide * kPatchSide) break;
      copy_async<kVectorBytes>(to + pass * kThreads * kVectorBytes,
                               arguments.input_data + (offset + row * image.h + column * image.w), exists);
      present |= uint32_t(exists) << pass;
    }
    pending |= Masks(present) << kPasses * pending_count++;
  }

  DEVICE void transform(int /*tile*/, int stage) {
    const uint32_t present = uint32_t(pending) & ((1U << kPasses) - 1);
    pending >>= kPasses;
    --pending_count;
    if (!arguments.input.is_present) return;
    parts::transform_octets<T>(arguments.input, table() + own_channel(), [&](auto visit) {
      uint8_t* octet = shared + stage + threadIdx.x * kVectorBytes;
#pragma unroll 1
      for (uint32_t left = present; left != 0; left >>= 1, octet += kThreads * kVectorBytes)
        if ((left & 1) != 0) visit(octet);
    });
  }

  DEVICE void fill_table(int image) const {
    parts::fill_input_table<T>(arguments.input, table(), image, first_channel,
                               min(kChannels, arguments.channels - first_channel));
  }
};

// Which strip a thread has. With Scale::kUp its rows are every other one from `half` on, and so meet the same taps.
template <Scale kScale>
struct Strip {
  int pack = int(threadIdx.x % kPacks), column = int(threadIdx.x / kPacks % kSide),
      half = int(threadIdx.x / kPacks / kSide);

  // Of its first input, in a stage.
  DEVICE int first_byte() const {
    constexpr int kStride = kScale == Scale::kDown ? 2 : 1;
    const int pixel = kScale == Scale::kUp ? column / 2 : (half * kStrip * patch_side(kScale) + column) * kStride;
    return pixel * kPixelBytes + pack * kLanes * 2;
  }

  DEVICE parts::Place place(const Arguments& arguments, int tile, int channel) const {
    constexpr int kStep = kScale == Scale::kUp ? 2 : 1;
    const Image& image = arguments.tiled;
    const Corner corner(arguments, tile);
    const int row = corner.top + (kScale == Scale::kUp ? half : half * kStrip), x = corner.left + column;
    const bool exists = x < image.width && channel < arguments.channels;
    return {int(corner.image * image.n + row * uint32_t(image.h) + x * uint32_t(image.w) + channel),
            int(kStep * uint32_t(image.h)), exists ? (image.height - row + kStep - 1) >> (kStep - 1) : 0};
  }
};

}  // namespace convprim::tiled_3x3
