// A tile's patch in shared memory: [row][column][channel], with its padding.
#pragma once
#include "direct/tiled/kernels.h"
#include "parts/store.cuh"

namespace convprim::tiled {

using gpu::Pack;

using Corner = parts::Corner<kSide>;

// The patch's first position along an axis, for a tile that starts at `first`.
template <Stencil kStencil>
DEVICE int patch_start(int first, int pad) {
  return kStencil == Stencil::kUp ? first / 2 + ((pad - 1) >> 1) : first * (kStencil == Stencil::kDown ? 2 : 1) - pad;
}

template <class T, Stencil kStencil>
struct Loader {
  static constexpr int kPatchSide = patch_side(kStencil), kRowBytes = kPatchSide * kPixelBytes;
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

  // It notes which of this thread's octets are not the zeros of padding, for `transform`.
  DEVICE void copy(int tile, int stage) {
    const Image& image = arguments.patched;
    const Corner corner(arguments, tile);
    const int channel = first_channel + own_channel();
    if (channel >= arguments.channels) return;
    const int top = patch_start<kStencil>(corner.top, arguments.top_pad);
    const int left = patch_start<kStencil>(corner.left, arguments.left_pad);
    const uint32_t offset = corner.image * image.n + channel,
                   to = shared_address(shared) + stage + threadIdx.x * kVectorBytes;
    uint32_t present = 0;
    auto copy_pass = [&](int pass, bool repeats) {
      const unsigned pixel = threadIdx.x / kOctets + pass * kPassPixels;
      unsigned row = top + pixel / kPatchSide, column = left + pixel % kPatchSide;
      if (repeats) {
        row = repeated_position(arguments.padding, int(row), image.height);
        column = repeated_position(arguments.padding, int(column), image.width);
      }
      const bool exists = row < unsigned(image.height) && column < unsigned(image.width);
      if (pixel >= kPatchSide * kPatchSide) return;
      copy_async<kVectorBytes>(to + pass * kThreads * kVectorBytes,
                               arguments.input_data + (offset + row * image.h + column * image.w), exists);
      present |= uint32_t(exists) << pass;
    };
    if (arguments.padding == PaddingMode::kZeros ||
        (min(top, left) >= 0 && top + kPatchSide <= image.height && left + kPatchSide <= image.width)) {
      constexpr int kUnrolled = kStencil == Stencil::kDown ? 4 : kPasses;
#pragma unroll kUnrolled
      for (int pass = 0; pass < kPasses; ++pass) copy_pass(pass, false);
    } else {
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) copy_pass(pass, true);
    }
    pending |= Masks(present) << kPasses * pending_count++;
  }

  DEVICE void transform(int /*tile*/, int stage) {
    const uint32_t present = uint32_t(pending) & ((1U << kPasses) - 1);
    pending >>= kPasses;
    --pending_count;
    if (!arguments.input.is_present) return;
    parts::transform_octets<T>(arguments.input, table() + own_channel(), [&](auto transform) {
      uint8_t* octet = shared + stage + threadIdx.x * kVectorBytes;
#pragma unroll 1
      for (uint32_t left = present; left != 0; left >>= 1, octet += kThreads * kVectorBytes)
        if ((left & 1) != 0) parts::transform_in_place<T>(octet, transform);
    });
  }

  DEVICE void fill_table(int image) const {
    parts::fill_input_table<T>(arguments.input, table(), image, first_channel,
                               min(kChannels, arguments.channels - first_channel));
  }
};

// Which strip a thread has. With Stencil::kUp its rows are every other one from `half` on, and so meet the same taps.
template <Stencil kStencil>
struct Strip {
  int pack = int(threadIdx.x % kPacks), column = int(threadIdx.x / kPacks % kSide),
      half = int(threadIdx.x / kPacks / kSide);

  // Of its first input, in a stage.
  DEVICE int first_byte() const {
    constexpr int kStride = kStencil == Stencil::kDown ? 2 : 1;
    const int pixel = kStencil == Stencil::kUp ? column / 2 : (half * kStrip * patch_side(kStencil) + column) * kStride;
    return pixel * kPixelBytes + pack * kLanes * 2;
  }

  DEVICE parts::Place place(const Arguments& arguments, int tile, int channel) const {
    constexpr int kStep = kStencil == Stencil::kUp ? 2 : 1;
    const Image& image = arguments.tiled;
    const Corner corner(arguments, tile);
    const int row = corner.top + (kStencil == Stencil::kUp ? half : half * kStrip), x = corner.left + column;
    const bool exists = x < image.width && channel < arguments.channels;
    return {int(corner.image * image.n + row * uint32_t(image.h) + x * uint32_t(image.w) + channel),
            int(kStep * uint32_t(image.h)), exists ? (image.height - row + kStep - 1) >> (kStep - 1) : 0};
  }
};

}  // namespace convprim::tiled
