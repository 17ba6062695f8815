// Nearest upsampling, and then padding that repeats the data, as a map between the positions of one axis.
#pragma once
#include "core/arithmetic.h"

namespace convprim {

enum class PaddingMode : int64_t { kZeros, kReflect, kReplicate, kCircular, kSymmetric };

// The position in [0, length) that position i repeats, in any mode but zeros.
template <class Index>
HOST_DEVICE Index repeated_position(PaddingMode mode, Index i, Index length) {
  const Index skip = mode == PaddingMode::kReflect ? 1 : 0;
  if (i < 0) return mode == PaddingMode::kReplicate ? 0 : mode == PaddingMode::kCircular ? i + length : skip - 1 - i;
  if (i < length) return i;
  return mode == PaddingMode::kReplicate  ? length - 1
         : mode == PaddingMode::kCircular ? i - length
                                          : length - 1 - skip - (i - length);
}

// Zeros are the convolution's own padding, and no part of this. Padding reaches across the data at most once, unless
// it replicates.
struct AxisMap {
  int64_t factor = 1;
  int64_t pad_before = 0, pad_after = 0;
  PaddingMode mode = PaddingMode::kZeros;

  template <class Index>
  struct Range {
    Index begin, end;
  };
  static constexpr int kRegions = 3;  // the data, the padding before it and the padding after it

  HOST_DEVICE bool is_identity() const { return factor == 1 && pad_before == 0 && pad_after == 0; }
  HOST_DEVICE int64_t mapped_size(int64_t size) const { return pad_before + size * factor + pad_after; }

  // The element, of `size`, that this position repeats.
  template <class Index>
  HOST_DEVICE Index source(Index position, Index size) const {
    const Index i = repeated_position(mode, position - Index(pad_before), size * Index(factor));
    return factor == 1 ? i : factor == 2 ? i >> 1 : i / Index(factor);
  }

  // The positions in one region that repeat an element. The range may be empty or inverted.
  template <class Index>
  HOST_DEVICE Range<Index> copies(Index element, Index size, int region) const {
    using Run = Range<Index>;
    const Index times = Index(factor), lead = Index(pad_before);
    const Index length = size * times, skip = mode == PaddingMode::kReflect ? 1 : 0;
    const Run own{element * times, (element + 1) * times};
    if (region == 0) return {lead + own.begin, lead + own.end};
    const bool before = region == 1;
    const Run padding = before ? Run{-lead, 0} : Run{length, length + Index(pad_after)};
    const Index shift = before ? -length : length, mirror = before ? skip : 2 * length - skip;
    Run image{mirror - own.end, mirror - own.begin};
    if (mode == PaddingMode::kCircular) image = {own.begin + shift, own.end + shift};
    if (mode == PaddingMode::kReplicate) image = element == (before ? 0 : size - 1) ? padding : Run{0, 0};
    return {lead + (image.begin > padding.begin ? image.begin : padding.begin),
            lead + (image.end < padding.end ? image.end : padding.end)};
  }
};

struct Resampling {
  AxisMap axes[3];  // D, H, W

  bool is_identity() const { return axes[0].is_identity() && axes[1].is_identity() && axes[2].is_identity(); }
  bool upsamples() const { return axes[0].factor > 1 || axes[1].factor > 1 || axes[2].factor > 1; }
};

}  // namespace convprim
