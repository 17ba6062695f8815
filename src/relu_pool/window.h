// One pooling window, for any sizes, on either device.
#pragma once
#include <cmath>

#include "core/geometry.h"

namespace convprim {

// Whether `value` takes a max window from the best so far. As in PyTorch, the first maximum wins, or the last NaN.
template <class Real>
HOST_DEVICE bool beats(Real value, Real best) {
  return (value > best) | std::isnan(value);
}

// How many taps of one output lie before a position of the input.
HOST_DEVICE int64_t taps_before(const Axis& axis, int64_t output, int64_t position) {
  const int64_t start = axis.position(output, 0), distance = position > start ? position - start : 0;
  const int64_t count = axis.dilation == 1 ? distance : ceil_div(distance, axis.dilation);
  return count < axis.taps ? count : axis.taps;
}

// The taps of one output that meet the input.
struct Span {
  int64_t first, end;

  HOST_DEVICE Span(const Axis& axis, int64_t output)
      : first(taps_before(axis, output, 0)), end(taps_before(axis, output, axis.input)) {}
};

class Window {
 public:
  HOST_DEVICE Window(const Pooling& pooling, int64_t d, int64_t h, int64_t w)
      : pooling_(pooling), axes_(pooling.axes), output_{d, h, w}, spans_{{axes_[0], d}, {axes_[1], h}, {axes_[2], w}} {}

  // At least 1.
  HOST_DEVICE int64_t divisor() const {
    int64_t count = 1;
    for (int i = 0; i < kSpatialRank; ++i)
      count *= pooling_.mode == PoolingMode::kAverageIncludePadding
                   ? taps_before(axes_[i], output_[i], axes_[i].input + pooling_.pad_after[i])
                   : spans_[i].end - spans_[i].first;
    return count > 0 ? count : 1;
  }

  // The tap that wins if all values are minus infinity, or -1 if the window meets only padding.
  HOST_DEVICE int32_t first_tap() const {
    for (const Span& span : spans_)
      if (span.first == span.end) return -1;
    return tap(spans_[0].first, spans_[1].first, spans_[2].first);
  }

  // Calls visit(tap, d, h, w) for each tap that meets the input, in order.
  template <class Visit>
  HOST_DEVICE void for_each_tap(const Visit& visit) const {
    for (int64_t t = spans_[0].first; t < spans_[0].end; ++t)
      for (int64_t r = spans_[1].first; r < spans_[1].end; ++r)
        for (int64_t s = spans_[2].first; s < spans_[2].end; ++s)
          visit(tap(t, r, s), axes_[0].position(output_[0], t), axes_[1].position(output_[1], r),
                axes_[2].position(output_[2], s));
  }

  // Pools read(d, h, w). For a max window, `winner` gets the tap.
  template <class Real, class Read>
  HOST_DEVICE Real pool(int32_t& winner, const Read& read) const {
    const bool is_max = pooling_.mode == PoolingMode::kMax;
    Real best = -INFINITY;
    double sum = 0;
    winner = first_tap();
    for_each_tap([&](int32_t tap, int64_t d, int64_t h, int64_t w) {
      const Real value = read(d, h, w);
      if (!is_max) sum += value;
      if (is_max && beats(value, best)) {
        best = value;
        winner = tap;
      }
    });
    return is_max ? best : Real(sum / double(divisor()));
  }

 private:
  HOST_DEVICE int32_t tap(int64_t t, int64_t r, int64_t s) const {
    return int32_t((t * axes_[1].taps + r) * axes_[2].taps + s);
  }

  const Pooling& pooling_;
  const Axis* axes_;
  int64_t output_[kSpatialRank];
  Span spans_[kSpatialRank];
};

}  // namespace convprim
