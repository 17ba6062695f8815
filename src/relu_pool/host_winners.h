// The gradient of max pooling on the host, once the winners are known: each window's gradient is added to its winner.
#pragma once
#include "relu_pool/host_tiles.h"

namespace convprim::cpu {

// Offsets are unsigned, and wrap around for a window whose corner lies in the padding.
template <class Real, class Sum>
class WinnerSums {
 public:
  WinnerSums(const Pooling& pooling, const Tile& tile, Sum* sums)
      : tile_(tile), strides_(tile.dx.strides()), sums_(sums) {
    for (const int dim : {kD, kH, kW}) axes_[dim - kD] = axis_between(pooling, dim, tile.dx, tile.y);
    columns_ = Divisor(axes_[2].taps);
    rows_ = Divisor(axes_[1].taps);
    taps_ = uint32_t(axes_[0].taps * axes_[1].taps * axes_[2].taps);
  }

  // The gradients are packed.
  void add(const Real* gradients, const int32_t* winners, const int64_t* winner_strides) const {
    std::fill_n(sums_, tile_.dx.cells(), Sum(0));
    if (taps_ > kMostListedTaps)
      return add_runs(gradients, winners, winner_strides, [this](uint32_t tap) { return shift_of(tap); });
    uint64_t shifts[kMostListedTaps];
    for (uint32_t tap = 0; tap < taps_; ++tap) shifts[tap] = shift_of(tap);
    add_runs(gradients, winners, winner_strides, [&](uint32_t tap) { return shifts[tap]; });
  }

 private:
  static constexpr uint32_t kMostListedTaps = 1024;

  // From a window's corner to one of its taps.
  uint64_t shift_of(uint32_t tap) const {
    int rest = int(tap);
    const int column = columns_.peel(rest), row = rows_.peel(rest);
    return uint64_t(rest * axes_[0].dilation) * strides_[kD] + uint64_t(row * axes_[1].dilation) * strides_[kH] +
           uint64_t(column * axes_[2].dilation) * strides_[kW];
  }

  // A run is the channels of a pixel, or a row of one channel.
  template <class Shift>
  void add_runs(const Real* gradients, const int32_t* winners, const int64_t* winner_strides,
                const Shift& shift) const {
    const Box& y = tile_.y;
    const Sizes from = y.strides();
    const Dim along = y.interleaved ? kC : kW;
    const int64_t planes = y.interleaved ? 1 : y.sizes[kC], pixels = y.interleaved ? y.sizes[kW] : 1;
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t d = 0; d < y.sizes[kD]; ++d) {
        for (int64_t h = 0; h < y.sizes[kH]; ++h) {
          for (int64_t w = 0; w < pixels; ++w) {
            const uint64_t corner = uint64_t(axes_[0].position(d, 0)) * strides_[kD] +
                                    uint64_t(axes_[1].position(h, 0)) * strides_[kH] +
                                    uint64_t(axes_[2].position(w, 0)) * strides_[kW];
            add_run(y.sizes[along], gradients + offset_of(from.data(), d, h, w) + plane * from[kC],
                    winners + offset_of(winner_strides, d, h, w) + plane * winner_strides[kC], winner_strides[along],
                    sums_ + plane * strides_[kC], corner, shift);
          }
        }
      }
    }
  }

  // A winner that is not the tile's own is left out.
  template <class Shift>
  void add_run(int64_t count, const Real* gradients, const int32_t* winners, int64_t winner_stride, Sum* sums,
               uint64_t corner, const Shift& shift) const {
    const uint32_t taps = taps_;
    const uint64_t step = tile_.y.interleaved ? 1 : axes_[2].stride, cells = tile_.dx.pixels() * strides_[kW];
    auto add_window = [&](int64_t i) {
      const auto tap = uint32_t(winners[i * winner_stride]);
      if (tap >= taps) return;
      const uint64_t offset = corner + i * step + shift(tap);
      if (offset < cells) sums[offset] += gradients[i];
    };
    // Windows that overlap much mostly share their winners. The thirds of a row then take turns, so that few additions
    // wait for another.
    const int64_t third = std::is_same_v<Real, Sum> || tile_.y.interleaved ? 0 : count / 3;
    for (int64_t i = 0; i < third; ++i) {
      add_window(i);
      add_window(i + third);
      add_window(i + 2 * third);
    }
#pragma GCC unroll 4
    for (int64_t i = 3 * third; i < count; ++i) add_window(i);
  }

  const Tile& tile_;
  Sizes strides_;  // of the sums
  Sum* sums_;
  Axis axes_[kSpatialRank];
  Divisor columns_, rows_;
  uint32_t taps_;
};

// Sets each cell of the tile's dx to the sum of the gradients of the windows that it won.
template <class Real, class Sum>
void add_to_winners(const Pooling& pooling, const Tile& tile, const Real* gradients, const int32_t* winners,
                    const int64_t* winner_strides, Sum* sums) {
  with_vectors(best_instruction_set(), [&](auto /*set*/) {
    WinnerSums<Real, Sum>(pooling, tile, sums).add(gradients, winners, winner_strides);
  });
}

}  // namespace convprim::cpu
