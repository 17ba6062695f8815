// The gradient of max pooling on the host, once the winners are known. Vectors turn a batch of winners into offsets,
// and a second loop adds the gradients there.
#pragma once
#include "relu_pool/host_tiles.h"

namespace convprim::cpu {

// Offset is unsigned, with room for twice the image's elements. It wraps around for a corner that lies in the padding.
template <class Offset, class Real, class Sum>
class WinnerSums {
 public:
  WinnerSums(const Pooling& pooling, const Tile& tile, Sum* sums) : tile_(tile), sums_(sums) {
    for (const int dim : {kD, kH, kW}) axes_[dim - kD] = axis_between(pooling, dim, tile.dx, tile.y);
    columns_ = Divisor(axes_[2].taps);
    rows_ = Divisor(axes_[1].taps);
  }

  // The gradients are packed.
  void add(const Real* gradients, const int32_t* winners, const int64_t* winner_strides) {
    const Box& y = tile_.y;
    const Sizes from = y.strides(), to = tile_.dx.strides();
    // A run is the channels of a pixel, or a row of one channel.
    const Dim along = y.interleaved ? kC : kW, across = y.interleaved ? kW : kC;
    const auto step = Offset(y.interleaved ? 1 : axes_[2].stride);
    std::fill_n(sums_, tile_.dx.cells(), Sum(0));
    for (int64_t row = 0; row < y.sizes[kD] * y.sizes[kH]; ++row) {
      const int64_t d = row / y.sizes[kH], h = row % y.sizes[kH];
      const Offset corner = Offset(axes_[0].position(d, 0)) * Offset(to[kD]) +
                            Offset(axes_[1].position(h, 0)) * Offset(to[kH]) - Offset(axes_[2].pad) * Offset(to[kW]);
      for (int64_t run = 0; run < y.sizes[across]; ++run) {
        const Offset plane = y.interleaved ? 0 : Offset(run * to[kC]);
        const Offset start = corner + (y.interleaved ? Offset(run * axes_[2].stride) * Offset(to[kW]) : 0);
        const Real* gradient = gradients + offset_of(from.data(), d, h, 0) + run * from[across];
        const int32_t* winner = winners + offset_of(winner_strides, d, h, 0) + run * winner_strides[across];
        for (int64_t done = 0; done < y.sizes[along]; done += kBatch) {
          const int count = int(std::min<int64_t>(kBatch, y.sizes[along] - done));
          if (listed_ + count > kBatch) flush();
          list(count, gradient + done, winner + done * winner_strides[along], winner_strides[along],
               start + Offset(done) * step, step, plane, to);
        }
      }
    }
    flush();
  }

 private:
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  static constexpr int kBatch = 512;

  // A winner that is not the tile's own adds 0 to some cell that is.
  void list(int count, const Real* gradients, const int32_t* winners, int64_t winner_stride, Offset corner, Offset step,
            Offset plane, const Sizes& strides) {
    const Divisor columns = columns_, rows = rows_;
    const auto taps = uint32_t(axes_[0].taps * axes_[1].taps * axes_[2].taps);
    const auto cells = Offset(tile_.dx.pixels() * strides[kW]);
    const Offset down = Offset(axes_[1].dilation) * Offset(strides[kH]),
                 deep = Offset(axes_[0].dilation) * Offset(strides[kD]);
    const Offset right = Offset(axes_[2].dilation) * Offset(strides[kW]);
    Offset* __restrict offsets = offsets_ + listed_;
    Real* __restrict terms = terms_ + listed_;
    auto list_all = [=](auto is_deep, auto stride) {
      for (int i = 0; i < count; ++i) {
        const auto winner = uint32_t(winners[i * stride]);
        const int tap = int(winner & INT32_MAX), row = columns.quotient(tap);
        Offset offset =
            corner + Offset(i) * step + Offset(tap) * right + Offset(row) * (down - Offset(columns.value) * right);
        if constexpr (is_deep) offset += Offset(rows.quotient(row)) * (deep - Offset(rows.value) * down);
        const bool is_own = (winner < taps) & (offset < cells);
        offsets[i] = plane + (offset & -Offset(is_own));
        terms[i] = bit_cast<Real>(bit_cast<Bits>(gradients[i]) & -Bits(is_own));  // a choice would not vectorise
      }
    };
    if (axes_[0].taps == 1 && winner_stride == 1) {
      list_all(std::false_type{}, std::integral_constant<int, 1>{});
    } else {
      list_all(std::true_type{}, winner_stride);
    }
    listed_ += count;
  }

  // Neighbouring windows often share their winner. So the quarters of a batch take turns, and few additions wait for
  // another.
  void flush() {
    const int quarter = listed_ / 4;
    Sum* const sums = sums_;
    for (int i = 0; i < quarter; ++i) {
      const Offset at[] = {offsets_[i], offsets_[i + quarter], offsets_[i + 2 * quarter], offsets_[i + 3 * quarter]};
#pragma GCC unroll 4
      for (int turn = 0; turn < 4; ++turn) sums[at[turn]] += terms_[i + turn * quarter];
    }
    for (int i = 4 * quarter; i < listed_; ++i) sums[offsets_[i]] += terms_[i];
    listed_ = 0;
  }

  const Tile& tile_;
  Sum* sums_;
  Axis axes_[kSpatialRank];
  Divisor columns_, rows_;
  int listed_ = 0;
  Offset offsets_[kBatch];
  Real terms_[kBatch];
};

// Sets each cell of the tile's dx to the sum of the gradients of the windows that it won.
template <class Real, class Sum>
void add_to_winners(const Pooling& pooling, const Tile& tile, const Real* gradients, const int32_t* winners,
                    const int64_t* winner_strides, Sum* sums) {
  const int64_t elements = tile.dx.sizes[kC] * pooling.axes[0].input * pooling.axes[1].input * pooling.axes[2].input;
  if (elements > INT32_MAX)
    return WinnerSums<uint64_t, Real, Sum>(pooling, tile, sums).add(gradients, winners, winner_strides);
  with_vectors(best_instruction_set(), [&](auto /*set*/) {
    WinnerSums<uint32_t, Real, Sum>(pooling, tile, sums).add(gradients, winners, winner_strides);
  });
}

}  // namespace convprim::cpu
