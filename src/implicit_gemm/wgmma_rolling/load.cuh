// How a block of implicit_gemm.hopper_rolling brings in one stage: 64 bytes of the channels of one input row.
//
// Values wait in registers while the stage before is multiplied. That takes any strides, and rounds floats on the way.
#pragma once
#include "gpu/sm80/mma.cuh"
#include "gpu/strided.cuh"
#include "implicit_gemm/wgmma_rolling/kernel.h"

namespace convprim::wgmma_rolling {

// Where a position of the line of all planes lies.
struct LinePlace {
  int image, depth, position;
  bool exists;

  DEVICE LinePlace(const Arguments& arguments, int section, int pixel)
      : image(section * arguments.section_pixels() + pixel) {
    position = arguments.period.peel(image);
    exists = image < arguments.plane_count;
    depth = arguments.planes.peel(image);
  }
};

// With vectors, a thread loads one piece of 16 bytes of four pixels. Otherwise it loads all channels of one.
//
// Past the last channel it may leave earlier values, which meet zeros of the filter.
template <class T, bool kVectors>
class Loader {
 public:
  // The rows from `first_row` on, and before `end`.
  DEVICE Loader(const Arguments& arguments, int section, int bundle, int first_row, int end)
      : arguments_(arguments), row_(first_row), end_(end) {
    const ScatterAxis &depth = arguments.depth, &columns = arguments.columns;
    const int channel = bundle * arguments.bundle_inputs() + (kVectors ? own_piece() * kPieceElements : 0);
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const LinePlace place(arguments, section, own_pixel(i));
      const unsigned column = columns.first - arguments.halo + place.position, plane = place.depth + depth.pad;
      offsets_[i] = unsigned(place.image) * arguments.in_image + plane * depth.in_stride + column * columns.in_stride +
                    channel * arguments.in_channel;
#pragma unroll 1
      for (int tap = 0; tap < depth.taps && place.exists && column < unsigned(columns.input); ++tap)
        present_ |= uint32_t(plane - tap * depth.dilation < unsigned(depth.input)) << (i * kMostDepthTaps + tap);
    }
  }

  // Starts to load the current stage.
  DEVICE void fetch() {
    if (row_ >= end_) return;
    const Arguments& arguments = arguments_;
    const unsigned stage = unsigned(row_) * arguments.rows.in_stride + channel_ * arguments.in_channel -
                           unsigned(tap_ * arguments.depth.dilation) * arguments.depth.in_stride;
    const int left = arguments.bundle_inputs() - channel_;
    const auto* const input = static_cast<const Bits*>(arguments.input);
    const uint32_t present = present_ >> tap_;
    if constexpr (kVectors) {
      const uint32_t wanted = own_piece() * kPieceElements < left ? present : 0;
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        words_[i] = {};
        if ((wanted >> i * kMostDepthTaps & 1) != 0)
          words_[i] = *reinterpret_cast<const uint4*>(strided(input, 1, offsets_[i] + stage));
      }
    } else {
      if (arguments.depth.taps > 1) clear();
      const Bits* const from = strided(input, 1, offsets_[0] + stage);
      auto load = [&](int first, int count) {
#pragma unroll
        for (int i = first; i < first + kElements / 2; ++i)
          if ((present & 1) != 0 && i < count) words_[i] = *strided(from, i, arguments.in_channel);
      };
      left >= kElements / 2 ? load(0, kElements) : load(0, left);
      if (left > kElements / 2) left >= kElements ? load(kElements / 2, kElements) : load(kElements / 2, left);
    }
  }

  DEVICE void advance() {
    channel_ = channel_ + kElements < arguments_.bundle_inputs() ? channel_ + kElements : 0;
    if (channel_ == 0 && ++tap_ == arguments_.depth.taps) {
      tap_ = 0;
      ++row_;
    }
  }

  DEVICE void clear() {
#pragma unroll
    for (auto& word : words_) word = {};
  }

  DEVICE void deposit(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4 piece = operand(i);
      const int place = (kVectors ? own_piece() : i) ^ own_pixel(0) / 2 % kPieces;
      *reinterpret_cast<uint4*>(stage + own_pixel(i) * kPixelBytes + place * kVectorBytes) =
          sizeof(T) == 2 ? piece : uint4{rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
    }
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kElements = kPixelBytes / sizeof(T), kPieceElements = kVectorBytes / sizeof(T);
  static constexpr int kPieces = kPixelBytes / kVectorBytes, kPixels = kVectors ? kPieces : 1;

  DEVICE static int own_piece() { return int(threadIdx.x % kPieces); }
  DEVICE static int own_pixel(int i) {
    return int(kVectors ? threadIdx.x / 32 * 32 + threadIdx.x % 32 / kPieces + 8 * i : threadIdx.x);
  }
  DEVICE static uint32_t rounded(uint32_t word) { return __float_as_uint(nudge_for_tf32(__uint_as_float(word))); }

  DEVICE uint4 operand(int piece) const {
    if constexpr (kVectors) {
      return words_[piece];
    } else {
      const uint32_t* const own = words_ + piece * kPieceElements;
      auto word = [&](int i) { return sizeof(T) == 2 ? __byte_perm(own[2 * i], own[2 * i + 1], 0x5410) : own[i]; };
      return {word(0), word(1), word(2), word(3)};
    }
  }

  const Arguments& arguments_;
  int row_, end_, tap_ = 0, channel_ = 0;  // of the current stage
  unsigned offsets_[kPixels];
  uint32_t present_ = 0;  // a bit for each pixel and depth tap
  std::conditional_t<kVectors, uint4[kPieces], uint32_t[kElements]> words_ = {};
};

}  // namespace convprim::wgmma_rolling
