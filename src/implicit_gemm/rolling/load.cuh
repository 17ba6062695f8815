// How a block of implicit_gemm.rolling brings in one stage: a chunk of the channels of one input row.
//
// Values wait in registers while the stage before is multiplied. That takes any strides, and rounds floats on the way.
#pragma once
#include "gpu/sm80/mma.cuh"
#include "gpu/strided.cuh"
#include "implicit_gemm/rolling/kernel.h"

namespace convprim::rolling {

// Where a position of the line of all planes lies.
struct LinePlace {
  int image, depth, position;
  bool exists;

  DEVICE LinePlace(const Arguments& arguments, int strip, int pixel) : image(strip * arguments.strip_pixels() + pixel) {
    position = arguments.period.peel(image);
    exists = image < arguments.plane_count;
    depth = arguments.planes.peel(image);
  }
};

// With vectors, a thread loads one piece of 16 bytes of four pixels. Otherwise it loads all channels of one.
template <class T>
class Loader {
 public:
  DEVICE Loader(const Arguments& arguments, int strip, int bundle, int first_row)
      : arguments_(arguments), row_(first_row) {
    const ScatterAxis &depth = arguments.depth, &columns = arguments.columns;
    const int channel =
        bundle * arguments.bundle_inputs() + (arguments.loads_vectors ? own_piece() * kPieceElements : 0);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const LinePlace place(arguments, strip, arguments.loads_vectors ? vector_pixel(i) : int(threadIdx.x));
      const unsigned column = columns.first - arguments.halo + place.position, plane = place.depth + depth.pad;
      offsets_[i] = unsigned(place.image) * arguments.in_image + plane * depth.in_stride + column * columns.in_stride +
                    channel * arguments.in_channel;
#pragma unroll 1
      for (int tap = 0; tap < depth.taps && place.exists && column < unsigned(columns.input); ++tap)
        present_ |= uint32_t(plane - tap * depth.dilation < unsigned(depth.input)) << (i * kMostDepthTaps + tap);
    }
  }

  // Starts to load the current stage, if its row lies before `end`.
  DEVICE void fetch(int end) {
#pragma unroll
    for (uint32_t& word : words_) word = 0;
    if (row_ >= end) return;
    const Arguments& arguments = arguments_;
    const unsigned stage = unsigned(row_) * arguments.rows.in_stride + channel_ * arguments.in_channel -
                           unsigned(tap_ * arguments.depth.dilation) * arguments.depth.in_stride;
    const int left = arguments.bundle_inputs() - channel_;
    const auto* const input = static_cast<const Bits*>(arguments.input);
    if (arguments.loads_vectors) {
      const uint32_t present = own_piece() * kPieceElements < left ? present_ >> tap_ : 0;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        uint4 vector{};
        if ((present >> i * kMostDepthTaps & 1) != 0)
          vector = *reinterpret_cast<const uint4*>(input + (offsets_[i] + stage));
        words_[4 * i] = vector.x;
        words_[4 * i + 1] = vector.y;
        words_[4 * i + 2] = vector.z;
        words_[4 * i + 3] = vector.w;
      }
    } else {
      const int count = (present_ >> tap_ & 1) != 0 ? left : 0;
      const Bits* const from = input + (offsets_[0] + stage);
      auto load_half = [&](int first) {
#pragma unroll
        for (int i = first; i < first + kElements / 2; ++i)
          if (i < count) words_[i] = *strided(from, i, arguments.in_channel);
      };
      load_half(0);
      if (left > kElements / 2) load_half(kElements / 2);
    }
  }

  DEVICE void advance() {
    channel_ = channel_ + kElements < arguments_.bundle_inputs() ? channel_ + kElements : 0;
    if (channel_ == 0 && ++tap_ == arguments_.depth.taps) {
      tap_ = 0;
      ++row_;
    }
  }

  DEVICE void deposit(uint8_t* stage) const {
    const int pitch = arguments_.piece_pitch();
    if (arguments_.loads_vectors) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        store(stage + own_piece() * pitch + vector_pixel(i) * kVectorBytes,
              [&](int word) { return words_[4 * i + word]; });
      return;
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      store(stage + piece * pitch + threadIdx.x * kVectorBytes, [&](int word) {
        const uint32_t* const own = words_ + piece * kPieceElements;
        if constexpr (sizeof(T) == 2)
          return __byte_perm(own[2 * word], own[2 * word + 1], 0x5410);
        else
          return own[word];
      });
    }
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kElements = kChunkBytes / sizeof(T), kPieceElements = kVectorBytes / sizeof(T);
  static constexpr int kPieces = kChunkBytes / kVectorBytes;

  DEVICE static int own_piece() { return int(threadIdx.x % kPieces); }
  DEVICE int vector_pixel(int i) const { return int(threadIdx.x + i * arguments_.threads) / kPieces; }

  template <class WordAt>
  DEVICE static void store(uint8_t* to, const WordAt& word_at) {
    auto operand = [&](int i) {
      return sizeof(T) == 2 ? word_at(i) : __float_as_uint(nudge_for_tf32(__uint_as_float(word_at(i))));
    };
    *reinterpret_cast<uint4*>(to) = {operand(0), operand(1), operand(2), operand(3)};
  }

  const Arguments& arguments_;
  int row_, tap_ = 0, channel_ = 0;  // of the current stage
  unsigned offsets_[kPieces];
  uint32_t present_ = 0;  // a bit for each pixel and depth tap
  uint32_t words_[kElements];
};

}  // namespace convprim::rolling
