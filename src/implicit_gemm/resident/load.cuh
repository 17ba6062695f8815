// Copies of a tile's pixels into shared memory.
#pragma once
#include "implicit_gemm/resident/kernels.h"
#include "parts/load.cuh"

namespace convprim::resident {

// A tile's row and first pixel.
struct Start {
  int row, pixel;

  DEVICE Start(const Tiles& tiles, int tile) : row(tile) { pixel = tiles.along.peel(row) * tiles.pixels; }
};

// This thread's octets of a patch whose channels begin at `first_channel`.
class Octets {
 public:
  DEVICE Octets(const Patch& patch, const Start& start, int first_channel = 0)
      : patch_(patch), line_(int(threadIdx.x)), first_(start.pixel + patch.first) {
    const int octet = patch.octets.peel(line_);
    channel_ = first_channel + octet * kOctet;
    memory_ = line_ * patch.pitch() + octet * kVectorBytes;
    offset_ = start.row * patch.rows.row_stride + channel_;
    if (line_ >= patch.step) line_ = patch.pixels;
  }

  DEVICE void copy(uint32_t stage) const {
    for_each([&](int memory, int pixel, bool exists) {
      const uint32_t offset = offset_ + pixel * uint32_t(patch_.rows.pixel_stride);
      copy_async<kVectorBytes>(stage + memory, patch_.data + offset, exists);
    });
  }

  template <class T>
  DEVICE void transform(uint8_t* stage, const parts::InputParts& input, const float2* table) const {
    if (channel_ >= patch_.rows.channels) return;
    parts::transform_octets<T>(input, table + channel_, [&](auto transform) {
      for_each([&](int memory, int /*pixel*/, bool exists) {
        if (exists) parts::transform_in_place<T>(stage + memory, transform);
      });
    });
  }

 private:
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
    const unsigned length = channel_ < patch_.rows.channels ? patch_.rows.length : 0;
    const int step_bytes = patch_.step * patch_.pitch();
    int memory = memory_;
#pragma unroll 1
    for (int line = line_; line < patch_.pixels; line += patch_.step, memory += step_bytes)
      visit(memory, first_ + line, unsigned(first_ + line) < length);
  }

  const Patch& patch_;
  int line_, first_, channel_, memory_, offset_;
};

}  // namespace convprim::resident
