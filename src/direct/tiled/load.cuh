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

// threadIdx.x, read anew. The compiler would else keep all that follows from it from tile to tile, and spill it.
DEVICE unsigned thread_index_again() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

template <class T, Stencil kStencil, bool kFindsFilter = false>
struct Loader {
  static constexpr int kPatchSide = patch_side(kStencil), kPixels = threads_of(kStencil) / kOctets;
  // With bands a pass takes whole rows, so that a thread stays in its column.
  static constexpr int kPassPixels = has_bands(kStencil) ? kPixels - kPixels % kPatchSide : kPixels;
  static constexpr int kPasses = ceil_div(kPatchSide * kPatchSide, kPassPixels);
  using Masks = std::conditional_t<kPasses * parts::kMostStages <= 32, uint32_t, uint64_t>;

  const Arguments& arguments;
  uint8_t* shared;
  int first_channel;
  Masks pending = 0;  // a bit for each pass of each tile that is on its way, the oldest first
  int pending_count = 0;

  DEVICE float2* table() const { return reinterpret_cast<float2*>(shared + arguments.input_start()); }
  DEVICE int own_channel() const { return int(threadIdx.x % kOctets) * kOctet; }

  // What a thread copies in a pass.
  struct Octet {
    unsigned row, column, byte;

    DEVICE Octet(unsigned thread, int pass) {
      const unsigned pixel = thread / kOctets + (has_bands(kStencil) ? 0 : pass * kPassPixels);
      row = pixel / kPatchSide + (has_bands(kStencil) ? pass * kPassPixels / kPatchSide : 0);
      column = pixel % kPatchSide;
      byte = has_bands(kStencil) ? patch_of(kStencil, kFindsFilter).byte(row, column) + thread % kOctets * kVectorBytes
                                 : (thread + pass * threads_of(kStencil)) * kVectorBytes;
    }
  };

  // It notes which of this thread's octets are not the zeros of padding, for `transform`.
  DEVICE void copy(int tile, int stage) {
    const Image& image = arguments.patched;
    const Corner corner(arguments, tile);
    const int channel = first_channel + own_channel();
    const unsigned thread = has_bands(kStencil) ? thread_index_again() : threadIdx.x;
    if (channel >= arguments.channels || (kPassPixels < kPixels && thread >= kPassPixels * kOctets)) return;
    const int top = patch_start<kStencil>(corner.top, arguments.top_pad);
    const int left = patch_start<kStencil>(corner.left, arguments.left_pad);
    const uint32_t offset = corner.image * image.n + channel, to = shared_address(shared) + stage;
    uint32_t present = 0;
    auto copy_pass = [&](int pass, bool repeats) {
      const Octet octet(thread, pass);
      unsigned row = top + octet.row, column = left + octet.column;
      if (repeats) {
        row = repeated_position(arguments.padding, int(row), image.height);
        column = repeated_position(arguments.padding, int(column), image.width);
      }
      const bool exists = row < unsigned(image.height) && column < unsigned(image.width);
      if (pass == kPasses - 1 && octet.row >= kPatchSide) return;
      copy_async<kVectorBytes>(to + octet.byte, arguments.input_data + (offset + row * image.h + column * image.w),
                               exists);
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
    if (arguments.input.is_present) pending |= Masks(present) << kPasses * pending_count++;
  }

  DEVICE void transform(int /*tile*/, int stage) {
    if (!arguments.input.is_present) return;
    const uint32_t present = uint32_t(pending) & ((1U << kPasses) - 1);
    pending >>= kPasses;
    --pending_count;
    parts::transform_octets<T>(arguments.input, table() + own_channel(), [&](auto transform) {
#pragma unroll 1
      for (int pass = 0; present >> pass != 0; ++pass)
        if ((present >> pass & 1) != 0)
          parts::transform_in_place<T>(shared + stage + Octet(threadIdx.x, pass).byte, transform);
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
  int pack, column, half;

  DEVICE explicit Strip(unsigned thread = threadIdx.x)
      : pack(int(thread % kPacks)), column(int(thread / kPacks % kSide)), half(int(thread / kPacks / kSide)) {}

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
    const bool exists = x < image.width && channel < arguments.channels && (!has_bands(kStencil) || half < 2);
    return {int(corner.image * image.n + row * uint32_t(image.h) + x * uint32_t(image.w) + channel),
            int(kStep * uint32_t(image.h)), exists ? (image.height - row + kStep - 1) >> (kStep - 1) : 0};
  }
};

// A block's partial result for one tap of a channel. The tap after the last is the bias.
template <int kTaps>
DEVICE void write_gradient(const Arguments& arguments, int share, int channel, int tap, float sum) {
  const int64_t result = int64_t(share) * arguments.channels + channel;
  if (tap < kTaps * kTaps) {
    arguments.filters[result * kTaps * kTaps + tap] = sum;
  } else if (arguments.biases != nullptr) {
    arguments.biases[result] = sum;
  }
}

}  // namespace convprim::tiled
