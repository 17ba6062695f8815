// 5x5 and 7x7 filters on tensor cores. One row of a filter, repeated along the diagonals of a 16 by 8 matrix, turns 16
// columns of the patch into 8 columns of the tile. A warp multiplies by those bands for an octet of channels and half
// of the tile's columns. The sums then pass through shared memory to the threads that store them.
#pragma once
#include "direct/tiled/load.cuh"
#include "gpu/sm80/mma.cuh"

namespace convprim::tiled {

// One channel of two pixels, as a register of mma's operands.
DEVICE uint32_t paired(const uint4& first, const uint4& second, int channel) {
  auto word = [=](const uint4& octet) {
    return channel < 2 ? octet.x : channel < 4 ? octet.y : channel < 6 ? octet.z : octet.w;
  };
  return __byte_perm(word(first), word(second), channel % 2 == 0 ? 0x5410 : 0x7632);
}

// A thread's place in the products: its warp's octet and half of the work, its quad, and its lane in that.
struct Lane {
  int octet, half, g, t;

  DEVICE explicit Lane(unsigned thread = thread_index_again())
      : octet(int(thread / 32 % kOctets)),
        half(int(thread / 32 / kOctets % 2)),
        g(int(thread % 32 / 4)),
        t(int(thread % 4)) {}
};

template <class T, Stencil kStencil>
class Bands {
  static constexpr int kTaps = taps_of(kStencil);

 public:
  // The whole block writes the table: [row][pack][entry][lane]. Entry e has the taps e - 1 and e.
  DEVICE Bands(const Arguments& arguments, const Strip<kStencil>& strip, int channel, uint8_t* shared)
      : table_(reinterpret_cast<Pack<T, 2>*>(shared + arguments.bands_start())),
        sums_(shared + arguments.sums_start()) {
    static_assert(threads_of(kStencil) == kChannels * kBandEntries);
    const int own = channel + (int(threadIdx.x / 32) - strip.pack) * kLanes + int(threadIdx.x % kLanes);
    const int entry = int(threadIdx.x / kLanes % kBandEntries);
    const int* strides = arguments.filter_strides;
    const T* const filter =
        reinterpret_cast<const T*>(arguments.filter) + min(own, arguments.channels - 1) * strides[0];
#pragma unroll
    for (int r = 0; r < kTaps; ++r) {
      auto tap = [&](int s) { return unsigned(s) < kTaps ? filter[r * strides[1] + s * strides[2]] : T(); };
      table_[r * threads_of(kStencil) + threadIdx.x] = {{tap(entry - 1), tap(entry)}};
    }
  }

  // By the whole block. The rows g and g + 8 of a product are the rows 2 g and 2 g + 1 of the tile.
  DEVICE void multiply_tile(const uint8_t* patch) const {
    const auto [octet, side, g, t] = Lane();
    const int top = 2 * min(g, kStrip - 1), column = side * 8 + 2 * t;
    // Columns past the patch meet zeros, so any others will do.
    constexpr Square kPatch = patch_of(kStencil, false);
    const uint8_t* const row = patch + kPatch.byte(top, 0) + octet * kVectorBytes;
    const uint8_t* const firsts[2] = {row + kPatch.byte(0, column),
                                      row + kPatch.byte(0, 2 * min(column / 2 + 4, kPatch.side / 2 - 1))};
    // A band crosses only one of a lane's two registers.
    const int diagonal = 2 * t - g + 1;
    const uint32_t in_first = 1 + (diagonal >> 31), in_second = 1 - in_first;
    const auto* const entries = reinterpret_cast<const uint4*>(table_) + 2 * octet * kBandEntries + (diagonal & 7);

    // A row of the patch, as [half of the 16 columns][channel].
    auto load = [&](uint32_t(&pairs)[2][kOctet], int i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* const left = reinterpret_cast<const uint4*>(firsts[half] + i * kPatch.byte(1, 0));
        const uint4 pixels[2] = {left[0], left[kOctets]};
#pragma unroll
        for (int c = 0; c < kOctet; ++c) pairs[half][c] = paired(pixels[0], pixels[1], c);
      }
    };
    float sums[kOctet][4] = {};
    uint32_t upper[2][kOctet], lower[2][kOctet];
    load(lower, 0);
    // Unrolled, it would hold so many rows at once that the store's state would spill.
#pragma unroll 1
    for (int r = 0; r < kTaps; ++r) {
#pragma unroll
      for (int i = 0; i < 2 * kOctet; ++i) upper[i % 2][i / 2] = lower[i % 2][i / 2];
      load(lower, r + 1);
#pragma unroll
      for (int pack = 0; pack < 2; ++pack) {
        const uint4 entry = entries[(r * kPacks + pack) * kBandEntries];
        const uint32_t taps[kLanes] = {entry.x, entry.y, entry.z, entry.w};
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          const int c = pack * kLanes + lane;
          mma<T>(sums[c], {upper[0][c], lower[0][c], upper[1][c], lower[1][c]}, taps[lane] * in_first,
                 taps[lane] * in_second);
        }
      }
    }
    if (2 * g >= kSide || column >= kSide) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int c = i / 4 * kLanes, pixel = i % 4;
      sums_at(top + pixel / 2, column + pixel % 2, 2 * octet + i / 4) = {sums[c][pixel], sums[c + 1][pixel],
                                                                         sums[c + 2][pixel], sums[c + 3][pixel]};
    }
  }

  // The thread's strip, after multiply_tile() and a barrier.
  DEVICE void multiply(float (&sums)[kStrip][kLanes], const uint8_t* patch) const {
    const Strip<kStencil> strip(thread_index_again());
    float all = 0;
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      const float4 pack = sums_at(strip.half * kStrip + i, strip.column, strip.pack);
      const float lanes[kLanes] = {pack.x, pack.y, pack.z, pack.w};
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) all += sums[i][lane] = lanes[lane];
    }
    // A band's zeros spread a NaN or an infinity to outputs whose windows do not hold it.
    if (__builtin_expect(!isfinite(all), 0)) multiply_plainly(sums, patch, strip);
  }

 private:
  DEVICE float4& sums_at(unsigned row, unsigned column, int pack) const {
    return reinterpret_cast<float4*>(sums_)[row * kSumsPitch + column * kPacks + column / 2 + pack];
  }

  DEVICE void multiply_plainly(float (&sums)[kStrip][kLanes], const uint8_t* patch,
                               const Strip<kStencil>& strip) const {
#pragma unroll
    for (int i = 0; i < kStrip * kLanes; ++i) sums[i / kLanes][i % kLanes] = 0;
#pragma unroll 1
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const int r = tap / kTaps, s = tap % kTaps;
      const Pack<T, 2>* const entry = table_ + ((r * kPacks + strip.pack) * kBandEntries + s) * kLanes;
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        const unsigned byte = patch_of(kStencil, false).byte(strip.half * kStrip + i + r, strip.column + s);
        const auto value = Pack<T, kLanes>::load(reinterpret_cast<const T*>(patch + byte) + strip.pack * kLanes);
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) sums[i][lane] += value[lane] * entry[lane][1];
      }
    }
  }

  Pack<T, 2>* table_;
  uint8_t* sums_;
};

}  // namespace convprim::tiled
